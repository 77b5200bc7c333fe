"""What could have been saved over many sessions, the most dollars first."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from relay.model import facts
from relay.model.money import Sums
from relay.prices.pricing import Prices
from relay.query import listing
from relay.query.explanation import CacheMiss, by_cause, cache_miss, kind_of
from relay.query.reader import Reader
from relay.store import charges, sessions, spans
from relay.store.sessions import Filter
from relay.util.text import described_tool

_LARGE_RESULT, _MANY_CALLS = 2000, 5  # tokens, and the calls that carried it
_EVIDENCE = 3
_SERVER, _SCHEMA, _RESULT, _MISS, _LOOP = "unused server", "unused schemas", "large results", "cache misses", "loops"
_ADVICE = {
    _SERVER: "Switch the server off where it is not needed, or defer its tools.",
    _SCHEMA: "Switch these tools off, or defer them.",
    _RESULT: "Ask for less, as with head, grep or a range of lines; or compact after it.",
    _LOOP: "Fix what makes it repeat, and set --max-repeats or a budget.",
}
_ADVICE_ON_MISSES = {
    "system": "Keep what changes, such as a time, out of the system prompt.",
    "tool": "Keep the tools and their order the same for a whole session.",
    "model": "Keep to one model in a conversation.",
    "message": "Only append to the history.",
    "parameter": "Keep that parameter the same for a whole session.",
    "idle": "Ask for a longer cache lifetime, or start afresh after a pause.",
    "not requested": "Switch caching on in the client, or use relay's cache governor.",
}


@dataclass
class Evidence:
    session: str
    title: str
    scope: str  # empty for the whole session
    summary: str
    tokens: int
    cost_usd: float


@dataclass
class Saving:
    kind: str
    summary: str
    advice: str
    cost_usd: float | None = None
    tokens: int = 0
    sessions: int = 0
    evidence: list[Evidence] = field(default_factory=list)  # the costliest cases


@dataclass
class Savings:
    total: listing.UsageRow
    sessions: int
    sessions_read: int  # all of them
    savings: list[Saving]


@dataclass
class _Case:
    kind: str
    subject: str  # cases of one kind and subject are one saving
    summary: str
    advice: str
    evidence: Evidence
    is_recurring: bool = True


@dataclass(slots=True)
class _Carried:
    """What it cost to send a tool's schema or result, call after call."""

    stay: spans.Stay  # its first
    calls: int = 0
    tokens: float = 0
    dollars: float = 0


def savings_of(reader: Reader, chosen: Filter) -> Savings:
    total = listing.usage_rows(reader.database, reader.prices, "agent", chosen)[1]
    cases = _Cases(reader, chosen)
    found = [*cases.large_results(), *cases.cache_misses(), *cases.loops(), *cases.unused_schemas()]
    ranked = sorted(_merged(found), key=lambda each: (-(each.cost_usd or 0), -each.tokens))
    return Savings(total, total.sessions, total.sessions, ranked)


