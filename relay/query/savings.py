"""What could have been saved over many sessions, the most dollars first."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from relay.model import facts
from relay.model.money import Sums
from relay.prices.pricing import Prices
from relay.query.explanation import CacheMiss, by_cause, cache_miss, kind_of
from relay.query.reader import Reader
from relay.query.totals import OwnSpend, UsageRow
from relay.store import charges, spans
from relay.store.sessions import Filter, StoredSession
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
    total: UsageRow
    sessions: int
    sessions_read: int  # all of them
    savings: list[Saving]


@dataclass(slots=True)
class _Carried:
    """What it cost to send a tool's schema or result, call after call."""

    stay: spans.Stay  # its first
    calls: int = 0
    tokens: float = 0
    dollars: float = 0


def savings_of(reader: Reader, chosen: Filter) -> Savings:
    spend = OwnSpend(reader, chosen)
    ranked = sorted(_Finder(reader, chosen, spend.sessions).find(), key=_costliest_first)
    return Savings(spend.total, spend.total.sessions, spend.total.sessions, ranked)


def _costliest_first(each: Saving | Evidence) -> tuple[float, int]:
    return -(each.cost_usd or 0), -each.tokens


class _Finder:
    """Finds each kind of case among the user's own calls in a period. Cases of one kind and subject are one saving."""

    def __init__(self, reader: Reader, chosen: Filter, sessions: dict[int, StoredSession]) -> None:
        self._database = reader.database
        self._prices = reader.prices
        self._chosen = chosen
        self._sessions = sessions
        self._savings: dict[tuple[str, str], Saving] = {}

    def find(self) -> Iterator[Saving]:
        self._find_large_results()
        self._find_cache_misses()
        self._find_loops()
        self._find_unused_schemas()
        for saving in self._savings.values():
            cases = sorted(saving.evidence, key=_costliest_first)
            saving.cost_usd = sum(each.cost_usd for each in cases) or None
            saving.tokens = sum(each.tokens for each in cases)
            saving.sessions = len({each.session for each in cases})
            saving.evidence = cases[:_EVIDENCE]
            yield saving

    def _add(self, kind: str, subject: str, title: str, advice: str, evidence: Evidence) -> None:
        self._savings.setdefault((kind, subject), Saving(kind, title, advice)).evidence.append(evidence)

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

    def _find_large_results(self) -> None:
        for session, results in self._carried(facts.RESULTS):
            for result in results:
                name, calls = result.stay.name, result.calls
                if calls >= _MANY_CALLS and (size := result.tokens / calls) >= _LARGE_RESULT:
                    tool, span_id, _ = spans.tool_call(self._database, session, result.stay.span)
                    summary = f"{described_tool(name, tool.subject)} gave {size:,.0f} tokens, sent in {calls:,} calls"
                    evidence = self._evidence(session, span_id, summary, result.tokens, result.dollars)
                    title = f"Large results of {name} were carried for many calls"
                    self._add(_RESULT, name, title, _ADVICE[_RESULT], evidence)

    def _find_cache_misses(self) -> None:
        """Find the causes that recur, within a session or across several."""
        by_session: defaultdict[int, dict[int, CacheMiss]] = defaultdict(dict)
        for stored in charges.of_cache_misses(self._database, self._chosen, only_spent=True):
            if stored.session in self._sessions:
                miss = cache_miss(stored, self._prices_of(stored.session))
                by_session[stored.session][miss.call] = miss
        times = Counter(kind_of(miss) for misses in by_session.values() for miss in misses.values())
        for session, misses in by_session.items():
            for cause in by_cause(misses.values()):
                if times[kind_of(cause)] > 1 and (advice := _ADVICE_ON_MISSES.get(cause.cause)):
                    first, number = misses[cause.calls[0]], len(cause.calls)
                    summary = f"{number:,} {'miss' if number == 1 else 'misses'} from call {first.call}: {cause.where}"
                    evidence = self._evidence(session, first.scope, summary, cause.tokens_lost, cause.cost_lost_usd)
                    common = {"idle": "a pause outlasted it", "message": "an earlier message changed"}
                    title = f"The cache missed because {common.get(cause.cause, cause.where)}"
                    self._add(_MISS, kind_of(cause), title, advice, evidence)

    def _find_loops(self) -> None:
        repeats: defaultdict[tuple[int, int], Sums] = defaultdict(Sums)
        for session, loop, charge in charges.of_loops(self._database, self._chosen, only_spent=True):
            if session in self._sessions:
                repeats[session, loop].add_charge(self._prices_of(session).overlaid(charge))
        for session, row, span_id, _ in spans.findings(self._database, self._chosen, facts.LOOP):
            if sums := repeats.get((session, row.span)):
                evidence = self._evidence(session, span_id, row.summary, sums.tokens, sums.cost_usd)
                self._add(_LOOP, row.subject, f"{row.subject} was called in loops", _ADVICE[_LOOP], evidence)

    def _find_unused_schemas(self) -> None:
        """Add a case for each session and server. A tool that any of the sessions called is in use."""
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
                self._add(kind, server or "", title, _ADVICE[kind], self._together(session, alike))

    def _together(self, session: int, schemas: list[_Carried]) -> Evidence:
        names = [each.stay.name for each in sorted(schemas, key=lambda each: -each.tokens)]
        summary = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        tokens, dollars = sum(each.tokens for each in schemas), sum(each.dollars for each in schemas)
        return self._evidence(session, "", summary, tokens, dollars)
