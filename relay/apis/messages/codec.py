"""Reads Messages requests, replies and streams."""

import re
from collections.abc import Iterable
from dataclasses import replace

from relay.apis.base import BaseCodec
from relay.apis.caching import diagnosis_of, marked, marked_seconds
from relay.apis.content import Content, read_role, tool_result
from relay.apis.fields import (
    COMMON,
    MARKER,
    PART,
    TOOL,
    counted,
    read_arguments,
    read_error,
    reported_cost,
    schema_fields,
)
from relay.apis.messages.stream import MessageStream, events_of
from relay.model.captures import Assembly
from relay.model.messages import Caching, Message, Reply, Request, ToolRequest
from relay.model.usage import Bill, Usage, with_tokens_of
from relay.spec.kept import Fields, contents, labels
from relay.util.jsonio import Json, as_text, count, label, obj, objects, string

# A refusal that comes before any output is free, unless it is in one of these.
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")
_ANSWERING = ("message", "fallback_message")

_BLOCK: Fields = {
    **PART,
    **labels("type id name tool_use_id is_error"),
    **contents("input encrypted_content"),
    "content": PART,
    "from": labels("model"),
    "to": labels("model"),
    "trigger": labels("category"),
}
MESSAGES_SHAPE: Fields = {
    **COMMON,
    **MARKER,
    **labels("role stop_reason speed inference_geo anthropic_version"),
    **contents("tool_choice output_format"),
    "thread": labels("type previous_message_id"),
    "thinking": labels("type budget_tokens"),
    "output_config": labels("effort") | contents("format"),
    "stop_details": labels("type category"),
    "diagnostics": {"cache_miss_reason": labels("type cache_missed_input_tokens")},
    "system": PART,
    "messages": labels("role") | {"content": _BLOCK},
    "content": _BLOCK,
    "tools": TOOL,
}


def usage_of(body: Json) -> Usage:
    usage, details = _counts(obj(body.get("usage"))), obj(body.get("stop_details"))
    if body.get("stop_reason") == "refusal" and details and _is_free_refusal(usage, details):
        return replace(usage, is_waived=True)
    return usage


def _is_free_refusal(usage: Usage, details: Json) -> bool:
    return usage.completion == 0 and details.get("category") not in _BILLED_REFUSALS


def _counts(usage: Json) -> Usage:
    fresh, read = count(usage.get("input_tokens")), count(usage.get("cache_read_input_tokens"))
    lifetimes = obj(usage.get("cache_creation"))
    short, long = (count(lifetimes.get(f"ephemeral_{lifetime}_input_tokens")) for lifetime in ("5m", "1h"))
    written = count(usage.get("cache_creation_input_tokens"))
    if written is None and (short or long):
        written = (short or 0) + (long or 0)
    searches = count(obj(usage.get("server_tool_use")).get("web_search_requests"))
    return Usage(
        prompt=None if fresh is None else fresh + (read or 0) + (written or 0),
        completion=count(usage.get("output_tokens")),
        cache_read=read,
        cache_write=written,
        cache_write_5m=short,
        cache_write_1h=long,
        reasoning=count(obj(usage.get("output_tokens_details")).get("thinking_tokens")),
        web_searches=searches,
        reported_cost=reported_cost(usage),
        service_tier=label(usage.get("service_tier")),
        speed=label(usage.get("speed")),
        region=label(usage.get("inference_geo")),
        units=counted({"web_searches": searches}),
    )


def bills_of(body: Json, own: Usage, handovers: list[Json]) -> list[Bill]:
    """Return a bill for each pass, or none if `own` is all. `own` counts only the passes of the model that answered."""
    iterations = objects(obj(body.get("usage")).get("iterations"))
    triggers = {label(obj(each.get("from")).get("model")): obj(each.get("trigger")) for each in handovers}
    fallback = next((each.get("model") for each in iterations if each.get("type") == "fallback_message"), None)
    answering, others = [], []
    for iteration in iterations:
        kind, model = label(iteration.get("type")), label(iteration.get("model"))
        usage = replace(_counts(iteration), service_tier=own.service_tier, region=own.region)
        if kind not in _ANSWERING:
            others.append(
                Bill(kind.removesuffix("_message"), model, usage if model else replace(usage, speed=own.speed))
            )
        elif fallback in (None, model):
            answering.append(usage)
        elif not _is_free_refusal(usage, triggers.get(model) or next(iter(triggers.values()), {})):
            others.append(Bill("declined attempt", model, usage))
    passes = _answering_bills(own, answering)
    return [*passes, *others] if others or len(passes) > 1 else []


