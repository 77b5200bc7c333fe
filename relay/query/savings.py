"""What could have been saved over many sessions, the most dollars first."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from relay.model.messages import ToolSchema
from relay.model.spans import ToolCall
from relay.model.times import timestamp
from relay.model.trace import Trace
from relay.query import listing
from relay.query.cache import by_cause, cache_misses, kind_of
from relay.query.context_cost import Carried, carried_parts
from relay.query.findings import described, described_loop, dollars_of, tokens_of
from relay.query.loops import loops_in
from relay.query.reader import Reader
from relay.query.token_breakdown import tool_identity
from relay.spec.adapter import Adapter
from relay.store.sessions import Filter
from relay.util.errors import RelayError
from relay.util.lru import Lru

MOST_SESSIONS = 100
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
    sessions_read: int  # the dearest
    savings: list[Saving]


@dataclass
class _Case:
    kind: str
    subject: str  # cases of one kind and subject are one saving
    summary: str
    advice: str
    evidence: Evidence
    is_recurring: bool = True


@dataclass
class _Study:
    """Of one session."""

    cases: list[_Case]
    schemas: list[tuple[str | None, str, Evidence]]  # by server and name; the evidence's summary is the whole name
    called: set[tuple[str | None, str]]


class Adviser:
    """Owns the studies of sessions, so that asking again reads only those that have grown."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._studies: Lru[tuple[str, str, int, int], _Study] = Lru(4 * MOST_SESSIONS)

    def savings(self, chosen: Filter, limit: int = MOST_SESSIONS) -> Savings:
        database, prices = self._reader.database, self._reader.prices
        rows = [
            row for row in listing.dearest_rows(database, prices, chosen) if row.model_calls and row.prompt_tokens != 0
        ]
        studies = [study for row in rows[:limit] if (study := self._study(row, chosen.period))]
        cases = [*(case for study in studies for case in study.cases), *_unused(studies)]
        ranked = sorted(_merged(cases), key=lambda each: (-(each.cost_usd or 0), -each.tokens))
        return Savings(listing.usage_rows(database, prices, "day", chosen)[1], len(rows), len(studies), ranked)

    def _study(self, row: listing.SessionRow, period: range) -> _Study | None:
        key = row.id, row.updated_at, period.start if timestamp(period.start) > row.started_at else 0, period.stop
        try:
            return self._studies.get(key) or self._studies.put(key, self._read(self._reader.trace(row.id), period))
        except RelayError:  # it has just been removed
            return None

    def _read(self, trace: Trace, period: range) -> _Study:
        adapter = self._reader.registry.adapters[trace.agent]
        carried, tools = carried_parts(trace, self._reader.prices, period), trace.spans(ToolCall)
        schemas = [
            (*tool_identity(each.part.name, adapter), _evidence(trace, "", each.part.name, each))
            for each in carried
            if isinstance(each.part, ToolSchema)
        ]
        cases = [*_large_results(trace, carried), *self._misses(trace, period), *_loops(trace, adapter, period)]
        return _Study(cases, schemas, {tool_identity(tool.name, adapter) for tool in tools})

    def _misses(self, trace: Trace, period: range) -> Iterator[_Case]:
        uncached = self._reader.registry.adapters[trace.agent].uncached_prefixes
        misses = cache_misses(trace, self._reader.prices, uncached)
        for cause in by_cause([miss for miss in misses if trace.calls[miss.call - 1].started in period]):
            if advice := _ADVICE_ON_MISSES.get(cause.cause):
                first, number = trace.calls[cause.calls[0] - 1], len(cause.calls)
                summary = f"{number:,} {'miss' if number == 1 else 'misses'} from call {first.number}: {cause.where}"
                lost = cause.cost_lost_usd or 0
                evidence = Evidence(trace.id, trace.title, first.id, summary, cause.tokens_lost, lost)
                common = {"idle": "a pause outlasted it", "message": "an earlier message changed"}
                title = f"The cache missed because {common.get(cause.cause, cause.where)}"
                yield _Case(_MISS, kind_of(cause), title, advice, evidence, is_recurring=number > 1)


def _evidence(trace: Trace, scope: str, summary: str, carried: Carried) -> Evidence:
    return Evidence(trace.id, trace.title, scope, summary, round(carried.tokens), carried.dollars)


def _large_results(trace: Trace, carried: list[Carried]) -> Iterator[_Case]:
    tools = {tool.request.id: tool for tool in trace.spans(ToolCall)}
    for each in carried:
        tool = None if isinstance(each.part, ToolSchema) else tools.get(each.part.tool_id)
        if tool and each.calls >= _MANY_CALLS and (size := each.tokens / each.calls) >= _LARGE_RESULT:
            summary = f"{described(tool)} gave {size:,.0f} tokens, sent in {each.calls:,} calls"
            title = f"Large results of {tool.name} were carried for many calls"
            yield _Case(_RESULT, tool.name, title, _ADVICE[_RESULT], _evidence(trace, tool.id, summary, each))


def _loops(trace: Trace, adapter: Adapter, period: range) -> Iterator[_Case]:
    for loop in loops_in(trace, adapter):
        if calls := [call for call in loop.repeating_calls if call.started in period]:
            tokens = sum(map(tokens_of, calls))
            first, summary = loop.tools[0], described_loop(loop)
            evidence = Evidence(trace.id, trace.title, first.id, summary, tokens, sum(map(dollars_of, calls)))
            yield _Case(_LOOP, first.name, f"{first.name} was called in loops", _ADVICE[_LOOP], evidence)


def _unused(studies: list[_Study]) -> Iterator[_Case]:
    """What any of the sessions called is in use."""
    called = {identity for study in studies for identity in study.called}
    used_servers = {server for server, _ in called}
    for study in studies:
        unused: defaultdict[str | None, list[Evidence]] = defaultdict(list)
        for server, name, evidence in study.schemas:
            if (server, name) not in called:
                unused[None if server in used_servers else server].append(evidence)
        for server, schemas in unused.items():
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
