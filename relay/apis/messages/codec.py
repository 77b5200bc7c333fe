"""Reads Messages requests, replies and streams."""

import re
from collections.abc import Iterable

from relay.apis.base import BaseCodec
from relay.apis.cache_control import marked
from relay.apis.caching import diagnosis_of, marked_seconds
from relay.apis.content import Content, read_role, tool_result
from relay.apis.fields import read_arguments, read_error, schema_fields
from relay.apis.messages.shape import MESSAGES_SHAPE
from relay.apis.messages.stream import MessageStream
from relay.apis.messages.unfolding import events_of
from relay.apis.messages.usage import bills_of, usage_of
from relay.model.captures import Assembly
from relay.model.messages import Caching, Message, Reply, Request, ToolRequest
from relay.util.jsonio import Json, as_text, label, obj, objects, string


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

    def fold(self, events: Iterable[Json]) -> Assembly:
        stream = MessageStream()
        for event in events:
            stream.add(event)
        return stream.whole()

    def unfold(self, body: Json) -> list[Json]:
        return events_of(body)


def _without_markers(message: Json) -> Json:
    """Each request of a thread marks its own last message, and one request may hold only four markers."""
    blocks = objects(message.get("content"))
    if not any("cache_control" in block for block in blocks):
        return message
    return message | {"content": [{key: each[key] for key in each if key != "cache_control"} for each in blocks]}


MESSAGES = AnthropicMessages()
