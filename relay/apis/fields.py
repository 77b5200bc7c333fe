"""Reads the fields that several APIs have in common, and lists what `metadata_only` keeps of them."""

from dataclasses import replace
from typing import Any

from relay.model.messages import ToolSchema
from relay.model.sharing import once
from relay.spec.kept import ERROR, IDENTIFIERS, Fields, contents, counts, labels, one_of
from relay.util.jsonio import Json, as_text, count, label, loads, nests_deeper, obj, objects, parse_object, string

_ARGUMENT_DEPTH = 64

_TABLES = ("generationConfig", "generation_config", "inferenceConfig")  # where some APIs keep their settings
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens")
_CHOICES = ("n", "candidateCount", "candidate_count")

# A tool's result may be any JSON, so within content a key such as `type` or `name` can be the user's own.
_PART_TYPES = one_of(
    "text refusal thinking redacted_thinking input_text output_text summary_text reasoning_text encrypted_content "
    "image image_url input_image computer_screenshot document document_url file input_file input_audio audio_url "
    "video_url input_video search_result tool_reference"
)
MARKER: Fields = {"cache_control": {"type": one_of("ephemeral"), "ttl": one_of("5m 1h")}}
PART: Fields = {"type": _PART_TYPES} | contents("text refusal thinking") | MARKER

_FUNCTION = labels("type name model defer_loading") | contents("description parameters input_schema") | MARKER
TOOL: Fields = _FUNCTION | {"function": _FUNCTION, "custom": _FUNCTION, "tools": _FUNCTION}

COMMON: Fields = {
    **IDENTIFIERS,
    **ERROR,
    **labels("id type object model stream service_tier temperature top_p max_tokens system_fingerprint"),
    **counts("usage timings"),
    **contents("message Message msg detail status_msg error_msg errmsg errorMessage"),
    "errors": counts("code") | contents("message"),
    **counts("code status_code error_code success"),
    "Output": labels("__type"),
    "base_resp": counts("status_code") | contents("status_msg"),
    "metadata": IDENTIFIERS,
}
OPENAI_CACHING = (
    contents("prompt_cache_key")
    | labels("prompt_cache_retention")
    | {
        "prompt_cache_options": labels("mode ttl"),
        "prompt_cache_diagnostics": labels("type reason cache_missed_tokens"),
    }
)


def read_tools(value: Any) -> tuple[ToolSchema, ...]:
    return tuple(schema for tool in objects(value) for schema in once(_read_tool, tool))


def _read_tool(tool: Json) -> tuple[ToolSchema, ...]:
    if tool.get("type") == "namespace":
        members = read_tools(tool.get("tools"))
        prefix = label(tool.get("name"))
        is_deferred = tool.get("defer_loading") is True
        return tuple(
            replace(each, name=f"{prefix}.{each.name}", is_deferred=is_deferred or each.is_deferred) for each in members
        )
    inner = obj(tool.get("function")) or obj(tool.get("custom")) or tool
    settings = {key: value for key, value in inner.items() if key not in ("name", "description", "cache_control")}
    parameters = inner.get("parameters", inner.get("input_schema", settings))
    name = label(inner.get("name")) or label(tool.get("type")) or "unnamed"
    return (ToolSchema(name, string(inner.get("description")), obj(parameters), tool.get("defer_loading") is True),)


def read_arguments(value: Any) -> Json:
    """Return a tool's arguments as an object. Free-form or broken ones are kept under `input`."""
    if isinstance(value, str):
        if not value.strip():
            return {}
        try:
            parsed = loads(value)
        except ValueError:
            return {"input": value}
        return parsed if isinstance(parsed, dict) and not nests_deeper(parsed, _ARGUMENT_DEPTH) else {"input": value}
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"input": value}


def joined_arguments(fragments: list[str]) -> str:
    """Join streamed arguments. Some servers repeat all so far in each fragment, or all of them again in the last."""
    joined, last = "".join(fragments), next(filter(None, reversed(fragments)), "")
    is_repeated = joined != last and last.startswith(next(filter(None, fragments), ""))
    if is_repeated and parse_object(joined) is None and parse_object(last) is not None:
        return last
    return joined


def read_error(error: Any) -> str:
    if not error:
        return ""
    kind = label(obj(error).get("type")) or string(obj(error).get("status")) or label(obj(error).get("code"))
    message = string(obj(error).get("message"))
    return (": ".join(filter(None, (kind, message))) or as_text(error))[:2000]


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
    return tuple(obj(obj(obj(output_format).get("schema")).get("properties")))


def update_known(target: Json, source: Any) -> None:
    """Copy fields into `target`. The latest value wins, but a null never erases one."""
    target.update((key, value) for key, value in obj(source).items() if value is not None)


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
