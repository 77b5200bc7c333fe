"""Notes what has been read from agents' logs, and which sessions the user has removed."""

from collections.abc import Iterable
from typing import NamedTuple

from relay.model.messages import digest
from relay.store.database import Database
from relay.util.jsonio import as_text, loads

# Raise this when a reader makes other entries of the same rows. Each imported session is then read again from its log.
READER_VERSION = 1


class LogState(NamedTuple):
    stamp: str = ""  # of its files, when they were last read to their end
    is_removed: bool = False
    reader_version: int = READER_VERSION
    provisional: dict[str, int] = {}
    awaits_export: bool = False  # Following took something in, which the next import with --export must send.


def state_of(database: Database, session: str) -> LogState:
    query = "SELECT stamp, is_removed, reader_version, provisional, awaits_export FROM logs WHERE session = ?"
    row = database.execute(query, (digest(session),)).fetchone()
    return LogState(row[0], bool(row[1]), row[2], loads(row[3]), bool(row[4])) if row else LogState()


def save_state(database: Database, session: str, state: LogState) -> None:
    row = digest(session), state.stamp, state.is_removed, state.reader_version, as_text(state.provisional)
    database.execute("INSERT OR REPLACE INTO logs VALUES (?, ?, ?, ?, ?, ?)", (*row, state.awaits_export))


def take_for_export(database: Database, session: str) -> bool:
    """Tell whether the session awaited an export. From now on it does not."""
    query = "UPDATE logs SET awaits_export = 0 WHERE session = ? AND awaits_export"
    return database.execute(query, (digest(session),)).rowcount > 0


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


def forget_entries(database: Database, agent: str, keys: Iterable[str]) -> None:
    database.connection.executemany("DELETE FROM entries WHERE key = ?", ((digest(agent, key),) for key in keys))


def taken(database: Database, agent: str, keys: Iterable[str], *, counts_removed: bool) -> set[str]:
    """Return those of a few hundred keys whose entries were taken."""
    by_digest = {digest(agent, key): key for key in keys}
    query = f"""SELECT key FROM entries LEFT JOIN sessions ON number = session
        WHERE key IN ({", ".join("?" * len(by_digest))}) AND (number IS NOT NULL OR ?)"""
    return {by_digest[each] for each in database.column(query, *by_digest, counts_removed)}
