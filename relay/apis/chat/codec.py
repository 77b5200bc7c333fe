"""Reads Chat Completions requests, replies and streams."""

import re
from collections.abc import Iterable

from relay.apis.base import BaseCodec
from relay.apis.cache_control import marked
from relay.apis.caching import diagnosis_of, openai_seconds
from relay.apis.chat.parts import inner_of, reasoning_of, tool_calls_of
from relay.apis.chat.shape import CHAT_SHAPE
from relay.apis.chat.stream import fold_chunks
from relay.apis.chat.unfolding import LAST_EVENT, chunks_of
from relay.apis.chat.usage import read_usage, with_timings
from relay.apis.content import Content, has_refusal, read_role
from relay.apis.fields import read_arguments, read_error, schema_fields
from relay.model.captures import Assembly
from relay.model.messages import Caching, Message, Reply, Request, ToolRequest
from relay.util.jsonio import Json, as_text, label, obj, objects


class ChatCompletions(BaseCodec):
    api = "chat"
    shape = CHAT_SHAPE
    caching = Caching(
        (
            "tool_choice",
            "thinking",
            "reasoning",
            "reasoning_effort",
            "prompt_cache_key",
            "speed",
            "verbosity",
            "response_format",
            "service_tier",
        )
    )
    first_token = re.compile(rb'"(?:content|reasoning|reasoning_content|refusal)": ?(?:"[^"]|\[ ?\{)|"function": ?\{')

    def read_request(self, body: Json) -> Request:
        request = super().read_request(body)
        request.output_fields = schema_fields(obj(body.get("response_format")).get("json_schema"))
        request.cache_seconds = openai_seconds(body)
        if request.streamed and obj(body.get("stream_options")).get("include_usage") is not True:
            request.usage_option = "stream_options.include_usage"
        return request

    def read_message(self, item: Json) -> tuple[Message, ...]:
        role = read_role(item.get("role"))
        return (_content(item, is_data=role == "tool").message(role, tool_id=label(item.get("tool_call_id"))),)

    def with_cache_markers(self, request: bytes) -> tuple[Json, int] | None:
        return marked(request, only_for="claude")

    def read_reply(self, body: Json) -> Reply | None:
        choices = objects(body.get("choices"))
        if not ("choices" in body or body.get("error")):
            return None
        choice = choices[0] if choices else {}
        message, reason = obj(choice.get("message")), label(choice.get("finish_reason"))
        content = _content(message or {"content": choice.get("text")})
        content.cite(_sources(body))
        error = read_error(body.get("error") or choice.get("error"))
        counts = obj(body.get("usage") or choice.get("usage"))
        return Reply(
            message=content.message("assistant"),
            usage=read_usage(with_timings(counts, obj(body.get("timings"))), body.get("service_tier")),
            model=label(body.get("model")),
            id=label(body.get("id")),
            finish_reason=reason,
            refused=bool(message.get("refusal")) or has_refusal(message.get("content")) or reason == "content_filter",
            is_capped=reason in ("length", "max_tokens"),
            is_paused=reason == "pause_turn",
            is_self_hosted="timings" in body or body.get("system_fingerprint") == "fp_ollama",
            cache_diagnosis=diagnosis_of(body),
            error=error or ("the provider ended the reply with an error" if reason == "error" else ""),
            incomplete=f"the first of {len(choices)} choices; the store has all" if len(choices) > 1 else "",
        )

    def fold(self, events: Iterable[Json]) -> Assembly:
        return fold_chunks(events)

    def unfold(self, body: Json) -> list[Json]:
        return chunks_of(body)

    def stream_of(self, body: Json, target: str) -> tuple[bytes, str]:
        stream, content_type = super().stream_of(body, target)
        return stream + LAST_EVENT, content_type


def _content(item: Json, *, is_data: bool = False) -> Content:
    content = Content(thoughts=[reasoning_of(item)], is_data=is_data).add(item.get("content")).add(item.get("refusal"))
    content.add(objects(item.get("images")))
    if (audio := obj(item.get("audio"))) and any(audio.values()):
        if not content.texts:
            content.add(audio.get("transcript"))
        content.keep("audio", {key: value for key, value in audio.items() if key != "transcript"})
    content.cite(item.get("annotations"))
    content.tools = [
        *map(_executed_tool, objects(item.get("executed_tools"))),
        *map(_tool_request, tool_calls_of(item)),
    ]
    return content


def _sources(body: Json) -> list[Json]:
    """Perplexity and xAI list them beside the choices."""
    cited = body.get("citations")
    addresses = [{"url": each} for each in cited if isinstance(each, str)] if isinstance(cited, list) else []
    return objects(body.get("search_results")) or addresses


def _tool_request(call: Json) -> ToolRequest:
    inner, is_custom = inner_of(call)
    arguments = {"input": as_text(inner.get("input"))} if is_custom else read_arguments(inner.get("arguments"))
    return ToolRequest(label(call.get("id")), label(inner.get("name")), arguments)


def _executed_tool(tool: Json) -> ToolRequest:
    """One that Groq ran."""
    name, result = label(tool.get("name") or tool.get("type")), tool.get("output") or tool.get("search_results")
    return ToolRequest("", name, read_arguments(tool.get("arguments")), True, as_text(result), kind="executed tool")


CHAT = ChatCompletions()
