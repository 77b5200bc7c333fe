"""JSON as peers really send it: lone surrogates, huge integers, NaN, and fields of any type."""

import json
import math
from typing import Any

import msgspec
import orjson

from relay.util.structs import asdict

Json = dict[str, Any]

_decode = msgspec.json.Decoder().decode  # orjson would read huge integers as floats.
_EMPTY: tuple[object, ...] = (None, "", [], {}, ())
_LARGEST_COUNT = 1 << 42  # A time in milliseconds fits, and so does a sum of two million counts in SQL's 64 bits.


def loads(data: bytes | str) -> Any:
    """Parse exactly, or raise ValueError."""
    try:
        return _decode(data)
    except (ValueError, msgspec.MsgspecError, RecursionError):  # Python's own parser is slower, and takes more.
        pass
    try:
        return json.loads(data, parse_constant=str, parse_float=_finite)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _finite(literal: str) -> float | str:
    return number if math.isfinite(number := float(literal)) else literal


def parse_object(data: bytes | str) -> Json | None:
    try:
        value = loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def parse_objects(texts: list[bytes]) -> list[Json | None]:
    """Return `parse_object` of each. They are first tried as one document, which is several times as fast."""
    try:
        values = loads(b"[%s]" % b",".join(text if text.startswith(b"{") else b"0" for text in texts))
    except ValueError:
        values = []
    if len(values) != len(texts):
        return list(map(parse_object, texts))
    return [value or parse_object(text) for value, text in zip(values, texts, strict=True)]


def dumps_exact(value: Any) -> bytes:
    """Return JSON for the store, which keeps lone surrogates as escapes."""
    try:
        return orjson.dumps(value)
    except TypeError:
        return json.dumps(value, separators=(",", ":")).encode()


def dumps(value: Any, *, indent: bool = False) -> bytes:
    """Return JSON in valid UTF-8, which any reader takes. A struct becomes an object."""
    try:
        return orjson.dumps(value, default=asdict, option=orjson.OPT_INDENT_2 if indent else 0)
    except TypeError:
        separators = None if indent else (",", ":")
        return clean(
            json.dumps(value, ensure_ascii=False, indent=2 if indent else None, separators=separators, default=asdict)
        ).encode()


def clean(text: str) -> str:
    """Join surrogate pairs that a stream split, and replace the lone ones."""
    if text.isascii():
        return text
    cleaned = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text if cleaned == text else cleaned  # a copy would be held beside the original


def nests_deeper(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def obj(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def label(value: Any) -> str:
    """Return the value as an id or a name: short, printable as UTF-8, and empty when absent."""
    if isinstance(value, str):
        return (value if value.isascii() else clean(value))[:512]
    return str(value)[:512] if type(value) is int else ""


def count(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 0 <= value < _LARGEST_COUNT else None


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else dumps(value).decode()


def without(fields: Json, *keys: str) -> Json:
    return {key: value for key, value in fields.items() if key not in keys}


def present(fields: Json) -> Json:
    """Return the fields that are not empty. Zero and False are kept."""
    return {key: value for key, value in fields.items() if value or value not in _EMPTY}
