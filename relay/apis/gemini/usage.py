"""What a Gemini call used."""

import re
from collections import Counter

from relay.apis.fields import counted
from relay.model.usage import NO_USAGE, Usage, known_sum
from relay.util.jsonio import Json, count, label, obj, objects

_MODALITIES = {"IMAGE": "image", "VIDEO": "video", "AUDIO": "audio", "2": "image", "3": "video", "4": "audio"}
_DETAILS = {
    "promptTokensDetails": "input_{}_tokens",
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
_SEARCH_BILLED_BY_PROMPT = re.compile(r"gemini-[12]\b")  # later models are billed for each query


def usage_of(body: Json, grounding: Json) -> Usage:
    """Google leaves out a count that is zero."""
    counts = obj(body.get("usageMetadata"))
    prompt, thoughts = count(counts.get("promptTokenCount")), count(counts.get("thoughtsTokenCount"))
    if prompt is None:
        return NO_USAGE
    queries = grounding.get("webSearchQueries")
    searches = len(list(filter(None, queries))) if isinstance(queries, list) else 0
    billed = min(searches, 1) if _SEARCH_BILLED_BY_PROMPT.search(label(body.get("modelVersion"))) else searches
    used_maps = any("maps" in chunk for chunk in objects(grounding.get("groundingChunks")))
    return Usage(
        prompt=known_sum(prompt, count(counts.get("toolUsePromptTokenCount"))),
        completion=(count(counts.get("candidatesTokenCount")) or 0) + (thoughts or 0),
        cache_read=count(counts.get("cachedContentTokenCount")) or 0,
        reasoning=thoughts,
        web_searches=searches or None,
        service_tier=_tier(counts),
        units=counted(_by_modality(counts) | {"web_searches": billed}),
        unknown_charges=("grounding with maps",) if used_maps else (),
    )


def _tier(counts: Json) -> str:
    """Vertex's traffic types are ON_DEMAND, ON_DEMAND_FLEX and so on, or their numbers."""
    said = label(counts.get("serviceTier") or counts.get("trafficType")).lower()
    return next((tier for tier in ("flex", "priority", "provisioned") if tier in said), "")


def _by_modality(counts: Json) -> dict[str, int]:
    units = Counter[str]()
    for key, unit in _DETAILS.items():
        for detail in objects(counts.get(key)):
            if modality := _MODALITIES.get(label(detail.get("modality"))):
                units[unit.format(modality)] += count(detail.get("tokenCount")) or 0
    return dict(units)
