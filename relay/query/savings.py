"""What could have been saved over many sessions, the most dollars first."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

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

    def _evidence(self, session: int, span_id: str, summary: str, tokens: int, dollars: float | None) -> Evidence:
        stored = self._sessions[session]
        return Evidence(stored.id, stored.summary.title, span_id, summary, tokens, dollars or 0)

    def _carried(self, kind: str) -> Iterator[tuple[charges.Carried, Sums]]:
        """Yield each schema or result of a session once, with the sums of all its stays."""
        sums: defaultdict[object, Sums] = defaultdict(Sums)
        calls, parts = Counter[object](), {}
        for each in charges.of_context(self._database, self._chosen, kind):
            if each.session in self._sessions:  # Else it began a moment ago.
                parts[key := (each.session, each.name, each.span)] = each
                calls[key] += each.calls
                sums[key].add_charge(self._prices_of(each.session).overlaid(each.charge))
        return ((part._replace(calls=calls[key]), sums[key]) for key, part in parts.items())

    def large_results(self) -> Iterator[_Case]:
        for result, sums in self._carried(facts.RESULTS):
            if result.calls >= _MANY_CALLS and (size := sums.tokens / result.calls) >= _LARGE_RESULT:
                span_id, subject = spans.tool_call(self._database, result.session, result.span or 0)
                summary = (
                    f"{described_tool(result.name, subject)} gave {size:,.0f} tokens, sent in {result.calls:,} calls"
                )
                evidence = self._evidence(result.session, span_id, summary, sums.tokens, sums.cost_usd)
                title = f"Large results of {result.name} were carried for many calls"
                yield _Case(_RESULT, result.name, title, _ADVICE[_RESULT], evidence)

    def cache_misses(self) -> Iterator[_Case]:
        by_session: defaultdict[int, dict[int, CacheMiss]] = defaultdict(dict)
        for stored in charges.of_cache_misses(self._database, self._chosen, only_own=True):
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
        for session, loop, charge in charges.of_loops(self._database, self._chosen, only_own=True):
            if session in self._sessions and charge.basis != "replayed":
                repeats[session, loop].add_charge(self._prices_of(session).overlaid(charge))
        for session, row, span_id, _ in spans.findings(self._database, self._chosen, facts.LOOP):
            if sums := repeats.get((session, row.span)):
                evidence = self._evidence(session, span_id, row.summary, sums.tokens, sums.cost_usd)
                yield _Case(_LOOP, row.subject, f"{row.subject} was called in loops", _ADVICE[_LOOP], evidence)

    def unused_schemas(self) -> Iterator[_Case]:
        """Yield a case for each session and server. A tool that any of the sessions called is in use."""
        called = spans.tools_called(self._database, self._chosen)
        used_servers = {server for server, _ in called}
        unused: defaultdict[tuple[int, str | None], list[Evidence]] = defaultdict(list)
        for schema, sums in self._carried(facts.SCHEMAS):
            if (schema.server, schema.tool) not in called:
                evidence = self._evidence(schema.session, "", schema.name, sums.tokens, sums.cost_usd)
                unused[schema.session, None if schema.server in used_servers else schema.server].append(evidence)
        for (_, server), schemas in unused.items():
            kind = _SERVER if server else _SCHEMA
            title = f"The MCP server {server} was never called" if server else "Tools were sent and never called"
            yield _Case(kind, server or "", title, _ADVICE[kind], _together(schemas))


def _together(schemas: list[Evidence]) -> Evidence:
    names = list(dict.fromkeys(each.summary for each in sorted(schemas, key=lambda each: -each.tokens)))
    summary = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    tokens, dollars = sum(each.tokens for each in schemas), sum(each.cost_usd for each in schemas)
    return replace(schemas[0], summary=summary, tokens=tokens, cost_usd=dollars)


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
