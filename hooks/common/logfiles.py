"""Reads a session that its agent logs in files of JSON lines, one for each conversation."""

import heapq
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from operator import attrgetter
from pathlib import Path
from typing import Self

from relay.hooks.common.jsonl import READ_FAULTS, Lines, first_rows, last_rows, time_of
from relay.model.entries import Call, CorruptRows, Entry
from relay.model.messages import digest
from relay.spec.logs import GrowingLog, Log, Skipped, extent_of
from relay.util.jsonio import Json, label, string
from relay.util.structs import Struct

_RECENT = 600 * 10**9  # nanoseconds. A subagent's file that has been still for longer seldom goes on.


def key_of(*parts: object) -> str:
    return digest(*parts).hex()


def logs_named_by(payload: Json) -> tuple[str, list[Path]]:
    """Return the session and the files that a hook names, if it is spelled like Claude Code's."""
    names = (string(payload.get(key)) for key in ("transcript_path", "agent_transcript_path"))
    paths = [Path(name) for name in names if name.startswith("/") and name.isprintable()]
    return label(payload.get("session_id")), paths


class Rows(ABC):
    """Reads one file's rows in order. It must cope with any field being absent or of any type."""

    at = 0  # of the latest row that had a time
    open_call: Call | None = None  # which is not yet wholly logged

    @abstractmethod
    def read(self, row: Json) -> Iterable[Entry] | None:
        """Return a row's entries, or None for a kind of row that is not known."""

    def pause(self, *, is_over: bool) -> Iterable[Entry]:
        """Return the entries that are due when the file has nothing more, for now or for good."""
        return ()


class _Halt(Entry, kw_only=True):
    """Marks where a reply is kept back. Other files may hold its subagents, which must not come before it."""


class _Place(Struct):
    """How far one file has been read."""

    lines: Lines
    rows: Rows | None  # None once the file is taken to be finished, since a session may have hundreds
    provisional: dict[str, int] = {}
    stamp: tuple[int, int] = (0, 0)  # its size and time, before it was last read
    checksum: int | None = None
    secrets: list[tuple[int, int]] = []  # the offset and size of each


