"""Writes the fact tables, which can always be made again. `relay.model.facts` describes their rows."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from relay.model import facts
from relay.model.facts import Row, Summary
from relay.store import search_index
from relay.store.database import Database
from relay.store.fact_tables import ROW_TABLES, TABLES
from relay.store.sessions import Filter
from relay.util.jsonio import clean, dumps

_TOLD_ONCE = f"('{facts.CACHE_MISS}', '{facts.CONTEXT_JUMP}', '{facts.LOOP}')"  # they are not of their span alone


class Versions(NamedTuple):
    """What a session's rows were made by, and how far."""

    tracker: int = 0
    prices: str = ""
    search: int = 0  # 0 while the search index lacks the session
    indexed: int = 0
    spans: int = 0
    is_cut_short: bool = False  # so more captures would change rows that are otherwise final


def versions_of(database: Database, session: int | None) -> Versions:
    query = """SELECT tracker_version, prices_version, search_version, indexed, spans, is_cut_short
        FROM summaries WHERE session = ?"""
    return Versions(*database.execute(query, (session,)).fetchone() or ())


def invalidate(database: Database, session: int | None) -> None:
    """Have the session indexed again from its first capture."""
    database.execute("UPDATE summaries SET tracker_version = 0 WHERE session = ?", (session,))


def invalidate_all(database: Database) -> None:
    """Have every session and the search index made anew. The old rows answer until then."""
    drop_search_index(database)
    database.execute("UPDATE summaries SET tracker_version = 0")


def drop_search_index(database: Database) -> None:
    with database.transaction():
        search_index.drop(database)


def save_summary(
    database: Database, session: int, versions: Versions, summary: Summary, agent: str, project: str
) -> None:
    values = [dumps(each).decode() if isinstance(each, dict | list | tuple) else each for each in summary]
    _insert(database, "summaries", [(session, versions.tracker, versions.prices, versions.search, *values)])
    _insert(database, "session_runs", [(session, run) for run in summary.runs])
    database.execute("UPDATE sessions SET agent = ?, project = ? WHERE number = ?", (agent, clean(project), session))


def save(database: Database, session: int, rows: Iterable[Row], revision: int = 0) -> None:
    """Add the rows, each in place of the one with its key."""
    by_table = defaultdict(list)
    for row in rows:
        by_table[type(row)].append((session, *row, revision) if isinstance(row, facts.SpanRow) else (session, *row))
    for kind, values in by_table.items():
        _insert(database, TABLES[kind][0], values)


def _insert(database: Database, table: str, rows: Sequence[Sequence[object]]) -> None:
    if rows:
        cleaned = ([clean(each) if isinstance(each, str) else each for each in row] for row in rows)
        places = ", ".join("?" * len(rows[0]))
        database.connection.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({places})", cleaned)


def clear_spans(database: Database, session: int, spans: Collection[int]) -> None:
    """Delete the rows that these spans may no longer have once they are written again."""
    keys = [(session, span) for span in spans]
    for rows in ("charges WHERE", "edit_facts WHERE", f"finding_facts WHERE kind NOT IN {_TOLD_ONCE} AND"):
        database.connection.executemany(f"DELETE FROM {rows} session = ? AND span = ?", keys)


def clear_loops(database: Database, session: int, conversation: str, first: int) -> None:
    """Delete a conversation's loops that start at the span `first` or later."""
    repeats = "repeats WHERE session = ?1 AND conversation = ?2 AND loop >= ?3"
    loops = f"session = ?1 AND kind = '{facts.LOOP}' AND span IN (SELECT loop FROM {repeats})"
    database.execute(f"DELETE FROM finding_facts WHERE {loops}", (session, conversation, first))
    database.execute(f"DELETE FROM {repeats}", (session, conversation, first))


def clear(database: Database, session: int, kept_contents: Collection[int] = ()) -> None:
    """Delete a session's rows. A span that is about to be written again keeps its content, which is costly to index."""
    search_index.clear(database, session, kept_contents)
    for table in (*ROW_TABLES, "summaries"):
        database.execute(f"DELETE FROM {table} WHERE session = ?", (session,))


class Outcome(NamedTuple):
    span: int
    outcome: int
    asked_by: int | None


def tool_outcomes(database: Database, session: int, conversation: str) -> Iterator[Outcome]:
    """Yield each finished tool call of a conversation, the newest first."""
    query = """SELECT span, outcome, asked_by FROM tool_facts
        WHERE session = ? AND conversation = ? AND outcome IS NOT NULL ORDER BY span DESC"""
    return map(Outcome._make, database.execute(query, (session, conversation)))


def charges_with_terms(database: Database, session: int) -> list[tuple[facts.ChargeRow, str | None]]:
    """Return a session's charges in order. The first line of each bill has the terms on which it was priced."""
    query = """SELECT charges.*, terms FROM charges LEFT JOIN price_terms USING (session, span, line)
        WHERE session = ? ORDER BY span, line"""
    return [(facts.ChargeRow(*row), terms) for _, *row, terms in database.execute(query, (session,))]


def save_charges(database: Database, session: int, indexed: int, rows: Iterable[Row], prices_version: str) -> None:
    """Store charges at new prices, unless a live run has added calls since the session had `indexed` captures."""
    query = "UPDATE summaries SET prices_version = ? WHERE session = ? AND indexed = ?"
    if database.execute(query, (prices_version, session, indexed)).rowcount:
        save(database, session, rows)


class Stale(NamedTuple):
    session: str
    is_outdated: bool  # it has no rows of this tracker's
    is_behind: bool  # it has captures that its rows are not made from
    needs_prices: bool
    needs_search: bool

    @property
    def needs_rows(self) -> bool:
        return self.is_outdated or self.is_behind


def stale_sessions(database: Database, current: Versions, chosen: Filter) -> list[Stale]:
    """Return the sessions whose rows need some work, the newest first."""
    has_other_words = "EXISTS (SELECT 1 FROM summaries WHERE search_version NOT IN (0, :search))"
    query = f"""SELECT id, tracker_version IS NOT :tracker AS is_outdated, indexed IS NOT captures AS is_behind,
            prices_version IS NOT :prices AS needs_prices,
            search_version IS NOT :search OR {has_other_words} AS needs_search
        FROM sessions LEFT JOIN summaries ON session = number
        WHERE {chosen.where} AND (is_outdated OR is_behind OR needs_prices OR needs_search) ORDER BY updated_at DESC"""
    return list(map(Stale._make, database.execute(query, chosen.parameters() | current._asdict())))
