"""Keeps each distinct message and long text once, as a blob that documents refer to.

In a packed document, an object whose only key starts with NUL is a reference:

    {"\\0v": 7}            the value in blob 7
    {"\\0l": [7, 1, 2]}    a list of the objects in blobs 7, 8 and 10; differences compress to almost nothing
    {"\\0d": [[k, v]]}     an ordinary object that has such a key of its own

A request repeats nearly all the messages of the last one. So in the store, a list may also name chunks: blobs that are
themselves such lists, of 32 objects. A request is stored as its parent's chunks and the messages that are new. It does
not refer to the parent itself, so each capture is read alone, and the loss of one costs no other.
"""

import hashlib
import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import accumulate
from operator import attrgetter, sub
from typing import Any, NamedTuple

from relay.model.shared import MAY_CHANGE, Shared
from relay.util.compression import zstd
from relay.util.jsonio import dumps_exact, loads
from relay.util.lru import Lru

LOST = "[lost: damaged in the store]"
DEEPEST = 200  # the most levels of nesting in a capture that leaves the store, or comes from another
_LONG_TEXT = 200
_CHUNK = 32
_SCALARS = {int, bool, float, type(None)}
_OBJECT_WEIGHT = 500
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


class Packer(BasePacker):
    """Writes blobs to the store, and remembers the latest."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__()
        self._connection = connection
        self._compressor = zstd.ZstdCompressor(options=_WITH_CHECKSUM)
        self._chunks: Lru[tuple[int, tuple[bytes, ...]], int] = Lru(2048)
        self._parents: Lru[tuple[int, bytes], _Parent] = Lru(100_000)  # by their session and their first object

    def forget(self) -> None:
        """Forget every blob. Call this after a rollback, which takes blobs with it."""
        self._blobs.clear()
        self._chunks.clear()
        self._parents.clear()

    def document(self, session: int, value: Any) -> bytes:
        return self.compress(dumps_exact(self.pack(session, value)))

    def blob(self, session: int, packed: Any) -> int:
        data = dumps_exact(packed)
        digest = hashlib.sha256(data).digest()[:20]
        if (blob := self._blobs.get((session, digest))) is not None:
            return blob
        execute = self._connection.execute
        row = execute("SELECT id FROM blobs WHERE digest = ?", (digest,)).fetchone()
        if row is None:
            row = (execute("INSERT INTO blobs (digest, data) VALUES (?, ?)", (digest, self.compress(data))).lastrowid,)
        execute("INSERT OR IGNORE INTO uses VALUES (?, ?)", (session, row[0]))
        return self._blobs.put((session, digest), row[0])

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


def _list_of(blobs: list[int]) -> dict[str, list[int]]:
    return {"\0l": list(map(sub, blobs, [0, *blobs]))}


class Unpacker:
    """Reads blobs, and remembers the latest."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.losses = 0  # how often it has put `LOST` in the place of a blob
        self._connection = connection
        self._values: Lru[int, Any] = Lru(16 << 20)

    def document(self, data: bytes) -> Any:
        return self._unpack(loads(decompress(data)))

    def blob(self, blob: int) -> Any:
        if (known := self._values.get(blob)) is not None:
            return known
        row = self._connection.execute("SELECT digest, data FROM blobs WHERE id = ?", (blob,)).fetchone()
        if row is None:
            raise DamagedError(f"blob {blob} is missing")
        data, losses = decompress(row[1]), self.losses
        value = self._unpack(loads(data))
        if self.losses > losses:  # it is not remembered, so that each capture that holds it counts the loss
            return value
        weight = len(data) + _OBJECT_WEIGHT * (len(value) if isinstance(value, list) else 1)
        return self._values.put(blob, Shared(value, row[0]) if isinstance(value, dict) else value, weight)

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
