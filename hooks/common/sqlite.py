"""Reads a SQLite database that another program may be writing, and never changes it or the files beside it."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from relay.hooks.common.jsonl import open_regular


def is_database(path: Path) -> bool:
    with contextlib.suppress(OSError), open_regular(path) as file:
        return file.read(16) == b"SQLite format 3\0"
    return False


@contextlib.contextmanager
def snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    """Open one unchanging view of a database, whose rows are dicts."""
    # If its owner does not have it open, even a read-only connection would leave two files beside it.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)) as connection:
        connection.row_factory = lambda cursor, row: dict(zip((c[0] for c in cursor.description), row, strict=True))
        connection.text_factory = lambda data: data.decode(errors="replace")
        connection.execute("BEGIN")
        yield connection
