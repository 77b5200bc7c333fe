"""Attribution alone: decoded captures in, attributions out."""

import pytest

from relay.model import observations as seen
from relay.tracker.attribution.attributor import Attributor
from relay.tracker.attribution.session_keys import SessionKeys
from support.observed import asking, from_hook, from_wire, saying


def attributor(stored_keys=None):
    keys = {} if stored_keys is None else stored_keys
    return Attributor(SessionKeys(keys.get, lambda key, *owner: keys.update({key: owner})), lambda _: None)


def owners(released):
    return [(each.attribution.session, each.attribution.found_by) for each in released]


def exchange(placing, name, request, reply, **origin):
    began = placing.place(from_wire(seen.CallBegan(name, request), **origin))
    return began + placing.place(from_wire(seen.CallEnded(name, reply)))


def announce(placing, session, request):
    placing.place(from_hook(seen.CallAnnounced("1", request, routed=True), session=session))


def test_a_named_session_beats_the_history():
    placing = attributor()
    exchange(placing, "first", asking("Hi"), saying("Hello"))
    going_on = asking("Hi", saying("Hello").message, "More")
    assert owners(exchange(placing, "x", going_on, saying("Yes"), session="s")) == [("s", "session_id")] * 2
    assert owners(exchange(placing, "y", going_on, saying("Yes"))) == [("first", "history")] * 2


def test_keys_lead_another_process_to_the_session():
    stored = {}
    exchange(attributor(stored), "first", asking("Hi"), saying("Hello"))
    going_on = asking("Hi", saying("Hello").message, "More")
    assert owners(exchange(attributor(stored), "x", going_on, saying("Yes")))[0] == ("first", "history")
    assert owners(exchange(attributor(), "x", going_on, saying("Yes")))[0] == ("x", "none")


@pytest.mark.parametrize(
    ("can_be_continued", "owner"), [(True, ("first", "previous_response_id")), (False, ("x", "none"))]
)
def test_a_replys_id_leads_back_only_where_the_api_keeps_replies(can_be_continued, owner):
    placing = attributor()
    exchange(placing, "first", asking("Hi"), saying("Hello", id="r", can_be_continued=can_be_continued))
    assert owners(exchange(placing, "x", asking("More", previous_response="r"), saying("Yes")))[0] == owner


def test_a_request_joins_the_hook_that_announced_its_history():
    placing = attributor()
    announce(placing, "a", asking("One"))
    announce(placing, "b", asking("Two"))
    (began,) = placing.place(from_wire(seen.CallBegan("x", asking("Two"))))
    assert (began.attribution.session, began.attribution.found_by, began.attribution.joins) == ("b", "content", "1")


def held_between_two_sessions():
    placing = attributor()
    for session in "ab":
        announce(placing, session, asking("Same"))
    for name in "xy":
        assert exchange(placing, name, asking("Same"), saying(f"For {name}")) == []
    return placing


def test_identical_requests_are_held_until_a_hook_reports_the_reply():
    placing = held_between_two_sessions()
    *call, _ = placing.place(from_hook(seen.CallReported("1", saying("For y")), session="a"))
    assert (owners(call), call[0].capture.exchange) == ([("a", "content")] * 2, "y")
    assert {capture.exchange for capture in placing.held} == {"x"}


def test_a_held_call_is_placed_by_order_once_its_hook_is_overdue():
    placing = held_between_two_sessions()
    ended_at = placing.held[-1].at
    assert placing.release_overdue(ended_at + 9_000_000) == []
    assert owners(placing.release_overdue(ended_at + 11_000_000)) == [("a", "order")] * 2 + [("b", "order")] * 2


def test_a_side_call_goes_to_the_session_that_it_quotes():
    placing = attributor()
    for session in "ab":
        placing.place(from_hook(seen.TurnStarted(f"Prompt of {session}"), session=session))
    began, _ = exchange(placing, "x", asking("Name it"), saying("A title"), side="title", quotes="Prompt of a")
    assert (began.attribution.session, began.attribution.side) == ("a", "title")
