"""Keeps each distinct message and long text once, as a blob that documents refer to.

In a packed document, an object whose only key starts with NUL is a reference:

    {"\\0v": 7}            the value in blob 7
    {"\\0l": [7, 1, 2]}    a list of the objects in blobs 7, 8 and 10; differences compress to almost nothing
    {"\\0d": [[k, v]]}     an ordinary object that has such a key of its own

A request repeats nearly all the messages of the last one. So in the store, a list may also name chunks: blobs that are
themselves such lists, of 32 objects. A request is stored as its parent's chunks and the messages that are new. It does
not refer to the parent itself, so each capture is read alone, and the loss of one costs no other.

A row for each blob would take most of an import's time and space. So an import stores a session's blobs in blocks. A
block is one row with a line of JSON for each blob, numbered up to the row's id. Its first line is only its own number,
which makes its digest unique. The import's documents are blobs too, and each is stored as its number.
"""

import contextlib
import hashlib
import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import accumulate
from operator import attrgetter, sub
from typing import Any, NamedTuple

from relay.model.shared import MAY_CHANGE, Shared
from relay.util.compression import zstd
from relay.util.jsonio import dumps_exact, loads
from relay.util.lru import Lru
from relay.util.structs import Struct

LOST = "[lost: damaged in the store]"
DEEPEST = 200  # the most levels of nesting in a capture that leaves the store, or comes from another
_LONG_TEXT = 200
_CHUNK = 32
_SCALARS = {int, bool, float, type(None)}
_OBJECT_WEIGHT = 500
_BLOCK_BYTES = 1 << 18
_WITH_CHECKSUM: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}  # SQLite keeps none
_digest_of = attrgetter("digest")


class DamagedError(sqlite3.DatabaseError):
    """One stored value cannot be read. A caller that cannot go on without it has the store repaired."""

    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


class BasePacker(ABC):
    """Replaces the shared objects and long texts in a value with references. A subclass keeps the blobs."""

    def __init__(self) -> None:
        self._blobs: Lru[tuple[int, bytes], int] = Lru(20_000)

    @abstractmethod
    def blob(self, session: int, packed: Any) -> int:
        """Keep a packed value for a session, and return its blob's number."""

    def pack(self, session: int, value: Any) -> Any:
        if isinstance(value, dict):
            return {"\0v": self._shared(session, value)} if type(value) is Shared else self._pack_fields(session, value)
        if isinstance(value, str):
            return {"\0v": self.blob(session, value)} if len(value) >= _LONG_TEXT else value
        if not isinstance(value, list):
            return value
        if set(map(type, value)) == {Shared}:
            return _list_of(self._blobs_of(session, value))
        return [self.pack(session, item) for item in value]

    def _pack_fields(self, session: int, value: dict[str, Any]) -> Any:
        packed = dict(value)
        for key, item in value.items():
            if type(item) not in _SCALARS and (type(item) is not str or len(item) >= _LONG_TEXT):
                packed[key] = self.pack(session, item)
        return {"\0d": list(packed.items())} if len(packed) == 1 and next(iter(packed)).startswith("\0") else packed

    def _blobs_of(self, session: int, items: list[Shared]) -> list[int]:
        return [self._shared(session, item) for item in items]

    def _shared(self, session: int, item: Shared) -> int:
        if (blob := self._blobs.get((session, item.digest))) is not None:
            return blob
        return self._blobs.put((session, item.digest), self.blob(session, self._pack_fields(session, item)))


class _Parent(NamedTuple):
    """A list that was lately packed, without the last few objects."""

    digests: tuple[bytes, ...]
    blobs: list[int]
    loose: int  # how many of them are in no chunk


class _Block(Struct):
    """The blobs that wait to be stored in one row."""

    session: int
    first: int
    lines: list[bytes]
    size: int = 0


