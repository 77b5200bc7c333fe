"""The tracker alone: observations in, events out."""

from hypothesis import given
from hypothesis import strategies as st

from relay.model import observations as seen
from relay.model.captures import Attribution
from relay.model.decisions import STOP, Decision
from relay.model.messages import Message, ToolRequest
from relay.model.money import Pricing
from relay.model.spans import Mark, Subagent
from relay.model.trace import Cursor
from relay.spec.adapter import Adapter, Adapters, Spawn
from relay.tracker.tracker import Tracker
from support.checks import spans_of
from support.observed import asking, from_hook, from_wire, saying


class Plain(Adapter):
    name = "agent"

    def spawn(self, tool):
        return Spawn((tool.id,)) if tool.id.startswith("spawn") else None


def placed(decoded, **attribution):
    decoded.capture.attribution = Attribution("s", "agent", **attribution)
    return decoded


def hook(*observations, **attribution):
    return placed(from_hook(*observations), **attribution)


def wire(observation, **attribution):
    return placed(from_wire(observation), **attribution)


def call(request, reply, **attribution):
    return wire(seen.CallBegan("x", request), **attribution), wire(seen.CallEnded("x", reply), **attribution)


def tracked(*captures):
    tracker = Tracker("s", Adapters([], Plain()), lambda _: Pricing())
    for position, decoded in enumerate(captures):
        decoded.capture.position = position
        tracker.feed(decoded)
    return tracker


def story(*captures):
    """Each event as "+name" or "-name", and an end's error after a colon."""
    events = tracked(*captures).trace.events
    ends = lambda span: f"-{span.name}: {span.error}" if span.error else f"-{span.name}"  # noqa: E731
    return [ends(event.span) if event.is_end else f"+{event.span.name}" for event in events[1:]]


def test_traffic_alone_gives_a_turn_that_ends_with_a_reply_that_asks_for_no_tool():
    asked, answered = saying("", "a"), Message("tool", ("found",), tool_id="a")
    captures = *call(asking("Go"), asked), *call(asking("Go", asked.message, answered), saying("Done"))
    assert story(*captures) == ["+turn 1", "+model", "-model", "+look", "-look", "+model", "-model", "-turn 1"]


def test_a_paused_reply_leaves_its_turn_open():
    assert story(*call(asking("Go"), saying("Wait", is_paused=True))) == ["+turn 1", "+model", "-model"]


def test_a_call_that_both_hooks_and_the_wire_tell_of_is_one_call_with_the_wires_reply():
    (only,) = tracked(
        hook(seen.CallAnnounced("k", asking("Go"), routed=True)),
        *call(asking("Go"), saying("From the wire"), joins="k"),
        hook(seen.CallReported("k", saying("From the hook"))),
    ).trace.calls
    assert (only.seen_by, only.reply.message.text) == (("hook", "wire"), "From the wire")


def test_an_announced_call_that_never_came_is_a_mark():
    announced = hook(seen.TurnStarted("Go"), seen.CallAnnounced("k", asking("Go"), routed=True))
    assert story(announced, hook(seen.TurnEnded())) == ["+turn 1", "+announced call not seen", "-turn 1"]


def test_a_tools_hook_that_outruns_the_reply_waits_for_it():
    began, ended = call(asking("Go"), saying("", "a"))
    early = hook(seen.ToolEnded(ToolRequest("a", "look", {}), "found"))
    assert story(hook(seen.TurnStarted("Go")), began, early, ended) == ["+turn 1", "+model", "-model", "+look", "-look"]


def test_a_subagent_goes_beneath_the_call_that_its_hint_names():
    trace = tracked(
        *call(asking("Go"), saying("", "spawn-a", "spawn-b")), hook(seen.SubagentSeen("child", hints=("spawn-b",)))
    ).trace
    (child,) = spans_of(trace, Subagent)
    assert (child.parent.request.id, child.found_by) == ("spawn-b", "content")


