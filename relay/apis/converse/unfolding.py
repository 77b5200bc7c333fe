"""A Converse reply, as events again."""

from collections.abc import Iterator

from relay.util.jsonio import Json, as_text, obj, objects

_OF_THE_END = ("stopReason", "additionalModelResponseFields")


def events_of(body: Json) -> list[Json]:
    """Each as `{its type: its payload}`."""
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
