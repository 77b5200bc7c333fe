"""Every call once, under the agent that made it."""

import pytest

from relay.model.spans import Compaction, Mark, Subagent, ToolCall
from support.checks import assert_coherent, converted, said, spans_of
from support.playback import SESSIONS, rows_of
from support.rig import (
    ORIGIN,
    Rig,
    announce_call,
    assistant,
    completion,
    hermes_hook,
    only_trace,
    report_call,
    result,
    traces,
    user,
)
from support.world import eventually

TOOLS = [{"type": "function", "function": {"name": "look"}}]


def claude(rig, event, **fields):
    rig.hook({"hook_event_name": event, "session_id": "s"} | fields, "claude-code")


def test_nested_hermes_subagents_under_two_delegations(world):
    world.export_everything()
    with Rig() as rig:
        rig.hermes("pre_llm_call", "root", user_message="Go")
        for parent, child in (("root", "a"), ("root", "b"), ("a", "c")):
            tool = {"tool_name": "delegate_task", "tool_call_id": f"spawn-{child}", "tool_input": {"goal": "Same goal"}}
            rig.hermes("pre_tool_call", parent, **tool)
            rig.hermes("subagent_start", parent, child_session_id=child, child_goal="Same goal")
            rig.hermes("post_tool_call", parent, result="dispatched", **tool)
        rig.hermes("subagent_stop", "a", child_session_id="c", child_status="failed")
    found = {each.agent_id: (each.parent.request.id, each.error) for each in spans_of(only_trace(), Subagent)}
    assert found == {"a": ("spawn-a", "interrupted"), "b": ("spawn-b", "interrupted"), "c": ("spawn-c", "failed")}
    assert_coherent(world.exports().trajectories[0])


def test_subagents_with_the_same_task_wait_for_the_result_that_names_them():
    with Rig() as rig:
        claude(rig, "UserPromptSubmit", prompt="Go")
        for tool in "12":
            claude(rig, "PreToolUse", tool_name="Agent", tool_use_id=tool, tool_input={"prompt": "Same"})
        for agent in "ab":
            claude(rig, "SubagentStart", agent_id=agent, agent_type="helper")
            claude(rig, "PreToolUse", agent_id=agent, tool_name="Bash", tool_use_id=f"bash-{agent}")
            claude(rig, "SubagentStop", agent_id=agent, agent_type="helper")
        for tool, agent in ("1b", "2a"):
            claude(rig, "PostToolUse", tool_name="Agent", tool_use_id=tool, tool_response={"agentId": agent})
    found = {each.parent.request.id: each.children[0].request.id for each in spans_of(only_trace(), Subagent)}
    assert found == {"1": "bash-b", "2": "bash-a"}


@pytest.mark.parametrize(
    "name", ["claude-subagents", "claude-background", "claude-parallel", "codex-nested", "codex-cut"]
)
def test_hooks_alone_tell_what_they_can_of_claude_and_codex(world, name):
    world.export_everything()
    with Rig() as rig:
        rig.play(rows_of(name), "hooks")
    truth, trace, (trajectory,) = SESSIONS[name], only_trace(), world.exports().trajectories
    assert (said(trajectory, "user"), said(trajectory, "agent")[-1:]) == (truth["user_prompts"], truth["answers"])
    assert [each.parent.name.endswith(("Agent", "spawn_agent")) for each in spans_of(trace, Subagent)] == [
        True
    ] * truth["subagents"]
    assert trace.totals.prompt_tokens == (truth["prompt_tokens"] if "codex" in name else None)
    assert converted(world.exports().atof_files[0])["steps"]


def test_in_code_mode_the_commands_stand_beneath_exec_with_their_own_outcomes():
    with Rig() as rig:
        rig.play(rows_of("codex-parallel"), "both")
    outer, *inner = spans_of(only_trace(), ToolCall)
    assert (outer.name, outer.error, {each.parent for each in inner}) == ("exec", "", {outer})
    assert {each.request.arguments["command"]: each.error for each in inner} == {
        "cat missing.txt": "exit code 1",
        "cat todo.txt": "",
        "cat notes.txt": "",
    }


@pytest.mark.parametrize(
    ("name", "labels", "compactions"),
    [
        ("hermes-compression-rotate", ["compaction", "title", "review"], 1),
        ("claude-compact", ["compaction"], 1),
        ("claude-interactive", ["title", "title"], 0),
        ("codex-interactive", ["title", "title"], 0),
    ],
)
def test_side_calls_are_labelled(name, labels, compactions):
    with Rig() as rig:
        rig.play(rows_of(name), "both")
    found = traces().values()
    assert [call.side for trace in found for call in trace.calls if call.side] == labels
    assert sum(len(spans_of(trace, Compaction)) for trace in found) == compactions


