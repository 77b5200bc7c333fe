"""Knows what providers document of their prompt caches, and adds cache markers to requests."""

import re
from itertools import chain
from typing import Any

from relay.apis.fields import first_string
from relay.model.shared import once_each
from relay.net.addresses import host_of
from relay.util.jsonio import Json, label, obj, objects, parse_object, string

_USUAL_MINIMUM = 1024
_MINIMUMS = (
    (re.compile(r"claude-(?:opus-4[-.][56]|haiku-4[-.]5)|gemini-3"), 4096),
    (re.compile(r"anthropic\.claude-opus-4-7"), 4096),  # as Bedrock names it
    (re.compile(r"claude-(?:opus-4[-.]7|mythos-preview|3(?:[-.]5)?-haiku)|gemini-2\.5"), 2048),
    (re.compile(r"claude-(?:opus-5|(?:sonnet|haiku)-5[-.]5(?!\d)|fable|mythos)"), 512),
)
_CACHES = re.compile(r"claude|gemini-(?:2\.5|[3-9])|gpt-(?:4o|4\.1|[5-9])|\bo[134]\b|codex|deepseek-(?:chat|reasoner)")
_KEEPS_HALF_AN_HOUR = re.compile(r"gpt-(?:5\.[6-9]|[6-9])")
_KEEPS_UP_TO_A_DAY = re.compile(r"gpt-(?:4\.1|5)")
_KEEPS_IN_MEMORY = re.compile(r"gpt-4o|\bo[134]\b")
_SECONDS = {"5m": 300, "in_memory": 600, "30m": 1800, "1h": 3600, "12h": 43_200, "24h": 86_400}
_NO_DIAGNOSIS = ("unavailable", "previous_message_not_found")

_MOST_MARKERS = 4  # a request with more is refused
_HAS_A_MARKER = re.compile(rb'"cache_control"\s*:\s*\{')  # within a text, its quotes would be escaped
_MARKABLE = ("text", "image", "document", "tool_use", "tool_result")
# LiteLLM copies a marker in a tool message into `tool_result.content`, which is refused. This host moves it out.
_TAKES_MARKED_TOOL_MESSAGES = "openrouter.ai"


def shortest_cached(model: str) -> int:
    return next((tokens for pattern, tokens in _MINIMUMS if pattern.search(model.lower())), _USUAL_MINIMUM)


def is_known_to_cache(model: str) -> bool:
    return _CACHES.search(model.lower()) is not None


def marked_seconds(body: Json) -> int:
    """Return the longest lifetime that Anthropic's markers in a request ask for, or 0 if it has none."""
    within = (once_each(_marked_seconds, body.get(key)) for key in ("tools", "system", "messages"))
    return max(chain(_marked_seconds(body), *within), default=0)


def _marked_seconds(item: Json) -> list[int]:
    markers = [obj(each.get("cache_control")) for each in (item, *objects(item.get("content")))]
    return [_SECONDS.get(label(marker.get("ttl")), _SECONDS["5m"]) for marker in markers if marker]


def openai_seconds(body: Json) -> int | None:
    """Return the lifetime of a request's cache, or None for a model of which it is not known."""
    model = label(body.get("model")).lower()
    if "claude" in model:  # OpenRouter and others pass the markers on
        return marked_seconds(body) or None
    if asked := _SECONDS.get(label(obj(body.get("prompt_cache_options")).get("ttl"))):
        return asked
    if _KEEPS_HALF_AN_HOUR.search(model):
        return _SECONDS["30m"]
    if asked := _SECONDS.get(label(body.get("prompt_cache_retention"))):
        return asked
    if _KEEPS_UP_TO_A_DAY.search(model):
        return _SECONDS["24h"]
    return _SECONDS["in_memory"] if _KEEPS_IN_MEMORY.search(model) else None


def diagnosis_of(body: Json) -> str:
    """Return why the provider says that the cache missed, in Anthropic's field or in OpenAI's."""
    reason = first_string(obj(obj(body.get("diagnostics")).get("cache_miss_reason")), "type")
    reason = label(reason or obj(body.get("prompt_cache_diagnostics")).get("reason"))
    return "" if reason in _NO_DIAGNOSIS else reason.replace("_", " ")


def marked(data: bytes, *, only_for: str = "", upstream: str = "") -> tuple[Json, int] | None:
    """Add Anthropic's markers to the system prompt and the last three messages. Return the body and their number.

    `only_for` is a part of the model's name.
    """
    if _HAS_A_MARKER.search(data) or (body := parse_object(data)) is None:
        return None
    if only_for not in string(body.get("model")).lower():
        return None
    messages = objects(body.get("messages"))
    opening = [each for each in messages[:1] if each.get("role") in ("system", "developer")]
    number = int(_mark(body, "system") or any(_mark(each, "content") for each in opening))
    results = () if host_of(upstream) == _TAKES_MARKED_TOOL_MESSAGES else ("tool", "function")
    for message in reversed(messages):
        if number < _MOST_MARKERS and message.get("role") not in ("system", "developer", *results):
            number += _mark(message, "content")
    return (body, number) if number else None


def _mark(holder: Json, key: str) -> bool:
    """Mark the last block, and tell whether it could be. Neither thinking nor an empty text may carry a marker."""
    content: Any = holder.get(key)
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    last = objects(blocks)[-1] if objects(blocks) else {}
    if last.get("type") not in _MARKABLE or (last["type"] == "text" and not string(last.get("text")).strip()):
        return False
    last["cache_control"] = {"type": "ephemeral"}
    holder[key] = blocks
    return True
