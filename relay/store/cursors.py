"""Each destination's cursor in each session, and how much is still pending for it."""

from relay.model.destination import Destination
from relay.model.trace import Cursor, Trace
from relay.store import sessions
from relay.store.database import Database
from relay.util.jsonio import Json, dumps, loads

# A capture that never reached the store leaves its position to a later one, which must not count as delivered.
_SAVE = """
    INSERT OR REPLACE INTO cursors SELECT id, :destination, :settings, :pending, min(captures, :captures), :last_event
    FROM sessions WHERE id = :session
"""
_MARK_PENDING = """
    INSERT INTO cursors (session, destination, settings, pending) VALUES (:session, :destination, :settings, :pending)
    ON CONFLICT (session, destination) DO UPDATE SET pending = max(pending, :pending)
"""


def cursor(database: Database, session: str, destination: str) -> Cursor:
    query = "SELECT captures, last_event FROM cursors WHERE session = ? AND destination = ?"
    row = database.execute(query, (session, destination)).fetchone()
    return Cursor(*row) if row else Cursor()


def row_of(trace: Trace, destination: Destination, reached: Cursor, pending: int) -> Json:
    return _row(trace.id, destination.storable(), pending) | reached._asdict() | {"seen": trace.captures}


def save(database: Database, row: Json) -> None:
    database.execute(_SAVE, row)


def restore(database: Database, row: Json) -> None:
    """Save a dead run's cursor, unless the session has other captures than that run saw. It might skip those."""
    if sessions.captures_in(database, row["session"]) == row["seen"]:
        save(database, row)


def mark_pending(database: Database, session: str, destination: Json) -> None:
    """Note that something may be pending. `destination` is as `Destination.storable` gives it."""
    database.execute(_MARK_PENDING, _row(session, destination, 1))


def _row(session: str, stored: Json, pending: int) -> Json:
    key = Destination(stored["kind"], stored["where"]).key
    return {"session": session, "destination": key, "settings": dumps(stored).decode(), "pending": pending}


def pending_destinations(database: Database) -> dict[str, list[Json]]:
    """Return the destinations that are behind, by session."""
    by_session: dict[str, list[Json]] = {}
    for session, settings in database.execute("SELECT session, settings FROM cursors WHERE pending > 0"):
        by_session.setdefault(session, []).append(loads(settings))
    return by_session


def pending(database: Database) -> dict[str, int]:
    """Return how many items are pending for each destination."""
    return dict(database.execute("SELECT destination, sum(pending) FROM cursors WHERE pending > 0 GROUP BY 1"))


def times_of(database: Database, session: str) -> dict[str, int]:
    """Return the time of the last capture that each destination has had."""
    query = """SELECT destination, at FROM cursors JOIN sessions ON id = cursors.session
        JOIN captures ON (captures.session, position) = (number, cursors.captures - 1) WHERE id = ?"""
    return dict(database.execute(query, (session,)))


def move_to(database: Database, session: str, times: dict[str, int]) -> None:
    """Set each cursor by its time, once the session's captures have been replaced."""
    after = "SELECT coalesce(max(position) + 1, 0) FROM captures WHERE session = ? AND at <= ?"
    statement = f"UPDATE cursors SET captures = ({after}), last_event = '' WHERE session = ? AND destination = ?"
    number = database.number_of(session)
    database.connection.executemany(statement, [(number, at, session, key) for key, at in times.items()])
