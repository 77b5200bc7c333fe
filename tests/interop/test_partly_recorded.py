"""Sessions of real agents of which relay recorded one part live, and takes the rest from their logs."""

import subprocess

import pytest

from relay.wrapper.setup.demo.provider import Answer
from support import conversations as talk
from support.agents import by_prompt
from support.conversations import driver
from support.rig import only_trace, traces
from support.world import eventually

pytestmark = pytest.mark.interop
both = pytest.mark.parametrize("agent", ["claude", "codex"])
WAIT = "until [ -e go ]; do sleep 0.1; done"


def set_up(world, provider, agent):
    """Returns what gives a prompt's arguments."""
    driven = driver(agent, world, provider)
    steps = {f"Task {name}.": [driven.shell(f"echo {name}"), Answer(f"Did {name}.")] for name in "ABC"}
    provider.script = by_prompt(steps | {"Wait.": [driven.shell(WAIT), Answer("Waited.")]})
    return driven.saying


def prompts(trace):
    return sorted(turn.prompt.text for turn in trace.turns)


def test_a_bare_turn_beside_a_recorded_run_comes_in(world, provider):
    saying = set_up(world, provider, "claude")
    recorded = world.spawn("claude", "--", *saying("Wait."), stdout=subprocess.DEVNULL)
    eventually(lambda: any("until [" in path.read_text() for path in world.home.glob(".claude/projects/*/*.jsonl")))
    talk.run_bare(world, "claude", saying("Task B.", resumes=True))
    (world.project / "go").touch()
    assert recorded.wait(90) == 0
    world.run("import")
    trace = only_trace()
    assert (prompts(trace), trace.totals.model_calls) == (["Task B.", "Wait."], len(provider.requests))
    assert [row["tool_calls"] for row in world.json("sessions")] == [2]


@both
def test_a_session_that_is_resumed_after_its_removal_grows_without_the_removed_part(world, provider, agent):
    saying = set_up(world, provider, agent)
    world.run(agent, "--", *saying("Task A."))
    world.run("rm", "last", "--yes")
    world.run(agent, "--", *saying("Task B.", resumes=True))
    talk.run_bare(world, agent, saying("Task C.", resumes=True))
    for _ in range(2):
        assert world.json("import")["removed"] == []
        assert (prompts(only_trace()), only_trace().totals.model_calls) == (["Task B.", "Task C."], 4)
    world.run("import", only_trace().id)
    assert (prompts(only_trace()), only_trace().totals.model_calls) == (["Task A.", "Task B.", "Task C."], 6)


@pytest.mark.parametrize("is_base_gone", [False, True])
def test_a_fork_of_a_codex_thread_has_its_bases_history(world, provider, is_base_gone):
    saying = set_up(world, provider, "codex")
    talk.run_bare(world, "codex", saying("Task A."))
    (base,) = world.home.glob(".codex/sessions/**/*.jsonl")
    talk.run_bare(world, "codex", ["exec", "--skip-git-repo-check", "fork", base.stem[-36:], "Task B."])
    if is_base_gone:
        base.unlink()
    world.run("import")
    (fork,) = [trace for trace in traces().values() if prompts(trace) == ["Task B."]]
    call, sent = fork.calls[0], provider.requests[2][2]
    if is_base_gone:
        assert "forked from is gone" in call.incomplete
    else:
        assert (call.incomplete, call.request.tools) == ("", sent.tools)
        assert [each.text for each in call.request.history] == [each.text for each in sent.history]


def test_a_parameter_that_the_log_leaves_out_is_no_cause_of_a_cache_miss(world, provider):
    saying = set_up(world, provider, "codex")
    inner = provider.script

    def uncached(request):
        answer = inner(request)
        answer.prompt_tokens = 5000
        return answer

    provider.script = uncached
    world.run("codex", "--", *saying("Task A."))
    world.run("codex", "--route", "off", "--", *saying("Task B.", resumes=True))
    assert "tool_choice" not in world.run("explain", "last").stdout
    assert "failed attempts" in only_trace().totals.unseen_calls
