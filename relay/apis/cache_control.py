"""Puts Anthropic's cache markers in a request: on the system prompt, and on the last three messages."""

import re
from typing import Any

from relay.net.addresses import host_and_port
from relay.util.jsonio import Json, objects, parse_object, string

_MOST_MARKERS = 4  # a request with more is refused
_HAS_A_MARKER = re.compile(rb'"cache_control"\s*:\s*\{')  # within a text, its quotes would be escaped
_MARKABLE = ("text", "image", "document", "tool_use", "tool_result")
# LiteLLM copies a marker in a tool message into `tool_result.content`, which is refused. This host moves it out.
_TAKES_MARKED_TOOL_MESSAGES = "openrouter.ai"


def marked(data: bytes, *, only_for: str = "", upstream: str = "") -> tuple[Json, int] | None:
    """The body, and how many markers it got. `only_for` is a part of the model's name."""
    if _HAS_A_MARKER.search(data) or (body := parse_object(data)) is None:
        return None
    if only_for not in string(body.get("model")).lower():
        return None
    messages = objects(body.get("messages"))
    opening = [each for each in messages[:1] if each.get("role") in ("system", "developer")]
    number = int(_mark(body, "system") or any(_mark(each, "content") for each in opening))
    host, _ = host_and_port(upstream) or ("", 0)
    results = () if host == _TAKES_MARKED_TOOL_MESSAGES else ("tool", "function")
    for message in reversed(messages):
        if number < _MOST_MARKERS and message.get("role") not in ("system", "developer", *results):
            number += _mark(message, "content")
    return (body, number) if number else None


def _mark(holder: Json, key: str) -> bool:
    """Neither thinking nor an empty text may carry one."""
    content: Any = holder.get(key)
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    last = objects(blocks)[-1] if objects(blocks) else {}
    if last.get("type") not in _MARKABLE or (last["type"] == "text" and not string(last.get("text")).strip()):
        return False
    last["cache_control"] = {"type": "ephemeral"}
    holder[key] = blocks
    return True
