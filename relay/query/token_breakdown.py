"""Where a session's tokens went. Providers count whole requests, so the parts are estimated by size and scaled."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from relay.model.messages import BYTES_A_TOKEN, ToolSchema
from relay.model.spans import AgentTotal, ModelCall, Subagent, ToolCall
from relay.model.trace import Totals, Trace
from relay.query.weights import Sent, weighed_calls
from relay.spec.adapter import Adapter

_NOTE = "Shares within a request are estimates, by size, scaled to the provider's token counts."
_NOT_RECORDED = "not recorded", ""

_Key = tuple[str, str]  # a category, and a tool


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


def _whole_share(call: ModelCall) -> str:
    if call.error:
        return "retries"
    if call.side:
        return "side calls"
    return "subagents" if call.speaker else ""


def token_shares(trace: Trace, adapter: Adapter) -> TokenShares:
    """The categories count a subagent's calls whole. The tables of tools take them apart too."""
    tools = trace.spans(ToolCall)
    names = {tool.request.id: tool.name for tool in tools}
    shares: defaultdict[_Key, float] = defaultdict(float)
    of_subagents: defaultdict[_Key, float] = defaultdict(float)
    totalled = Counter[_Key]()  # the weights of the calls whose tokens are only in a total
    for call, sent in weighed_calls(trace):
        prompt, completion = call.reply.own_usage.prompt or 0, call.reply.own_usage.completion or 0
        billed = (call.reply.usage.prompt or 0) + (call.reply.usage.completion or 0)
        shares["side calls", ""] += billed - prompt - completion  # such as an advisor, within the call
        if category := _whole_share(call):
            shares[category, ""] += prompt + completion
        if category == "subagents":
            _share_out(of_subagents, _weights(sent, names), prompt, completion)
        elif call.reply.is_in_a_total and not category:
            totalled += _weights(sent, names)
        elif not category:
            _share_out(shares, _weights(sent, names), prompt, completion)
    _share_totals(shares, trace, totalled)
    return _report(shares, of_subagents, Counter(tool_identity(tool.name, adapter) for tool in tools), adapter)


def tool_identity(name: str, adapter: Adapter) -> tuple[str | None, str]:
    """A schema, a reply and a hook may each spell one tool's name another way."""
    server = adapter.mcp_server(name)
    own = name.partition(server)[2] if server else name
    return server, own.rpartition(".")[2].lstrip("_")


def _unexplained(weights: Counter[_Key], prompt: int) -> int:
    return max(0, prompt * BYTES_A_TOKEN - weights.total())


def _share_out(shares: defaultdict[_Key, float], weights: Counter[_Key], prompt: int, completion: int) -> None:
    weights = +weights or Counter({_NOT_RECORDED: 1})
    scale = prompt / weights.total()
    for key, weight in weights.items():
        shares[key] += weight * scale
    shares["model output", ""] += completion


def _share_totals(shares: defaultdict[_Key, float], trace: Trace, weights: Counter[_Key]) -> None:
    own = Totals()
    for total in trace.spans(AgentTotal):
        if total.side_calls or total.nearest(Subagent):
            other = Totals()
            other.add_total(total)
            category = "side calls" if total.side_calls else "subagents"
            shares[category, ""] += (other.prompt_tokens or 0) + (other.completion_tokens or 0)
        else:
            own.add_total(total)
    weights[_NOT_RECORDED] += _unexplained(weights, own.prompt_tokens or 0)
    _share_out(shares, weights, own.prompt_tokens or 0, own.completion_tokens or 0)


def _weights(sent: Sent, names: dict[str, str]) -> Counter[_Key]:
    weights = Counter({("conversation", "") if sent.is_rest_held else _NOT_RECORDED: sent.rest})
    for part, weight in sent.parts:
        if isinstance(part, ToolSchema):
            weights["tool schemas", part.name] += weight
        elif part.role == "tool":
            weights["tool results", names.get(part.tool_id, "unknown")] += weight
        else:
            weights["system prompt" if part.role == "system" else "conversation", ""] += weight
    return weights


def _report(
    shares: dict[_Key, float],
    of_subagents: dict[_Key, float],
    called: Counter[tuple[str | None, str]],
    adapter: Adapter,
) -> TokenShares:
    total = round(sum(shares.values()))
    categories: defaultdict[str, float] = defaultdict(float)
    for (category, _), amount in shares.items():
        categories[category] += amount
    rounded = Counter({name: round(amount) for name, amount in categories.items() if amount})
    for largest, _ in rounded.most_common(1):
        rounded[largest] += total - rounded.total()

    def by_tool(category: str) -> list[ToolShare]:
        keys = [key for key in shares | of_subagents if key[0] == category]
        rows = sorted(((round(shares.get(key, 0) + of_subagents.get(key, 0)), key[1]) for key in keys), reverse=True)
        return [ToolShare(name, amount, called[tool_identity(name, adapter)]) for amount, name in rows]

    schemas = [
        SchemaShare(tool.name, tool.tokens, tool.calls, adapter.mcp_server(tool.name), never_called=not tool.calls)
        for tool in by_tool("tool schemas")
    ]
    return TokenShares(
        total_tokens=total,
        shares=[Share(name, amount, amount / total) for name, amount in rounded.most_common() if total],
        tool_schemas=schemas,
        mcp_servers=_by_server(schemas),
        tool_results=by_tool("tool results"),
    )


def _by_server(schemas: list[SchemaShare]) -> list[ServerShare]:
    servers: dict[str, ServerShare] = {}
    for tool in schemas:
        if tool.mcp_server:
            server = servers.setdefault(tool.mcp_server, ServerShare(tool.mcp_server, 0, 0, 0))
            server.tools += 1
            server.tokens += tool.tokens
            server.calls += tool.calls
    return sorted(servers.values(), key=lambda server: -server.tokens)
