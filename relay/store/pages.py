"""Reads rows straight from the pages of a damaged SQLite file.

SQLite gives up on a table at its first bad page, and on the whole file at a bad header. Its own recovery code is not
part of Python's `sqlite3`. The layout that is read here is described at https://www.sqlite.org/fileformat2.html.
"""

import contextlib
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

_MAGIC = b"SQLite format 3\0"
_INDEX_BRANCH, _TABLE_BRANCH, _INDEX_LEAF, _TABLE_LEAF = _KINDS = 2, 5, 10, 13
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8}
_CONSTANTS = {0: None, 8: 0, 9: 1}


class Record(NamedTuple):
    rowid: int | None  # None in an index, and in a table WITHOUT ROWID
    values: list[Any]


class _Node(NamedTuple):
    """One page of a B-tree."""

    kind: int
    data: bytes
    cells: tuple[int, ...]  # their offsets
    children: list[int]


class Pages:
    """The pages of a database file, with the committed ones of its write-ahead log laid over them."""

    def __init__(self, file: BinaryIO, log: Path) -> None:
        self._file = file
        self._logged: dict[int, bytes] = {}
        header = file.read(100)
        self._size = _number(header, 16, 2)
        if not header.startswith(_MAGIC) or self._size.bit_count() != 1 or self._size < 512:
            self._size = 2048  # relay has made stores with this size, and with twice it
            if not any(map(self._node, range(2, 400, 2))):
                self._size = 4096
        self.count = -(-file.seek(0, 2) // self._size)
        with contextlib.suppress(FileNotFoundError):
            self._read_log(log.read_bytes())
        header = self._page(1) if self._page(1).startswith(_MAGIC) else bytes(100)
        self.user_version = _number(header, 60)
        self._usable = self._size - _number(header, 20, 1)
        self._free_list = _number(header, 32)

    def _read_log(self, log: bytes) -> None:
        uncommitted = {}
        for start in range(32, len(log) - self._size - 23, self._size + 24):
            if log[start + 8 : start + 16] != log[16:24]:  # the frame is left from before the log was last reset
                return
            uncommitted[_number(log, start)] = log[start + 24 : start + 24 + self._size]
            if count := _number(log, start + 4):
                self._logged |= uncommitted
                self.count, uncommitted = count, {}

    def _page(self, number: int) -> bytes:
        if number in self._logged:
            return self._logged[number]
        try:
            self._file.seek((number - 1) * self._size)
            return self._file.read(self._size)
        except OSError:  # a bad sector, or page 0
            return b""

    def _node(self, number: int) -> _Node | None:
        data, start = self._page(number), 100 if number == 1 else 0
        kind, count = _number(data, start, 1), _number(data, start + 3, 2)
        is_branch = kind in (_INDEX_BRANCH, _TABLE_BRANCH)
        offsets = start + (12 if is_branch else 8)
        if kind not in _KINDS or not offsets + 2 * count <= _number(data, start + 5, 2) <= len(data):
            return None
        cells = struct.unpack_from(f">{count}H", data, offsets)
        return _Node(kind, data, cells, [_number(data, at) for at in (*cells, start + 8)] if is_branch else [])

    def tree(self, root: int) -> tuple[list[int], bool]:
        """Return the readable pages of the B-tree with this root, and whether those are all of its pages."""
        found: dict[int, None] = {}
        waiting, is_whole = [root], True
        while waiting:
            number = waiting.pop()
            if number in found or (node := self._node(number)) is None:
                is_whole = False
            else:
                found[number] = None
                waiting += reversed(node.children)
        return list(found), is_whole

    def free(self) -> set[int]:
        """Return the pages that are not in use. They may still hold rows that were deleted."""
        found, trunk = set(), self._free_list
        while trunk not in found and (data := self._page(trunk)) and _number(data, 4) <= len(data) // 4 - 2:
            found |= {trunk, *struct.unpack_from(f">{_number(data, 4)}I", data, 8)}
            trunk = _number(data, 0)
        return found

    def records(self, numbers: Iterable[int]) -> Iterator[Record | None]:
        """Yield each record on these pages, and None for each that cannot be read."""
        for node in filter(None, map(self._node, numbers)):
            for offset in node.cells if node.kind != _TABLE_BRANCH else ():
                try:
                    yield self._record(node, offset)
                except (ValueError, LookupError, struct.error):
                    yield None

    def _record(self, node: _Node, offset: int) -> Record:
        size, at = _varint(node.data, offset + (4 if node.kind == _INDEX_BRANCH else 0))
        rowid, at = _varint(node.data, at) if node.kind == _TABLE_LEAF else (None, at)
        here = self._bytes_on_page(node.kind, size)
        payload, following = bytearray(node.data[at : at + here]), _number(node.data, at + here)
        seen = set()
        while len(payload) < size:
            if following in seen or not (overflow := self._page(following)):
                raise ValueError("a page of the record is missing")
            seen.add(following)
            payload += overflow[4 : self._usable]
            following = _number(overflow, 0)
        return Record(rowid, _values(bytes(payload[:size])))

    def _bytes_on_page(self, kind: int, size: int) -> int:
        """Return how much of a record of this size is on its own page. The rest is on a chain of overflow pages."""
        most = self._usable - 35 if kind == _TABLE_LEAF else (self._usable - 12) * 64 // 255 - 23
        least = (self._usable - 12) * 32 // 255 - 23
        if size <= most:
            return size
        filling_the_chain = least + (size - least) % (self._usable - 4)
        return filling_the_chain if filling_the_chain <= most else least


def _values(payload: bytes) -> list[Any]:
    header_size, at = _varint(payload, 0)
    values: list[Any] = []
    end = header_size
    while at < header_size:
        kind, at = _varint(payload, at)
        start = end
        if kind >= 12:
            end += (kind - 12) // 2
            values.append(payload[start:end].decode() if kind % 2 else payload[start:end])
        elif kind in _INTEGER_BYTES:
            end += _INTEGER_BYTES[kind]
            values.append(int.from_bytes(payload[start:end], signed=True))
        elif kind == 7:
            end += 8
            values += struct.unpack(">d", payload[start:end])
        else:
            values.append(_CONSTANTS[kind])
    if end != len(payload):
        raise ValueError("the record's values do not fill it")
    return values


def _number(data: bytes, at: int, size: int = 4) -> int:
    return int.from_bytes(data[at : at + size])


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number and the offset after it. No size or rowid in a store needs the ninth byte."""
    number = 0
    for offset in range(at, at + 8):
        number = number << 7 | data[offset] & 0x7F
        if data[offset] < 0x80:
            return number, offset + 1
    raise ValueError("the number is too long")
