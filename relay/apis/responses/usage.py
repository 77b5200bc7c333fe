"""What a response's hosted tools add to its usage."""

from collections import Counter
from dataclasses import replace

from relay.apis.chat.usage import read_usage, with_timings
from relay.apis.fields import counted
from relay.model.usage import Bill, Usage
from relay.util.jsonio import Json, count, label, obj, objects, string

_BILLED_BY_TIME = ("code_interpreter_call",)


def usage_with_tools(body: Json, items: list[Json]) -> Usage:
    usage = read_usage(with_timings(obj(body.get("usage")), obj(body.get("timings"))), body.get("service_tier"))
    kinds = Counter(string(item.get("type")) for item in items)
    actions = [obj(item.get("action")) for item in items if item.get("type") == "web_search_call"]
    searches = len([action for action in actions if action.get("type", "search") == "search"])  # opening a page is free
    billed = count(obj(obj(body.get("tool_usage")).get("web_search")).get("num_requests"))
    units = {"web_searches": searches if billed is None else billed, "storage_searches": kinds["file_search_call"]}
    unknown = []
    if any(kinds[kind] for kind in _BILLED_BY_TIME) or any(map(_is_hosted_shell, items)):
        unknown.append("hosted containers")
    if kinds["image_generation_call"] and not _image_usage(body).prompt:
        unknown.append("generated images")
    return replace(
        usage,
        web_searches=searches or billed or None,
        units={**usage.units, **counted(units)},
        unknown_charges=tuple(unknown),
    )


def _is_hosted_shell(item: Json) -> bool:
    return item.get("type") == "shell_call" and obj(item.get("environment")).get("type") == "container_reference"


def _image_usage(body: Json) -> Usage:
    return read_usage(obj(obj(body.get("tool_usage")).get("image_gen")), None)


def image_bills(body: Json, own: Usage) -> list[Bill]:
    """The image tool is another model, whose tokens the response's own usage leaves out."""
    usage = _image_usage(body)
    if not usage.prompt:
        return []
    tool = next((each for each in objects(body.get("tools")) if each.get("type") == "image_generation"), {})
    model = label(tool.get("model")) or "an unnamed image model"
    return [Bill("answer", "", own), Bill("image generation", model, usage)]
