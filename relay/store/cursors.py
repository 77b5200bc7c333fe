"""Each destination's cursor in each session, and what it is still owed. Format 1 kept the same in `deliveries`."""

from relay.model.cursor import Cursor
from relay.model.destination import Destination
from relay.store import schema
from relay.store.database import Database
from relay.util.jsonio import Json, dumps, loads

# A capture that never reached the store leaves its position to a later one, which must not count as delivered.
_SAVE = """
    INSERT OR REPLACE INTO cursors SELECT id, :destination, :settings, :pending, min(captures, :captures), :last_event
    FROM sessions WHERE id = :session
"""
_TAKE_OVER = "UPDATE deliveries SET pending = 0 WHERE session = :session AND destination = :destination AND pending > 0"
_OWE = """
    INSERT INTO cursors (session, destination, settings, pending) VALUES (:session, :destination, :settings, :pending)
    ON CONFLICT (session, destination) DO UPDATE SET pending = max(pending, :pending)
"""


def cursor(database: Database, session: str, destination: str) -> Cursor:
    where, key = "WHERE session = ? AND destination = ?", (session, destination)
    row = database.execute(f"SELECT captures, last_event FROM cursors {where}", key).fetchone() or (0, "")
    return Cursor(row[0], row[1], database.value(f"SELECT delivered FROM deliveries {where}", *key) or 0)


def save(database: Database, session: str, destination: Destination, reached: Cursor, pending: int) -> None:
    row = _row(session, destination.storable(), pending)
    database.execute(_SAVE, row | reached._asdict())
    database.execute(_TAKE_OVER, row)


def owe(database: Database, session: str, destination: Json) -> None:
    """Notes that something may be pending. `destination` is as `Destination.storable` gives it."""
    database.execute(_OWE, _row(session, destination, 1))


def _row(session: str, stored: Json, pending: int) -> Json:
    key = Destination(stored["kind"], stored["where"]).key
    return {"session": session, "destination": key, "settings": dumps(stored).decode(), "pending": pending}


def _debts(database: Database) -> str:
    """A query of all that is pending. Doctor asks it of a store that is not yet migrated, too."""
    tables = ("deliveries", "cursors") if schema.version_of(database.connection) > 1 else ("deliveries",)
    rows = " UNION ALL ".join(
        f"SELECT session, destination, settings, pending FROM {each} WHERE pending > 0" for each in tables
    )
    return f"SELECT session, destination, settings, max(pending) AS pending FROM ({rows}) GROUP BY session, destination"


def owed(database: Database) -> dict[str, list[Json]]:
    """The destinations that are behind, by session."""
    by_session: dict[str, list[Json]] = {}
    for session, _, settings, _ in database.execute(_debts(database)):
        by_session.setdefault(session, []).append(loads(settings))
    return by_session


def pending(database: Database) -> dict[str, int]:
    """By destination."""
    return dict(database.execute(f"SELECT destination, sum(pending) FROM ({_debts(database)}) GROUP BY 1"))