class FileLog(GrowingLog):
    """Owns its place in each of the session's files."""

    def __init__(
        self, session: str, files: Sequence[Path], skipped: Skipped, within: Sequence[Path] = (), since: int = 0
    ) -> None:
        """If folders to stay `within` are given, the log is being followed live."""
        self.session, self.files = session, list(files)
        self.skipped = skipped
        self.is_followed = bool(within)
        self._within = within
        self._since = since
        self._places: dict[Path, _Place] = {}

    @abstractmethod
    def rows_of(self, path: Path) -> Rows: ...

    @abstractmethod
    def is_said(self, row: Json) -> bool:
        """Tell whether the row is part of a conversation."""

    def add(self, path: Path) -> bool:
        """Follow one more file, which the agent may have yet to make."""
        path = Path(os.path.realpath(path))
        if not (self.is_followed and self.may_read(path)) or (path.exists() and not path.is_file()):
            return False
        if path not in self.files:
            self.files.append(path)
        return True

    def stamp(self) -> str:
        return key_of(sorted((path.name, *stamp) for path in self.files if any(stamp := _stamp_of(path))))

    def afresh(self, *, is_counted: bool = True) -> Self:
        fresh = super().afresh(is_counted=is_counted)
        fresh._places = {}
        return fresh

    def folder(self) -> str:
        first = self.afresh(is_counted=False)
        first.files = self.files[:1]
        return next((first.project for _ in first.entries(is_over=True) if first.project), first.project)

    def size(self) -> int:
        return sum(size for size, _ in map(_stamp_of, self.files))

    def provisional(self) -> dict[str, int]:
        return {key: size for place in self._places.values() for key, size in place.provisional.items()}

    def bookmarked(self, secrets: Sequence[str]) -> Self | None:
        for place in self._places.values():
            place.secrets = []
        if not all(map(self._note_secret, secrets)):  # The log spells one with escapes.
            return None
        latest = max((place.stamp[1] for place in self._places.values()), default=0)
        for path, place in self._places.items():
            place.checksum = place.lines.checksum()
            if path != self.files[0] and place.stamp[1] < latest - _RECENT and not self.has_kept_back:
                place.rows = None
        self.skipped = Skipped()
        return self

    def _note_secret(self, secret: str) -> bool:
        data = secret.encode(errors="replace")
        for place in self._places.values():
            if (offset := place.lines.find(data)) is not None:
                place.secrets.append((offset, len(data)))
                return True
        return False

    def secrets(self) -> Iterator[str]:
        return (place.lines.text_at(*where) for place in self._places.values() for where in place.secrets)

    def continuing(self, bookmarked: Log) -> Self:
        assert isinstance(bookmarked, type(self))
        bookmarked.files, bookmarked.skipped = self.files, self.skipped
        for path, place in list(bookmarked._places.items()):
            if place.stamp != _stamp_of(path) and not (place.rows and place.checksum == place.lines.checksum()):
                if place.secrets:
                    return self
                del bookmarked._places[path]  # It was replaced or rewritten, so it is read from its start.
        return bookmarked

    def opened_at(self) -> int | None:
        opened = None
        for row in self.rows():
            opened = opened or time_of(row.get("timestamp"))
            if opened and self.is_said(row):
                return opened
        return None

    def active_at(self) -> int:
        return max(map(_active_at, self.files))

    def entries(self, *, is_over: bool) -> Iterator[Entry]:
        self.has_kept_back = self.has_halted = False
        streams = [self._entries_in(path, is_over) for path in self.files if self._may_have_news(path)]
        for entry in heapq.merge(*streams, key=attrgetter("order")):
            if isinstance(entry, _Halt):
                self.has_halted = True
                return
            yield entry

    def rows(self) -> Iterator[Json]:
        return (row for path in self.files for row in first_rows(path))

    def may_read(self, path: Path) -> bool:
        """Tell whether a file may be read. A hook can name any, so a followed log stays in the agent's folders."""
        if not self.is_followed:
            return True
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(os.path.realpath(folder)) for folder in self._within)

    def _may_have_news(self, path: Path) -> bool:
        return not self.is_followed or (_changed_at(path) >= self._since and self.may_read(path))

    def _entries_in(self, path: Path, is_over: bool) -> Iterator[Entry]:
        place = self._places.get(path) or self._places.setdefault(path, _Place(Lines(path), self.rows_of(path)))
        lines, rows = place.lines, place.rows
        if rows is None:
            return
        place.stamp = _stamp_of(path)
        try:
            yield from self._read(lines, rows)
        except READ_FAULTS as error:
            self.skipped.files[path] = getattr(error, "strerror", None) or "its compressed data is damaged"
        if lines.is_torn and (is_over or not self.is_followed):
            self.skipped.torn_lines += 1
        if not self.is_followed:
            yield from self._as_it_stands(place, rows, is_over)
        elif is_over or not lines.is_torn:
            yield from rows.pause(is_over=is_over)

    def _as_it_stands(self, place: _Place, rows: Rows, is_over: bool) -> Iterator[Entry]:
        """Yield the entries that later rows may yet change. A copy of the reader gives them, so that it can go on."""
        paused = deepcopy(rows, {id(self): self})
        entries = list(paused.pause(is_over=is_over))
        place.provisional = {entry.key: extent_of(entry) for entry in entries}
        yield from entries
        if call := paused.open_call:
            self.has_kept_back = True
            if call.first_output_at:
                yield _Halt(at=call.order, key="")

    def _read(self, lines: Lines, rows: Rows) -> Iterator[Entry]:
        damaged = 0
        for row in lines.rows():
            if row is None:
                damaged += 1
                self.skipped.damaged_rows += 1
                continue
            rows.at = time_of(row.get("timestamp")) or rows.at
            if damaged and rows.at:
                yield CorruptRows(at=rows.at, key=key_of(self.session, lines.path.name, lines.number), rows=damaged)
                damaged = 0
            if (entries := rows.read(row)) is None:
                self.skipped.unknown_rows[label(row.get("type"))[:40] or "untyped"] += 1
            else:
                yield from entries


def _stamp_of(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns


def _changed_at(path: Path) -> int:
    """Return when a file changed, erring late, since a file system's clock may be a second or two coarser than ours."""
    try:
        return path.stat().st_mtime_ns // 1000 + 2_000_000
    except OSError:
        return -1


def _active_at(path: Path) -> int:
    """Return the time of a file's last row, since a file that was copied has a new time of its own."""
    times = (time_of(row.get("timestamp")) for row in last_rows(path))
    return next(filter(None, times), None) or _changed_at(path)
