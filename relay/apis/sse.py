"""Reads and writes server-sent events. It works on whole bodies, so how a stream was chunked cannot matter."""

import re
from collections.abc import Iterable, Iterator

from relay.util.jsonio import Json, dumps, label, parse_objects
from relay.util.structs import Struct


class Events(Struct):
    """A stream's events as objects, in whatever framing they came."""

    read: list[Json] = []
    unreadable: int = 0
    is_done: bool = False  # the framing itself said so


CONTENT_TYPE = "text/event-stream"
_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:data:|event:|id:|retry:|:)")
_USUAL_EVENT = re.compile(rb"^(?:event: ([\w.]++)\n)?data: (.*+)\n\n", re.MULTILINE)


def is_event_stream(body: bytes) -> bool:
    """Judge by content, since the ChatGPT backend sends no Content-Type, and some proxies a wrong one."""
    return _OPENING.match(body) is not None


def events(body: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the name and data of each event. A last event with no blank line after it counts."""
    name, data = b"", []
    # bytes.splitlines splits at CR, LF and CRLF alone; str.splitlines would also cut at U+2028.
    for line in body.removeprefix(b"\xef\xbb\xbf").splitlines():
        if line.startswith(b"data:"):
            data.append(line[6:] if line.startswith(b"data: ") else line[5:])
        elif line.startswith(b"event:"):
            name = line[6:].strip()
        elif not line:
            if data:
                yield name, b"\n".join(data)
            name, data = b"", []
    if data:
        yield name, b"\n".join(data)


def _usual_events(body: bytes) -> list[tuple[bytes, bytes]] | None:
    """Return what `events` gives, in under half the time, for a stream that is laid out as nearly all are."""
    if b"\r" in body or not body.endswith(b"\n\n"):
        return None
    parts = _USUAL_EVENT.split(body)  # what stands between two events, a name, the data, and so on
    if any(parts[::3]):
        return None
    return [(name or b"", data) for name, data in zip(parts[1::3], parts[2::3], strict=True)]


def read(body: bytes) -> Events:
    found, framed = Events(), _usual_events(body) or list(events(body))
    for (name, data), event in zip(framed, parse_objects([data for _, data in framed]), strict=True):
        if event is not None:
            if name == b"error" and not event.get("error"):
                event = {"type": "error", "error": event}
            elif name and "type" not in event:
                event["type"] = name.decode(errors="replace")
            found.read.append(event)
        elif data.strip() == b"[DONE]":
            found.is_done = True
        elif name == b"error":
            found.read.append({"type": "error", "error": data.decode(errors="replace")})
        elif data.strip():
            found.unreadable += 1
    return found


def written(events: Iterable[Json]) -> bytes:
    """Write events as a stream. An event with a type is named by it."""
    names = ((f"event: {label(event['type'])}\n" if "type" in event else "", event) for event in events)
    return b"".join(b"%sdata: %s\n\n" % (name.encode(), dumps(event)) for name, event in names)
