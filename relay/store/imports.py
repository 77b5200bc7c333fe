"""Notes what has been read from agents' logs, and which sessions the user has removed."""

from collections.abc import Iterable
from typing import NamedTuple

from relay.model.messages import digest
from relay.store.database import Database

# Raise this when a reader makes other entries of the same rows. Each imported session is then read again from its log.
READER_VERSION = 1


class LogState(NamedTuple):
    stamp: str = ""  # of its files, when they were last read to their end
    is_removed: bool = False


def state_of(database: Database, session: str) -> LogState:
    row = database.execute("SELECT stamp, is_removed FROM logs WHERE session = ?", (digest(session),)).fetchone()
    return LogState(row[0], bool(row[1])) if row else LogState()


def save_state(database: Database, session: str, state: LogState) -> None:
    database.execute("INSERT OR REPLACE INTO logs VALUES (?, ?, ?)", (digest(session), *state))


def copy_tags_and_cursors(source: Database, target: Database, session: str) -> None:
    """Copy what a store knows of a session beside its captures. A cursor that the target has is the newer one."""
    tags = source.column("SELECT tag FROM tags WHERE session = ?", source.number_of(session))
    cursors = source.execute("SELECT * FROM cursors WHERE session = ?", (session,))
    if number := target.number_of(session):
        with target.transaction():
            target.connection.executemany("INSERT OR IGNORE INTO tags VALUES (?, ?)", [(number, tag) for tag in tags])
            target.connection.executemany("INSERT OR IGNORE INTO cursors VALUES (?, ?, ?, ?, ?, ?)", cursors)


def note_entries(database: Database, entries: Iterable[tuple[str, str, int]]) -> None:
    """Note log entries as taken. Each is given as its agent, its key and its session's number."""
    rows = ((digest(agent, key), session) for agent, key, session in entries)
    database.connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", rows)


def has_entry(database: Database, agent: str, key: str, *, counts_removed: bool = True) -> bool:
    query = "SELECT number IS NOT NULL FROM entries LEFT JOIN sessions ON number = session WHERE key = ?"
    is_stored = database.value(query, digest(agent, key))
    return bool(is_stored) or (counts_removed and is_stored is not None)
