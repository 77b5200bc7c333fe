"""Keeps each distinct message and long text once, as a blob that documents refer to.

In a packed document, an object whose only key starts with NUL is a reference:

    {"\\0v": 7}            the value in blob 7
    {"\\0l": [7, 1, 2]}    a list of the values in blobs 7, 8 and 10; differences compress to almost nothing
    {"\\0d": [[k, v]]}     an ordinary object that has such a key of its own
"""

import hashlib
import sqlite3
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from relay.model.sharing import Shared
from relay.util.compression import zstd
from relay.util.jsonio import dumps_exact, loads
from relay.util.lru import Lru

_LONG_TEXT = 200


class DamagedError(sqlite3.DatabaseError):
    """One stored value cannot be read, though the store as a whole can."""


class Packer:
    """Writes blobs, and remembers which ones the store has."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._compressor = zstd.ZstdCompressor()
        self._blobs: Lru[tuple[int, bytes], int] = Lru(20_000)

    def forget(self) -> None:
        """After a rollback, which takes blobs with it."""
        self._blobs.clear()

    def document(self, session: int, value: Any) -> bytes:
        return self._compress(dumps_exact(self._pack(session, value)))

    def blob(self, session: int, packed: Any) -> int:
        data = dumps_exact(packed)
        digest = hashlib.sha256(data).digest()[:20]
        if (blob := self._blobs.get((session, digest))) is not None:
            return blob
        execute = self._connection.execute
        row = execute("SELECT id FROM blobs WHERE digest = ?", (digest,)).fetchone()
        if row is None:
            row = (execute("INSERT INTO blobs (digest, data) VALUES (?, ?)", (digest, self._compress(data))).lastrowid,)
        execute("INSERT OR IGNORE INTO uses VALUES (?, ?)", (session, row[0]))
        return self._blobs.put((session, digest), row[0])

    def _compress(self, data: bytes) -> bytes:
        return self._compressor.compress(data, zstd.ZstdCompressor.FLUSH_FRAME)

    def _pack(self, session: int, value: Any) -> Any:
        if isinstance(value, Shared):
            return {"\0v": self._shared(session, value)}
        if isinstance(value, str):
            return {"\0v": self.blob(session, value)} if len(value) >= _LONG_TEXT else value
        if isinstance(value, dict):
            return self._pack_fields(session, value)
        if not isinstance(value, list):
            return value
        if value and all(isinstance(item, Shared) for item in value):
            blobs = [self._shared(session, item) for item in value]
            return {"\0l": [after - before for before, after in pairwise([0, *blobs])]}
        return [self._pack(session, item) for item in value]

    def _pack_fields(self, session: int, value: dict[str, Any]) -> Any:
        packed = {key: self._pack(session, item) for key, item in value.items()}
        return {"\0d": list(packed.items())} if len(packed) == 1 and next(iter(packed)).startswith("\0") else packed

    def _shared(self, session: int, item: Shared) -> int:
        if (blob := self._blobs.get((session, item.digest))) is not None:
            return blob
        return self._blobs.put((session, item.digest), self.blob(session, self._pack_fields(session, item)))


class Unpacker:
    """Reads blobs, and remembers the latest."""

    def __init__(self, connection: sqlite3.Connection) -> None:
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
        data = decompress(row[1])
        value = self._unpack(loads(data))
        return self._values.put(blob, Shared(value, row[0]) if isinstance(value, dict) else value, len(data) + 500)

    def _unpack(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._unpack(item) for item in value]
        if not isinstance(value, dict):
            return value
        if len(value) == 1:
            if "\0v" in value:
                return self.blob(value["\0v"])
            if "\0l" in value:
                return [self.blob(blob) for blob in accumulate(value["\0l"])]
            value = dict(value.get("\0d", value))
        return {key: self._unpack(item) for key, item in value.items()}


def blobs_by_level(packed: Any) -> Iterator[list[int]]:
    """For each level of its nesting, the blobs that it refers to there."""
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


def decompress(data: bytes) -> bytes:
    try:
        return zstd.decompress(data)
    except zstd.ZstdError as error:
        raise DamagedError(f"a stored value is damaged: {error}") from None
