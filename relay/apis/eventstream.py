"""Reads and writes AWS's binary event streams. botocore has a parser, but it is an 18 MB wheel."""

import base64
import struct
import zlib
from collections.abc import Iterator

from relay.apis.sse import Events
from relay.util.jsonio import Json, dumps, parse_object, string

CONTENT_TYPE = "application/vnd.amazon.eventstream"
_STRING = 7  # a header's type
_PRELUDE = struct.Struct(">III")  # the whole length, the headers' length, and the CRC of those two
_CRC_BYTES = 4
_FIXED_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}  # by a header's type; the others give their length


def is_event_stream(body: bytes, at: int = 0) -> bool:
    """Tell whether a frame begins at this offset."""
    return len(body) >= at + _PRELUDE.size and zlib.crc32(body[at : at + 8]) == _PRELUDE.unpack_from(body, at)[2]


def read(body: bytes) -> Events:
    events = [event for _, event in frames(body)]
    return Events([event for event in events if event is not None], events.count(None))


def frames(body: bytes) -> Iterator[tuple[int, Json | None]]:
    """Yield each frame's offset and event, which is None if it is damaged. A last one that was cut is left out."""
    at = 0
    while at + _PRELUDE.size <= len(body):
        length, headers_length, _ = _PRELUDE.unpack_from(body, at)
        if not is_event_stream(body, at) or length < _PRELUDE.size + headers_length + _CRC_BYTES:
            yield at, None
            return
        if at + length > len(body):
            return
        frame, crc = body[at : at + length - _CRC_BYTES], body[at + length - _CRC_BYTES : at + length]
        headers, payload = frame[_PRELUDE.size :][:headers_length], frame[_PRELUDE.size + headers_length :]
        is_intact = zlib.crc32(frame) == int.from_bytes(crc)
        yield at, _event(_headers(headers), payload) if is_intact else None
        at += length


def _headers(data: bytes) -> dict[str, str]:
    headers, at = {}, 0
    while at < len(data):
        name_end = at + 1 + data[at]
        name, kind = data[at + 1 : name_end], int.from_bytes(data[name_end : name_end + 1])
        at, length = name_end + 1, _FIXED_BYTES.get(kind)
        if length is None:
            at, length = at + 2, int.from_bytes(data[at : at + 2])
        headers[name.decode(errors="replace")] = data[at : at + length].decode(errors="replace")
        at += length
    return headers


def _event(headers: dict[str, str], payload: bytes) -> Json | None:
    """Return a frame as `{its type: its payload}`, or the model's own event if the frame is a chunk."""
    content = parse_object(payload)
    if headers.get(":message-type") in ("exception", "error"):
        kind = headers.get(":exception-type") or headers.get(":error-code")
        message = (content or {}).get("message") or headers.get(":error-message") or payload.decode(errors="replace")
        return {"error": {"type": kind, "message": message}}
    if content is None or headers.get(":event-type") != "chunk":
        return None if content is None else {headers.get(":event-type", ""): content}
    try:
        return parse_object(base64.b64decode(string(content.get("bytes"))))
    except ValueError:
        return None


def written(kind: str, payload: Json) -> bytes:
    """Write one frame."""
    named = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", _STRING, len(value)) + value.encode()
        for name, value in named.items()
    )
    body = dumps(payload)
    lengths = struct.pack(">II", _PRELUDE.size + len(headers) + len(body) + _CRC_BYTES, len(headers))
    frame = lengths + zlib.crc32(lengths).to_bytes(_CRC_BYTES) + headers + body
    return frame + zlib.crc32(frame).to_bytes(_CRC_BYTES)


def chunk_of(event: Json) -> bytes:
    """Write the frame that carries a model's own event."""
    return written("chunk", {"bytes": base64.b64encode(dumps(event)).decode()})
