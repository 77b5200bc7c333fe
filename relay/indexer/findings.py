"""Finds what went wrong in a session, and what stands out, one case at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from relay.model import decisions, facts
from relay.model.facts import FindingRow, RepeatRow, Row
from relay.model.messages import Message
from relay.model.spans import DecisionMark, ModelCall, Span, ToolCall
from relay.store import facts as stored
from relay.store.database import Database
from relay.store.facts import Outcome
from relay.store.spans import tool_call
from relay.util.jsonio import as_text
from relay.util.text import brief, described_tool

_SMALLEST_JUMP, _SMALLEST_JUMP_SHARE = 5000, 0.2
_SLOW_SECONDS = 10
_FEWEST_ROUNDS = 3
_LONGEST_ROUND = 4
_SOURCES = {"system": "the system prompt", "user": "the prompt", "assistant": "a reply", "tool": "a tool's result"}


class KnownTool(NamedTuple):
    """What is remembered of a tool call, for the requests that hold its result."""

    span: int
    name: str
    described: str


def findings_in(span: Span) -> Iterator[FindingRow]:
    """Yield those that one span shows by itself."""
    match span:
        case DecisionMark() if span.data.get("action") == decisions.STOP:
            if span.data.get("rule") != decisions.REPLAY_SIDE_CALL:
                yield _finding(span, facts.STOP, "", f"{span.name.capitalize()}: {span.reason}")
        case ToolCall():
            described = described_tool(span.name, span.subject)
            if span.has_failed:
                yield _finding(span, facts.FAILED_TOOL, described, brief(span.error, 160))
            if not (span.is_run_untimed or span.children):  # A step that holds others is as slow as they are.
                yield from _if_slow(span, described, span.waited)
        case ModelCall():
            if span.error:
                cause = str(span.reply.status) if span.is_refused else brief(span.error)
                yield _finding(span, facts.FAILED_CALL, cause, brief(span.error, 120))
            yield from _if_slow(span, f"Call {span.number} to {span.model}", 0)


def _finding(span: Span, kind: str, subject: str, summary: str) -> FindingRow:
    return FindingRow(span.index, kind, subject, summary, span.started, span.index)


def _if_slow(span: Span, name: str, waited: int) -> Iterator[FindingRow]:
    if span.ended and (seconds := (span.ended - span.started - waited) / 1e6) >= _SLOW_SECONDS:
        took = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
        yield _finding(span, facts.SLOW_STEP, "", f"{name} took {took}")._replace(seconds=seconds)


def context_jump(before: ModelCall, call: ModelCall, tools: Mapping[str, KnownTool]) -> FindingRow | None:
    earlier, later = before.reply.own_usage.prompt or 0, call.reply.own_usage.prompt or 0
    if not earlier or (growth := later - earlier) < max(_SMALLEST_JUMP, _SMALLEST_JUMP_SHARE * earlier):
        return None
    causes = [(each.weight, *_source_of(each, call, tools)) for each in (*call.input.system, *call.input.messages)]
    causes.append((sum(each.size for each in call.input.tools or ()), "new tool schemas", call.index))
    weight, cause, blamed = max(causes, key=lambda each: each[0])
    row = _finding(call, facts.CONTEXT_JUMP, "", f"The context grew from {earlier:,} to {later:,} tokens")
    if weight < growth:  # Nothing is blamed that has fewer bytes than the growth has tokens.
        return row._replace(tokens=growth)
    return row._replace(tokens=growth, summary=f"{row.summary}, most of all by {cause}", shown_span=blamed)


def _source_of(message: Message, call: ModelCall, tools: Mapping[str, KnownTool]) -> tuple[str, int]:
    if tool := tools.get(message.tool_id) if message.role == "tool" else None:
        return f"the result of {tool.described}", tool.span
    return "text from the harness" if message.injected else _SOURCES[message.role], call.index


def update_loops(database: Database, session: int, conversation: str, changed: int) -> None:
    """Find a conversation's loops again, now that its stored tool calls have changed from the span `changed` on."""
    tools, first = _latest_tools(stored.tool_outcomes(database, session, conversation), changed)
    rows: list[Row] = []
    for length, steps in _loops(tools):
        spans = [each.span for each in steps]
        rows.append(_loop(database, session, spans[:length], len(spans)))
        asking_again = {each.asked_by for each in steps} - {each.asked_by for each in steps[:length]}
        rows += (RepeatRow(span, spans[0], conversation) for span in (*spans, *asking_again) if span is not None)
    stored.clear_loops(database, session, conversation, first)
    stored.save(database, session, rows)


def _latest_tools(newest_first: Iterable[Outcome], changed: int) -> tuple[list[Outcome], int]:
    """Return the tool calls since a point that no loop crosses, in order, and the span at that point.

    Going no further back keeps the work of an update the same however long the session is.
    """
    tools: list[Outcome] = []
    for tool in newest_first:
        tools.append(tool)
        later, earlier = tools[-2 * _LONGEST_ROUND : -_LONGEST_ROUND], tools[-_LONGEST_ROUND:]
        is_unchanged = len(later) == _LONGEST_ROUND and later[0].span < changed
        if is_unchanged and {each.outcome for each in later}.isdisjoint(each.outcome for each in earlier):
            del tools[-_LONGEST_ROUND:]
            return tools[::-1], tools[-1].span
    return tools[::-1], 0


def _loops(tools: list[Outcome]) -> Iterator[tuple[int, list[Outcome]]]:
    """Yield each stretch in which the same few tool calls gave the same results, with the length of one round."""
    outcomes: list[object] = [each.outcome for each in tools]
    for length in range(1, _LONGEST_ROUND + 1):
        for places in _repeating(outcomes, length):
            if len(places) >= _FEWEST_ROUNDS * length:
                yield length, tools[places.start : places.stop]
                for place in places:
                    outcomes[place] = object()  # It equals nothing, so it is in no second loop.


def _repeating(items: Sequence[object], length: int) -> Iterator[range]:
    """Yield the stretches in which each item equals the one `length` places before it."""
    for is_repeat, run in groupby(range(length, len(items)), lambda place: items[place] == items[place - length]):
        if is_repeat:
            places = list(run)
            yield range(places[0] - length, places[-1] + 1)


def _loop(database: Database, session: int, first_round: list[int], steps: int) -> FindingRow:
    tools, _, starts = zip(*(tool_call(database, session, span) for span in first_round), strict=True)
    rounds = steps // len(tools)
    summary = (
        f"{', then '.join(described_tool(each.name, each.subject) for each in tools)} ran {rounds:,} times in a row"
    )
    details = {"steps": steps, "error": next((brief(each.error) for each in tools if each.error), "")}
    first = tools[0]
    return FindingRow(
        first.span, facts.LOOP, first.name, summary, starts[0], first.span, rounds, details=as_text(details)
    )