class _Cases:
    """Finds each kind of case among the user's own calls in a period."""

    def __init__(self, reader: Reader, chosen: Filter) -> None:
        self._database = reader.database
        self._prices = reader.prices
        self._chosen = chosen
        self._sessions = {each.number: each for each in sessions.newest_first(reader.database, chosen)}

    def _prices_of(self, session: int) -> Prices:
        return self._prices.in_folder(self._sessions[session].summary.folder)

    def _evidence(self, session: int, span_id: str, summary: str, tokens: float, dollars: float | None) -> Evidence:
        stored = self._sessions[session]
        return Evidence(stored.id, stored.summary.title, span_id, summary, round(tokens), dollars or 0)

    def _carried(self, kind: str) -> Iterator[tuple[int, list[_Carried]]]:
        """Yield each session's schemas or results, each with the sums of all its stays."""
        sums: defaultdict[spans.Stretch, Sums] = defaultdict(Sums)
        for stretch, charge in charges.of_stretches(self._database, self._chosen, kind):
            if stretch[0] in self._sessions:  # Else it began a moment ago.
                sums[stretch].add_charge(self._prices_of(stretch[0]).overlaid(charge))
        for session, stays in groupby(spans.stays(self._database, self._chosen, kind), lambda each: each.stretch[0]):
            parts: dict[tuple[str, int], _Carried] = {}
            for stay in stays:
                if whole := sums.get(stay.stretch):
                    part = parts.setdefault((stay.name, stay.span), _Carried(stay))
                    part.calls += whole.model_calls
                    part.tokens += whole.tokens * stay.share
                    part.dollars += (whole.cost_usd or 0) * stay.share
            yield session, list(parts.values())

    def large_results(self) -> Iterator[_Case]:
        for session, results in self._carried(facts.RESULTS):
            for result in results:
                name, calls = result.stay.name, result.calls
                if calls >= _MANY_CALLS and (size := result.tokens / calls) >= _LARGE_RESULT:
                    tool, span_id, _ = spans.tool_call(self._database, session, result.stay.span)
                    summary = f"{described_tool(name, tool.subject)} gave {size:,.0f} tokens, sent in {calls:,} calls"
                    evidence = self._evidence(session, span_id, summary, result.tokens, result.dollars)
                    title = f"Large results of {name} were carried for many calls"
                    yield _Case(_RESULT, name, title, _ADVICE[_RESULT], evidence)

    def cache_misses(self) -> Iterator[_Case]:
        by_session: defaultdict[int, dict[int, CacheMiss]] = defaultdict(dict)
        for stored in charges.of_cache_misses(self._database, self._chosen, only_spent=True):
            if stored.session in self._sessions:
                miss = cache_miss(stored, self._prices_of(stored.session))
                by_session[stored.session][miss.call] = miss
        for session, misses in by_session.items():
            for cause in by_cause(list(misses.values())):
                if advice := _ADVICE_ON_MISSES.get(cause.cause):
                    first, number = misses[cause.calls[0]], len(cause.calls)
                    summary = f"{number:,} {'miss' if number == 1 else 'misses'} from call {first.call}: {cause.where}"
                    evidence = self._evidence(session, first.scope, summary, cause.tokens_lost, cause.cost_lost_usd)
                    common = {"idle": "a pause outlasted it", "message": "an earlier message changed"}
                    title = f"The cache missed because {common.get(cause.cause, cause.where)}"
                    yield _Case(_MISS, kind_of(cause), title, advice, evidence, is_recurring=number > 1)

    def loops(self) -> Iterator[_Case]:
        repeats: defaultdict[tuple[int, int], Sums] = defaultdict(Sums)
        for session, loop, charge in charges.of_loops(self._database, self._chosen, only_spent=True):
            if session in self._sessions:
                repeats[session, loop].add_charge(self._prices_of(session).overlaid(charge))
        for session, row, span_id, _ in spans.findings(self._database, self._chosen, facts.LOOP):
            if sums := repeats.get((session, row.span)):
                evidence = self._evidence(session, span_id, row.summary, sums.tokens, sums.cost_usd)
                yield _Case(_LOOP, row.subject, f"{row.subject} was called in loops", _ADVICE[_LOOP], evidence)

    def unused_schemas(self) -> Iterator[_Case]:
        """Yield a case for each session and server. A tool that any of the sessions called is in use."""
        called = spans.tools_called(self._database, self._chosen)
        used_servers = {server for server, _ in called}
        for session, schemas in self._carried(facts.SCHEMAS):
            unused: defaultdict[str | None, list[_Carried]] = defaultdict(list)
            for schema in schemas:
                if ((server := schema.stay.server), schema.stay.tool) not in called:
                    unused[None if server in used_servers else server].append(schema)
            for server, alike in unused.items():
                kind = _SERVER if server else _SCHEMA
                title = f"The MCP server {server} was never called" if server else "Tools were sent and never called"
                yield _Case(kind, server or "", title, _ADVICE[kind], self._together(session, alike))

    def _together(self, session: int, schemas: list[_Carried]) -> Evidence:
        names = [each.stay.name for each in sorted(schemas, key=lambda each: -each.tokens)]
        summary = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        tokens, dollars = sum(each.tokens for each in schemas), sum(each.dollars for each in schemas)
        return self._evidence(session, "", summary, tokens, dollars)


def _merged(cases: list[_Case]) -> Iterator[Saving]:
    alike: defaultdict[tuple[str, str], list[_Case]] = defaultdict(list)
    for case in cases:
        alike[case.kind, case.subject].append(case)
    for first, *others in alike.values():
        if first.is_recurring or others:
            evidence = sorted((each.evidence for each in (first, *others)), key=lambda e: (-e.cost_usd, -e.tokens))
            saving = Saving(first.kind, first.summary, first.advice, evidence=evidence[:_EVIDENCE])
            saving.cost_usd = sum(each.cost_usd for each in evidence) or None
            saving.tokens = sum(each.tokens for each in evidence)
            saving.sessions = len({each.session for each in evidence})
            yield saving
