"""Assembles a message from its events, and turns one into events again."""

from collections import defaultdict
from collections.abc import Iterator

from relay.apis.fields import joined_arguments, read_arguments, update_known
from relay.model.captures import Assembly
from relay.util.jsonio import Json, as_text, count, obj, objects, string

_DELTA_FIELDS = ("text", "thinking", "partial_json", "signature", "content", "encrypted_content")

_OF_THE_END = ("stop_reason", "stop_sequence")


class _Block:
    def __init__(self, start: Json) -> None:
        self._start = start
        self._fragments: defaultdict[str, list[str]] = defaultdict(list)
        self._citations: list[Json] = []

    def add(self, delta: Json) -> None:
        if isinstance(text := delta.get("text"), str):  # nearly every event
            self._fragments["text"].append(text)
            return
        self._citations += objects([delta.get("citation")])
        for key in _DELTA_FIELDS:
            if isinstance(fragment := delta.get(key), str):
                self._fragments[key].append(fragment)

    def whole(self) -> Json:
        block = dict(self._start)
        for key, parts in self._fragments.items():
            block.setdefault("type", key)
            if key != "partial_json":
                block[key] = string(block.get(key)) + "".join(parts)
            elif any(parts):
                block["input"] = read_arguments(joined_arguments(parts))
        if self._citations:
            block["citations"] = [*objects(block.get("citations")), *self._citations]
        return block


class MessageStream:
    def __init__(self) -> None:
        self._body: Json = {}
        self._usage: Json = {}
        self._blocks: list[_Block] = []
        self._by_index: dict[int, _Block] = {}
        self._has_started = self._has_stopped = False

    def add(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            index = count(event.get("index")) or 0
            (self._by_index.get(index) or self._open(index, {})).add(obj(event.get("delta")))
        elif kind == "content_block_start":  # a fallback's block may take the index of the one that it cuts short
            self._open(count(event.get("index")) or 0, obj(event.get("content_block")))
        elif kind == "message_start":
            self._has_started = True
            self._body |= obj(event.get("message"))
            update_known(self._usage, self._body.get("usage"))
        elif kind == "message_delta":
            update_known(self._body, event.get("delta"))
            update_known(self._body, {key: value for key, value in event.items() if key not in ("type", "delta")})
            self._update_usage(obj(event.get("usage")))
        elif kind == "message_stop":
            self._has_stopped = True
        elif event.get("error"):
            self._body["error"] = event["error"]

    def _open(self, index: int, start: Json) -> _Block:
        self._by_index[index] = block = _Block(start)
        self._blocks.append(block)
        return block

    def _update_usage(self, counts: Json) -> None:
        # No prompt is empty, so a delta whose input counts are all zero does not know them.
        if not any(value for key, value in counts.items() if "input" in key):
            counts = {key: value for key, value in counts.items() if not ("input" in key and self._usage.get(key))}
        update_known(self._usage, counts)

    def whole(self) -> Assembly:
        content = [*objects(self._body.get("content")), *(block.whole() for block in self._blocks)]
        is_finished = self._has_stopped or bool(self._body.get("stop_reason"))
        lacks_start = not self._has_started and bool(content or self._usage)
        gap = "the stream had no opening event, so its token counts may be too low" if lacks_start else ""
        return Assembly(self._body | {"content": content, "usage": self._usage}, is_finished, gap=gap)


def events_of(body: Json) -> list[Json]:
    opening: Json = {"type": "message", "role": "assistant", "usage": {}} | body | {"content": []}
    return [
        {"type": "message_start", "message": opening | dict.fromkeys(_OF_THE_END)},
        *(event for index, block in enumerate(objects(body.get("content"))) for event in _block_events(index, block)),
        {
            "type": "message_delta",
            "delta": {key: body.get(key) for key in _OF_THE_END},
            "usage": {"output_tokens": obj(body.get("usage")).get("output_tokens")},
        },
        {"type": "message_stop"},
    ]


def _block_events(index: int, block: Json) -> Iterator[Json]:
    kind, start = string(block.get("type")), dict(block)
    deltas = []
    if kind.endswith("tool_use"):
        start["input"] = {}
        deltas.append({"type": "input_json_delta", "partial_json": as_text(block.get("input"))})
    for key in ("text", "thinking", "signature") if kind in ("text", "thinking") else ():
        if key in block:
            start[key] = ""
            deltas.append({"type": f"{key}_delta", key: block[key]})
    yield {"type": "content_block_start", "index": index, "content_block": start}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}
