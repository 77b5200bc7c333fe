"""How much a bundle may hold. A few bytes can name a value that names two others, so sizes count what is named."""

from typing import Any, NamedTuple

from relay.config.settings import MIB
from relay.store.blobs import DEEPEST, blobs_by_level

MOST_BYTES = 1024 * MIB
MOST_LINES = 2_000_000
LARGEST_CAPTURE = 256 * MIB
MOST_IN_ALL = 64 * 1024 * MIB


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
