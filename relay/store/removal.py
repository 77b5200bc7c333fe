"""Deletes sessions, erases their text from the store's files, and gives their space back.

Deleting notes a problem in the same transaction, and only a finished erasure takes the note away. So if a removal is
killed or finds no room, doctor shows that, and the next removal finishes the job.
"""

import contextlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from relay.store import facts, imports, problems, search_index
from relay.store.database import Database
from relay.store.location import damaged_copies, has_room_for_copies, size_on_disk
from relay.util.clock import now
from relay.util.jsonio import loads

_SESSIONS_AT_ONCE = 256
_MOST_GROWTH = 1 << 22
_NOT_ERASED = "deleted text not erased"


class Removal(NamedTuple):
    deleted: list[str]
    not_deleted: list[str]  # for lack of room
    bytes_freed: int
    is_compacted: bool  # if not, deleted text is still in the store's files
    copies: list[str]  # the folders, backends and damaged stores that may still hold the deleted sessions


def remove(database: Database, sessions: list[str]) -> Removal:
    """Delete each session whole or not at all, and erase what this or an earlier removal has deleted."""
    before = size_on_disk(database.path)
    exported_to = {session: _destinations_of(database, session) for session in sessions}
    database.execute("PRAGMA secure_delete = FAST")  # to zero every freed page would take as much room again
    batches = (sessions[start : start + _SESSIONS_AT_ONCE] for start in range(0, len(sessions), _SESSIONS_AT_ONCE))
    if not all(_try_change(database, partial(_delete, database, batch)) for batch in batches):
        _drop_search_index(database)
        for session in sessions:
            _return_free_pages(database)
            _try_change(database, partial(_delete, database, [session]))
    is_erased = erase_deleted(database)
    left = [session for session in sessions if database.number_of(session) is not None]
    deleted = [session for session in sessions if database.number_of(session) is None]
    copies = {place for session in deleted for place in exported_to[session]}
    if deleted:
        copies.update(map(str, damaged_copies(database.path)))
    return Removal(deleted, left, max(0, before - size_on_disk(database.path)), is_erased, sorted(copies))


def erase_deleted(database: Database) -> bool:
    """Write the store anew if its files still hold deleted text. Return whether they are free of it now."""
    noted_at = database.value("SELECT at FROM problems WHERE kind = ?", _NOT_ERASED)
    if noted_at is None:
        return True
    is_index_clean = _try_change(database, partial(search_index.merge, database)) or _drop_search_index(database)
    _return_free_pages(database)
    rewrite = partial(database.connection.executescript, "PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
    if not (_try_change(database, rewrite) and is_index_clean):
        return False
    if database.value("PRAGMA wal_checkpoint(TRUNCATE)"):  # a reader still needs the old pages
        return False
    forget = "DELETE FROM problems WHERE kind = ? AND at = ?"
    _try_change(database, partial(database.execute, forget, (_NOT_ERASED, noted_at)))
    return True


def _destinations_of(database: Database, session: str) -> list[str]:
    """Return the backends that the session was exported to, and the folders that are still there."""
    stored = database.column("SELECT settings FROM cursors WHERE session = ?", session)
    places = (loads(settings)["where"] for settings in stored)
    return [place for place in places if "://" in place or os.path.exists(place)]


def _drop_search_index(database: Database) -> bool:
    """Make room on a full disk. To forget words, the index would first grow by as much as it holds of them."""
    return _try_change(database, partial(facts.drop_search_index, database))


def _try_change(database: Database, change: Callable[[], object]) -> bool:
    """Make the change. Return False if the disk has no room for it."""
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
    """Reserve disk for the store to grow by. A log that cannot be copied back would leave the disk full for good."""
    if has_room_for_copies(database.path, 4):
        yield
        return
    growth = min(shutil.disk_usage(database.path.parent).free // 4, _MOST_GROWTH)
    usual_limit = database.value("PRAGMA max_page_count")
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
        for number in numbers:
            delete_rows(database, number)
        for table in ("session_keys", "outdated", "cursors"):
            database.execute(f"DELETE FROM {table} WHERE session NOT IN (SELECT id FROM sessions)")
        database.execute("DELETE FROM blobs WHERE id NOT IN (SELECT blob FROM uses)")
        cause = "an rm or prune did not finish. To finish it, run: relay recover"
        problems.save(database, "", now(), problems.Problem(_NOT_ERASED, 1, cause))


def delete_rows(database: Database, number: int) -> None:
    """Delete a session, but for its blobs."""
    facts.clear(database, number)
    for table in ("captures", "tags", "uses"):
        database.execute(f"DELETE FROM {table} WHERE session = ?", (number,))
    database.execute("DELETE FROM sessions WHERE number = ?", (number,))


def _return_free_pages(database: Database) -> None:
    """Shrink the file in steps that fit. A store made without `auto_vacuum` cannot, until it has been rewritten."""
    free = None
    while (now_free := database.value("PRAGMA freelist_count")) not in (0, free):
        free = now_free
        room = shutil.disk_usage(database.path.parent).free // database.value("PRAGMA page_size")
        step = f"PRAGMA incremental_vacuum({max(1, room // 4)})"
        _try_change(database, partial(database.connection.executescript, step))
