"""The rules that every reader of logs shares."""

import pytest

from relay.hooks.common.conversation import CUT_HISTORY, ConversationRows
from relay.model.entries import Call, Prompt, ToolResult
from support.logs import HERMES, imported, lay_out
from support.rig import traces


class Collector(ConversationRows):
    def read(self, row):
        return self.take()


def call(first_output_at=None):
    return Call(at=9, key="call", started=1, first_output_at=first_output_at, api="chat", request={})


@pytest.mark.parametrize(("first_output_at", "order"), [(2, ["call", "result"]), (None, ["result", "call"])])
def test_a_result_waits_only_for_a_call_whose_reply_has_begun(first_output_at, order):
    rows = Collector("child")
    rows.open_call = call(first_output_at)
    rows.add_after_call(ToolResult(at=3, key="result", tool_id="t"))
    rows.finish_call()
    assert [(entry.key, entry.subagent) for entry in rows.take()] == [(key, "child") for key in order]
    assert rows.take() == []


def test_a_side_conversation_gives_only_its_calls():
    rows = Collector("child", side="review")
    rows.add(Prompt(at=1, key="prompt"))
    rows.add(call())
    assert [(entry.key, entry.subagent, entry.side) for entry in rows.take()] == [("call", "", "review")]


def test_copied_entries_are_dropped():
    rows = Collector()
    rows.own_since = 5
    for at in (4, 5):
        rows.add(Prompt(at=at, key=str(at)))
    assert [entry.key for entry in rows.take()] == ["5"]


@pytest.mark.parametrize("release", ["claude-2.1.100", "codex-0.177.3", HERMES])
def test_a_history_too_long_to_have_been_sent_is_cut_and_says_so(world, monkeypatch, release):
    monkeypatch.setattr("relay.hooks.common.conversation.LONGEST_HISTORY", 6)
    lay_out(world.home, release)
    imported()
    requests = [each.request for trace in traces().values() for each in trace.calls]
    assert CUT_HISTORY in {request.incomplete for request in requests}
    assert max(len(request.history) for request in requests) <= 8  # a message may hold several tools' results
