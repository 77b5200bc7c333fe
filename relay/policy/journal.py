"""A file of JSON lines, by which relay processes tell each other something at once. The store is a moment behind."""

import os
from pathlib import Path

from relay.util.files import make_folder
from relay.util.jsonio import Json, dumps, parse_object


class Journal:
    """Owns one process's place in the file. It raises OSError."""

    def __init__(self, path: Path, run: str) -> None:
        self._path = path
        self._run = run
        self._descriptor: int | None = None
        self._offset = self._own_unread = 0

    def append(self, row: Json) -> None:
        line = b"\n" + dumps({"run": self._run} | row) + b"\n"  # The first newline ends any torn line.
        self._own_unread += os.write(self._open(), line)

    def new_rows(self) -> list[Json]:
        """Return what other runs have appended since the last call."""
        size = os.fstat(descriptor := self._open()).st_size
        if size < self._offset:  # The file was removed while it was closed, and has begun anew.
            self._offset = 0
        unread = size - self._offset
        own, self._own_unread = self._own_unread, 0
        if unread == own:
            self._offset += own
            return []
        whole, newline, _ = os.pread(descriptor, unread, self._offset).rpartition(b"\n")
        self._offset += len(whole + newline)
        rows = filter(None, map(parse_object, filter(None, whole.splitlines())))
        return [row for row in rows if row.get("run") != self._run]

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def _open(self) -> int:
        if self._descriptor is None:
            make_folder(self._path.parent)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        return self._descriptor