class Packer(BasePacker):
    """Writes blobs to the store, and remembers the latest."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__()
        self._connection = connection
        self._compressor = zstd.ZstdCompressor(options=_WITH_CHECKSUM)
        self._chunks: Lru[tuple[int, tuple[bytes, ...]], int] = Lru(2048)
        self._parents: Lru[tuple[int, bytes], _Parent] = Lru(100_000)  # by their session and their first object
        self._block: _Block | None = None
        self._uses_blocks = False
        self._texts: dict[tuple[int, str], int] = {}  # while it uses blocks

    def forget(self) -> None:
        """Forget every blob. Call this after a rollback, which takes blobs with it."""
        self._blobs.clear()
        self._chunks.clear()
        self._parents.clear()

    @contextlib.contextmanager
    def in_blocks(self, is_on: bool = True) -> Iterator[None]:
        """Store new blobs in blocks meanwhile, within one transaction. They can be read only afterwards."""
        self._store_block()
        before, self._uses_blocks = self._uses_blocks, is_on
        try:
            yield
            self._store_block()
        finally:
            self._uses_blocks, self._block = before, None
            self._texts.clear()

    def unpacker(self, session: int) -> "Unpacker":
        """Return a reader whose blobs will not be stored again. No digest in the store leads into a block."""
        return Unpacker(self._connection, lambda digest, blob: self._blobs.put((session, digest), blob))

    def document(self, session: int, value: Any) -> bytes:
        packed = self.pack(session, value)
        return b"%d" % self.blob(session, packed) if self._uses_blocks else self.compress(dumps_exact(packed))

    def blob(self, session: int, packed: Any) -> int:
        if not (self._uses_blocks and type(packed) is str):
            return self._blob_of(session, dumps_exact(packed))
        if (blob := self._texts.get((session, packed))) is None:
            blob = self._texts[session, packed] = self._blob_of(session, dumps_exact(packed))
        return blob

    def _blob_of(self, session: int, data: bytes) -> int:
        key = session, _hash(data)
        if (blob := self._blobs.get(key)) is not None:
            return blob
        return self._blobs.put(key, self._add_to_block(session, data) if self._uses_blocks else self._store(*key, data))

    def _store(self, session: int, digest: bytes, data: bytes, number: int | None = None) -> int:
        execute = self._connection.execute
        row = execute("SELECT id FROM blobs WHERE digest = ?", (digest,)).fetchone()
        if row is None:
            row = (execute("INSERT INTO blobs VALUES (?, ?, ?)", (number, digest, self.compress(data))).lastrowid,)
        execute("INSERT OR IGNORE INTO uses VALUES (?, ?)", (session, row[0]))
        return int(row[0])

    def _add_to_block(self, session: int, data: bytes) -> int:
        block = self._block
        if block is None or block.session != session or block.size + len(data) > _BLOCK_BYTES:
            self._store_block()
            (last,) = self._connection.execute("SELECT max(seq) FROM sqlite_sequence WHERE name = 'blobs'").fetchone()
            block = self._block = _Block(session, (last or 0) + 1, [b"%d" % ((last or 0) + 1)])
        block.lines.append(data)
        block.size += len(data)
        return block.first + len(block.lines) - 1

    def _store_block(self) -> None:
        if block := self._block:
            self._block, data = None, b"\n".join(block.lines)
            self._store(block.session, _hash(data), data, block.first + len(block.lines) - 1)

    def put(self, blob: int, packed: Any) -> None:
        """Store a bundle's value under its own number, in a store that was empty.

        It gets a random digest, since the numbers in it mean something else to this packer.
        """
        row = blob, os.urandom(20), self.compress(dumps_exact(packed))
        self._connection.execute("INSERT INTO blobs VALUES (?, ?, ?)", row)

    def compress(self, data: bytes) -> bytes:
        return self._compressor.compress(data, zstd.ZstdCompressor.FLUSH_FRAME)

    def _blobs_of(self, session: int, items: list[Shared]) -> list[int]:
        """Go on from the last list that opened alike. Where this one differs, known chunks may still fit."""
        if len(items) <= MAY_CHANGE:
            return super()._blobs_of(session, items)
        digests = tuple(map(_digest_of, items))
        parent = self._parents.get((session, digests[0]))
        if parent and digests[: len(parent.digests)] == parent.digests:
            at, blobs, loose = len(parent.digests), list(parent.blobs), parent.loose
        else:
            at, blobs, loose = 0, [], 0
        while at < len(items):
            if chunk := self._chunks.get((session, digests[at : at + _CHUNK])):
                blobs.append(chunk)
                at, loose = at + _CHUNK, 0
                continue
            blobs.append(self._shared(session, items[at]))
            at, loose = at + 1, loose + 1
            if loose == _CHUNK and at + MAY_CHANGE <= len(items):
                chunk = self.blob(session, _list_of(blobs[-_CHUNK:]))
                self._chunks.put((session, digests[at - _CHUNK : at]), chunk)
                blobs[-_CHUNK:], loose = [chunk], 0
        last = min(loose, MAY_CHANGE)
        parent = _Parent(digests[: at - last], blobs[: len(blobs) - last], loose - last)
        self._parents.put((session, digests[0]), parent, at)
        return blobs


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:20]


def _list_of(blobs: list[int]) -> dict[str, list[int]]:
    return {"\0l": list(map(sub, blobs, [0, *blobs]))}


class StoredBlob(NamedTuple):
    row: int  # its own id, or that of its block
    data: bytes
    digest: bytes


class Unpacker:
    """Reads blobs, and remembers the latest."""

    def __init__(self, connection: sqlite3.Connection, on_read: Callable[[bytes, int], object] | None = None) -> None:
        self.losses = 0  # how often it has put `LOST` in the place of a blob
        self._connection = connection
        self._on_read = on_read
        self._values: Lru[int, Any] = Lru(16 << 20)
        self._blocks: Lru[int, list[bytes]] = Lru(16 * _BLOCK_BYTES)

    def document(self, data: bytes) -> Any:
        return self._unpack(self.packed(data))

    def packed(self, document: bytes) -> Any:
        """Return a document with its references."""
        return loads(self.stored(int(document)).data if is_in_block(document) else decompress(document))

    def stored(self, blob: int) -> StoredBlob:
        row = self._connection.execute("SELECT id FROM blobs WHERE id >= ? ORDER BY id LIMIT 1", (blob,)).fetchone()
        last = row[0] if row else blob
        if (lines := self._blocks.get(last)) is None:
            row = self._connection.execute("SELECT data FROM blobs WHERE id = ?", (last,)).fetchone()
            data = decompress(row[0]) if row else b""
            lines = data.split(b"\n") if row else []
            if len(lines) > 1:
                self._blocks.put(last, lines, len(data))
        if last - blob >= len(lines):
            raise DamagedError(f"blob {blob} is missing")
        stored = StoredBlob(last, data := lines[blob - last - 1], _hash(data))
        if self._on_read:
            self._on_read(stored.digest, blob)
        return stored

    def blob(self, blob: int) -> Any:
        if (known := self._values.get(blob)) is not None:
            return known
        (_, data, digest), losses = self.stored(blob), self.losses
        value = self._unpack(loads(data))
        if self.losses > losses:  # it is not remembered, so that each capture that holds it counts the loss
            return value
        weight = len(data) + _OBJECT_WEIGHT * (len(value) if isinstance(value, list) else 1)
        return self._values.put(blob, Shared(value, digest) if isinstance(value, dict) else value, weight)

    def _blob_or_lost(self, blob: int) -> Any:
        try:
            return self.blob(blob)
        except (DamagedError, ValueError):
            self.losses += 1
            return LOST

    def _unpack(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._unpack(item) for item in value]
        if not isinstance(value, dict):
            return value
        if len(value) == 1:
            if "\0v" in value:
                return self._blob_or_lost(value["\0v"])
            if "\0l" in value:
                return self._unpack_list(value["\0l"])
            value = dict(value.get("\0d", value))
        return {key: self._unpack(item) for key, item in value.items()}

    def _unpack_list(self, differences: list[int]) -> list[Any]:
        items: list[Any] = []
        for value in map(self._blob_or_lost, accumulate(differences)):
            if isinstance(value, list):
                items += value
            else:
                items.append(value)
        return items


def blobs_by_level(packed: Any) -> Iterator[list[int]]:
    """Yield the blobs that a packed value refers to at each level of its nesting."""
    level = [packed]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        blobs: list[int] = []
        level = []
        for item in containers:
            if isinstance(item, list):
                level += item
            elif item.keys() == {"\0v"}:
                blobs.append(item["\0v"])
            elif item.keys() == {"\0l"}:
                blobs += accumulate(item["\0l"])
            else:
                level += item.values()
        yield blobs


def is_in_block(document: object) -> bool:
    return isinstance(document, bytes) and document.isdigit()


def is_intact(digest: bytes, data: bytes) -> bool:
    """Check a blob against its digest, since the values that releases stored have no checksum."""
    try:
        return hashlib.sha256(decompress(data)).digest().startswith(digest)
    except (DamagedError, TypeError):
        return False


def decompress(data: bytes) -> bytes:
    try:
        return zstd.decompress(data)
    except (zstd.ZstdError, TypeError) as error:
        raise DamagedError(f"a stored value is damaged: {error}") from None
