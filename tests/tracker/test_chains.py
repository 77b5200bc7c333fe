"""Requests that name the reply they continue, in place of their history."""

import json

import pytest

from relay.query.explanation import explanation_of
from relay.query.requests import Comparisons
from support.agents import METADATA_ONLY
from support.rig import Rig, claude_reply, only_trace, output_text, reader, response, user

TOOLS = [{"name": "look", "description": "Does the looking.", "input_schema": {}}]
SYSTEM = [{"type": "text", "text": text} for text in ("Version 1.", "Be brief.")]
LOOK = {"type": "tool_use", "id": "t1", "name": "look", "input": {}}
SEEN = {"type": "tool_result", "tool_use_id": "t1", "content": "A long list. " * 400}


def thread_call(rig, number, previous, content, reply="Done", usage=(10, 3000), **fields):
    thread = {"type": "continue", "previous_message_id": f"msg_{previous}"} if previous else {"type": "create"}
    body = {"model": "claude-sonnet-4-5", "messages": [user(content)], "thread": thread} | fields
    rig.call(body, claude_reply(*usage) | {"id": f"msg_{number}", "content": reply}, "messages", session="s")


def record_thread(**repeated):
    with Rig() as rig:
        thread_call(rig, 1, None, "Look.", [LOOK], usage=(10, 0, 3000), system=SYSTEM, tools=TOOLS)
        thread_call(rig, 2, 1, [SEEN], "Seen.", **repeated)
        thread_call(rig, 3, 2, "Thanks.", "Bye.", usage=(3010, 0), thinking={"type": "adaptive"}, **repeated)


def chat_lines(world):
    return [json.loads(line) for line in world.run("export", "s", "--format", "chat").stdout.splitlines()]


def texts(messages):
    return [message.text for message in messages]


@pytest.mark.parametrize("repeated", [{"system": SYSTEM, "tools": TOOLS}, {"system": SYSTEM[:1]}, {}])
def test_reports_and_exports_read_a_thread_as_the_model_saw_it(world, repeated):
    record_thread(**repeated)
    (line,) = chat_lines(world)
    roles = [message["role"] for message in line["messages"] if message["role"] != "system"]
    assert (roles, len(line["tools"])) == (["user", "assistant", "tool", "assistant", "user", "assistant"], 1)
    trace = only_trace()
    assert [texts(call.request.system) for call in trace.calls] == [["Version 1.", "Be brief."]] * 3
    assert [len(call.input.messages) for call in trace.calls] == [1, 1, 1]
    assert [
        change for change, _ in Comparisons().compare(2, *(call.request for call in trace.calls[1:])).stretches
    ] == ["same", "added"]
    with reader() as store:
        explanation = explanation_of(store, store.session(trace.id))
    assert [miss.where for miss in explanation.cache_misses] == ["thinking changed"]
    (results,) = explanation.tokens.tool_results
    assert results.tokens > 5000  # most of two requests, though it was sent once


def test_full_payloads_hold_a_threads_whole_requests(world):
    world.user_config('[[components]]\nkind = "observability"\nconfig.enable_full_payloads = true', "plugins.toml")
    record_thread()
    steps = json.loads(world.run("export", "s", "--format", "atif").stdout)["steps"]
    assert [len(step["extra"]["request"]["messages"]) for step in steps if step["source"] == "agent"] == [3, 5, 7]
    for kind in ("openinference", "gen_ai"):
        spans = world.run("export", "s", "--format", kind).stdout
        assert spans.count("Does the looking.") == 3


def test_a_branch_holds_only_its_own_history(world):
    with Rig() as rig:
        thread_call(rig, 1, None, "One.", "First.")
        thread_call(rig, 2, 1, "Two.", "Second.")
        thread_call(rig, 3, 1, "Other.", "Third.")
    assert [[message["content"] for message in line["messages"]] for line in chat_lines(world)] == [
        ["One.", "First.", "Two.", "Second."],
        ["One.", "First.", "Other.", "Third."],
    ]


def test_a_thread_whose_start_was_not_recorded_is_not_passed_off_as_whole(world):
    with Rig() as rig:
        thread_call(rig, 1, None, "One.", "First.")
        thread_call(rig, 8, 7, "Eight.")
        thread_call(rig, 9, 8, "Nine.")
    assert [len(line["messages"]) for line in chat_lines(world)] == [2]
    assert "not wholly recorded" in world.run("export", "s", "--format", "chat").stderr
    trace = only_trace()
    comparison = Comparisons().compare(2, *(call.request for call in trace.calls[1:]))
    assert [change for change, _ in comparison.stretches] == ["added"]
    assert comparison.not_compared == ["the history that the provider holds"]


def test_a_response_passes_on_its_input_but_not_its_instructions():
    first = {"instructions": "Old.", "input": [{"role": "developer", "content": "Rule."}, user("One.")]}
    second = {"instructions": "New.", "input": "Two.", "previous_response_id": "resp_a"}
    with Rig() as rig:
        rig.call(first, response([output_text("First.")]), "responses")
        rig.call(second, response([output_text("Second.")], id="resp_b"), "responses")
    request = only_trace().calls[1].request
    assert (texts(request.system), texts(request.history)) == (["New.", "Rule."], ["One.", "First.", "Two."])


def test_a_thread_is_followed_without_its_content(world):
    world.user_config(METADATA_ONLY, "plugins.toml")
    record_thread()
    assert [len(call.request.history) for call in only_trace().calls] == [1, 3, 5]
    assert "needs content" in world.run("export", "s", "--format", "chat", code=1).stderr
