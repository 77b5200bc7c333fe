"""Follows what each conversation shows its model, to tell where the tokens went.

Providers count whole requests, so each part is estimated by its size and scaled to that count. A request is mostly the
one before it, and only what is new is weighed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from relay.indexer.findings import KnownTool
from relay.indexer.rows import tool_identity
from relay.model import facts
from relay.model.facts import RESULTS, SCHEMAS, ContextRow, RequestRow, Row, ShareRow
from relay.model.messages import BYTES_A_TOKEN, Message, ToolSchema
from relay.model.money import Sums
from relay.model.parts import kept_of
from relay.model.spans import AgentTotal, ModelCall, Subagent
from relay.spec.adapter import Adapter
from relay.util.jsonio import as_text
from relay.util.structs import Struct, field

_SMALLEST_LARGE_RESULT = 1000  # tokens. A report asks for twice as many, on average over the calls that sent it.

_Key = tuple[str, str]  # a category, and a tool


class Conversation(Struct):
    """What one conversation's latest counted request held."""

    name: str
    last_call: ModelCall | None = None  # that succeeded
    compacted_at: int = 0
    requests: int = 0
    system: tuple[Message, ...] = ()
    tools: tuple[ToolSchema, ...] = ()
    shown_tools: list[ToolSchema] = []
    history: tuple[Message, ...] = ()
    history_keys: list[_Key] = []  # under which each message was weighed
    history_weights: Counter[_Key] = field(default_factory=Counter)
    schema_stays: list[ContextRow] = []
    result_stays: list[ContextRow] = []


