"""Deletes sessions, and gives their space back. A nearly full disk takes it in smaller steps."""

import contextlib
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from relay.store import derived, imports, passages
from relay.store.database import Database

_SESSIONS_AT_ONCE = 256
_MOST_GROWTH = 1 << 22


class Removal(NamedTuple):
    deleted: list[str]
    not_deleted: list[str]  # for lack of room
    bytes_freed: int
    is_compacted: bool  # else deleted text may linger in the file


def size_on_disk(database: Database) -> int:
    path = database.path
    return sum(each.stat().st_size for each in (path, path.with_name(f"{path.name}-wal")) if each.exists())


def remove(database: Database, sessions: list[str]) -> Removal:
    """Each session goes whole or stays whole."""
    before = size_on_disk(database)
    database.execute("PRAGMA secure_delete = FAST")  # to zero every freed page would take as much room again
    left = sessions
    while left and _fits(database, partial(_delete, database, left[:_SESSIONS_AT_ONCE])):
        left = left[_SESSIONS_AT_ONCE:]
    is_index_clean = not left and _fits(database, partial(passages.merge_index, database))
    # To forget words, the index first grows by as much as it held of them.
    if left or (not is_index_clean and len(sessions) > database.value("SELECT count(*) FROM sessions")):
        is_index_clean = _fits(database, partial(derived.drop_search_index, database))
        left = _delete_in_small_steps(database, left)
    is_compacted = _compact(database) and is_index_clean
    stayed = set(left)
    deleted = [session for session in sessions if session not in stayed]
    return Removal(deleted, left, max(0, before - size_on_disk(database)), is_compacted)


def _delete_in_small_steps(database: Database, sessions: list[str]) -> list[str]:
    """Returns those that did not fit even alone."""
    left, at, size = [], 0, _SESSIONS_AT_ONCE
    while batch := sessions[at : at + size]:
        _return_free_pages(database)
        if _fits(database, partial(_delete, database, batch)):
            at += len(batch)
        elif len(batch) > 1:
            size = max(1, len(batch) // 4)
        else:
            left += batch
            at += 1
    return left


def _fits(database: Database, change: Callable[[], object]) -> bool:
    """Makes the change, unless the disk has no room for it."""
    try:
        with _room_for_the_checkpoint(database):
            change()
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            raise
        return False
    finally:
        with contextlib.suppress(sqlite3.OperationalError):
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return True


@contextlib.contextmanager
def _room_for_the_checkpoint(database: Database) -> Iterator[None]:
    """A change that fits in the log, but grows the store past the disk, would leave the disk full for good."""
    free = shutil.disk_usage(database.path.parent).free
    if free > 4 * size_on_disk(database):
        yield
        return
    growth, usual_limit = min(free // 4, _MOST_GROWTH), database.value("PRAGMA max_page_count")
    pages = database.value("PRAGMA page_count") + growth // database.value("PRAGMA page_size")
    database.execute(f"PRAGMA max_page_count = {pages}")
    try:
        with tempfile.TemporaryFile(dir=database.path.parent, buffering=0) as reserved:
            reserved.write(bytes(growth))
            yield
    finally:
        database.execute(f"PRAGMA max_page_count = {usual_limit}")


def _delete(database: Database, sessions: list[str]) -> None:
    with database.transaction():
        numbers = [number for number in map(database.number_of, sessions) if number is not None]
        for session in sessions:
            imports.save_state(database, session, imports.LogState(is_removed=True))
        blobs = set()
        for number in numbers:
            derived.clear(database, number)
            blobs.update(database.column("SELECT blob FROM uses WHERE session = ?", number))
            database.execute("DELETE FROM captures WHERE session = ?", (number,))
            database.execute("DELETE FROM tags WHERE session = ?", (number,))
            database.execute("DELETE FROM uses WHERE session = ?", (number,))
            database.execute("DELETE FROM sessions WHERE number = ?", (number,))
        for table in ("session_keys", "outdated", "cursors"):
            database.execute(f"DELETE FROM {table} WHERE session NOT IN (SELECT id FROM sessions)")
        blobs.difference_update(blob for (blob,) in database.execute("SELECT blob FROM uses"))
        database.connection.executemany("DELETE FROM blobs WHERE id = ?", ((blob,) for blob in blobs))


def _return_free_pages(database: Database) -> None:
    """It does nothing in a store that was made without `auto_vacuum`, until that has been compacted once."""
    free = None
    while (now_free := database.value("PRAGMA freelist_count")) not in (0, free):
        free = now_free
        room = shutil.disk_usage(database.path.parent).free // database.value("PRAGMA page_size")
        step = f"PRAGMA incremental_vacuum({max(1, room // 4)})"
        _fits(database, partial(database.connection.executescript, step))


def _compact(database: Database) -> bool:
    """Writes the store anew, which takes as much room as what it keeps."""
    _return_free_pages(database)
    return _fits(database, partial(database.connection.executescript, "PRAGMA auto_vacuum = INCREMENTAL; VACUUM"))
