"""Reads the cap that a request puts on its output, in any API."""

from relay.util.jsonio import Json, count, obj

_TABLES = ("generationConfig", "generation_config", "inferenceConfig")  # where some APIs keep their settings
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens")
_CHOICES = ("n", "candidateCount", "candidate_count")


def output_cap(parameters: Json) -> int | None:
    """Return the most tokens that all of a reply's choices may hold, or None if the request does not say."""
    cap = _setting(parameters, _CAPS)
    return cap and cap * (_setting(parameters, _CHOICES) or 1)


def _setting(parameters: Json, names: tuple[str, ...]) -> int | None:
    tables = (parameters, *(obj(parameters.get(name)) for name in _TABLES))
    return next(filter(None, (count(table.get(name)) for table in tables for name in names)), None)
