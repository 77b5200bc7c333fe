"""Reads the facts of a session's spans."""

from collections.abc import Iterator
from typing import NamedTuple

from relay.model import facts
from relay.model.facts import FindingRow, ModelCallRow, ShareRow, SpanRow, ToolCallRow
from relay.store.blobs import Unpacker
from relay.store.database import Database
from relay.store.search_index import key_of
from relay.store.sessions import Filter
from relay.util.jsonio import Json

EVERY_SPAN = range(1 << 32)
# A stretch is the bytes that a large result, or a whole set of schemas, takes up in a run of requests.
STRETCH = "session, conversation, first_place, start"
Stretch = tuple[int, str, int, int]


class StoredSpan(NamedTuple):
    row: SpanRow
    parent_id: str | None
    content: Json


def in_order(database: Database, session: int, among: range = EVERY_SPAN, after: int = 0) -> list[StoredSpan]:
    """Return the spans that have changed since the revision `after`, in the order of their starts."""
    query = f"""SELECT {", ".join(f"own.{name}" for name in SpanRow._fields)}, above.id, document FROM spans AS own
        LEFT JOIN spans AS above ON (above.session, above.span) = (own.session, own.parent)
        JOIN contents ON key = {key_of("own.session", "own.span")}
        WHERE own.session = ? AND own.span >= ? AND own.span < ? AND own.revision > ? ORDER BY own.span"""
    unpacker = Unpacker(database.connection)
    rows = database.execute(query, (session, among.start, among.stop, after)).fetchall()
    return [StoredSpan(SpanRow(*row), parent_id, unpacker.document(document)) for *row, parent_id, document in rows]


def index_of(database: Database, session: int, span_id: str) -> int | None:
    index: int | None = database.value("SELECT span FROM spans WHERE session = ? AND id = ?", session, span_id)
    return index


def model_call(database: Database, session: int, number: int) -> ModelCallRow | None:
    row = database.execute("SELECT * FROM call_facts WHERE session = ? AND number = ?", (session, number)).fetchone()
    return ModelCallRow(*row[1:]) if row else None


def call_before(database: Database, session: int, call: ModelCallRow) -> ModelCallRow | None:
    """Return the last call before this one in its conversation that did not fail."""
    query = """SELECT * FROM call_facts WHERE session = ? AND span < ? AND conversation = ? AND NOT failed
        ORDER BY span DESC LIMIT 1"""
    row = database.execute(query, (session, call.span, call.conversation)).fetchone()
    return ModelCallRow(*row[1:]) if row else None


def count_calls(database: Database, session: int) -> int:
    return int(database.value("SELECT count(*) FROM call_facts WHERE session = ?", session))


def calls_without_cache_counts(database: Database, session: int) -> int:
    """Count the calls whose cache use is unknown. A hook gives 0 for unknown, unless some call has a higher count."""
    answered = "FROM call_facts WHERE session = ?1 AND is_answered"
    has_some = f"EXISTS (SELECT 1 {answered} AND (cached_tokens > 0 OR cache_write_tokens > 0))"
    query = f"SELECT count(*) {answered} AND (cached_tokens IS NULL OR NOT (has_providers_counts OR {has_some}))"
    return int(database.value(query, session))


def last_calls(database: Database, session: int) -> set[int]:
    """Return the span of each conversation's last call."""
    return set(database.column("SELECT max(span) FROM call_facts WHERE session = ? GROUP BY conversation", session))


def edited_paths(database: Database, session: int) -> list[str]:
    paths = "SELECT {} FROM edit_facts WHERE session = ?1"
    return list(filter(None, database.column(f"{paths.format('path')} UNION {paths.format('moved_to')}", session)))


def shares(database: Database, session: int) -> list[ShareRow]:
    return [ShareRow(*row[1:]) for row in database.execute("SELECT * FROM shares WHERE session = ?", (session,))]


def tools_called(database: Database, chosen: Filter) -> dict[tuple[str | None, str], int]:
    """Return how often each tool was called, by its server and its name there."""
    query = f"SELECT server, tool, count(*) FROM tool_facts WHERE session IN ({chosen.selection}) GROUP BY 1, 2"
    return {(server, tool): calls for server, tool, calls in database.execute(query, chosen.parameters())}


class Stay(NamedTuple):
    """One tool's schema or result, for as long as it stays within one stretch."""

    stretch: Stretch
    name: str
    server: str | None
    tool: str
    span: int  # of the tool call that gave the result
    share: float  # of the stretch


def stays(database: Database, chosen: Filter, kind: str) -> Iterator[Stay]:
    """Yield the stays of one kind, session by session."""
    query = f"""SELECT {STRETCH}, name, server, tool, span, 1.0 * weight / extent FROM context
        WHERE kind = :kind AND session IN ({chosen.selection}) ORDER BY session, number"""
    return (Stay(row[:4], *row[4:]) for row in database.execute(query, chosen.parameters(kind=kind)))


def tool_call(database: Database, session: int, span: int) -> tuple[ToolCallRow, str, int]:
    """Return a tool call's row, its id and when it started."""
    query = """SELECT tool_facts.*, id, started FROM tool_facts JOIN spans USING (session, span)
        WHERE session = ? AND span = ?"""
    _, *row, span_id, started = database.execute(query, (session, span)).fetchone()
    return ToolCallRow(*row), span_id, started


class StoredFinding(NamedTuple):
    session: int
    row: FindingRow
    span_id: str
    step: str


def findings(database: Database, chosen: Filter, *kinds: str) -> Iterator[StoredFinding]:
    """Yield the findings of these kinds in order, without the failures of tools that are part of a loop."""
    query = f"""SELECT found.*, id, step FROM finding_facts AS found
        JOIN spans ON (spans.session, spans.span) = (found.session, shown_span)
        WHERE found.session IN ({chosen.selection}) AND found.kind IN ({", ".join(map(repr, kinds))})
            AND (found.kind != '{facts.FAILED_TOOL}'
                OR NOT EXISTS (SELECT 1 FROM repeats WHERE session = found.session AND span = found.span))
        ORDER BY found.session, found.span"""
    for session, *row, span_id, step in database.execute(query, chosen.parameters()):
        yield StoredFinding(session, FindingRow(*row), span_id, step)
