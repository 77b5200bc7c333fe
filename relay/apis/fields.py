"""Reads the fields that several APIs have in common."""

from typing import Any

from relay.model.messages import ToolRequest, ToolSchema
from relay.model.shared import once_each
from relay.model.usage import Usage
from relay.util.jsonio import Json, as_text, count, label, nests_deeper, obj, parse_object, string, without
from relay.util.structs import replace

_ARGUMENT_DEPTH = 64

_TABLES = ("generationConfig", "generation_config", "inferenceConfig")  # where some APIs keep their settings
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens")
_CHOICES = ("n", "candidateCount", "candidate_count")

_CACHE_READS = ("prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens", "cache_read_input_tokens")


def read_tools(value: Any) -> tuple[ToolSchema, ...]:
    return tuple(once_each(_read_tool, value))


def _read_tool(tool: Json) -> tuple[ToolSchema, ...]:
    if tool.get("type") == "namespace":
        members = read_tools(tool.get("tools"))
        prefix = label(tool.get("name"))
        is_deferred = tool.get("defer_loading") is True
        return tuple(
            replace(each, name=f"{prefix}.{each.name}", is_deferred=is_deferred or each.is_deferred) for each in members
        )
    inner = obj(tool.get("function")) or obj(tool.get("custom")) or tool
    settings = without(inner, "name", "description", "cache_control")
    parameters = inner.get("parameters", inner.get("input_schema", settings))
    name = label(inner.get("name")) or label(tool.get("type")) or "unnamed"
    return (ToolSchema(name, string(inner.get("description")), obj(parameters), tool.get("defer_loading") is True),)


def tool_schema(fields: Json, parameters: Any) -> ToolSchema:
    return ToolSchema(label(fields.get("name")), string(fields.get("description")), obj(parameters))


def tool_request(call_id: Any, name: Any, arguments: Any, *, run_by_provider: bool = False) -> ToolRequest:
    return ToolRequest(label(call_id), label(name), read_arguments(arguments), run_by_provider)


def read_arguments(value: Any) -> Json:
    """Return a tool's arguments as an object. Free-form or broken ones are kept under `input`."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return {}
    if isinstance(value, str) and (parsed := parse_object(value)) is not None:
        return {"input": value} if nests_deeper(parsed, _ARGUMENT_DEPTH) else parsed
    return value if isinstance(value, dict) else {"input": value}


def read_error(error: Any) -> str:
    if not error:
        return ""
    kind = label(obj(error).get("type")) or string(obj(error).get("status")) or label(obj(error).get("code"))
    message = string(obj(error).get("message"))
    return (": ".join(filter(None, (kind, message))) or as_text(error))[:2000]


def read_usage(usage: Json, service_tier: Any) -> Usage:
    """Read usage by the names of both Chat Completions and Responses, since some servers mix them."""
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


def usage_in(body: Json, usage: Json) -> Usage:
    """Read a reply's usage, with the counts that llama.cpp gives as `timings`. Its `prompt_n` leaves out the cache."""
    timings = obj(body.get("timings"))
    fresh, cached = count(timings.get("prompt_n")), count(timings.get("cache_n"))
    if fresh is not None:
        counts = {"prompt_tokens": fresh + (cached or 0), "completion_tokens": timings.get("predicted_n")}
        has_own = "prompt_tokens" in usage or "input_tokens" in usage
        usage = {"cached_tokens": cached} | ({} if has_own else counts) | usage
    return read_usage(usage, body.get("service_tier"))


def reported_cost(usage: Json) -> float | None:
    cost = _dollars(usage.get("cost"))
    if usage.get("is_byok") is not True:
        return cost
    # With the user's own key, OpenRouter's cost is its fee alone.
    upstream = _dollars(obj(usage.get("cost_details")).get("upstream_inference_cost"))
    return None if upstream is None else upstream + (cost or 0)


def _dollars(value: Any) -> float | None:
    if isinstance(value, dict):
        value = next((value[key] for key in ("total", "total_cost", "usd") if key in value), None)
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e9 else None


def schema_fields(output_format: Any) -> tuple[str, ...]:
    """Return the names of the fields in the JSON schema that a reply must follow."""
    return tuple(obj(obj(obj(output_format).get("schema")).get("properties")))


def first_string(holder: Json, *keys: str) -> str:
    return next(filter(None, (string(holder.get(key)) for key in keys)), "")


def first_count(*values: Any) -> int | None:
    return next((number for value in values if (number := count(value)) is not None), None)


def counted(units: Json) -> dict[str, int]:
    """Return the units that are counts, and not zero."""
    return {name: number for name, value in units.items() if (number := count(value))}


def output_cap(parameters: Json) -> int | None:
    """Return the most tokens that all of a reply's choices may hold, or None if the request does not say."""
    cap = _setting(parameters, _CAPS)
    return cap and cap * (_setting(parameters, _CHOICES) or 1)


def _setting(parameters: Json, names: tuple[str, ...]) -> int | None:
    tables = (parameters, *(obj(parameters.get(name)) for name in _TABLES))
    return next(filter(None, (count(table.get(name)) for table in tables for name in names)), None)
