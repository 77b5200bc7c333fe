"""What providers document of their prompt caches."""

import re

from relay.apis.fields import first_string
from relay.model.sharing import once
from relay.util.jsonio import Json, label, obj, objects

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


def shortest_cached(model: str) -> int:
    return next((tokens for pattern, tokens in _MINIMUMS if pattern.search(model.lower())), _USUAL_MINIMUM)


def is_known_to_cache(model: str) -> bool:
    return _CACHES.search(model.lower()) is not None


def marked_seconds(body: Json) -> int:
    """The longest lifetime that Anthropic's markers in a request ask for; 0 if it has none."""
    items = [item for key in ("tools", "system", "messages") for item in objects(body.get(key))]
    return max([_marked_seconds(body), *(once(_marked_seconds, item) for item in items)])


def _marked_seconds(item: Json) -> int:
    markers = [obj(each.get("cache_control")) for each in (item, *objects(item.get("content")))]
    return max((_SECONDS.get(label(marker.get("ttl")), _SECONDS["5m"]) for marker in markers if marker), default=0)


def openai_seconds(body: Json) -> int | None:
    """None for a model whose cache's lifetime is not known."""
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
    """Why the provider says that the cache missed, in Anthropic's field or in OpenAI's."""
    reason = first_string(obj(obj(body.get("diagnostics")).get("cache_miss_reason")), "type")
    reason = label(reason or obj(body.get("prompt_cache_diagnostics")).get("reason"))
    return "" if reason in _NO_DIAGNOSIS else reason.replace("_", " ")
