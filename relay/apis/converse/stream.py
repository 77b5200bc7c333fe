"""Assembles a Converse reply from its events, and turns one into events again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from relay.apis.fields import joined_arguments, read_arguments, update_known
from relay.model.captures import Assembly
from relay.util.jsonio import Json, as_text, count, obj, objects, string

_OF_THE_END = ("stopReason", "additionalModelResponseFields")


def assemble_blocks(events: Iterable[Json]) -> Assembly:
    body: Json = {}
    blocks: list[_Block] = []
    by_index: dict[int | None, _Block] = {}
    for event in events:
        start, delta = obj(event.get("contentBlockStart")), obj(event.get("contentBlockDelta"))
        index = count((start or delta).get("contentBlockIndex"))
        if start or (delta and index not in by_index):
            blocks.append(_Block(obj(start.get("start"))))
            by_index[index] = blocks[-1]
        if delta:
            by_index[index].add(obj(delta.get("delta")))
        update_known(body, event.get("messageStop") or event.get("metadata") or {"error": event.get("error")})
    message = {"role": "assistant", "content": [part for block in blocks for part in block.whole()]}
    is_stopped = "stopReason" in body
    gap = "the stream ended before its token counts" if is_stopped and "usage" not in body else ""
    return Assembly(body | {"output": {"message": message}}, is_stopped, gap=gap)


class _Block:
    def __init__(self, start: Json) -> None:
        self._start = start
        self._fragments: defaultdict[str, list[str]] = defaultdict(list)
        self._lists: defaultdict[str, list[Json]] = defaultdict(list)

    def add(self, delta: Json) -> None:
        for kind, value in delta.items():
            if kind == "text":
                self._fragments["text"].append(string(value))
            elif kind == "toolUse":
                self._fragments["input"].append(as_text(obj(value).get("input")))
            elif kind == "reasoningContent":
                self._fragments["reasoning"].append(string(obj(value).get("text")))
                self._fragments["signature"].append(string(obj(value).get("signature")))
            else:
                self._lists[kind] += objects(value) or objects([value])

    def whole(self) -> list[Json]:
        said, lists = {key: "".join(parts) for key, parts in self._fragments.items()}, dict(self._lists)
        parts: list[Json] = []
        if "reasoning" in said:
            parts.append(
                {"reasoningContent": {"reasoningText": {"text": said["reasoning"], "signature": said["signature"]}}}
            )
        if citations := lists.pop("citation", None):
            parts.append({"citationsContent": {"content": [{"text": said.get("text")}], "citations": citations}})
        elif said.get("text"):
            parts.append({"text": said["text"]})
        for kind, value in self._start.items():
            if kind == "toolUse":
                value = obj(value) | {"input": read_arguments(joined_arguments(self._fragments["input"]))}
            elif kind == "toolResult":
                value = obj(value) | {"content": lists.pop(kind, [])}
            elif kind in lists:
                value = obj(value) | {key: item for each in lists.pop(kind) for key, item in each.items()}
            parts.append({kind: value})
        return parts + [{kind: value} for kind, values in lists.items() for value in values]


def events_of(body: Json) -> list[Json]:
    """Return a reply's events, each as `{its type: its payload}`."""
    events: list[Json] = [{"messageStart": {"role": "assistant"}}]
    for index, block in enumerate(objects(obj(obj(body.get("output")).get("message")).get("content"))):
        place = {"contentBlockIndex": index}
        for kind, value in block.items():
            start, deltas = _start_of(kind, value), _deltas_of(kind, value)
            events += [{"contentBlockStart": place | {"start": start}}] if start else []
            events += [{"contentBlockDelta": place | {"delta": delta}} for delta in deltas]
        events.append({"contentBlockStop": place})
    return [
        *events,
        {"messageStop": {key: body[key] for key in _OF_THE_END if key in body}},
        {"metadata": {key: value for key, value in body.items() if key not in ("output", *_OF_THE_END)}},
    ]


def _start_of(kind: str, value: object) -> Json:
    if kind not in ("toolUse", "toolResult"):
        return {}
    return {kind: {key: item for key, item in obj(value).items() if key not in ("input", "content")}}


def _deltas_of(kind: str, value: object) -> Iterator[Json]:
    fields = obj(value)
    if kind == "toolUse":
        yield {kind: {"input": as_text(fields.get("input"))}}
    elif kind == "toolResult":
        yield {kind: fields.get("content")}
    elif kind == "reasoningContent":
        yield from ({kind: {key: item}} for key, item in (obj(fields.get("reasoningText")) or fields).items())
    elif kind == "citationsContent":
        yield from objects(fields.get("content"))
        yield from ({"citation": each} for each in objects(fields.get("citations")))
    else:
        yield {kind: value}
