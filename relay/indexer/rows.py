"""The rows and the content that follow from one span alone. They are made again whenever it changes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from relay.model import facts, spans
from relay.model.facts import ChargeRow, Node, Row
from relay.model.messages import digest
from relay.model.money import Charge
from relay.model.observations import WIRE
from relay.model.spans import ModelCall, Span, Subagent, Task, ToolCall, Turn
from relay.prices.pricing import Prices, Terms, terms_of
from relay.spec.adapter import Adapter
from relay.util.jsonio import Json, present
from relay.util.structs import asdict, replace
from relay.util.text import brief

_UNLISTED = ("unpriced", "agent")
_KINDS = {
    Turn: "turn",
    Subagent: "subagent",
    spans.SideTask: "side",
    ModelCall: "call",
    ToolCall: "tool",
    spans.Compaction: "compaction",
    spans.Mark: "mark",
    spans.Loss: "loss",
    spans.AgentTotal: "total",
    spans.DecisionMark: "decision",
}


def step_name(span: Span) -> str:
    """Return the label that leads a person to this span in `relay show`."""
    call = span.asked_by if isinstance(span, ToolCall) else span
    turn, subagent = span.nearest(Turn), span.nearest(Subagent)
    parts = (
        turn and turn.name,
        subagent and f"subagent {subagent.agent_id}",
        span.side and f"side call ({span.side})",
        isinstance(call, ModelCall) and f"call {call.number}",
        isinstance(span, ToolCall | spans.Compaction) and span.name,
    )
    return ", ".join(part for part in parts if isinstance(part, str) and part)


def tool_identity(name: str, adapter: Adapter) -> tuple[str | None, str]:
    """Return a tool's server and its name there. A schema, a reply and a hook may each spell its name another way."""
    server = adapter.mcp_server(name)
    own = name.partition(server)[2] if server else name
    return server, own.rpartition(".")[2].lstrip("_")


def rows_of(span: Span, adapter: Adapter, prices: Prices) -> Iterator[Row]:
    asker = span.asked_by if isinstance(span, ToolCall) else None
    parent = asker if asker and asker.started <= span.started else span.parent
    above = parent.index if parent and not isinstance(parent, spans.Segment) else None
    yield facts.SpanRow(span.index, span.id, above, _KINDS[type(span)], step_name(span), span.started, span.ended)
    match span:
        case Turn():
            yield facts.TurnRow(span.index, span.number, bool(span.prompt and span.prompt.injected))
        case ModelCall():
            yield _call_row(span)
            if span.ended is not None:
                yield from _bill(span.index, 0, span, span.pricing.listed, prices)
        case ToolCall():
            yield _tool_row(span, adapter)
            for line, edit in enumerate(span.edits if span.result and not span.error else ()):
                yield facts.FileEditRow(span.index, line, edit.path, edit.moved_to, edit.is_deletion)
        case spans.AgentTotal():
            line = 0
            for each in span.corrections:
                yield from _bill(span.index, line, each.call, each.pricing.listed, prices)
                line += len(each.pricing.listed)


def _call_row(call: ModelCall) -> facts.ModelCallRow:
    usage = call.reply.own_usage
    return facts.ModelCallRow(
        span=call.index,
        number=call.number,
        conversation=call.conversation,
        run=call.run,
        is_own=call.is_own,
        model=call.model,
        provider=call.provider,
        side=call.side,
        status=call.reply.status,
        failed=bool(call.error),
        is_answered=call.ended is not None and not (call.error or call.request.side),
        has_providers_counts=call.has_providers_counts,
        was_on_the_wire=WIRE in call.seen_by,
        first_token_at=call.first_token_at,
        prompt_tokens=usage.prompt,
        completion_tokens=usage.completion,
        cached_tokens=usage.cache_read,
        cache_write_tokens=usage.cache_write,
        agent_cost=call.agent_cost,
        request_capture=call.request_capture,
        reply_capture=call.reply_capture,
    )


class _Place(NamedTuple):
    """Where a bill's first line goes, and whose it is."""

    span: int
    line: int
    run: str
    is_own: bool


def _bill(span: int, line: int, call: ModelCall, listed: tuple[Charge, ...], prices: Prices) -> Iterator[Row]:
    terms = terms_of(call)
    yield facts.TermsRow(span, line, terms.stored())
    yield from _charges(_Place(span, line, call.run, call.is_own), terms, listed, prices)


def _charges(place: _Place, terms: Terms, listed: tuple[Charge, ...], prices: Prices) -> Iterator[ChargeRow]:
    for line, charge in enumerate(listed, place.line):
        usage, where = charge.usage, (place.span, line, terms.at, place.run, place.is_own)
        priced = charge.model, charge.requested_model, charge.basis, charge.factor, "\n".join(charge.missing)
        tokens = usage.prompt, usage.completion, usage.cache_read, usage.cache_write, usage.long_cache_write
        rates = _rates(terms, listed, prices) if line == place.line else {}
        yield ChargeRow(*where, *priced, charge.calls, *tokens, charge.dollars, **rates)