def test_ctrl_c_in_a_tool_and_an_unknown_event():
    with Rig() as rig:
        rig.hermes("pre_llm_call", user_message="Sleep")
        rig.hermes("pre_tool_call", tool_name="terminal", tool_call_id="c")
        rig.hermes("on_stream_stall", seconds=3)
        rig.hermes("on_session_end", interrupted=True, completed=True)
    trace = only_trace()
    assert (spans_of(trace, ToolCall)[0].error, trace.turns[0].error) == ("interrupted", "interrupted")
    assert [(mark.name, mark.data["seconds"]) for mark in spans_of(trace, Mark)] == [("on_stream_stall", 3)]


def test_a_turn_end_writes_a_snapshot_and_closes_nothing(world):
    world.export_everything()
    with Rig() as rig:
        for event in ("on_session_end", "on_session_reset", "on_session_finalize"):
            rig.hermes(event, "unknown")
        rig.hermes("on_session_start")
        rig.hermes("pre_llm_call", user_message="Hi")
        rig.hermes("post_llm_call", assistant_response="Hello")
        rig.hermes("on_session_end")
        (trajectory,) = eventually(lambda: world.exports().trajectories)
        assert (said(trajectory, "user"), said(trajectory, "agent")) == (["Hi"], ["Hello"])
        eventually(lambda: len(world.atof_lines()) == 3)
        assert [(line["name"], line["scope_category"]) for line in world.atof_lines()] == [
            ("hermes", "start"),
            ("turn 1", "start"),
            ("turn 1", "end"),
        ]
        rig.hermes("on_session_reset")
        eventually(lambda: world.atof_lines()[3]["scope_category"] == "end")
    assert only_trace().calls == []


@pytest.mark.parametrize("routed", [True, False])
def test_a_summary_only_hook_is_marked_and_the_wires_copy_preferred(routed):
    with Rig() as rig:
        announce_call(rig, "s", None, tool_count=1, base_url=ORIGIN if routed else "https://provider.example")
        if routed:
            rig.call({"model": "gpt-4o", "messages": [user("Hi")], "tools": TOOLS}, "Hello")
        report_call(rig, "s", None)
    (call,) = only_trace().calls
    assert (call.reply.usage.prompt, call.reply.message.text, "incomplete" in call.metadata) == (
        10,
        "Hello" * routed,
        not routed,
    )


@pytest.mark.parametrize("mode", ["bedrock_converse", "not_invented_yet"])
def test_an_unknown_api_is_recorded_from_the_hooks_own_fields(mode):
    whole = "NormalizedResponse(content='Hello', tool_calls=None, reasoning='It\\'s a greeting.', usage=Usage(n=1))"
    with Rig() as rig:
        announce_call(
            rig,
            "s",
            [{"role": "user", "content": [{"toolResult": 1}]}],
            api_mode=mode,
            base_url="",
            conversation_history=[user("Hi")],
        )
        report_call(rig, "s", {"content": "Hel...[truncated 2 chars]"}, api_mode=mode, assistant_message=whole)
    (call,) = only_trace().calls
    assert (call.request.api, call.request.history[0].text, call.reply.message.text, call.reasoning) == (
        mode,
        "Hi",
        "Hello",
        "It's a greeting.",
    )


def test_a_reply_that_no_hook_reports_is_taken_from_the_next_request(world):
    world.export_everything()
    with Rig() as rig:
        rig.play(rows_of("hermes-length-cutoff"), "hooks")
    cut, _ = only_trace().calls
    assert (cut.reply.message.text, cut.error, cut.reply.usage.prompt, "incomplete" in cut.metadata) == (
        "First half,",
        "",
        None,
        True,
    )
    assert said(world.exports().trajectories[0], "user") == ["Write until cut off."]


def test_the_plugin_and_shell_hooks_together_record_nothing_twice():
    with Rig() as rig:
        for _ in range(2):
            for source in ("plugin", "command"):
                rig.hook(
                    hermes_hook("pre_llm_call", user_message="Again"), headers={"x-nemo-relay-hook-source": source}
                )
    assert len(only_trace().turns) == 2


def test_providers_that_reuse_tool_ids_get_a_tool_call_each_time():
    history = [user("Go")]
    with Rig() as rig:
        for number in range(3):
            rig.call(history, completion(assistant(None, "call_0")), session="s")
            history = [*history, assistant(None, "call_0"), result("call_0", f"result {number}")]
        rig.call(history, "Done", session="s")
    assert [tool.result.text for tool in spans_of(only_trace(), ToolCall)] == ["result 0", "result 1", "result 2"]
