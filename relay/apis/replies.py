"""Writes a reply as a provider would, in the three APIs that agents speak most."""

import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

from relay.apis.chat.codec import CHAT
from relay.apis.messages.codec import MESSAGES
from relay.apis.responses.codec import RESPONSES
from relay.util.jsonio import Json


@dataclass
class Words:
    text: str = ""
    reasoning: str = ""
    tools: list[tuple[str, Json | str]] = field(default_factory=list)  # a string is free-form input
    _: KW_ONLY
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    tool_ids: Sequence[str] = ()

    def tool_id(self, index: int, prefix: str) -> str:
        return self.tool_ids[index] if self.tool_ids else f"{prefix}_{index}"


def can_say(api: str) -> bool:
    return api in _RENDERERS


def whole_reply(api: str, words: Words, model: str, number: object) -> Json:
    """`number` makes its ids."""
    return _RENDERERS[api](words, model, number)


def streamed_reply(api: str, words: Words, model: str, number: object) -> bytes:
    codec = next(each for each in (CHAT, MESSAGES, RESPONSES) if each.api == api)
    return codec.stream_of(whole_reply(api, words, model, number), "")[0]


def _chat(words: Words, model: str, number: object) -> Json:
    calls = [
        {
            "index": index,
            "id": words.tool_id(index, f"call_{number}"),
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for index, (name, arguments) in enumerate(words.tools)
    ]
    message: Json = {"role": "assistant", "content": words.text or None, "reasoning_content": words.reasoning or None}
    message |= {"tool_calls": calls} if calls else {}
    usage = {
        "prompt_tokens": words.prompt_tokens,
        "completion_tokens": words.completion_tokens,
        "total_tokens": words.prompt_tokens + words.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": words.cached_tokens},
    }
    head, end = {"id": f"chatcmpl-{number}", "model": model, "created": 0}, "tool_calls" if calls else "stop"
    return head | {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": end}],
        "usage": usage,
    }


def _messages(words: Words, model: str, number: object) -> Json:
    blocks: list[Json] = []
    if words.reasoning:
        blocks.append({"type": "thinking", "thinking": words.reasoning, "signature": "c2ln"})
    if words.text:
        blocks.append({"type": "text", "text": words.text})
    blocks += [
        {"type": "tool_use", "id": words.tool_id(index, f"toolu_{number}"), "name": name, "input": arguments}
        for index, (name, arguments) in enumerate(words.tools)
    ]
    usage = {
        "input_tokens": words.prompt_tokens - words.cached_tokens,
        "cache_read_input_tokens": words.cached_tokens,
        "output_tokens": words.completion_tokens,
    }
    stop = {"stop_reason": "tool_use" if words.tools else "end_turn", "stop_sequence": None}
    head = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": model, "usage": usage}
    return head | stop | {"content": blocks}


def _responses(words: Words, model: str, number: object) -> Json:
    items: list[Json] = []
    if words.reasoning:
        summary = {"type": "summary_text", "text": words.reasoning}
        items.append({"type": "reasoning", "id": f"rs_{number}", "summary": [summary], "encrypted_content": "c2ln"})
    if words.text:
        text = {"type": "output_text", "text": words.text, "annotations": []}
        message = {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed"}
        items.append(message | {"content": [text]})
    for index, (name, arguments) in enumerate(words.tools):
        namespace, _, name = name.rpartition(".")
        call_id = words.tool_id(index, f"call_{number}")
        item = {"id": f"fc_{number}_{index}", "call_id": call_id, "name": name, "status": "completed"}
        item |= {"namespace": namespace} if namespace else {}
        if isinstance(arguments, str):
            items.append(item | {"type": "custom_tool_call", "input": arguments})
        else:
            items.append(item | {"type": "function_call", "arguments": json.dumps(arguments)})
    usage = {
        "input_tokens": words.prompt_tokens,
        "input_tokens_details": {"cached_tokens": words.cached_tokens},
        "output_tokens": words.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": words.prompt_tokens + words.completion_tokens,
    }
    head: Json = {"id": f"resp_{number}", "object": "response", "created_at": 0, "model": model}
    return head | {"status": "completed", "output": items, "usage": usage}


_RENDERERS = {"chat": _chat, "messages": _messages, "responses": _responses}
