"""openai-agents, pydantic-ai and LangGraph themselves, through `relay run`. None of them sends an id."""

from pathlib import Path

import pytest

from relay.model.spans import Subagent
from relay.wrapper.setup.demo.provider import Answer
from support.agents import by_prompt
from support.checks import assert_coherent, everyone, said, spans_of
from support.grading import well_formed
from support.rig import only_trace, tools_of
from support.world import ENVS, write

pytestmark = pytest.mark.interop
PROGRAMS = Path(__file__).with_name("frameworks")
PROMPT, COUNT, AUDIT, CHECK = "Look into the shop.", "Count the notes.", "Audit the ledger.", "Check the totals."
STEPS = {
    PROMPT: [Answer(tools=[("helper", {"input": task}) for task in (COUNT, AUDIT, COUNT)]), Answer("Done.")],
    COUNT: [Answer(tools=[("read", {"path": "notes.txt"})]), Answer("Two.")],
    AUDIT: [Answer(tools=[("specialist", {"input": CHECK})]), Answer("Audited.")],
    CHECK: [Answer(tools=[("read", {"path": "missing.txt"})]), Answer("No totals.")],
}


@pytest.mark.parametrize(
    ("framework", "api"),
    [
        *((each, api) for each in ("openai_agents", "pydantic_ai", "langgraph") for api in ("chat", "responses")),
        ("pydantic_ai", "messages"),
    ],
)
def test_parallel_identical_and_nested_children_are_one_session(world, provider, backend, framework, api):
    python = ENVS / "frameworks/bin/python"
    assert python.exists(), "`make interop` installs it"
    write(world.project / "notes.txt", "one\nError: two\n")
    world.export_everything(backend)
    provider.script = by_prompt(STEPS)
    keys = {"OPENAI_API_KEY": "sk-fake", "ANTHROPIC_API_KEY": "sk-ant-fake", "LANGSMITH_TRACING": "false"}
    upstreams = ("--openai-base-url", f"{provider.url}/v1", "--anthropic-base-url", provider.url)
    done = world.run("run", *upstreams, "--", python, PROGRAMS / f"with_{framework}.py", api, PROMPT, env=keys)
    assert done.stdout.endswith("Done.\n")
    assert "1 turn, 10 model calls, 7 tool calls, 4 subagents" in done.stderr

    trace = only_trace()
    children = spans_of(trace, Subagent)
    assert sorted((each.parent.parent.prompt.text, each.name, each.prompt.text, each.answer) for each in children) == [
        (AUDIT, "specialist", CHECK, "No totals."),
        (PROMPT, "helper", AUDIT, "Audited."),
        (PROMPT, "helper", COUNT, "Two."),
        (PROMPT, "helper", COUNT, "Two."),
    ]
    assert all(each.parent.request.arguments["input"] == each.prompt.text for each in children)
    assert [len(tool.children) for tool in trace.calls[0].tools] == [1, 1, 1]
    assert [tool.request.arguments for tool in tools_of(trace) if tool.error] == [{"path": "missing.txt"}]
    assert trace.totals.prompt_tokens == 1000 * len(provider.requests)

    exports = world.exports(backend)
    assert list(well_formed(exports)) == []
    (trajectory,) = exports.trajectories
    assert_coherent(trajectory)
    assert (said(trajectory, "user"), len(list(everyone(trajectory)))) == ([PROMPT], 5)
