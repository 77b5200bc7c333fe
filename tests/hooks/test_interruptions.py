"""A tool that the user stops has not failed, whichever agent ran it."""

import json

import pytest

from relay.model.messages import Message, ToolRequest
from relay.model.spans import INTERRUPTED
from relay.wrapper.registry import REGISTRY
from support.log_writers import Transcript, text, tool, trace_of
from support.rig import Rig, only_trace, tools_of

REFUSED = "The user doesn't want to proceed with this tool use."


@pytest.mark.parametrize(
    ("agent", "result", "is_interruption"),
    [
        ("claude-code", REFUSED, True),
        ("claude-code", "Exit code 137\n[Request interrupted by user for tool use]", True),
        ("claude-code", f"{REFUSED} To go on, the user said:\nUse make.", False),
        ("codex", "Wall time: 3.1 seconds\naborted by user", True),
        ("codex", "aborted by user after 2.0s", True),
        ("codex", "aborted the merge", False),
        ("hermes", json.dumps({"output": "a\n[Command interrupted]", "exit_code": 130}), True),
        ("hermes", "[Tool execution cancelled]", True),
        ("hermes", json.dumps({"output": "", "exit_code": 1}), False),
        ("gemini-cli", json.dumps({"error": "[Operation Cancelled] Reason: none"}), True),
        ("opencode", "Tool execution aborted", True),
    ],
)
def test_a_tool_that_the_user_stopped_is_told_from_one_that_failed(agent, result, is_interruption):
    cause = REGISTRY.adapters[agent].failure(ToolRequest("t", "shell", {}), Message("tool", (result,), failed=True))
    assert (cause == INTERRUPTED) is is_interruption


def test_a_logged_tool_that_the_user_stopped_is_no_failure(world):
    log = Transcript()
    log.user("Wait for the build")
    log.reply(tool("t"))
    log.result("t", REFUSED, is_error=True)
    log.user([text("[Request interrupted by user for tool use]")])
    trace = trace_of(world, log)
    assert (trace.failed_tool_calls, tools_of(trace)[0].error) == (0, INTERRUPTED)


def test_a_tool_that_a_hook_says_was_interrupted_is_no_failure(world):
    about = {"session_id": "s", "tool_name": "Bash", "tool_use_id": "t", "error": "Exit code 137"}
    with Rig() as rig:
        rig.hook(about | {"hook_event_name": "PostToolUseFailure", "is_interrupt": True}, "claude-code")
        rig.hook(about | {"hook_event_name": "Stop"}, "claude-code")
    assert [each.error for each in tools_of(only_trace())] == [INTERRUPTED]
