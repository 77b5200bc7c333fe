"""What Langfuse does not take from a model call's OpenInference attributes, under its own names."""

from collections.abc import Iterator

from relay.model.spans import ModelCall
from relay.model.times import timestamp
from relay.model.usage import Usage
from relay.util.jsonio import Json, as_text, present


def attributes_of(call: ModelCall) -> Iterator[tuple[str, str]]:
    yield "langfuse.observation.usage_details", as_text(_usage(call.reply.usage) or None)
    if cost := call.cost:
        dollars = present({"input": cost.prompt, "output": cost.completion, "total": cost.total})
        yield "langfuse.observation.cost_details", as_text(dollars)
    if call.first_token_at is not None:
        yield "langfuse.observation.completion_start_time", timestamp(call.first_token_at)


def _usage(usage: Usage) -> Json:
    """Langfuse adds its counts up, so no token may stand in two."""
    counts = {
        "input": _without(usage.prompt, usage.cache_read, usage.cache_write),
        "input_cached_tokens": usage.cache_read,
        "input_cache_creation": usage.cache_write,
        "output": _without(usage.completion, usage.reasoning),
        "output_reasoning_tokens": usage.reasoning,
    }
    return present(counts)


def _without(whole: int | None, *parts: int | None) -> int | None:
    return None if whole is None else max(0, whole - sum(part or 0 for part in parts))
