"""Reads and writes OpenAI's Chat Completions, which many servers nearly speak."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from relay.apis.base import BaseCodec, joined_arguments, update_known
from relay.apis.content import Content, has_refusal, read_role
from relay.apis.fields import first_string, read_arguments, read_error, schema_fields, tool_request, usage_in
from relay.apis.prompt_cache import diagnosis_of, marked, openai_seconds
from relay.apis.shapes import COMMON, MARKER, OPENAI_CACHING, PART, TOOL
from relay.model.captures import Assembly
from relay.model.messages import Caching, Message, Reply, Request, ToolRequest
from relay.spec.kept import ERROR, Fields, contents, counts, labels
from relay.util.jsonio import Json, as_text, count, label, obj, objects, parse_object, string, without
from relay.util.structs import Struct, field

_LATEST = (  # the fields whose last value in a stream is the reply's
    "id",
    "model",
    "service_tier",
    "system_fingerprint",
    "error",
    "timings",
    "citations",
    "search_results",
    "prompt_cache_diagnostics",
)
_LISTED = ("images", "annotations")  # the lists that grow with each delta
_LAST_EVENT = b"data: [DONE]\n\n"

_TOOL_CALL = labels("name") | contents("arguments input")
MESSAGE: Fields = {
    **labels("role tool_call_id"),
    **contents("refusal reasoning reasoning_content"),
    **MARKER,
    "content": PART,
    "function_call": _TOOL_CALL,
    "tool_calls": labels("id type") | _TOOL_CALL | {"function": _TOOL_CALL, "custom": _TOOL_CALL},
}
CHAT_SHAPE: Fields = {
    **COMMON,
    **OPENAI_CACHING,
    **labels("max_completion_tokens reasoning_effort verbosity speed provider"),
    **contents("tool_choice response_format"),
    "reasoning": labels("effort"),
    "stream_options": labels("include_usage"),
    "thinking": labels("type budget_tokens"),
    "messages": MESSAGE,
    "tools": TOOL,
    "choices": labels("index finish_reason") | contents("text") | counts("usage") | ERROR | {"message": MESSAGE},
}


def _reasoning_of(item: Json) -> str:
    """Read the reasoning from one field only, since several servers mirror the same text in two."""
    if text := first_string(item, "reasoning_content", "reasoning"):
        return text
    return "".join(first_string(detail, "text", "summary") for detail in objects(item.get("reasoning_details")))


def _tool_calls_of(item: Json) -> list[Json]:
    """Return a message's tool calls. Some servers fill the fields that they do not use with blanks."""
    legacy = obj(item.get("function_call"))
    return objects(item.get("tool_calls")) or ([{"function": legacy}] if any(legacy.values()) else [])


def _inner_of(call: Json) -> tuple[Json, bool]:
    """Return a tool call's name and arguments, and whether they are free-form."""
    function, custom = obj(call.get("function")), obj(call.get("custom"))
    if any(custom.values()) and call.get("type") != "function":
        return custom, True
    return function or call, False


class _ToolCall(Struct):
    id: str = ""
    name: str = ""
    is_custom: bool = False
    fragments: list[str] = []

    def whole(self) -> Json:
        kind, key = ("custom", "input") if self.is_custom else ("function", "arguments")
        return {"id": self.id, "type": kind, kind: {"name": self.name, key: joined_arguments(self.fragments)}}


