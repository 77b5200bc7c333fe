"""What went wrong in a session, where its tokens went, and why its cache missed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from heapq import nlargest

from relay.model import facts
from relay.model.facts import ShareRow
from relay.model.messages import BYTES_A_TOKEN
from relay.model.money import Sums
from relay.model.usage import known_sum
from relay.query.reader import Reader
from relay.store import charges, spans
from relay.store.database import Database
from relay.store.sessions import Filter, StoredSession
from relay.store.spans import StoredFinding
from relay.util.jsonio import loads
from relay.util.structs import Struct


class Share(Struct):
    name: str
    tokens: int
    share: float


class ToolShare(Struct):
    name: str
    tokens: int
    calls: int


class SchemaShare(ToolShare):
    mcp_server: str | None
    never_called: bool


class ServerShare(ToolShare):
    tools: int


class TokenShares(Struct, kw_only=True):
    """Where the tokens went. Providers count whole requests, so the parts are estimated."""

    total_tokens: int
    estimated: bool = True
    note: str = "Shares within a request are estimates, by size, scaled to the provider's token counts."
    shares: list[Share]
    tool_schemas: list[SchemaShare]
    mcp_servers: list[ServerShare]
    tool_results: list[ToolShare]


def _token_shares(database: Database, session: StoredSession) -> TokenShares:
    """Return the categories, which count a subagent's calls whole, and the tables of tools, which take them apart."""
    rows = spans.shares(database, session.number)
    rows = [*(row for row in rows if row.basis in (facts.OWN, facts.OF_SUBAGENTS)), *_shared_out(rows)]
    categories: defaultdict[str, float] = defaultdict(float)
    for row in rows:
        categories[row.category] += row.amount if row.basis == facts.OWN else 0
    total = round(sum(categories.values()))
    rounded = Counter({name: round(amount) for name, amount in categories.items() if amount})
    for largest, _ in rounded.most_common(1):
        rounded[largest] += total - rounded.total()
    called = spans.tools_called(database, Filter(session=session.id))
    schemas = _by_tool(rows, facts.SCHEMAS, called)
    return TokenShares(
        total_tokens=total,
        shares=[Share(name, amount, amount / total) for name, amount in rounded.most_common() if total],
        tool_schemas=schemas,
        mcp_servers=_by_server(schemas),
        tool_results=[ToolShare(each.name, each.tokens, each.calls) for each in _by_tool(rows, facts.RESULTS, called)],
    )


def _shared_out(rows: list[ShareRow]) -> list[ShareRow]:
    """Share out the tokens that the agent gave only as a total, by the weights of the calls that it stands for."""
    tokens = sum(row.amount for row in rows if row.basis == facts.TOTAL)
    weights = [row for row in rows if row.basis == facts.WEIGHT]
    unexplained = max(0, tokens * BYTES_A_TOKEN - sum(row.amount for row in weights))
    weights.append(ShareRow(facts.WEIGHT, facts.NOT_RECORDED, "", None, "", unexplained))
    scale = tokens / (sum(row.amount for row in weights) or 1)
    return [row._replace(basis=facts.OWN, amount=row.amount * scale) for row in weights]


def _by_tool(rows: list[ShareRow], category: str, called: dict[tuple[str | None, str], int]) -> list[SchemaShare]:
    amounts: defaultdict[tuple[str, str | None, int], float] = defaultdict(float)
    for row in rows:
        if row.category == category:
            amounts[row.name, row.server, called.get((row.server, row.tool), 0)] += row.amount
    tools = [
        SchemaShare(name, round(amount), calls, server, not calls) for (name, server, calls), amount in amounts.items()
    ]
    return sorted(tools, key=lambda each: (each.tokens, each.name), reverse=True)


def _by_server(schemas: list[SchemaShare]) -> list[ServerShare]:
    servers: dict[str, ServerShare] = {}
    for tool in schemas:
        if tool.mcp_server:
            server = servers.setdefault(tool.mcp_server, ServerShare(tool.mcp_server, 0, 0, 0))
            server.tools += 1
            server.tokens += tool.tokens
            server.calls += tool.calls
    return sorted(servers.values(), key=lambda server: -server.tokens)


_LISTED = 3  # of the jumps, and of the slow steps
_KINDS = (facts.STOP, facts.LOOP, facts.FAILED_TOOL, facts.FAILED_CALL, facts.CONTEXT_JUMP, facts.SLOW_STEP)


class Finding(Struct):
    kind: str
    summary: str
    scope: str  # the id of the step to look at
    step: str
    count: int = 1
    tokens: int | None = None
    cost_usd: float | None = None
    seconds: float | None = None


class CacheMiss(Struct):
    call: int
    previous_call: int
    scope: str
    cause: str
    where: str
    before: str
    after: str
    idle_seconds: int | None
    tokens_lost: int
    cost_lost_usd: float | None
    provider_says: str


class MissCause(Struct):
    """All of a session's misses that have one cause."""

    cause: str
    where: str  # of the first
    calls: list[int]
    tokens_lost: int = 0
    cost_lost_usd: float | None = None


