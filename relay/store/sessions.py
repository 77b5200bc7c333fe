"""Which sessions there are."""

import os
import sys
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from relay.model.facts import Summary
from relay.store.database import Database
from relay.store.location import CorruptionError
from relay.util.jsonio import clean, loads

_SESSIONS = "sessions LEFT JOIN summaries ON summaries.session = number"
_AS_JSON = ("git", "metadata", "unseen_calls", "faults", "runs")


@dataclass(frozen=True)
class Filter:
    agent: str | None = None
    project: str | None = None  # a folder, or its last name
    since: int | None = None
    before: int | None = None  # last active before it
    until: int | None = None  # begun before it
    session: str | None = None
    matching: str | None = None  # part of the id, the agent or the project
    run: str | None = None  # any that the session was active in
    tag: str | None = None
    has_failures: bool = False  # of a model call or a tool call

    @property
    def period(self) -> range:
        """The times whose calls count."""
        return range(self.since or 0, sys.maxsize if self.until is None else self.until)

    def sql(self) -> tuple[str, list[object]]:
        clauses: list[tuple[str, object]] = [
            ("agent = ?", self.agent),
            ("updated_at >= ?", self.since),
            ("updated_at < ?", self.before),
            ("started_at < ?", self.until),
            ("id = ?", self.session),
            ("instr(lower(id || ' ' || agent || ' ' || project), lower(?))", self.matching),
            ("number IN (SELECT session FROM session_runs WHERE run = ?)", self.run),
            ("number IN (SELECT session FROM tags WHERE tag = ?)", self.tag),
        ]
        used = [(clause, [value]) for clause, value in clauses if value is not None]
        if self.has_failures:
            used.append(("failed_calls + failed_tool_calls > 0", []))
        if self.project is not None:
            folder, name = clean(os.path.realpath(os.path.expanduser(self.project))), clean(f"/{self.project}")
            used.append(("(instr(project || '/', ?) = 1 OR substr(project, -?) = ?)", [f"{folder}/", len(name), name]))
        return " AND ".join(["TRUE", *(clause for clause, _ in used)]), [
            value for _, values in used for value in values
        ]

    def selection(self, limit: int | None = None) -> tuple[str, list[object]]:
        """Return a query for the sessions' numbers, the most recently active first."""
        where, values = self.sql()
        return f"SELECT number FROM {_SESSIONS} WHERE {where} ORDER BY updated_at DESC LIMIT ?", [
            *values,
            limit or sys.maxsize,
        ]


class StoredSession(NamedTuple):
    number: int
    id: str
    agent: str
    project: str
    started_at: int
    updated_at: int
    run: str | None  # that is recording it now
    summary: Summary


def newest_first(database: Database, chosen: Filter, limit: int | None = None) -> list[StoredSession]:
    where, values = chosen.sql()
    columns = ", ".join((*StoredSession._fields[:-1], *(f"summaries.{name}" for name in Summary._fields)))
    query = f"SELECT {columns} FROM {_SESSIONS} WHERE {where} ORDER BY updated_at DESC LIMIT ?"
    own = len(StoredSession._fields) - 1
    rows = database.execute(query, [*values, limit or sys.maxsize])
    return [StoredSession._make((*row[:own], _summary(row[own:]))) for row in rows]


def _summary(row: tuple[Any, ...]) -> Summary:
    if row[0] is None:  # It has not been indexed yet.
        return Summary()
    summary = Summary(*row)
    try:
        return summary._replace(**{name: loads(getattr(summary, name)) for name in _AS_JSON})
    except (ValueError, TypeError) as error:
        raise CorruptionError("a session's totals cannot be read") from error


def total(database: Database, chosen: Filter) -> int:
    where, values = chosen.sql()
    return int(database.value(f"SELECT count(*) FROM {_SESSIONS} WHERE {where}", *values))


def starting_with(database: Database, prefix: str, limit: int) -> list[str]:
    query = "SELECT id FROM sessions WHERE id >= ? AND id < ? ORDER BY id LIMIT ?"
    return database.column(query, prefix, f"{prefix}\U0010ffff", limit)


def runs_starting_with(database: Database, prefix: str) -> list[str]:
    query = "SELECT DISTINCT run FROM session_runs WHERE run >= ? AND run < ? ORDER BY run"
    return database.column(query, prefix, f"{prefix}\U0010ffff")


def latest_run(database: Database) -> str | None:
    """Return the run that was last active."""
    runs = database.value(f"SELECT runs FROM {_SESSIONS} WHERE runs != '[]' ORDER BY updated_at DESC LIMIT 1")
    return loads(runs)[-1] if runs else None


def distinct(database: Database, column: Literal["agent", "project"]) -> list[str]:
    return database.column(f"SELECT DISTINCT {column} FROM sessions WHERE {column} != '' ORDER BY 1")


def agent_of(database: Database, session: str) -> str | None:
    agent: str | None = database.value("SELECT agent FROM sessions WHERE id = ?", session)
    return agent


def captures_in(database: Database, session: str) -> int:
    return database.value("SELECT captures FROM sessions WHERE id = ?", session) or 0


def find_by_key(database: Database, key: bytes) -> tuple[str, str] | None:
    """Return the session and the subagent that attribution has filed under this key."""
    row = database.execute("SELECT session, subagent FROM session_keys WHERE key = ?", (key,)).fetchone()
    return (row[0], row[1]) if row else None


def save_key(database: Database, key: bytes, session: str, subagent: str) -> None:
    database.execute("INSERT OR REPLACE INTO session_keys VALUES (?, ?, ?)", (key, session, subagent))
