"""Assembles a Gemini reply from its chunks."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from relay.apis.fields import update_known
from relay.apis.sse import Events
from relay.model.captures import Assembly
from relay.util.jsonio import Json, count, obj, objects, parse_object, string

ARRAY_OPENING = re.compile(rb"\s*\[\s*\{")
_BETWEEN_ITEMS = re.compile(r"[\s,\[]*")
_VALUES = ("stringValue", "numberValue", "boolValue", "nullValue")


def read_array(stream: bytes) -> Events:
    """Read a stream without alt=sse. Its chunks are the items of one JSON array, which may have been cut short."""
    text, scan, events, at = stream.decode(errors="replace"), json.JSONDecoder().raw_decode, Events(), 0
    while gap := _BETWEEN_ITEMS.match(text, at):
        try:
            at = scan(text, gap.end())[1]
        except (ValueError, RecursionError):
            break
        events.read += objects([parse_object(text[gap.end() : at])])
    return events


def assemble_chunks(events: Iterable[Json]) -> Assembly:
    body: Json = {}
    usage: Json = {}
    candidates: defaultdict[int, Json] = defaultdict(dict)
    parts: defaultdict[int, list[Json]] = defaultdict(list)
    for event in events:
        update_known(body, event)
        if "promptTokenCount" in obj(event.get("usageMetadata")):  # each is whole, and leaves out what is zero
            usage = event["usageMetadata"]
        for candidate in objects(event.get("candidates")):
            index = count(candidate.get("index")) or 0
            candidates[index] |= {key: value for key, value in candidate.items() if value}
            parts[index] += objects(obj(candidate.get("content")).get("parts"))
    whole = [
        candidates[index] | {"content": {"role": "model", "parts": _joined(parts[index])}}
        for index in sorted(candidates)
    ]
    is_finished = any(each.get("finishReason") for each in whole) or bool(
        obj(body.get("promptFeedback")).get("blockReason")
    )
    return Assembly(body | {"candidates": whole, "usageMetadata": usage}, is_finished)


def _joined(parts: list[Json]) -> list[Json]:
    joined: list[Json] = []
    for (is_text, _), group in groupby(parts, lambda part: ("text" in part, bool(part.get("thought")))):
        run = list(group)
        if is_text:
            fields = {key: value for part in run for key, value in part.items()}
            joined.append(fields | {"text": "".join(string(part["text"]) for part in run)})
        else:
            joined += _with_whole_calls(run)
    return joined


def _with_whole_calls(parts: list[Json]) -> list[Json]:
    """Vertex can stream a call's arguments: a part with its name, then parts that each set a path in them."""
    whole: list[Json] = []
    arguments: Json | None = None
    for part in parts:
        call = obj(part.get("functionCall"))
        if call.get("name") and (call.get("willContinue") or "partialArgs" in call):
            arguments = {}
            whole.append(part | {"functionCall": {"id": call.get("id"), "name": call["name"], "args": arguments}})
        elif arguments is None or "functionCall" not in part or call.get("name"):
            whole.append(part)
        for fragment in objects(call.get("partialArgs")) if arguments is not None else ():
            _set_path(arguments, fragment)
    return whole


def _set_path(holder: Any, fragment: Json) -> None:
    steps = re.findall(r"\[(\d{1,9})\]|\.([^.\[]+)", string(fragment.get("jsonPath")))[:32]
    keys: list[Any] = [int(index) if index else name for index, name in steps]
    value = next((fragment[key] for key in _VALUES if key in fragment), None)
    for key, inner in zip(keys, [*keys[1:], None], strict=False):
        if isinstance(holder, list) and isinstance(key, int) and key <= len(holder):
            holder += [None] * (key + 1 - len(holder))
        elif isinstance(holder, dict) and isinstance(key, str):
            holder.setdefault(key, None)
        else:
            return
        known: Any = holder[key]
        if inner is None:
            known = string(known) + value if isinstance(value, str) else value
        elif known is None:
            known = [] if isinstance(inner, int) else {}
        holder[key] = known
        holder = known
