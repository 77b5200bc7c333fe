"""Notes which agents' homes are followed, and which states of their files have been seen."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from relay.model.messages import digest
from relay.store.database import Database
from relay.util.jsonio import dumps, loads


class LogHome(NamedTuple):
    """One agent's own folder."""

    agent: str
    path: Path
    number: int = 0  # 0 until it is stored
    is_followed: bool = False
    since: int = 0  # Sessions that were last active before this stay out.
    config_files: tuple[str, ...] = ()  # that were in force when the user agreed
    synced_at: int = 0


class SeenFile(NamedTuple):
    """One state of one file. It has no name, since only hashes may stay of a removed session."""

    mark: int
    session: int = 0  # a key from `session_key`
    due_at: int | None = None  # when to look again, even if it stays as it is
    opened_at: int | None = None  # if its session was left out. A copy of it has the same time.


def session_key(session: str) -> int:
    return int.from_bytes(digest(session)[:8], signed=True)


def stored(database: Database) -> list[LogHome]:
    rows = database.execute("SELECT agent, path, number, is_followed, since, config_files, synced_at FROM log_homes")
    return [
        LogHome(agent, Path(path.decode(errors="surrogateescape")), number, bool(follows), since, (*loads(files),), at)
        for agent, path, number, follows, since, files, at in rows
    ]


def followed(database: Database) -> list[LogHome]:
    return [home for home in stored(database) if home.is_followed]


def save(database: Database, home: LogHome) -> LogHome:
    """Store a home, and return it with its number."""
    key = home.agent, str(home.path).encode(errors="surrogateescape")
    database.execute("INSERT OR IGNORE INTO log_homes (agent, path) VALUES (?, ?)", key)
    number = database.value("SELECT number FROM log_homes WHERE agent = ? AND path = ?", *key)
    values = home.is_followed, home.since, dumps(home.config_files).decode(), number
    database.execute("UPDATE log_homes SET is_followed = ?, since = ?, config_files = ? WHERE number = ?", values)
    return home._replace(number=number)


def note_sync(database: Database, home: LogHome, at: int) -> None:
    database.execute("UPDATE log_homes SET synced_at = ? WHERE number = ?", (at, home.number))


def marks(database: Database, home: LogHome, *, not_due_at: int = 0) -> set[int]:
    """Return the marks of the files that were seen. One row of text is far quicker to fetch than 10,000 rows."""
    query = "SELECT group_concat(mark) FROM seen_files WHERE home = ? AND (due_at IS NULL OR due_at > ?)"
    return set(loads(f"[{database.value(query, home.number, not_due_at) or ''}]"))


def marks_of(database: Database, home: LogHome, sessions: Collection[str]) -> list[int]:
    query = "SELECT mark FROM seen_files WHERE home = ? AND session = ?"
    return [mark for session in sessions for mark in database.column(query, home.number, session_key(session))]


def marks_left_out(database: Database, home: LogHome, openings: Collection[int | None]) -> list[int]:
    """Return the marks of the files whose sessions were left out, and opened at one of these times."""
    query = "SELECT mark, opened_at FROM seen_files WHERE home = ? AND opened_at IS NOT NULL"
    return [mark for mark, opened_at in database.execute(query, (home.number,)) if opened_at in openings]


def note_seen(database: Database, home: LogHome, seen: Iterable[SeenFile], gone: Iterable[int]) -> None:
    execute_many = database.connection.executemany
    execute_many("DELETE FROM seen_files WHERE home = ? AND mark = ?", ((home.number, mark) for mark in gone))
    execute_many("INSERT OR REPLACE INTO seen_files VALUES (?, ?, ?, ?, ?)", ((home.number, *each) for each in seen))


def forget_seen(database: Database, home: LogHome) -> None:
    database.execute("DELETE FROM seen_files WHERE home = ?", (home.number,))


def unknown_among(database: Database, sessions: Iterable[str]) -> set[str]:
    """Return those of these sessions that are not stored, and were neither removed nor read."""
    unstored = set(sessions).difference(database.column("SELECT id FROM sessions"))
    logged = set(database.column("SELECT session FROM logs")) if unstored else set()
    return {session for session in unstored if digest(session) not in logged} if logged else unstored
