"""What a bundle may hold: captures with the types that the rest of relay trusts them to have, within limits of size.

A few bytes can name a value that names two others, so a size counts all that is named.
"""

import re
from collections.abc import Sequence
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from relay.config.settings import MIB
from relay.model.captures import Capture
from relay.store.blobs import DEEPEST, blobs_by_level
from relay.util.jsonio import clean

MOST_BYTES = 1024 * MIB
MOST_LINES = 2_000_000
LARGEST_CAPTURE = 256 * MIB
MOST_IN_ALL = 64 * 1024 * MIB
_LARGEST_NUMBER = 1 << 57  # as a time, about the year 6500
_LONGEST_ID = 1024
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_hints_of = cache(get_type_hints)


def check(capture: Capture) -> None:
    """Raise ValueError if a field has the wrong type, or an id cannot be used."""
    if wrong := _wrong_field(capture):
        raise ValueError(f'its field "{wrong}" has the wrong type')
    session = capture.attribution.session
    if not 0 < len(session) <= _LONGEST_ID or session != clean(session):
        raise ValueError("it names no session")
    if not all(map(_UUID.fullmatch, (capture.attribution.kept_ids or {}).values())):
        raise ValueError("it gives a span an id that is no UUID")


def _wrong_field(value: Any) -> str:
    hints = _hints_of(type(value))  # type: ignore[arg-type]
    return next((name for name in value.__dataclass_fields__ if not _fits(getattr(value, name), hints[name])), "")


def _fits(value: Any, hint: Any) -> bool:
    origin, inner = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return any(_fits(value, each) for each in inner)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(each, inner[1]) for each in value.values())
    if origin is Sequence:
        return isinstance(value, list | tuple) and all(_fits(each, inner[0]) for each in value)
    if hint in (int, float):
        return type(value) in (int, hint) and 0 <= value < _LARGEST_NUMBER
    if hint is Any or origin is not None:
        return True
    return isinstance(value, hint) and not (is_dataclass(value) and _wrong_field(value))


class LimitError(Exception):
    """Says which limit was passed."""


class _Measure(NamedTuple):
    size: int
    depth: int


def check_length(size: int, lines: int) -> None:
    if size > MOST_BYTES:
        raise LimitError(f"it holds more than {MOST_BYTES // MIB:,} MiB once decompressed")
    if lines > MOST_LINES:
        raise LimitError(f"it has more than {MOST_LINES:,} lines")


def check_size(size: int) -> None:
    if size > LARGEST_CAPTURE:
        raise LimitError(f"a capture is larger than {LARGEST_CAPTURE // MIB} MiB")


class Measures:
    """Owns the size and depth of each value so far. A value that it does not know raises KeyError."""

    def __init__(self) -> None:
        self._values: dict[int, _Measure] = {}
        self._in_all = 0

    def add_value(self, value: int, packed: Any, own_size: int) -> None:
        self._values[value] = self._measure(packed, own_size)

    def add_capture(self, packed: Any, own_size: int) -> None:
        self._in_all += self._measure(packed, own_size).size
        if self._in_all > MOST_IN_ALL:
            raise LimitError(f"its captures come to more than {MOST_IN_ALL // 1024 // MIB} GiB, with every repeat")

    def _measure(self, packed: Any, size: int) -> _Measure:
        depth = 0
        for level, blobs in enumerate(blobs_by_level(packed), start=1):
            named = [self._values[blob] for blob in blobs]
            size += sum(each.size for each in named)
            depth = max(depth, level + max((each.depth for each in named), default=0))
            if depth > DEEPEST:
                raise LimitError(f"a capture is nested deeper than {DEEPEST} levels")
        check_size(size)
        return _Measure(size, depth)