class Explanation(Struct):
    session: str
    findings: list[Finding]
    tokens: TokenShares
    cache_miss_causes: list[MissCause]
    cache_misses: list[CacheMiss]
    calls_without_cache_counts: int
    lost_captures: int


def explanation_of(reader: Reader, session: StoredSession) -> Explanation:
    misses = cache_misses(reader, Filter(session=session.id), only_spent=False)[session.number]
    return Explanation(
        session=session.id,
        findings=_findings(reader, session),
        tokens=_token_shares(reader.database, session),
        cache_miss_causes=by_cause(misses),
        cache_misses=misses,
        calls_without_cache_counts=spans.calls_without_cache_counts(reader.database, session.number),
        lost_captures=session.summary.lost_captures,
    )


def cache_misses(reader: Reader, chosen: Filter, *, only_spent: bool) -> defaultdict[int, list[CacheMiss]]:
    """Return each session's misses in order, by its number."""
    misses = defaultdict(list)
    for each in charges.of_cache_misses(reader.database, chosen, only_spent=only_spent):
        dollars = reader.priced(each.folder, each.charge).dollars
        miss = CacheMiss(scope=each.span_id, cost_lost_usd=dollars and round(dollars, 10), **loads(each.details))
        misses[each.session].append(miss)
    return misses


def by_cause(misses: Iterable[CacheMiss]) -> list[MissCause]:
    """Group the misses by their causes, the costliest first."""
    causes: dict[str, MissCause] = {}
    for miss in misses:
        group = causes.setdefault(kind_of(miss), MissCause(miss.cause, miss.where, []))
        group.calls.append(miss.call)
        group.tokens_lost += miss.tokens_lost
        group.cost_lost_usd = known_sum(group.cost_lost_usd, miss.cost_lost_usd)
    return sorted(causes.values(), key=lambda each: (-(each.cost_lost_usd or 0), -each.tokens_lost))


def kind_of(miss: CacheMiss | MissCause) -> str:
    """Return what tells causes apart. Which message changed, or how long a pause was, does not."""
    return miss.cause if miss.cause in ("message", "idle") else miss.where


def _findings(reader: Reader, session: StoredSession) -> list[Finding]:
    """Return the findings, the worst kinds first."""
    chosen = Filter(session=session.id)
    found: defaultdict[str, list[StoredFinding]] = defaultdict(list)
    for each in spans.findings(reader.database, chosen, *_KINDS):
        found[each.row.kind].append(each)
    repeats = reader.sums(charges.of_loops(reader.database, chosen, only_spent=False))
    loops = sorted(found[facts.LOOP], key=lambda each: -loads(each.row.details)["steps"])
    return [
        *(_finding(first, len(found[facts.STOP])) for first in found[facts.STOP][:1]),
        *(_loop(each, repeats[session.number, each.row.span]) for each in loops),
        *_failed_tools(found[facts.FAILED_TOOL]),
        *_failed_calls(found[facts.FAILED_CALL], spans.last_calls(reader.database, session.number)),
        *map(_finding, nlargest(_LISTED, found[facts.CONTEXT_JUMP], key=lambda each: each.row.tokens or 0)),
        *map(_finding, nlargest(_LISTED, found[facts.SLOW_STEP], key=lambda each: each.row.seconds or 0)),
    ]


def _finding(stored: StoredFinding, count: int = 1, summary: str = "", kind: str = "") -> Finding:
    row = stored.row
    about = kind or row.kind, summary or row.summary, stored.span_id, stored.step
    return Finding(*about, count, row.tokens, seconds=row.seconds)


def _loop(stored: StoredFinding, repeats: Sums) -> Finding:
    error = loads(stored.row.details)["error"]
    outcome = f"and failed each time: {error}" if error else "with the same result"
    finding = _finding(stored, stored.row.times, f"{stored.row.summary}, {outcome}")
    finding.tokens, finding.cost_usd = repeats.tokens, repeats.cost_usd or None
    return finding


def _failed_tools(failures: list[StoredFinding]) -> Iterator[Finding]:
    for alike in _commonest_first(((each.row.subject, each.row.summary), each) for each in failures):
        first = alike[0]
        yield _finding(first, len(alike), f"{first.row.subject} failed {_times(len(alike))}: {first.row.summary}")


def _failed_calls(failures: list[StoredFinding], last_calls: set[int]) -> Iterator[Finding]:
    for alike in _commonest_first((each.row.subject, each) for each in failures):
        kind = facts.FAILED_CALL if all(each.row.span in last_calls for each in alike) else "retry"
        yield _finding(alike[0], len(alike), f"A model call failed {_times(len(alike))}: {alike[0].row.summary}", kind)


def _commonest_first(keyed: Iterable[tuple[object, StoredFinding]]) -> list[list[StoredFinding]]:
    groups = defaultdict(list)
    for key, finding in keyed:
        groups[key].append(finding)
    return sorted(groups.values(), key=len, reverse=True)


def _times(number: int) -> str:
    return "once" if number == 1 else f"{number:,} times"
