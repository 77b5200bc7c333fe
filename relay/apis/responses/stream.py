"""Folds the events of a streamed response."""

from collections import defaultdict
from collections.abc import Iterable

from relay.apis.fields import update_known
from relay.model.captures import Assembly
from relay.util.jsonio import Json, count, label, obj, objects, string

_TERMINAL = ("response.completed", "response.incomplete", "response.failed", "response.done")
_DELTAS = {  # event: the item's type, its field, and the type of the part that the field lists
    "response.output_text.delta": ("message", "content", "output_text"),
    "response.refusal.delta": ("message", "content", "refusal"),
    "response.reasoning_summary_text.delta": ("reasoning", "summary", "summary_text"),
    "response.reasoning_text.delta": ("reasoning", "content", "reasoning_text"),
    "response.function_call_arguments.delta": ("function_call", "arguments", ""),
    "response.custom_tool_call_input.delta": ("custom_tool_call", "input", ""),
}


def fold_response(events: Iterable[Json]) -> Assembly:
    body: Json = {}
    output = _Output()
    finished = False
    for event in events:
        kind = string(event.get("type"))
        if kind in _DELTAS:
            output.add_delta(kind, event)
        elif kind in ("response.output_item.added", "response.output_item.done"):
            output.add_item(event, is_whole=kind.endswith("done"))
        elif kind == "error" or event.get("error"):
            body["error"] = event.get("error") or {"code": event.get("code"), "message": event.get("message")}
        elif "response" in event:
            update_known(body, event["response"])
            update_known(body, {"timings": event.get("timings")})
            if kind in _TERMINAL:
                finished, body["status"] = True, obj(event["response"]).get("status") or kind.partition(".")[2]
    # The ChatGPT backend ends with an empty output, so the items are all there is.
    body["output"] = objects(body.get("output")) or output.items()
    # The rest of what it echoes of the request is long, and known. The image tool names a model that is billed.
    body["tools"] = [tool for tool in objects(body.get("tools")) if tool.get("type") == "image_generation"]
    body.pop("instructions", None)
    return Assembly(body, finished)


class _Output:
    """Items as their `done` events give them, else as their deltas do."""

    def __init__(self) -> None:
        self._items: dict[object, Json] = {}
        self._whole: set[object] = set()
        self._fragments: defaultdict[tuple[object, str, int], list[str]] = defaultdict(list)
        self._last: object = None

    def _key(self, event: Json, item_id: object) -> object:
        index = count(event.get("output_index"))
        return index if index is not None else label(item_id) or self._last

    def add_item(self, event: Json, *, is_whole: bool) -> None:
        item = obj(event.get("item"))
        key = self._key(event, item.get("id") or item.get("call_id"))
        self._last = key = len(self._items) if key in self._whole and item != self._items[key] else key
        self._items[key] = dict(item)
        if is_whole:
            self._whole.add(key)

    def add_delta(self, kind: str, event: Json) -> None:
        key = self._key(event, event.get("item_id"))
        self._fragments[key, kind, count(event.get("summary_index")) or 0].append(string(event.get("delta")))

    def items(self) -> list[Json]:
        for (key, kind, _), fragments in self._fragments.items():
            if key in self._whole:
                continue
            item_type, field, part_type = _DELTAS[kind]
            item, text = self._items.setdefault(key, {"type": item_type}), "".join(fragments)
            part = {"type": part_type, "refusal" if part_type == "refusal" else "text": text}
            item[field] = [*objects(item.get(field)), part] if part_type else text
        return list(self._items.values())
