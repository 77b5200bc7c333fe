"""Parts of a chat message that are read alike whole and streamed."""

from relay.apis.fields import first_string
from relay.util.jsonio import Json, obj, objects


def reasoning_of(item: Json) -> str:
    """One field only: several servers mirror the same text in two."""
    if text := first_string(item, "reasoning_content", "reasoning"):
        return text
    return "".join(first_string(detail, "text", "summary") for detail in objects(item.get("reasoning_details")))


def tool_calls_of(item: Json) -> list[Json]:
    """Some servers fill the fields that they do not use with blanks."""
    legacy = obj(item.get("function_call"))
    return objects(item.get("tool_calls")) or ([{"function": legacy}] if any(legacy.values()) else [])


def inner_of(call: Json) -> tuple[Json, bool]:
    """A tool call's name and arguments, and whether they are free-form."""
    function, custom = obj(call.get("function")), obj(call.get("custom"))
    if any(custom.values()) and call.get("type") != "function":
        return custom, True
    return function or call, False
