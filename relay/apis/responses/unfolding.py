"""A response, as events again."""

from collections.abc import Iterator

from relay.util.jsonio import Json, objects, string

_TEXT_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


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
