"""Writes a reply as a provider would, in the three APIs that agents speak most."""

import json
from collections.abc import Sequence

from relay.apis.chat import CHAT
from relay.apis.messages import MESSAGES
from relay.apis.responses import RESPONSES
from relay.util.jsonio import Json, dumps
from relay.util.structs import Struct


class ReplyParts(Struct):
    text: str = ""
    reasoning: str = ""
    tools: list[tuple[str, Json | str]] = []  # a string is free-form input
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    tool_ids: Sequence[str] = ()

    def tool_id(self, index: int, prefix: str) -> str:
        return self.tool_ids[index] if self.tool_ids else f"{prefix}_{index}"


def can_render(api: str) -> bool:
    return api in _RENDERERS


def whole_reply(api: str, parts: ReplyParts, model: str, number: object) -> Json:
    """Render a reply that is not streamed. Its ids are made from `number`."""
    return _RENDERERS[api](parts, model, number)


def written_reply(api: str, parts: ReplyParts, model: str, number: object, *, is_streamed: bool) -> tuple[bytes, str]:
    """Return a reply's bytes and their content type."""
    body = whole_reply(api, parts, model, number)
    codec = next(each for each in (CHAT, MESSAGES, RESPONSES) if each.api == api)
    return codec.stream_of(body, "") if is_streamed else (dumps(body), "application/json")


def _chat(parts: ReplyParts, model: str, number: object) -> Json:
    calls = [
        {
            "index": index,
            "id": parts.tool_id(index, f"call_{number}"),
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for index, (name, arguments) in enumerate(parts.tools)
    ]
    message: Json = {"role": "assistant", "content": parts.text or None, "reasoning_content": parts.reasoning or None}
    message |= {"tool_calls": calls} if calls else {}
    usage = {
        "prompt_tokens": parts.prompt_tokens,
        "completion_tokens": parts.completion_tokens,
        "total_tokens": parts.prompt_tokens + parts.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": parts.cached_tokens},
    }
    head, end = {"id": f"chatcmpl-{number}", "model": model, "created": 0}, "tool_calls" if calls else "stop"
    return head | {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": end}],
        "usage": usage,
    }


def _messages(parts: ReplyParts, model: str, number: object) -> Json:
    blocks: list[Json] = []
    if parts.reasoning:
        blocks.append({"type": "thinking", "thinking": parts.reasoning, "signature": "c2ln"})
    if parts.text:
        blocks.append({"type": "text", "text": parts.text})
    blocks += [
        {"type": "tool_use", "id": parts.tool_id(index, f"toolu_{number}"), "name": name, "input": arguments}
        for index, (name, arguments) in enumerate(parts.tools)
    ]
    usage = {
        "input_tokens": parts.prompt_tokens - parts.cached_tokens,
        "cache_read_input_tokens": parts.cached_tokens,
        "output_tokens": parts.completion_tokens,
    }
    stop = {"stop_reason": "tool_use" if parts.tools else "end_turn", "stop_sequence": None}
    head = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": model, "usage": usage}
    return head | stop | {"content": blocks}


def _responses(parts: ReplyParts, model: str, number: object) -> Json:
    items: list[Json] = []
    if parts.reasoning:
        summary = {"type": "summary_text", "text": parts.reasoning}
        items.append({"type": "reasoning", "id": f"rs_{number}", "summary": [summary], "encrypted_content": "c2ln"})
    if parts.text:
        text = {"type": "output_text", "text": parts.text, "annotations": []}
        message = {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed"}
        items.append(message | {"content": [text]})
    for index, (name, arguments) in enumerate(parts.tools):
        namespace, _, name = name.rpartition(".")
        call_id = parts.tool_id(index, f"call_{number}")
        item = {"id": f"fc_{number}_{index}", "call_id": call_id, "name": name, "status": "completed"}
        item |= {"namespace": namespace} if namespace else {}
        if isinstance(arguments, str):
            items.append(item | {"type": "custom_tool_call", "input": arguments})
        else:
            items.append(item | {"type": "function_call", "arguments": json.dumps(arguments)})
    usage = {
        "input_tokens": parts.prompt_tokens,
        "input_tokens_details": {"cached_tokens": parts.cached_tokens},
        "output_tokens": parts.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": parts.prompt_tokens + parts.completion_tokens,
    }
    head: Json = {"id": f"resp_{number}", "object": "response", "created_at": 0, "model": model}
    return head | {"status": "completed", "output": items, "usage": usage}


_RENDERERS = {"chat": _chat, "messages": _messages, "responses": _responses}
