"""A run's own files, and how a later process stores what a dead run left in them.

They are a lock, notes, a spool, and the cursors that the store could not take. The spool holds masked captures that had
not reached the store, with or without an attribution. Each of its lines is a list of captures that must be stored
together, such as a request and its response.
"""

import contextlib
import os
import threading
import time
from collections import Counter
from pathlib import Path
from typing import BinaryIO

from relay.model.captures import Attribution, Capture, CloseCapture, GapCapture
from relay.store import captures, cursors, ownership, sessions
from relay.store.captures import capture_from, document_of
from relay.store.database import Database
from relay.store.liveness import notes_of, runs_folder
from relay.store.sessions import Filter
from relay.util.files import make_folder, write_atomically
from relay.util.jsonio import Json, dumps_exact, loads, objects
from relay.util.locks import lock, locked_folder

SPOOLS = ("spool", "unplaced")  # Releases kept the captures that had no attribution in a second file.
_FILES = (*SPOOLS, "cursors", "notes", "lock")
_NOTES_BYTES = 4096  # taken at the start, so that a full disk still has room for them
_SESSIONS_NOTED = 30
_NO_ROOM = "the disk had no room for them when relay ended"
_WAITING = "they were waiting for the store when relay was killed"
_KILLED = "they were queued when relay was stopped by force, and may be other sessions' too"
_DAMAGED = "it is damaged in the spool"


class Run:
    """Owns one run's lock and spool."""

    def __init__(self, store: Path, name: str | None = None) -> None:
        """Open the run with this name, or else a new one."""
        self.name = name or f"{int(time.time())}-{os.getpid()}-{os.urandom(3).hex()}"
        self._store, self._folder = store, runs_folder(store)
        self._queued: list[list[Capture]] = []
        self._file: BinaryIO | None = None
        self.notes: Json = {}
        self._noting = threading.RLock()

    def path(self, kind: str) -> Path:
        return self._folder / f"{self.name}.{kind}"

    @property
    def is_claimed(self) -> bool:
        """Tell whether this process holds the run's lock, and its file has not been deleted."""
        return self._file is not None and os.fstat(self._file.fileno()).st_nlink > 0

    def claim(self, about: Json | None = None) -> bool:
        """Take the run's lock. Return False if another process has it, or the folder cannot be written."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            make_folder(self._folder)
            with locked_folder(self._folder):
                descriptor = os.open(self.path("lock"), os.O_RDWR | os.O_CREAT, 0o600)
                file = undo.enter_context(open(descriptor, "r+b", buffering=0))
                if not lock(descriptor, wait=False):
                    return False
            left = notes_of(self._store, self.name)
            undo.pop_all()
            with self._noting:
                if self._file:
                    self._file.close()
                self._file, self.notes = file, self.notes | left | (about or {})
                self._write_notes()
        return self.is_claimed

    def note(self, **notes: object) -> None:
        """Write notes for other processes to read, now or after this one has died."""
        with self._noting:
            if self.notes | notes != self.notes:
                self.notes |= notes
                self._write_notes()

    def _write_notes(self) -> None:
        """Overwrite the notes in place, which needs no more room on the disk."""
        if self.is_claimed:
            flags = os.O_WRONLY | os.O_CREAT
            with contextlib.suppress(OSError), open(os.open(self.path("notes"), flags, 0o600), "wb") as file:
                room = max(_NOTES_BYTES, os.fstat(file.fileno()).st_size)
                file.write(dumps_exact(self.notes).ljust(room))

    def spool(self, attributed: list[Capture], queued: list[list[Capture]] | None = None) -> None:
        """Write the spool anew. The groups that were `queued` at exit stay in it from then on, after the others."""
        queued = queued or self._queued
        if groups := [[capture] for capture in attributed] + queued:
            write_atomically(self.path("spool"), map(_line_of, groups))
        else:
            self.path("spool").unlink(missing_ok=True)
        self._queued = queued
        self.note(unplaced=len(queued))

    def keep_cursors(self, rows: list[Json]) -> None:
        """Leave cursors for recovery. If the disk has no room for them, it sends those events again."""
        with contextlib.suppress(OSError):
            write_atomically(self.path("cursors"), [dumps_exact(rows)])

    def release(self, *, finished: bool) -> None:
        """Give up the lock. An unfinished run's files stay for the next process to find."""
        if self._file:
            with self._noting, contextlib.suppress(OSError), locked_folder(self._folder):
                if finished:
                    for kind in _FILES:
                        self.path(kind).unlink(missing_ok=True)
            self._file.close()
            self._file = None


