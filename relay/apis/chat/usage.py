"""Usage as OpenAI's APIs give it, and as the servers that copy them do."""

from typing import Any

from relay.apis.fields import counted, first_count, reported_cost
from relay.model.usage import Usage
from relay.util.jsonio import Json, count, label, obj

_CACHE_READS = ("prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens", "cache_read_input_tokens")


def read_usage(usage: Json, service_tier: Any) -> Usage:
    """Reads the names of both Chat Completions and Responses, since some servers mix them."""
    given = obj(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    made = obj(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    prompt = first_count(usage.get("prompt_tokens"), usage.get("input_tokens"))
    completion = first_count(usage.get("completion_tokens"), usage.get("output_tokens"))
    reasoning = first_count(made.get("reasoning_tokens"), usage.get("reasoning_tokens"))
    reads = [given.get("cached_tokens"), *map(usage.get, _CACHE_READS)]
    if prompt is not None and completion is not None:
        # Gemini's and xAI's endpoints bill thinking that only the total counts.
        unlisted = (count(usage.get("total_tokens")) or 0) - prompt - completion
        if unlisted > 0:
            completion, reasoning = completion + unlisted, reasoning or unlisted
    units = {
        "input_audio_tokens": given.get("audio_tokens"),
        "output_audio_tokens": made.get("audio_tokens"),
        "input_image_tokens": given.get("image_tokens"),
        "output_image_tokens": made.get("image_tokens"),
    }
    return Usage(
        prompt=prompt,
        completion=completion,
        cache_read=first_count(*filter(None, reads), *reads),
        cache_write=first_count(given.get("cache_write_tokens"), usage.get("cache_creation_input_tokens")),
        cache_write_12h=count(obj(given.get("cache_write_tokens_details")).get("ttl_12h_tokens")),
        reasoning=reasoning,
        reported_cost=reported_cost(usage),
        service_tier=label(service_tier),
        units=counted(units),
    )


def with_timings(usage: Json, timings: Json) -> Json:
    """llama.cpp always gives its counts as `timings`, where `prompt_n` leaves out what was cached."""
    fresh, cached = count(timings.get("prompt_n")), count(timings.get("cache_n"))
    if fresh is None:
        return usage
    counts = {"prompt_tokens": fresh + (cached or 0), "completion_tokens": timings.get("predicted_n")}
    has_own = "prompt_tokens" in usage or "input_tokens" in usage
    return {"cached_tokens": cached} | ({} if has_own else counts) | usage
