"""A run's own files: its lock, its notes, and a spool of the captures that had not reached the store."""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import BinaryIO

from relay.model.captures import Capture
from relay.store.captures import capture_from, document_of
from relay.store.liveness import notes_of, runs_folder
from relay.util.files import make_folder, write_atomically
from relay.util.jsonio import Json, dumps_exact, loads, objects, parse_object
from relay.util.locks import lock, locked_folder

_NOTES_BYTES = 4096  # taken at the start, so that a full disk still has room for them


class Run:
    """Owns one run's lock and spool."""

    def __init__(self, store: Path, name: str | None = None) -> None:
        """With no name, a new run."""
        self.name = name = name or f"{int(time.time())}-{os.getpid()}-{os.urandom(3).hex()}"
        self._store, self._folder = store, runs_folder(store)
        self._lock_path, self._spool_path = (self._folder / f"{name}.{suffix}" for suffix in ("lock", "spool"))
        self._unplaced_path = self._folder / f"{name}.unplaced"
        self._notes_path = self._folder / f"{name}.notes"
        self._file: BinaryIO | None = None
        self.notes: Json = {}
        self._noting = threading.RLock()

    @property
    def is_claimed(self) -> bool:
        """Not once its file has been deleted."""
        return self._file is not None and os.fstat(self._file.fileno()).st_nlink > 0

    def claim(self, about: Json | None = None) -> bool:
        """False if another process has it, or the folder cannot be written."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            make_folder(self._folder)
            with locked_folder(self._folder):
                descriptor = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o600)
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
        """For other processes to read, now or after this one has died."""
        with self._noting:
            if self.notes | notes != self.notes:
                self.notes |= notes
                self._write_notes()

    def _write_notes(self) -> None:
        """The file is overwritten in place, which needs no more room."""
        if self.is_claimed:
            flags = os.O_WRONLY | os.O_CREAT
            with contextlib.suppress(OSError), open(os.open(self._notes_path, flags, 0o600), "wb") as file:
                room = max(_NOTES_BYTES, os.fstat(file.fileno()).st_size)
                file.write(dumps_exact(self.notes).ljust(room))

    def destinations(self) -> list[Json]:
        return objects(self.notes.get("destinations"))

    def spool(self, captures: list[Capture]) -> None:
        if not captures:
            self._spool_path.unlink(missing_ok=True)
            return
        lines = (dumps_exact(_entry(each)) + b"\n" for each in captures)
        write_atomically(self._spool_path, lines)

    def spooled(self) -> list[Capture]:
        lines = self._spool_path.read_bytes().splitlines() if self._spool_path.exists() else []
        entries = filter(None, map(parse_object, lines))
        return [capture_from(each["kind"], each["at"], each) for each in entries]

    def spool_unplaced(self, groups: list[list[Capture]]) -> None:
        """Captures whose sessions are not known yet. Those of one group must be placed together."""
        write_atomically(self._unplaced_path, (dumps_exact(list(map(_entry, group))) + b"\n" for group in groups))
        self.note(unplaced=len(groups))

    def unplaced(self, offset: int, about_bytes: int) -> tuple[list[list[Capture]], int]:
        """The next groups, and the offset of those after them."""
        if not self._unplaced_path.exists():
            return [], 0
        with self._unplaced_path.open("rb") as file:
            file.seek(offset)
            lines = file.readlines(about_bytes)
            groups = [[capture_from(each["kind"], each["at"], each) for each in loads(line)] for line in lines]
            return groups, file.tell()

    def release(self, *, finished: bool) -> None:
        """An unfinished run's files stay for the next process to find."""
        if self._file:
            with self._noting, contextlib.suppress(OSError), locked_folder(self._folder):
                if finished:
                    for path in (self._spool_path, self._unplaced_path, self._notes_path, self._lock_path):
                        path.unlink(missing_ok=True)
            self._file.close()
            self._file = None


def _entry(capture: Capture) -> Json:
    return {"kind": capture.kind, "at": capture.at, **document_of(capture)}
