"""A message, as events again."""

from collections.abc import Iterator

from relay.util.jsonio import Json, as_text, obj, objects, string

_OF_THE_END = ("stop_reason", "stop_sequence")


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
