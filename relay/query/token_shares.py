"""Where a session's tokens went. Providers count whole requests, so the parts are estimated by size and scaled."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from relay.model import facts
from relay.model.facts import ShareRow
from relay.model.messages import BYTES_A_TOKEN
from relay.store import spans
from relay.store.database import Database
from relay.store.sessions import Filter, StoredSession

_NOTE = "Shares within a request are estimates, by size, scaled to the provider's token counts."


@dataclass
class Share:
    name: str
    tokens: int
    share: float


@dataclass
class ToolShare:
    name: str
    tokens: int
    calls: int


@dataclass
class SchemaShare(ToolShare):
    mcp_server: str | None
    never_called: bool


@dataclass
class ServerShare(ToolShare):
    tools: int


@dataclass(kw_only=True)
class TokenShares:
    total_tokens: int
    estimated: bool = True
    note: str = _NOTE
    shares: list[Share]
    tool_schemas: list[SchemaShare]
    mcp_servers: list[ServerShare]
    tool_results: list[ToolShare]


def token_shares(database: Database, session: StoredSession) -> TokenShares:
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