class _Choice(Struct):
    """Gathers the deltas of one choice in a stream."""

    finish_reason: str = ""
    _error: Any = None
    _texts: list[str] = []
    _thoughts: list[str] = []
    _refusal: list[str] = []
    _other_parts: list[Json] = []
    _lists: defaultdict[str, list[Json]] = field(default_factory=lambda: defaultdict(list))
    _executed: dict[int | None, Json] = {}
    _calls: list[_ToolCall] = []
    _by_index: dict[int | None, _ToolCall] = {}

    def add(self, choice: Json) -> None:
        delta = obj(choice.get("delta")) or {"content": string(choice.get("text"))}
        self.finish_reason = string(choice.get("finish_reason")) or self.finish_reason
        self._error = choice.get("error") or self._error
        if len(delta) == 1 and isinstance(text := delta.get("content"), str):  # nearly every event
            self._texts.append(text)
            return
        self._add_content(delta.get("content"))
        self._thoughts.append(_reasoning_of(delta))
        self._texts.append(string(obj(delta.get("audio")).get("transcript")))
        self._refusal.append(string(delta.get("refusal")))
        for key in _LISTED:
            self._lists[key] += objects(delta.get(key))
        for tool in objects(delta.get("executed_tools")):  # each is sent again once it has its output
            self._executed[count(tool.get("index"))] = tool
        for fragment in _tool_calls_of(delta):
            self._add_tool_fragment(fragment)

    def _add_content(self, value: Any) -> None:
        for part in value if isinstance(value, list) else [value]:
            content = Content().add(part)
            self._texts += content.texts
            self._thoughts += content.thoughts
            if content.media or content.blocks:
                self._other_parts.append(part)

    def _add_tool_fragment(self, fragment: Json) -> None:
        inner, is_custom = _inner_of(fragment)
        index, call_id, name = count(fragment.get("index")), label(fragment.get("id")), label(inner.get("name"))
        call = self._continued(index, call_id, name, has_arguments=bool(inner.get("arguments")))
        if call is None:
            self._calls.append(call := _ToolCall())
        self._by_index[index] = call
        call.id, call.name = call.id or call_id, call.name or name
        call.is_custom |= is_custom
        call.fragments.append(as_text(inner.get("arguments", inner.get("input"))))

    def _continued(self, index: int | None, call_id: str, name: str, *, has_arguments: bool) -> _ToolCall | None:
        """Return the call that a fragment belongs to, unless it starts another."""
        call = self._by_index.get(index) or (self._calls[-1] if self._calls and index is None else None)
        if call and call_id and call.id and call_id != call.id:
            # At one index, a new id with a name is a new call; without a name, the same call renamed.
            known = next((each for each in self._calls if each.id == call_id), None)
            return known or (None if name or index is None else call)
        if call and name and call.name and not call_id:  # with no id, only the name or whole arguments can tell
            is_whole = has_arguments and parse_object("".join(call.fragments)) is not None
            return None if name != call.name or is_whole else call
        return call

    def whole(self) -> Json:
        text = "".join(self._texts)
        message = {
            "role": "assistant",
            "content": [{"type": "text", "text": text}, *self._other_parts] if self._other_parts else text,
            "reasoning_content": "".join(self._thoughts),
            "refusal": "".join(self._refusal),
            "executed_tools": list(self._executed.values()),
            "tool_calls": [call.whole() for call in self._calls],
            **self._lists,
        }
        choice = {"message": {key: value for key, value in message.items() if value}}
        return choice | {"finish_reason": self.finish_reason} | ({"error": self._error} if self._error else {})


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

    def with_cache_markers(self, request: bytes, upstream: str) -> tuple[Json, int] | None:
        return marked(request, only_for="claude", upstream=upstream)

    def read_reply(self, body: Json) -> Reply | None:
        choices = objects(body.get("choices"))
        if not ("choices" in body or body.get("error")):
            return None
        choice = choices[0] if choices else {}
        message, reason = obj(choice.get("message")), label(choice.get("finish_reason"))
        content = _content(message or {"content": choice.get("text")})
        content.cite(_sources(body))
        error = read_error(body.get("error") or choice.get("error"))
        return Reply(
            message=content.message("assistant"),
            usage=usage_in(body, obj(body.get("usage") or choice.get("usage"))),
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

    def assemble_events(self, events: Iterable[Json]) -> Assembly:
        body: Json = {}
        usage: Json = {}
        choices: defaultdict[int, _Choice] = defaultdict(_Choice)
        for event in events:
            for key in _LATEST:
                if event.get(key):  # Azure sends late chunks with a blank id and model
                    body[key] = event[key]
            update_known(usage, event.get("usage") or obj(event.get("x_groq")).get("usage"))
            for choice in objects(event.get("choices")):
                choices[count(choice.get("index")) or 0].add(choice)
                update_known(usage, choice.get("usage"))
        body |= {"choices": [choices[index].whole() for index in sorted(choices)], "usage": usage}
        return Assembly(body, any(choice.finish_reason for choice in choices.values()))

    def to_events(self, body: Json) -> list[Json]:
        head = {"id": "", "created": 0} | without(body, "choices", "usage")
        head["object"] = "chat.completion.chunk"
        chunks = []
        for index, choice in enumerate(objects(body.get("choices"))):
            delta = {"role": "assistant"} | obj(choice.get("message"))
            if calls := objects(delta.get("tool_calls")):
                delta["tool_calls"] = [call | {"index": number} for number, call in enumerate(calls)]
            chunks.append(head | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]})
            chunks.append(
                head | {"choices": [{"index": index, "delta": {}, "finish_reason": choice.get("finish_reason")}]}
            )
        return [*chunks, head | {"choices": [], "usage": body["usage"]}] if body.get("usage") else chunks

    def stream_of(self, body: Json, target: str) -> tuple[bytes, str]:
        stream, content_type = super().stream_of(body, target)
        return stream + _LAST_EVENT, content_type


def _content(item: Json, *, is_data: bool = False) -> Content:
    content = Content(thoughts=[_reasoning_of(item)], is_data=is_data).add(item.get("content")).add(item.get("refusal"))
    content.add(objects(item.get("images")))
    if (audio := obj(item.get("audio"))) and any(audio.values()):
        if not content.texts:
            content.add(audio.get("transcript"))
        content.keep("audio", without(audio, "transcript"))
    content.cite(item.get("annotations"))
    content.tools = [
        *map(_executed_tool, objects(item.get("executed_tools"))),
        *map(_tool_request, _tool_calls_of(item)),
    ]
    return content


def _sources(body: Json) -> list[Json]:
    """Return the sources that Perplexity and xAI list beside the choices."""
    cited = body.get("citations")
    addresses = [{"url": each} for each in cited if isinstance(each, str)] if isinstance(cited, list) else []
    return objects(body.get("search_results")) or addresses


def _tool_request(call: Json) -> ToolRequest:
    inner, is_custom = _inner_of(call)
    arguments = {"input": as_text(inner.get("input"))} if is_custom else inner.get("arguments")
    return tool_request(call.get("id"), inner.get("name"), arguments)


def _executed_tool(tool: Json) -> ToolRequest:
    """Read a tool call that Groq ran."""
    name, result = label(tool.get("name") or tool.get("type")), tool.get("output") or tool.get("search_results")
    return ToolRequest("", name, read_arguments(tool.get("arguments")), True, as_text(result), kind="executed tool")


CHAT = ChatCompletions()