def _line_of(group: list[Capture]) -> bytes:
    return dumps_exact([{"kind": each.kind, "at": each.at, **document_of(each)} for each in group]) + b"\n"


def take_spooled(database: Database, spool: Path, about_bytes: int) -> list[list[Capture]]:
    """Return the spool's next groups, and note them as stored. Store them in the same transaction."""
    with spool.open("rb") as file:
        file.seek(min(_stored_up_to(database, spool) or 0, spool.stat().st_size))
        groups = [_group_in(line, spool) for line in file.readlines(about_bytes)]
        _note_stored(database, spool, file.tell())
    return groups


def _group_in(line: bytes, spool: Path) -> list[Capture]:
    try:
        parsed = loads(line)
        group = parsed if isinstance(parsed, list) else [parsed]  # releases wrote some captures alone
        return [capture_from(each["kind"], each["at"], each) for each in group]
    except (ValueError, LookupError, TypeError, AttributeError):
        at, attribution = spool.stat().st_mtime_ns // 1000, Attribution(f"lost-{spool.stem}")
        return [GapCapture(at=at, attribution=attribution, number=1, what="capture", cause=_DAMAGED)]


def _stored_up_to(database: Database, path: Path) -> int | None:
    offset: int | None = database.value("SELECT stored_up_to FROM run_files WHERE name = ?", path.name)
    return offset


def _note_stored(database: Database, path: Path, offset: int) -> None:
    database.execute("INSERT OR REPLACE INTO run_files VALUES (?, ?)", (path.name, offset))


def forget(database: Database, run: Run) -> None:
    """Forget how much of a run's files is stored, once they are gone."""
    database.connection.executemany("DELETE FROM run_files WHERE name = ?", [(run.path(kind).name,) for kind in _FILES])


def append_for(database: Database, run: Run, batch: list[Capture]) -> None:
    """Store captures on a dead run's behalf. A session that another run has resumed stays with that run."""
    named = {capture.attribution.session for capture in batch}
    resumed = {session for session in named if ownership.is_recorded_by_another(database, session, run.name)}
    captures.append(database, [each for each in batch if each.attribution.session in resumed], None)
    captures.append(database, [each for each in batch if each.attribution.session not in resumed], run.name)


def count_by_session(unstored: list[Capture]) -> dict[str, int]:
    """Count captures for a run's notes. These must stay short, so some may be counted under no session."""
    lost = Counter[str]()
    for capture in unstored:
        session = capture.attribution.session
        is_named = session in lost or (len(lost) < _SESSIONS_NOTED and len(session) <= 64)
        lost[session if is_named else ""] += capture.stands_for
    return {session: number for session, number in lost.items() if number}


def store_cursors_and_losses(database: Database, run: Run, at: int) -> int:
    """Store a dead run's cursors and a gap for each loss that it noted, once. Return how many captures it lost."""
    if _stored_up_to(database, run.path("lock")) is not None:
        return 0
    _note_stored(database, run.path("lock"), 0)
    with contextlib.suppress(FileNotFoundError, ValueError):
        for row in loads(run.path("cursors").read_bytes()):
            cursors.restore(database, row)
    cause = _NO_ROOM if run.notes.get("has_ended") else _WAITING
    losses = [(session, number, cause) for session, number in run.notes.get("unstored", {}).items()]
    if queued := run.notes.get("queued"):
        losses.append((ownership.latest_of(database, run.name), queued, _KILLED))
    gaps: list[Capture] = []
    for session, number, cause in losses:
        attribution = Attribution(session or f"lost-{run.name}")
        stored = sessions.find(database, attribution.session)
        when = stored.updated_at if stored else at
        gaps.append(GapCapture(at=when, attribution=attribution, number=number, what="capture", cause=cause))
    append_for(database, run, gaps)
    return sum(number for _, number, _ in losses)


def close_sessions(database: Database, run: Run, limit: int) -> list[bool]:
    """Close some of a dead run's sessions, and mark their exports pending. Return whether each was cut short."""
    is_orderly = run.notes.get("has_ended", False)
    were_cut_short = []
    for session in ownership.owned_by(database, run.name, limit):
        (stored,) = sessions.newest_first(database, Filter(session=session))
        were_cut_short.append(stored.summary.ended is None and not is_orderly)
        reason = "shutdown" if is_orderly else "interrupted"
        close = CloseCapture(at=stored.updated_at, reason=reason, attribution=Attribution(session))
        ownership.release(database, session, run.name, captures.append(database, [close], None)[0] + 1)
        for destination in objects(run.notes.get("destinations")):
            cursors.mark_pending(database, session, destination)
    return were_cut_short
