"""Reads and writes Anthropic's Messages."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from relay.apis.base import BaseCodec, joined_arguments, update_known
from relay.apis.content import Content, read_role, tool_result
from relay.apis.fields import counted, read_arguments, read_error, reported_cost, schema_fields, tool_request
from relay.apis.prompt_cache import diagnosis_of, marked, marked_seconds
from relay.apis.shapes import COMMON, MARKER, PART, TOOL
from relay.model.captures import Assembly
from relay.model.messages import Caching, Message, Reply, Request
from relay.model.usage import Bill, Usage, with_tokens_of
from relay.spec.kept import Fields, contents, labels
from relay.util.jsonio import Json, as_text, count, label, obj, objects, string, without
from relay.util.structs import Struct, field, replace

_DELTA_FIELDS = ("text", "thinking", "partial_json", "signature", "content", "encrypted_content")
_OF_THE_END = ("stop_reason", "stop_sequence")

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


class _Block(Struct):
    """Gathers the deltas of one content block in a stream."""

    _start: Json
    _fragments: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    _citations: list[Json] = []

    def add(self, delta: Json) -> None:
        if isinstance(text := delta.get("text"), str):  # nearly every event
            self._fragments["text"].append(text)
            return
        self._citations += objects([delta.get("citation")])
        for key in _DELTA_FIELDS:
            if isinstance(fragment := delta.get(key), str):
                self._fragments[key].append(fragment)

    def whole(self) -> Json:
        block = dict(self._start)
        for key, parts in self._fragments.items():
            block.setdefault("type", key)
            if key != "partial_json":
                block[key] = string(block.get(key)) + "".join(parts)
            elif any(parts):
                block["input"] = read_arguments(joined_arguments(parts))
        if self._citations:
            block["citations"] = [*objects(block.get("citations")), *self._citations]
        return block


def _update_usage(usage: Json, counts: Json) -> None:
    # No prompt is empty, so a delta whose input counts are all zero does not know them.
    if not any(value for key, value in counts.items() if "input" in key):
        counts = {key: value for key, value in counts.items() if not ("input" in key and usage.get(key))}
    update_known(usage, counts)


def _block_events(index: int, block: Json) -> Iterator[Json]:
    kind, start = string(block.get("type")), dict(block)
    deltas = []
    if kind.endswith("tool_use"):
        start["input"] = {}
        deltas.append({"type": "input_json_delta", "partial_json": as_text(block.get("input"))})
    for key in ("text", "thinking", "signature") if kind in ("text", "thinking") else ():
        if key in block:
            start[key] = ""
            deltas.append({"type": f"{key}_delta", key: block[key]})
    yield {"type": "content_block_start", "index": index, "content_block": start}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}


def _usage_of(body: Json) -> Usage:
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


def _bills_of(body: Json, own: Usage, handovers: list[Json]) -> list[Bill]:
    """Return a bill for each pass, or none if `own` is all. `own` counts only the passes of the model that answered."""
    iterations = objects(obj(body.get("usage")).get("iterations"))
    triggers = {label(obj(each.get("from")).get("model")): obj(each.get("trigger")) for each in handovers}
    fallback = next((each.get("model") for each in iterations if each.get("type") == "fallback_message"), None)
    answering, others = [], []
    for iteration in iterations:
        kind, model = label(iteration.get("type")), label(iteration.get("model"))
        usage = replace(_counts(iteration), service_tier=own.service_tier, region=own.region)
        if kind not in _ANSWERING:
            usage = usage if model else replace(usage, speed=own.speed)
            others.append(Bill(kind.removesuffix("_message"), model, usage))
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
                failed = block.get("is_error") is True
                results.append(tool_result(block.get("content"), tool_id=answered, failed=failed))
            elif kind.endswith("tool_use"):
                call = block.get("id"), block.get("name"), block.get("input")
                content.tools.append(tool_request(*call, run_by_provider=kind != "tool_use"))
            elif kind.endswith("_tool_result"):
                provider_results[answered] = as_text(block.get("content"))
            else:
                content.add(part)
        content.give_results(provider_results)
        return content.after(results, read_role(item.get("role")))

    def with_cache_markers(self, request: bytes, upstream: str) -> tuple[Json, int] | None:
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
            usage=_usage_of(body),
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
        reply.itemise(_bills_of(body, reply.usage, handovers))
        return reply

    def assemble_events(self, events: Iterable[Json]) -> Assembly:
        body: Json = {}
        usage: Json = {}
        blocks: list[_Block] = []
        by_index: dict[int, _Block] = {}
        has_started = has_stopped = False
        for event in events:
            kind, index = event.get("type"), count(event.get("index")) or 0
            if kind == "content_block_delta":
                if index not in by_index:
                    by_index[index] = _Block({})
                    blocks.append(by_index[index])
                by_index[index].add(obj(event.get("delta")))
            elif kind == "content_block_start":  # a fallback's block may take the index of the one that it cuts short
                by_index[index] = _Block(obj(event.get("content_block")))
                blocks.append(by_index[index])
            elif kind == "message_start":
                has_started = True
                body |= obj(event.get("message"))
                update_known(usage, body.get("usage"))
            elif kind == "message_delta":
                update_known(body, event.get("delta"))
                update_known(body, without(event, "type", "delta"))
                _update_usage(usage, obj(event.get("usage")))
            elif kind == "message_stop":
                has_stopped = True
            elif event.get("error"):
                body["error"] = event["error"]
        content = [*objects(body.get("content")), *(block.whole() for block in blocks)]
        lacks_start = not has_started and bool(content or usage)
        gap = "the stream had no opening event, so its token counts may be too low" if lacks_start else ""
        is_finished = has_stopped or bool(body.get("stop_reason"))
        return Assembly(body | {"content": content, "usage": usage}, is_finished, gap=gap)

    def to_events(self, body: Json) -> list[Json]:
        opening: Json = {"type": "message", "role": "assistant", "usage": {}} | body | {"content": []}
        events: list[Json] = [{"type": "message_start", "message": opening | dict.fromkeys(_OF_THE_END)}]
        for index, block in enumerate(objects(body.get("content"))):
            events += _block_events(index, block)
        ending = {key: body.get(key) for key in _OF_THE_END}
        usage = {"output_tokens": obj(body.get("usage")).get("output_tokens")}
        return [*events, {"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"}]


def _without_markers(message: Json) -> Json:
    """Remove a message's cache markers. Each request of a thread marks its last message, and may hold only four."""
    blocks = objects(message.get("content"))
    if not any("cache_control" in block for block in blocks):
        return message
    return message | {"content": [without(block, "cache_control") for block in blocks]}


MESSAGES = AnthropicMessages()
