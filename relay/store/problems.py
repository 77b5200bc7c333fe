"""Keeps the problems that runs report, and inspects a store for `relay doctor`."""

import contextlib
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

from relay.store import cursors, ownership, schema, sessions
from relay.store.blobs import Unpacker, is_intact
from relay.store.database import Database
from relay.store.location import CorruptionError
from relay.store.sessions import Filter


class Problem(NamedTuple):
    kind: str
    times: int
    cause: str  # the latest


def save(database: Database, run: str, at: int, problem: Problem) -> None:
    row = run, problem.kind, at, problem.times, problem.cause
    database.execute("INSERT OR REPLACE INTO problems VALUES (?, ?, ?, ?, ?)", row)


def _since(database: Database, at: int) -> list[Problem]:
    query = "SELECT kind, sum(count), cause, max(at) FROM problems WHERE at > ? GROUP BY kind"
    return [Problem(kind, times, cause) for kind, times, cause, _ in database.execute(query, (at,))]


class Inspection(NamedTuple):
    sessions: int
    problems: list[Problem]
    pending: dict[str, int]
    dead_runs: list[str]


def check_integrity(database: Database) -> None:
    """Read all of the store, and raise an error for which `is_corruption` holds if any of it is damaged."""
    if (verdict := database.value("PRAGMA integrity_check(1)")) != "ok":
        raise CorruptionError(verdict.splitlines()[-1])
    if not all(starmap(is_intact, database.execute("SELECT digest, data FROM blobs"))):
        raise CorruptionError("a stored text has changed")
    unpacker = Unpacker(database.connection)
    try:
        for (document,) in database.execute("SELECT document FROM captures"):
            unpacker.packed(document)
    except ValueError as error:
        raise CorruptionError("a capture cannot be read") from error
    if schema.version_of(database.connection) == schema.VERSION:
        for (document,) in database.execute("SELECT document FROM contents"):
            unpacker.packed(document)
        sessions.newest_first(database, Filter())
    with database.transaction():  # FTS5 takes its commands as inserts, though this one writes nothing
        for table in database.column("SELECT name FROM sqlite_master WHERE sql LIKE '%USING fts5%'"):
            database.execute(f"INSERT INTO {table} ({table}) VALUES ('integrity-check')")


def inspect(path: Path, problems_since: int) -> Inspection | None:
    """Look the store over without changing it. Return None if it is empty, and raise sqlite3.Error if it is unfit."""
    with contextlib.closing(Database(path, patience=3, migrates=False)) as database:
        if not (version := schema.version_of(database.connection)):
            return None
        check_integrity(database)
        current = database if version == schema.VERSION else Database.temporary(path, database.connection)
        with contextlib.closing(current):
            problems = _since(current, problems_since)
            stored = sessions.total(current, Filter())
            return Inspection(stored, problems, cursors.pending(current), ownership.dead_runs(current))