class Context(Struct):
    """Owns a session's sums of tokens, and what it takes to add a call to them."""

    tools: dict[str, KnownTool] = {}  # by the ids that their results give
    loaded: set[str] = set()  # the deferred tools that the model has been shown
    shares: defaultdict[tuple[str, str, str], float] = field(default_factory=lambda: defaultdict(float))
    stays: int = 0

    def share_rows(self, adapter: Adapter) -> Iterator[ShareRow]:
        for (basis, category, name), amount in self.shares.items():
            yield ShareRow(basis, category, name, *tool_identity(name, adapter), amount)

    def add_total(self, total: AgentTotal) -> None:
        added = Sums()
        for charge in (charge for each in total.corrections for charge in each.pricing.listed):
            added.add_charge(charge)
        prompt, completion = added.prompt_tokens or 0, added.completion_tokens or 0
        if total.side_calls or total.nearest(Subagent):
            self.shares[facts.OWN, "side calls" if total.side_calls else "subagents", ""] += prompt + completion
        else:
            self.shares[facts.TOTAL, "", ""] += prompt
            self.shares[facts.OWN, facts.OUTPUT, ""] += completion

    def add_call(self, conversation: Conversation, call: ModelCall, adapter: Adapter) -> list[Row]:
        """Count a call that has ended. A subagent's is counted whole, and also taken apart for the tables of tools."""
        usage, billed = call.reply.own_usage, call.reply.usage
        prompt, own = usage.prompt or 0, (usage.prompt or 0) + (usage.completion or 0)
        # The rest is of other passes within the call, such as an advisor's.
        self.shares[facts.OWN, "side calls", ""] += (billed.prompt or 0) + (billed.completion or 0) - own
        whole = "retries" if call.error else "side calls" if call.side else "subagents" if call.speaker else ""
        if whole:
            self.shares[facts.OWN, whole, ""] += own
        if call.error or call.side:
            return []
        rows, weights = self._weigh(conversation, call, adapter)
        basis = facts.OF_SUBAGENTS if whole else facts.WEIGHT if call.reply.is_in_a_total else facts.OWN
        weights = +weights or Counter({(facts.NOT_RECORDED, ""): 1})
        scale = 1 if basis == facts.WEIGHT else prompt / weights.total()
        for (category, name), weight in weights.items():
            self.shares[basis, category, name] += weight * scale
        if basis == facts.OWN:
            self.shares[basis, facts.OUTPUT, ""] += usage.completion or 0
        return rows

    def _weigh(self, conversation: Conversation, call: ModelCall, adapter: Adapter) -> tuple[list[Row], Counter[_Key]]:
        request, prompt = call.request, call.reply.own_usage.prompt or 0
        # A hook may have cut these, but they were sent all the same.
        conversation.system = request.system or (conversation.system if request.incomplete else ())
        conversation.tools = request.tools or (conversation.tools if request.incomplete else ())
        rows = self._take_schemas(conversation, call, adapter)
        weights = Counter[_Key]()
        for schema in conversation.shown_tools:
            weights[SCHEMAS, schema.name] += schema.size
        for message in conversation.system:
            weights[_key_of(message, self.tools)] += message.weight
        history_start = weights.total()
        ended, new = self._take_history(conversation, request.history)
        weights.update(conversation.history_weights)
        if request.is_partial or (request.incomplete and not conversation.tools):
            rest = max(0, prompt * BYTES_A_TOKEN - weights.total())
            weights["conversation" if request.is_partial else facts.NOT_RECORDED, ""] += rest
        scale = prompt / (weights.total() or 1)
        for start, result in new:
            tool = self.tools.get(result.tool_id)
            if tool and result.weight * max(scale, 1 / BYTES_A_TOKEN) >= _SMALLEST_LARGE_RESULT:
                stay = self._stay(conversation, RESULTS, tool.name, result.weight, adapter)
                conversation.result_stays.append(stay._replace(span=tool.span, start=start))
                rows.append(conversation.result_stays[-1])
        rows += [*ended, _request_row(conversation, call, scale, history_start)]
        conversation.requests += 1
        return rows, weights

    def _take_schemas(self, conversation: Conversation, call: ModelCall, adapter: Adapter) -> list[Row]:
        self.loaded.update(_newly_loaded(call, conversation.tools))
        shown = [tool for tool in conversation.tools if not tool.is_deferred or tool.name in self.loaded]
        if shown == conversation.shown_tools:
            return []
        ended, extent = _ended(conversation, conversation.schema_stays), sum(tool.size for tool in shown)
        stays = (self._stay(conversation, SCHEMAS, tool.name, tool.size, adapter) for tool in shown)
        conversation.shown_tools, conversation.schema_stays = shown, [stay._replace(extent=extent) for stay in stays]
        return [*ended, *conversation.schema_stays]

    def _take_history(
        self, conversation: Conversation, history: tuple[Message, ...]
    ) -> tuple[list[ContextRow], list[tuple[int, Message]]]:
        """Return the stays that have ended, and each result that is new or has moved, with where it starts."""
        kept, ended = kept_of(conversation.history, history), []
        if kept < len(conversation.history):
            for message, key in zip(conversation.history[kept:], conversation.history_keys[kept:], strict=True):
                conversation.history_weights[key] -= message.weight
            del conversation.history_keys[kept:]
            stays, end = conversation.result_stays, conversation.history_weights.total()
            ended = _ended(conversation, [stay for stay in stays if stay.start >= end])
            conversation.result_stays = [stay for stay in stays if stay.start < end]
        start, new = conversation.history_weights.total(), []
        for message in history[kept:]:
            if message.role == "tool":
                new.append((start, message))
            conversation.history_keys.append(key := _key_of(message, self.tools))
            conversation.history_weights[key] += message.weight
            start += message.weight
        conversation.history = history
        return ended, new

    def _stay(self, conversation: Conversation, kind: str, name: str, weight: int, adapter: Adapter) -> ContextRow:
        self.stays += 1
        part = kind, name, *tool_identity(name, adapter)
        return ContextRow(self.stays, conversation.name, *part, None, weight, 0, weight, conversation.requests)


def _request_row(conversation: Conversation, call: ModelCall, tokens_a_byte: float, history_start: int) -> RequestRow:
    usage = call.reply.own_usage
    read = usage.cache_read or 0
    written = min(1, (usage.cache_write or 0) / max(1, (usage.prompt or 0) - read))
    place = conversation.name, conversation.requests, call.index
    return RequestRow(*place, tokens_a_byte, history_start, read / (tokens_a_byte or 1), written)


def _ended(conversation: Conversation, stays: list[ContextRow]) -> list[ContextRow]:
    return [stay._replace(last_place=conversation.requests - 1) for stay in stays]


def _key_of(message: Message, tools: Mapping[str, KnownTool]) -> _Key:
    if message.role == "tool":
        return RESULTS, tools[message.tool_id].name if message.tool_id in tools else "unknown"
    return "system prompt" if message.role == "system" else "conversation", ""


def _newly_loaded(call: ModelCall, tools: tuple[ToolSchema, ...]) -> list[str]:
    """Return the deferred tools that a search's result has just named, or that the reply calls."""
    if not (deferred := [tool.name for tool in tools if tool.is_deferred]):
        return []
    new = (*call.input.earlier, *call.input.messages)
    blocks = " ".join(as_text(block.data) for message in new for block in message.extras.blocks)
    asked = {tool.name for tool in call.reply.message.tool_requests}
    return [name for name in deferred if name in asked or f'"{name}"' in blocks]
