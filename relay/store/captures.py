"""Appends captures to their sessions, and reads them back."""

from collections.abc import Callable
from functools import partial

from relay.model.captures import Capture, CloseCapture, LogCapture
from relay.store import imports
from relay.store.blobs import Unpacker
from relay.store.database import Database
from relay.store.documents import capture_from, document_of


def append(database: Database, capture: Capture, run: str | None) -> int:
    """Returns the capture's position in its session, which now belongs to `run`. With None, its owner stays."""
    return append_as(database, capture, run, partial(database.packer.document, value=document_of(capture)))


def append_as(database: Database, capture: Capture, run: str | None, stored_form: Callable[[int], bytes]) -> int:
    """`stored_form` is given the session's number."""
    session, agent = capture.attribution.session, capture.attribution.agent
    row = database.execute("SELECT number, captures FROM sessions WHERE id = ?", (session,)).fetchone()
    if row is None:
        insert = "INSERT INTO sessions (id, agent, started_at, updated_at) VALUES (?, ?, ?, ?)"
        row = database.execute(insert, (session, agent, capture.at, capture.at)).lastrowid, 0
    number, position = row
    database.execute(
        "INSERT INTO captures VALUES (?, ?, ?, ?, ?)", (number, position, capture.kind, capture.at, stored_form(number))
    )
    active_at = 0 if isinstance(capture, CloseCapture) else capture.at
    database.execute(
        "UPDATE sessions SET captures = ?, run = coalesce(?, run), updated_at = max(updated_at, ?) WHERE number = ?",
        (position + 1, run, active_at, number),
    )
    if isinstance(capture, LogCapture):
        imports.note_entry(database, number, capture.agent, capture.entry.key)
        database.execute(
            "UPDATE sessions SET started_at = ?1 WHERE number = ?2 AND started_at > ?1", (capture.at, number)
        )
    return int(position)


def remove_last(database: Database, session: str) -> None:
    """Take back a close. The session's derived rows are then made anew."""
    number = database.number_of(session)
    database.execute("UPDATE sessions SET captures = captures - 1, derived_by = '' WHERE number = ?", (number,))
    last = "SELECT captures FROM sessions WHERE number = ?1"
    database.execute(f"DELETE FROM captures WHERE session = ?1 AND position = ({last})", (number,))


class CaptureReader:
    """Reads one session's captures, and remembers the blobs that they share."""

    def __init__(self, session: str) -> None:
        self._session = session
        self._unpackers: dict[Database, Unpacker] = {}  # a store may be replaced between two pages

    def forget(self) -> None:
        self._unpackers.clear()

    def page(self, database: Database, start: int, stop: int) -> list[Capture]:
        unpacker = self._unpackers.setdefault(database, Unpacker(database.connection))
        rows = database.execute(
            "SELECT position, kind, at, document FROM captures WHERE session = ? AND position >= ? AND position < ?"
            " ORDER BY position",
            (database.number_of(self._session), start, stop),
        ).fetchall()
        page = []
        for position, kind, at, document in rows:
            capture = capture_from(kind, at, unpacker.document(document))
            capture.position = position
            page.append(capture)
        return page


def pages_of(database: Database, session: str) -> Callable[[int, int], list[Capture]]:
    return partial(CaptureReader(session).page, database)
