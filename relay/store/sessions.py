"""Which sessions there are."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from relay.store.database import Database
from relay.util.jsonio import clean, loads

# A summary's last field, as text: an older SQLite may have no JSON functions.
_RUNS = """substr(summary, instr(summary, '"runs":'))"""
_FAILURES = ("failed_calls", "failed_tool_calls")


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
            (f"""instr({_RUNS}, '"' || ? || '"')""", self.run),
            ("number IN (SELECT session FROM tags WHERE tag = ?)", self.tag),
        ]
        used = [(clause, [value]) for clause, value in clauses if value is not None]
        if self.has_failures:
            used.append(("(summary GLOB ? OR summary GLOB ?)", [f'*"{name}":[1-9]*' for name in _FAILURES]))
        if self.project is not None:
            folder, name = clean(os.path.realpath(os.path.expanduser(self.project))), clean(f"/{self.project}")
            used.append(("(instr(project || '/', ?) = 1 OR substr(project, -?) = ?)", [f"{folder}/", len(name), name]))
        return " AND ".join(["1", *(clause for clause, _ in used)]), [value for _, values in used for value in values]


class Summary(NamedTuple):
    """What lists show of a session, apart from its spend."""

    title: str = ""
    model: str = ""
    ended: str | None = None  # the reason
    turns: int = 0
    tool_calls: int = 0
    subagents: int = 0
    failed_calls: int = 0
    failed_tool_calls: int = 0
    side_calls: int = 0
    lost_captures: int = 0
    unseen_calls: Sequence[str] = ()
    context_tokens: int | None = None
    runs: Sequence[str] = ()  # must stay last: see `_RUNS`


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
    columns = ", ".join(StoredSession._fields)
    query = f"SELECT {columns} FROM sessions WHERE {where} ORDER BY updated_at DESC LIMIT ?"
    rows = database.execute(query, [*values, limit or -1])
    return [StoredSession._make((*head, _read_summary(summary))) for *head, summary in rows]


def _read_summary(stored: str) -> Summary:
    known = loads(stored)
    return Summary._make(known.get(name, default) for name, default in Summary._field_defaults.items())


def total(database: Database, chosen: Filter) -> int:
    where, values = chosen.sql()
    return int(database.value(f"SELECT count(*) FROM sessions WHERE {where}", *values))


def starting_with(database: Database, prefix: str, limit: int) -> list[str]:
    query = "SELECT id FROM sessions WHERE id >= ? AND id < ? ORDER BY id LIMIT ?"
    return database.column(query, prefix, f"{prefix}\U0010ffff", limit)


def runs_starting_with(database: Database, prefix: str) -> list[str]:
    summaries = database.column(f"SELECT summary FROM sessions WHERE instr({_RUNS}, ?)", f'"{prefix}')
    return sorted({run for each in summaries for run in _read_summary(each).runs if run.startswith(prefix)})


def latest_run(database: Database) -> str | None:
    """The one that was last active."""
    stored = database.value(
        "SELECT summary FROM sessions WHERE instr(summary, ?) ORDER BY updated_at DESC LIMIT 1", '"runs":["'
    )
    return _read_summary(stored).runs[-1] if stored else None


def distinct(database: Database, column: Literal["agent", "project"]) -> list[str]:
    return database.column(f"SELECT DISTINCT {column} FROM sessions WHERE {column} != '' ORDER BY 1")


def agent_of(database: Database, session: str) -> str | None:
    agent: str | None = database.value("SELECT agent FROM sessions WHERE id = ?", session)
    return agent


def captures_in(database: Database, session: str) -> int:
    return database.value("SELECT captures FROM sessions WHERE id = ?", session) or 0
