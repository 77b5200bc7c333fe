"""Looks a store over for doctor, and changes nothing: not even its format."""

import contextlib
import sqlite3
from pathlib import Path
from typing import NamedTuple

from relay.store import cursors, ownership, problems, schema, sessions
from relay.store.database import Database
from relay.store.problems import Problem
from relay.store.sessions import Filter


class Inspection(NamedTuple):
    sessions: int
    problems: list[Problem]
    pending: dict[str, int]
    dead_runs: list[str]


def inspect(path: Path, problems_since: int) -> Inspection | None:
    """None if it is empty. Raises sqlite3.Error if it is damaged or cannot be written."""
    with contextlib.closing(Database(path, patience=3, migrates=False)) as database:
        if (verdict := database.value("PRAGMA quick_check(1)")) != "ok":
            raise sqlite3.DatabaseError(verdict)
        database.connection.executescript("BEGIN IMMEDIATE; ROLLBACK")
        if not schema.version_of(database.connection):
            return None
        return Inspection(
            sessions.total(database, Filter()),
            problems.since(database, problems_since),
            cursors.pending(database),
            ownership.dead_runs(database),
        )
