"""Captures and blobs in their packed form, which is also a bundle's."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from relay.store.blobs import DamagedError, decompress
from relay.store.database import Database
from relay.util.compression import zstd


class Row(NamedTuple):
    kind: str
    at: int
    document: bytes  # compressed


def rows_of(database: Database, session: str) -> Iterator[Row]:
    query = "SELECT kind, at, document FROM captures WHERE session = ? ORDER BY position"
    return map(Row._make, database.execute(query, (database.number_of(session),)))


def blob_text(database: Database, blob: int) -> bytes:
    if (data := database.value("SELECT data FROM blobs WHERE id = ?", blob)) is None:
        raise DamagedError(f"blob {blob} is missing")
    return decompress(data)


def put_blob(database: Database, blob: int, text: bytes) -> None:
    """Only for a store that was empty. Its text names other blobs by number, so a digest of that could mislead."""
    database.execute("INSERT INTO blobs VALUES (?, ?, ?)", (blob, os.urandom(20), zstd.compress(text)))