def repriced(stored: list[tuple[ChargeRow, str | None]], prices: Prices) -> list[ChargeRow] | None:
    """Return a session's charges at today's prices, but for those that stay. None if only the tracker can tell.

    The agent's own figure stands in for a model that has no list price, so gaining or losing one changes the trace.
    """
    charges: list[ChargeRow] = []
    for first, terms in ((row, Terms.read(terms)) for row, terms in stored if terms):
        listed = prices.listed(terms)
        was_listed, is_listed = first.basis not in _UNLISTED, listed[0].basis not in _UNLISTED
        if was_listed != is_listed and (was_listed or terms.agent_cost is not None):
            return None
        if is_listed or len(listed) > 1:
            charges += _charges(_Place(first.span, first.line, first.run, first.is_own), terms, listed, prices)
    return charges if _further_lines(charges) == _further_lines(row for row, _ in stored) else None


def _further_lines(charges: Iterable[ChargeRow]) -> list[tuple[int, int]]:
    """Return the keys of the lines that follow a bill's first, such as fees. Other prices may add or drop one."""
    return [(row.span, row.line) for row in charges if not row.calls]


def _rates(terms: Terms, listed: tuple[Charge, ...], prices: Prices) -> Json:
    """Return the dollars of a prompt's tokens. With only a provider's or an agent's sum to go by, all cost the same."""
    own = terms.answering_usage or terms.usage
    if not own.prompt:
        return {}
    if rate := prices.plain_rates(terms, listed[0]):
        long = listed[0].usage.long_cache_write / own.cache_write if own.cache_write else 0
        write = (1 - long) * float(rate.write) + long * float(rate.long_write) if own.cache_write else float(rate.fresh)
        return {"fresh_rate": float(rate.fresh) / 1e6, "read_rate": float(rate.read) / 1e6, "write_rate": write / 1e6}
    usage = replace(own, completion=0, reasoning=0, units={}, reported_cost=None)
    uncached = replace(usage, cache_read=0, cache_write=0, cache_write_1h=0, cache_write_12h=0)
    fresh = prices.list_price(terms, uncached)
    read = prices.list_price(terms, replace(uncached, cache_read=own.prompt))
    if fresh is None or read is None:
        dollars = sum(each.dollars or 0 for each in listed) or terms.agent_cost or 0
        return dict.fromkeys(("fresh_rate", "read_rate", "write_rate"), dollars / (own.prompt + (own.completion or 0)))
    write_rate = fresh / own.prompt
    if own.cache_write and (written := prices.list_price(terms, replace(usage, cache_read=0))):
        write_rate += (written - fresh) / own.cache_write
    return {"fresh_rate": fresh / own.prompt, "read_rate": read / own.prompt, "write_rate": write_rate}


def _tool_row(tool: ToolCall, adapter: Adapter) -> facts.ToolCallRow:
    asker = tool.asked_by or (tool.parent.asked_by if isinstance(tool.parent, ToolCall) else None)
    outcome = None
    if tool.result and not any(isinstance(child, ToolCall) for child in tool.children):
        gists = adapter.gist_of_call(tool.request), adapter.gist_of_result(tool.error or tool.result.captioned)
        outcome = int.from_bytes(digest(*gists)[:7])
    place = tool.index, tool.conversation, asker.index if asker else None
    name = tool.name, *tool_identity(tool.name, adapter)
    return facts.ToolCallRow(
        *place, *name, brief(tool.subject, 200), tool.has_failed, brief(tool.error, 200), tool.waited, outcome
    )


def content_of(span: Span, *, has_calls: bool) -> Json:
    """Return the fields of the span's node. Costs are left out, since they change with the prices."""
    node = Node(kind=_KINDS[type(span)], name=span.name, error=span.error)
    match span:
        case ModelCall():
            _describe_call(node, span)
        case ToolCall():
            _describe_tool(node, span)
        case Task():
            _describe_task(node, span)
            node.has_calls = has_calls or None
        case spans.Compaction():
            node.summary = span.summary
        case spans.AgentTotal():
            node.data = _without_costs(span.data)
        case spans.Mark():
            node.data = span.data
    return present(asdict(node)) | {"name": node.name}


def _without_costs(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if not name.startswith("cost_")}


def _describe_task(node: Node, task: Task) -> None:
    if task.prompt:
        node.prompt, node.injected = task.prompt.captioned, task.prompt.injected or None
    if task.ended is not None:
        node.answer = task.answer
    if isinstance(task, Subagent):
        title = (task.title or node.prompt).strip().partition("\n")[0][:120]
        node.subagent_id, node.role, node.name = task.agent_id, task.name, title or task.name


def _describe_tool(node: Node, tool: ToolCall) -> None:
    node.details = tool.metadata if tool.ended else {}
    node.tool_id, node.arguments, node.subject = tool.request.id, tool.request.arguments, tool.subject
    node.edits = [{key: value for key, value in edit._asdict().items() if value} for edit in tool.edits]
    node.result = tool.result.captioned if tool.result else ""
    node.failed, node.untimed = tool.has_failed or None, tool.is_run_untimed or None
    node.place_in_reply = tool.asked_by.tools.index(tool) if tool.asked_by else None
    node.awaits_person = True if tool.person_asked_at is not None else None


def _describe_call(node: Node, call: ModelCall) -> None:
    usage = call.reply.usage
    node.name, node.call, node.details = call.model, call.number, _without_costs(call.metadata)
    if not call.is_own:
        node.details["own_spend"] = False
    node.incomplete, node.failed = call.incomplete, bool(call.error) or None
    node.prompt = call.typed_within_its_task
    node.text, node.reasoning = call.reply.message.captioned, call.reasoning
    node.prompt_tokens, node.completion_tokens = usage.prompt, usage.completion
    node.cached_tokens, node.cache_write_tokens = usage.cache_read, usage.cache_write
