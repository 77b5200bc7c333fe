"""Lists the stored sessions that a filter chooses, and finds one by its id or by a key."""

import os
import sys
from typing import Any, Literal, NamedTuple

from relay.model.facts import Summary
from relay.store.database import Database
from relay.store.location import CorruptionError
from relay.util.jsonio import Json, clean, loads
from relay.util.structs import Struct, asdict

LATEST = "ORDER BY updated_at DESC LIMIT :limit"
_SESSIONS = "sessions LEFT JOIN summaries ON summaries.session = number"
_AS_JSON = ("git", "metadata", "unseen_calls", "faults", "runs")
_CONDITIONS = {
    "agent": "agent = :agent",
    "project": "(instr(project || '/', :folder || '/') = 1 OR substr(project, -length(:name) - 1) = '/' || :name)",
    "since": "updated_at >= :since",
    "before": "updated_at < :before",
    "until": "started_at < :until",
    "session": "id = :session",
    "matching": "instr(lower(id || ' ' || agent || ' ' || project), lower(:matching))",
    "run": "number IN (SELECT session FROM session_runs WHERE run = :run)",
    "tag": "number IN (SELECT session FROM tags WHERE tag = :tag)",
    "failed": "failed_calls + failed_tool_calls > 0",
}


class Filter(Struct, frozen=True):
    agent: str | None = None
    project: str | None = None  # a folder, or its last name
    since: int | None = None
    before: int | None = None  # the session was last active before this time
    until: int | None = None  # the session began before this time
    session: str | None = None
    matching: str | None = None  # part of the id, the agent or the project
    run: str | None = None  # any that the session was active in
    tag: str | None = None
    failed: bool = False  # in a model call or a tool call

    @property
    def where(self) -> str:
        given = [name for name, value in asdict(self).items() if value is not None and value is not False]
        return " AND ".join(_CONDITIONS[name] for name in given) or "TRUE"

    @property
    def selection(self) -> str:
        """Return SQL that selects the sessions' numbers."""
        return f"SELECT number FROM {_SESSIONS} WHERE {self.where}"

    def parameters(self, limit: int | None = None, **others: object) -> Json:
        """Return the named parameters of a query that holds `where`, `selection` or `LATEST`."""
        if self.project is not None:
            folder = os.path.realpath(os.path.expanduser(self.project))
            others |= {"folder": clean(folder), "name": clean(self.project)}
        return asdict(self) | others | {"limit": limit or sys.maxsize}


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
    own = StoredSession._fields[:-1]
    columns = ", ".join((*own, *(f"summaries.{name}" for name in Summary._fields)))
    query = f"SELECT {columns} FROM {_SESSIONS} WHERE {chosen.where} {LATEST}"
    rows = database.execute(query, chosen.parameters(limit))
    return [StoredSession._make((*row[: len(own)], _summary(row[len(own) :]))) for row in rows]


def find(database: Database, session: str) -> StoredSession | None:
    return next(iter(newest_first(database, Filter(session=session))), None)


def _summary(row: tuple[Any, ...]) -> Summary:
    if row[0] is None:  # It has not been indexed yet.
        return Summary()
    summary = Summary(*row)
    try:
        return summary._replace(**{name: loads(getattr(summary, name)) for name in _AS_JSON})
    except (ValueError, TypeError) as error:
        raise CorruptionError("a session's totals cannot be read") from error


def total(database: Database, chosen: Filter) -> int:
    return int(database.execute(f"SELECT count(*) FROM ({chosen.selection})", chosen.parameters()).fetchone()[0])


def starting_with(database: Database, prefix: str) -> list[str]:
    """Return the first few ids that start with the prefix."""
    query = "SELECT id FROM sessions WHERE id >= ? AND id < ? ORDER BY id LIMIT 6"
    return database.column(query, prefix, f"{prefix}\U0010ffff")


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
