"""The sessions of format 1 that wait for their upgrade, which `relay.indexer.format_1` works out."""

from typing import TYPE_CHECKING, NamedTuple

from relay.store import facts
from relay.store.blobs import decompress
from relay.store.database import Database
from relay.util.jsonio import dumps_exact, loads

if TYPE_CHECKING:
    from relay.model.trace import Cursor

# Format 2 may have got further with the same destination.
_ADVANCE = """
    UPDATE cursors SET captures = :captures, last_event = :last_event
    WHERE session = :session AND destination = :destination
    AND (captures < :captures OR (captures = :captures AND last_event = ''))
"""


class Outdated(NamedTuple):
    session: str
    captures: int  # none after these is of format 1
    delivered: dict[str, int]  # how many events each destination has had


class Upgrade(NamedTuple):
    old: Outdated
    kept_ids: dict[int, dict[str, str]]  # by the position of each capture of format 1
    cursors: dict[str, "Cursor"]  # by destination


def note_outdated(database: Database, session: str, captures: int) -> None:
    """Note that a capture of format 1 has arrived, from a bundle or a spool, and is the last of `captures`."""
    database.execute(
        "INSERT INTO outdated (session, captures) VALUES (?1, ?2) ON CONFLICT (session) DO UPDATE SET captures = ?2",
        (session, captures),
    )


def outdated_sessions(database: Database) -> list[str]:
    return database.column("SELECT session FROM outdated")


def outdated(database: Database, session: str) -> Outdated | None:
    row = database.execute("SELECT captures, delivered FROM outdated WHERE session = ?", (session,)).fetchone()
    return Outdated(session, row[0], loads(row[1])) if row else None


def save(database: Database, upgrade: Upgrade) -> bool:
    """Store the upgrade, unless another process has done so or has added captures. Return whether it was stored."""
    session = upgrade.old.session
    if outdated(database, session) != upgrade.old:
        return False
    number = database.number_of(session)
    for position, kept_ids in upgrade.kept_ids.items():
        _upgrade_capture(database, number, position, kept_ids)
    for destination, cursor in upgrade.cursors.items():
        database.execute(_ADVANCE, {"session": session, "destination": destination} | cursor._asdict())
    facts.invalidate(database, number)
    database.execute("DELETE FROM outdated WHERE session = ?", (session,))
    return True


def _upgrade_capture(database: Database, session: int | None, position: int, kept_ids: dict[str, str]) -> None:
    where = "WHERE session = ? AND position = ?"
    kind, stored = database.execute(f"SELECT kind, document FROM captures {where}", (session, position)).fetchone()
    document = loads(decompress(stored))
    document["placement"].setdefault("kept_ids", kept_ids)
    if kind == "response":
        document["data"]["is_final"] = True
    upgraded = database.packer.compress(dumps_exact(document))
    database.execute(f"UPDATE captures SET document = ? {where}", (upgraded, session, position))
