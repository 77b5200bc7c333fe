"""Assembles a response from its events, and turns one into events again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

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

_TEXT_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


def assemble_response(events: Iterable[Json]) -> Assembly:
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
    """Gathers items as their `done` events give them, else as their deltas do."""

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


def events_of(body: Json) -> list[Json]:
    ending = body["status"] if body.get("status") in ("incomplete", "failed") else "completed"
    opening: Json = body | {"status": "in_progress", "output": [], "usage": None}
    events: list[Json] = [{"type": "response.created", "response": opening}]
    for index, item in enumerate(objects(body.get("output"))):
        events += [event | {"output_index": index} for event in _item_events(item)]
    events.append({"type": f"response.{ending}", "response": body})
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def _item_events(item: Json) -> Iterator[Json]:
    kind, about = string(item.get("type")), {"item_id": item.get("id")}
    if kind == "message":
        yield {"type": "response.output_item.added", "item": item | {"content": []}}
        for index, part in enumerate(objects(item.get("content"))):
            yield from (event | about | {"content_index": index} for event in _part_events(part))
    elif field := _TEXT_FIELDS.get(kind):
        yield {"type": "response.output_item.added", "item": item | {field: ""}}
        yield {"type": f"response.{kind}_{field}.delta", "delta": item.get(field)} | about
        yield {"type": f"response.{kind}_{field}.done", field: item.get(field)} | about
    else:
        yield {"type": "response.output_item.added", "item": item}
    yield {"type": "response.output_item.done", "item": item}


def _part_events(part: Json) -> Iterator[Json]:
    is_text = part.get("type") == "output_text"
    yield {"type": "response.content_part.added", "part": part | {"text": ""} if is_text else part}
    if is_text:
        yield {"type": "response.output_text.delta", "delta": part.get("text"), "logprobs": []}
        yield {"type": "response.output_text.done", "text": part.get("text"), "logprobs": []}
    yield {"type": "response.content_part.done", "part": part}