def test_stopping_ends_everything_and_says_why():
    captures = (
        hook(seen.TurnStarted("Go")),
        wire(seen.CallBegan("x", asking("Go"))),
        hook(seen.RecordingStopped("full")),
    )
    assert story(*captures)[2:] == ["-model: recording stopped: full", "-turn 1: recording stopped: full", "-agent"]


NAMES = st.sampled_from("ab")
TOOLS = st.builds(ToolRequest, st.sampled_from(["a", "b", "spawn", ""]), st.just("look"), st.just({}))
REQUESTS = st.lists(NAMES, max_size=2).map(lambda texts: asking(*texts))
REPLIES = st.sampled_from([saying("Done"), saying("", "a"), saying("", "spawn", "b"), saying(error="no")])
OBSERVATIONS = st.one_of(
    st.sampled_from([seen.SessionStarted(), seen.SessionEnded(), seen.TurnEnded(), seen.CompactionEnded()]),
    st.builds(seen.TurnStarted, NAMES),
    st.builds(seen.CallAnnounced, NAMES, REQUESTS, st.booleans()),
    st.builds(seen.CallReported, NAMES, REPLIES),
    st.builds(seen.ToolStarted, TOOLS),
    st.builds(seen.ToolEnded, TOOLS, NAMES, provisional=st.booleans()),
    st.builds(seen.SubagentSeen, NAMES),
    st.builds(seen.SubagentEnded, NAMES),
)
SPEAKERS = st.sampled_from(["", "", "a", "b"])
CAPTURES = st.lists(st.builds(lambda each, who: hook(each, subagent=who), OBSERVATIONS, SPEAKERS), max_size=20)


@given(CAPTURES)
def test_after_any_observations_each_scope_starts_once_after_its_parent_and_ends_once(captures):
    tracker = tracked(*captures, hook(seen.RecordingStopped("shutdown")))
    started, ended = [], []
    for event in tracker.trace.events:
        assert event.span.id in started if event.is_end else not event.span.parent or event.span.parent.id in started
        if not event.is_end:
            started.append(event.span.id)
        if event.is_end or isinstance(event.span, Mark):
            ended.append(event.span.id)
    assert sorted(set(started)) == sorted(started) == sorted(ended)


@given(CAPTURES, st.data())
def test_no_id_depends_on_what_else_was_emitted(captures, data):
    plain = [event.key for event in tracked(*captures).trace.events]
    for decoded in captures:
        if not decoded.attribution.subagent and data.draw(st.booleans()):
            decoded.observations.insert(0, seen.Noted("more", {}))
    assert [event.key for event in tracked(*captures).trace.events if event.span.name != "more"] == plain


@given(CAPTURES, st.data())
def test_a_cursor_finds_its_place_again_at_any_event(captures, data):
    trace = tracked(*captures).trace
    trace.captures = len(captures)
    delivered = data.draw(st.integers(0, len(trace.events)))
    assert Cursor.after(trace, delivered).delivered_of(trace) == delivered


def test_a_side_turn_does_not_lift_a_stop():
    stop = seen.Decided(Decision(STOP, "policy.max_repeats", "It loops."))
    title = placed(from_hook(seen.TurnStarted("Name it", side="title"), turn="title"))
    captures = (hook(seen.TurnStarted("Go")), hook(stop), title, hook(seen.TurnAnswered("Stopped")))
    (turn,) = tracked(*captures, hook(seen.TurnEnded())).trace.turns
    assert (turn.error, turn.answer) == ("stopped by relay", "")


def test_a_turn_that_ends_at_a_stopped_compaction_was_stopped():
    stop = hook(seen.Decided(Decision(STOP, "policy.run.max_cost", "It is spent.")), side=seen.COMPACTION)
    work = call(asking("Go"), saying("", "t1"))
    (turn,) = tracked(hook(seen.TurnStarted("Go")), *work, stop, hook(seen.SessionEnded("other"))).trace.turns
    assert turn.error == "stopped by relay"
