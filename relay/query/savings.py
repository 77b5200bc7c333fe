"""What could have been saved over many sessions, the most dollars first."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby, starmap
from typing import NamedTuple

from relay.model import facts
from relay.query.explanation import by_cause, cache_misses, kind_of
from relay.query.reader import Reader
from relay.query.totals import OwnSpend, UsageRow
from relay.store import charges, spans
from relay.store.sessions import Filter
from relay.util.structs import Struct
from relay.util.text import described_tool

_LARGE_RESULT, _MANY_CALLS = 2000, 5  # tokens, and the calls that carried it
_EVIDENCE = 3
_ADVICE_ON_MISSES = {
    "system": "Keep what changes, such as a time, out of the system prompt.",
    "tool": "Keep the tools and their order the same for a whole session.",
    "model": "Keep to one model in a conversation.",
    "message": "Only append to the history.",
    "parameter": "Keep that parameter the same for a whole session.",
    "idle": "Ask for a longer cache lifetime, or start afresh after a pause.",
    "not requested": "Switch caching on in the client, or use relay's cache governor.",
}


class Evidence(Struct):
    session: str
    title: str
    scope: str  # empty for the whole session
    summary: str
    tokens: int
    cost_usd: float


class Saving(Struct):
    kind: str
    summary: str
    advice: str
    cost_usd: float | None
    tokens: int
    sessions: int
    evidence: list[Evidence]  # the costliest cases


class Savings(Struct):
    total: UsageRow
    sessions: int
    sessions_read: int  # all of them
    savings: list[Saving]


class _Topic(NamedTuple):
    """What the cases of one saving have in common."""

    kind: str
    summary: str
    advice: str


# A topic and a session's number, and then the scope, summary, tokens and dollars of the evidence.
_Case = tuple[_Topic, int, str, str, float, float | None]


def savings_of(reader: Reader, chosen: Filter) -> Savings:
    """Find each kind of case among the user's own calls in a period. The cases of one topic are one saving."""
    spend = OwnSpend(reader, chosen)
    cases: defaultdict[_Topic, list[Evidence]] = defaultdict(list)
    for find in (_large_results, _recurring_cache_misses, _loops, _unused_schemas):
        for topic, number, scope, summary, tokens, dollars in find(reader, chosen):
            if session := spend.sessions.get(number):  # Else it began a moment ago.
                evidence = Evidence(session.id, session.summary.title, scope, summary, round(tokens), dollars or 0)
                cases[topic].append(evidence)
    ranked = sorted(starmap(_saving, cases.items()), key=_costliest_first)
    return Savings(spend.total, spend.total.sessions, spend.total.sessions, ranked)


def _saving(topic: _Topic, cases: list[Evidence]) -> Saving:
    cases.sort(key=_costliest_first)
    dollars, tokens = sum(each.cost_usd for each in cases), sum(each.tokens for each in cases)
    return Saving(*topic, dollars or None, tokens, len({each.session for each in cases}), cases[:_EVIDENCE])


def _costliest_first(each: Saving | Evidence) -> tuple[float, int]:
    return -(each.cost_usd or 0), -each.tokens


class _Carried(Struct):
    """What it cost to send a tool's schema or result, call after call."""

    stay: spans.Stay  # its first
    calls: int = 0
    tokens: float = 0
    dollars: float = 0


def _carried(reader: Reader, chosen: Filter, kind: str) -> Iterator[tuple[int, list[_Carried]]]:
    """Yield each session's schemas or results, each with the sums of all its stays."""
    sums = reader.sums(charges.of_stretches(reader.database, chosen, kind))
    for session, stays in groupby(spans.stays(reader.database, chosen, kind), lambda each: each.stretch[0]):
        parts: dict[tuple[str, int], _Carried] = {}
        for stay in stays:
            if whole := sums.get(stay.stretch):
                part = parts.setdefault((stay.name, stay.span), _Carried(stay))
                part.calls += whole.model_calls
                part.tokens += whole.tokens * stay.share
                part.dollars += (whole.cost_usd or 0) * stay.share
        yield session, list(parts.values())


def _large_results(reader: Reader, chosen: Filter) -> Iterator[_Case]:
    advice = "Ask for less, as with head, grep or a range of lines; or compact after it."
    for session, results in _carried(reader, chosen, facts.RESULTS):
        for result in results:
            name, calls = result.stay.name, result.calls
            if calls >= _MANY_CALLS and (size := result.tokens / calls) >= _LARGE_RESULT:
                tool, span_id, _ = spans.tool_call(reader.database, session, result.stay.span)
                topic = _Topic("large results", f"Large results of {name} were carried for many calls", advice)
                summary = f"{described_tool(name, tool.subject)} gave {size:,.0f} tokens, sent in {calls:,} calls"
                yield topic, session, span_id, summary, result.tokens, result.dollars


def _recurring_cache_misses(reader: Reader, chosen: Filter) -> Iterator[_Case]:
    """Yield the causes that recur, within a session or across several."""
    by_session = cache_misses(reader, chosen, only_spent=True)
    times = Counter(kind_of(miss) for misses in by_session.values() for miss in misses)
    common = {"idle": "a pause outlasted it", "message": "an earlier message changed"}
    for session, misses in by_session.items():
        scopes = {miss.call: miss.scope for miss in misses}
        for cause in by_cause(misses):
            if times[kind_of(cause)] > 1 and (advice := _ADVICE_ON_MISSES.get(cause.cause)):
                first, number = cause.calls[0], len(cause.calls)
                title = f"The cache missed because {common.get(cause.cause, cause.where)}"
                summary = f"{number:,} {'miss' if number == 1 else 'misses'} from call {first}: {cause.where}"
                topic = _Topic("cache misses", title, advice)
                yield topic, session, scopes[first], summary, cause.tokens_lost, cause.cost_lost_usd


def _loops(reader: Reader, chosen: Filter) -> Iterator[_Case]:
    advice = "Fix what makes it repeat, and set --max-repeats or a budget."
    repeats = reader.sums(charges.of_loops(reader.database, chosen, only_spent=True))
    for session, row, span_id, _ in spans.findings(reader.database, chosen, facts.LOOP):
        if sums := repeats.get((session, row.span)):
            topic = _Topic("loops", f"{row.subject} was called in loops", advice)
            yield topic, session, span_id, row.summary, sums.tokens, sums.cost_usd


def _unused_schemas(reader: Reader, chosen: Filter) -> Iterator[_Case]:
    """Yield a case for each session and server. A tool that any of the sessions called is in use."""
    called = spans.tools_called(reader.database, chosen)
    used_servers = {server for server, _ in called}
    for session, schemas in _carried(reader, chosen, facts.SCHEMAS):
        unused: defaultdict[str | None, list[_Carried]] = defaultdict(list)
        for schema in schemas:
            if ((server := schema.stay.server), schema.stay.tool) not in called:
                unused[None if server in used_servers else server].append(schema)
        for server, alike in unused.items():
            names = [each.stay.name for each in sorted(alike, key=lambda each: -each.tokens)]
            summary = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
            tokens, dollars = sum(each.tokens for each in alike), sum(each.dollars for each in alike)
            yield _topic_of_unused(server), session, "", summary, tokens, dollars


def _topic_of_unused(server: str | None) -> _Topic:
    if not server:
        return _Topic("unused schemas", "Tools were sent and never called", "Switch these tools off, or defer them.")
    advice = "Switch the server off where it is not needed, or defer its tools."
    return _Topic("unused server", f"The MCP server {server} was never called", advice)
