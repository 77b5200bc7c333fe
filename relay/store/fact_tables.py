"""The fact tables. They are never migrated: a migration that changes them makes them anew, and so does a repair."""

import sqlite3

from relay.model import facts
from relay.model.facts import Row, Summary

# Each table's name, and the columns that follow the session's number in its key.
TABLES: dict[type[Row], tuple[str, str]] = {
    facts.SpanRow: ("spans", "span"),
    facts.TurnRow: ("turn_facts", "span"),
    facts.ModelCallRow: ("call_facts", "span"),
    facts.RequestRow: ("requests", "conversation, place"),
    facts.ChargeRow: ("charges", "span, line"),
    facts.TermsRow: ("price_terms", "span, line"),
    facts.ToolCallRow: ("tool_facts", "span"),
    facts.FileEditRow: ("edit_facts", "span, line"),
    facts.ContextRow: ("context", "number"),
    facts.ShareRow: ("shares", "basis, category, name"),
    facts.FindingRow: ("finding_facts", "span, kind"),
    facts.RepeatRow: ("repeats", "span, loop"),
}
_TYPES = {int: "INTEGER", int | None: "INTEGER", bool: "INTEGER", float: "REAL", float | None: "REAL"}
ROW_TABLES = (*(name for name, _ in TABLES.values()), "session_runs")


def create(connection: sqlite3.Connection) -> None:
    """Make the tables anew, empty. Every session then waits to be indexed."""
    for name in (*ROW_TABLES, "summaries", "contents", "words"):
        connection.execute(f"DROP TABLE IF EXISTS {name}")
    for kind, (name, key) in TABLES.items():
        columns = f"session INTEGER, {_columns(kind)}" + ", revision INTEGER" * (kind is facts.SpanRow)
        connection.execute(f"CREATE TABLE {name} ({columns}, PRIMARY KEY (session, {key})) WITHOUT ROWID")
    versions = "tracker_version INTEGER, prices_version TEXT, search_version INTEGER"
    connection.execute(f"CREATE TABLE summaries (session INTEGER PRIMARY KEY, {versions}, {_columns(Summary)})")
    connection.execute(
        "CREATE TABLE session_runs (session INTEGER, run TEXT, PRIMARY KEY (session, run)) WITHOUT ROWID"
    )
    connection.execute("CREATE TABLE contents (key INTEGER PRIMARY KEY, document BLOB NOT NULL)")
    connection.execute(
        "CREATE VIRTUAL TABLE words USING fts5 (text, content='', detail=none, columnsize=0, tokenize=ascii)"
    )


def _columns(kind: type[Row | Summary]) -> str:
    return ", ".join(f"{name} {_TYPES.get(hint, 'TEXT')}" for name, hint in kind.__annotations__.items())