def _answering_bills(own: Usage, passes: list[Usage]) -> list[Bill]:
    """Return a bill for each pass if they add up, since a long prompt's higher rate goes by the pass, not the sum."""
    bills = [Bill("answer", "", replace(each, speed=own.speed, is_waived=own.is_waived)) for each in passes]
    summed = with_tokens_of(own, bills)
    if len(bills) < 2 or (summed.prompt, summed.completion) != (own.prompt, own.completion):
        return [Bill("answer", "", own)]
    return [Bill("answer", "", with_tokens_of(own, bills[:1])), *bills[1:]]  # the first carries the fees


class AnthropicMessages(BaseCodec):
    api = "messages"
    shape = MESSAGES_SHAPE
    system_field = "system"
    caching = Caching(
        ("tool_choice", "thinking", "speed", "output_config", "output_format", "service_tier"),
        counts_writes=True,
        marker="cache_control",
    )
    first_token = re.compile(rb'content_block_delta|"type": ?"\w*tool_use"')

    def read_request(self, body: Json) -> Request:
        request = super().read_request(body)
        request.output_fields = schema_fields(obj(body.get("output_config")).get("format") or body.get("output_format"))
        request.cache_seconds = marked_seconds(body)
        thread = obj(body.get("thread"))
        request.is_threaded = thread.get("type") in ("create", "continue")
        if thread.get("type") == "continue":
            request.previous_response = label(thread.get("previous_message_id"))
        return request

    def read_message(self, item: Json) -> tuple[Message, ...]:
        value = item.get("content")
        content, results, provider_results = Content(), [], {}
        for part in value if isinstance(value, list) else [value]:
            block = obj(part)
            kind, answered = string(block.get("type")), label(block.get("tool_use_id"))
            if kind == "tool_result":
                results.append(
                    tool_result(block.get("content"), tool_id=answered, failed=block.get("is_error") is True)
                )
            elif kind.endswith("tool_use"):
                tool_id, name = label(block.get("id")), label(block.get("name"))
                content.tools.append(ToolRequest(tool_id, name, read_arguments(block.get("input")), kind != "tool_use"))
            elif kind.endswith("_tool_result"):
                provider_results[answered] = as_text(block.get("content"))
            else:
                content.add(part)
        content.give_results(provider_results)
        if results and content == Content():
            return tuple(results)
        return (*results, content.message(read_role(item.get("role"))))

    def with_cache_markers(self, request: bytes) -> tuple[Json, int] | None:
        return marked(request)

    def with_history(self, body: Json, earlier: Json, reply: Json) -> Json:
        held = [_without_markers(message) for message in objects(earlier.get("messages"))]
        said = [{"role": "assistant", "content": reply["content"]}] if reply.get("content") else []
        whole = {key: earlier[key] for key in ("system", "tools") if key in earlier} | body
        if isinstance(system := body.get("system"), list):
            whole["system"] = [*system, *objects(earlier.get("system"))[len(system) :]]
        return whole | {"messages": [*held, *said, *objects(body.get("messages"))], "thread": {"type": "create"}}

    def read_reply(self, body: Json) -> Reply | None:
        if not ("content" in body or body.get("error")):
            return None
        reason = label(body.get("stop_reason"))
        handovers = [block for block in objects(body.get("content")) if block.get("type") == "fallback"]
        answered_by = obj(handovers[-1].get("to")).get("model") if handovers else None
        reply = Reply(
            message=self.read_message({"role": "assistant", "content": body.get("content")})[-1],
            usage=usage_of(body),
            model=label(answered_by or body.get("model")),
            id=label(body.get("id")),
            finish_reason=reason,
            refused=reason == "refusal",
            is_capped=reason == "max_tokens",
            is_paused=reason == "pause_turn",
            is_self_hosted="timings" in body,
            cache_diagnosis=diagnosis_of(body),
            error=read_error(body.get("error")),
        )
        reply.itemise(bills_of(body, reply.usage, handovers))
        return reply

    def assemble_events(self, events: Iterable[Json]) -> Assembly:
        stream = MessageStream()
        for event in events:
            stream.add(event)
        return stream.whole()

    def to_events(self, body: Json) -> list[Json]:
        return events_of(body)


def _without_markers(message: Json) -> Json:
    """Remove a message's cache markers. Each request of a thread marks its last message, and may hold only four."""
    blocks = objects(message.get("content"))
    if not any("cache_control" in block for block in blocks):
        return message
    return message | {"content": [{key: each[key] for key in each if key != "cache_control"} for each in blocks]}


MESSAGES = AnthropicMessages()
