"""Puts in the store what a run that has ended could not."""

from collections import Counter

from relay.model.captures import Attribution, Capture, CloseCapture, GapCapture
from relay.store import captures, cursors, ownership, sessions
from relay.store.database import Database
from relay.store.runs import Run
from relay.store.sessions import Filter

_NO_ROOM = "the disk had no room for them when relay ended"
_SESSIONS_NOTED = 30
_WAITING = "they were waiting for the store when relay was killed"
_KILLED = "they were queued when relay was stopped by force, and may be other sessions' too"


def append_for(database: Database, run: Run, capture: Capture) -> None:
    is_resumed = ownership.is_recorded_by_another(database, capture.attribution.session, run.name)
    captures.append(database, [capture], None if is_resumed else run.name)


def store_leftovers(database: Database, run: Run, at: int) -> int:
    """Its spool, and a gap for each loss that it noted. Returns how many captures it lost."""
    if not database.execute("INSERT OR IGNORE INTO settling (run) VALUES (?)", (run.name,)).rowcount:
        return 0
    for capture in run.spooled():
        append_for(database, run, capture)
    cause = _NO_ROOM if run.notes.get("has_ended") else _WAITING
    losses = [(session, number, cause) for session, number in run.notes.get("unstored", {}).items()]
    if queued := run.notes.get("queued"):
        losses.append((ownership.latest_of(database, run.name), queued, _KILLED))
    for session, number, cause in losses:
        attribution = Attribution(session or f"lost-{run.name}")
        stored = sessions.newest_first(database, Filter(session=attribution.session))
        when = stored[0].updated_at if stored else at
        gap = GapCapture(at=when, attribution=attribution, number=number, what="capture", cause=cause)
        append_for(database, run, gap)
    return sum(number for _, number, _ in losses)


def placed_up_to(database: Database, run: Run) -> int:
    """The offset in its file of unplaced captures."""
    return database.value("SELECT placed_up_to FROM settling WHERE run = ?", run.name) or 0


def note_placed(database: Database, run: Run, offset: int) -> None:
    database.execute("UPDATE settling SET placed_up_to = ? WHERE run = ?", (offset, run.name))


def forget(database: Database, run: str) -> None:
    """Once its files are gone."""
    database.execute("DELETE FROM settling WHERE run = ?", (run,))


def by_session(unstored: list[Capture]) -> dict[str, int]:
    """Short enough for a run's notes: the rest are counted under no session."""
    lost = Counter[str]()
    for capture in unstored:
        session = capture.attribution.session
        is_named = session in lost or (len(lost) < _SESSIONS_NOTED and len(session) <= 64)
        lost[session if is_named else ""] += capture.stands_for
    return {session: number for session, number in lost.items() if number}


def close_sessions(database: Database, run: Run, limit: int) -> list[bool]:
    """Closes up to `limit`, and notes that the run's destinations are owed them. Returns whether each was cut short."""
    is_orderly = run.notes.get("has_ended", False)
    were_cut_short = []
    for session in ownership.owned_by(database, run.name, limit):
        (stored,) = sessions.newest_first(database, Filter(session=session))
        were_cut_short.append(stored.summary.ended is None and not is_orderly)
        reason = "shutdown" if is_orderly else "interrupted"
        close = CloseCapture(at=stored.updated_at, reason=reason, attribution=Attribution(session))
        ownership.release(database, session, run.name, captures.append(database, [close], None)[0] + 1)
        for destination in run.destinations():
            cursors.owe(database, session, destination)
    return were_cut_short
