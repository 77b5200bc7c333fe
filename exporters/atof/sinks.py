"""Where ATOF events go: a file that only ever grows by whole lines, or an HTTP endpoint."""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from relay.exporters.atof.events import Stream
from relay.exporters.transport.failures import BrokenError, BusyError
from relay.exporters.transport.remote import Remote, RemoteFeed
from relay.model.destination import Destination
from relay.model.trace import Event, ForgottenError, Trace
from relay.spec.exporter import Exporter, Feed
from relay.util.files import make_folder, safe_name
from relay.util.health import Health
from relay.util.jsonio import Json, dumps, parse_object
from relay.util.locks import lock

DEFAULT_FILENAME = "nemo-relay-events-{session_id}.jsonl"
_EVENTS_A_WRITE = 200
_SLICE_SECONDS = 0.1  # so that catching up with a long session holds up no other
_TAIL_BYTES = 4096


def _stream_for(exporter: Exporter, trace: Trace) -> Stream:
    return Stream(trace, full_payloads=exporter.destination.options.get("full_payloads", False))


def _identity(line: Json) -> tuple[str, str]:
    return str(line.get("uuid")), str(line.get("scope_category"))


class AtofFiles(Exporter):
    takes_pruned_traces = True

    def __init__(self, destination: Destination, health: Health) -> None:
        super().__init__(destination, health)
        options = destination.options
        self._filename: str = options.get("filename") or DEFAULT_FILENAME
        is_shared = "{session_id}" not in self._filename
        self._must_empty = is_shared and options.get("mode") == "overwrite" and not options.get("inherited")

    def feed_for(self, trace: Trace, delivered: int) -> Feed:
        path = Path(self.destination.where) / self._filename.replace("{session_id}", safe_name(trace.id))
        return _Appender(self, trace, delivered, path)

    def open(self, path: Path) -> BinaryIO:
        """Open and lock the file, which several processes may share, and remove any line that a crash tore."""
        make_folder(Path(self.destination.where), ignored_by_git=True)
        make_folder(path.parent, ignored_by_git=True)
        file = open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "r+b", buffering=0)  # noqa: SIM115
        try:
            lock(file.fileno())
            size = file.seek(0, os.SEEK_END)
            if (whole := 0 if self._must_empty else _end_of_last_line(file, size)) != size:
                file.truncate(whole)
        except OSError:
            file.close()
            raise
        self._must_empty = False
        return file


def _end_of_last_line(file: BinaryIO, end: int) -> int:
    step = 1
    while end:
        start = max(0, end - step)
        if (found := os.pread(file.fileno(), end - start, start).rfind(b"\n")) >= 0:
            return start + found + 1
        end, step = start, 1 << 16
    return 0


class _Place(NamedTuple):
    offset: int
    tail: bytes  # a digest of what comes just before it, which tells whether the file is still the same


def _place_in(file: BinaryIO, offset: int) -> _Place:
    start = max(0, offset - _TAIL_BYTES)
    return _Place(offset, hashlib.sha256(os.pread(file.fileno(), offset - start, start)).digest())


class _Appender(Feed):
    """The file itself says what has been delivered, so neither a crash nor a resume can repeat or skip a line."""

    def __init__(self, files: AtofFiles, trace: Trace, delivered: int, path: Path) -> None:
        super().__init__(trace, 0)
        self._cursor = delivered
        self._files, self._path = files, path
        self._stream = _stream_for(files, trace)
        self._rendered = 0
        self._unwritten = b""
        self._present: set[tuple[str, str]] = set()
        self._read_back = 0
        self._in_file = 0  # how many events it is known to hold, whatever their ids are now
        self._start: _Place | None = None  # at the checkpoint, where it has been restored from one
        self._end: _Place | None = None  # after the latest write

    def state(self) -> Any:
        return self._end and (tuple(self._end), self._stream.state())

    def restore(self, state: Any) -> None:
        self._stream.restore(state and state[1])
        self._start = self._end = _Place(*state[0])
        self._read_back = -1

    def advance(self, *, final: bool) -> None:
        if not self.pending:
            return
        deadline = time.monotonic() + _SLICE_SECONDS
        with self._files.open(self._path) as file:
            if self._read_back != self.trace.read_back:  # another run may have written those events
                self._look_in_file(file)
                self._read_back = self.trace.read_back
            while self.pending:
                if self._rendered == self.delivered:
                    self._unwritten = self._render_more()
                _append(file, self._unwritten)
                self.delivered, self._unwritten = self._rendered, b""
                if not final and time.monotonic() > deadline:
                    break
            self._end = _place_in(file, file.seek(0, os.SEEK_END))
        self._files.note_output(str(self._path))
        self._files.health.recover(self._files.destination.key)

    def _look_in_file(self, file: BinaryIO) -> None:
        if self._start and self._start != _place_in(file, self._start.offset):
            raise ForgottenError(f"what {self._path} has lost")
        with self._path.open("rb") as lines:
            lines.seek(self._start.offset if self._start else 0)
            self._present = {_identity(parse_object(line) or {}) for line in lines}
        # The file may have been cut short or removed since the cursor was saved.
        covered = enumerate(self.trace.events[: self._cursor], 1)
        self._in_file = max((number for number, event in covered if self._holds(event)), default=0)

    def _holds(self, event: Event) -> bool:
        return (event.span.id, "end" if event.is_end else "start") in self._present

    def _render_more(self) -> bytes:
        lines = []
        for event in self.trace.events[self._rendered : self._rendered + _EVENTS_A_WRITE]:
            rendered = self._stream.render(event)
            self._rendered += 1
            if self._rendered > self._in_file:
                lines += [line for line in rendered if _identity(line) not in self._present]
        return b"".join(dumps(line) + b"\n" for line in lines)


def _append(file: BinaryIO, data: bytes) -> None:
    size, rest = file.seek(0, os.SEEK_END), memoryview(data)
    try:
        while rest:
            rest = rest[file.write(rest) :]
    except OSError:
        file.truncate(size)
        raise


class AtofEndpoint(Remote[bytes]):
    """One POST for each event, as NeMo Relay's `http_post` transport does."""

    batch_bytes = 0
    takes_pruned_traces = True

    def feed_for(self, trace: Trace, delivered: int) -> Feed:
        return _Posts(self, trace, delivered)

    def renderer(self, trace: Trace) -> Callable[[Event], list[bytes]]:
        return _stream_for(self, trace).encode

    def size(self, item: bytes) -> int:
        return len(item)

    def send(self, items: Sequence[bytes]) -> None:
        try:
            for item in items:
                self.poster.post(item + b"\n", {"Content-Type": "application/x-ndjson"})
        except BrokenError as error:  # OTLP's ban on retrying it does not bind ATOF, whose readers need the order
            raise BusyError(str(error)) from None


class _Posts(RemoteFeed[bytes]):
    def __init__(self, endpoint: AtofEndpoint, trace: Trace, delivered: int) -> None:
        self._stream = _stream_for(endpoint, trace)
        super().__init__(endpoint, trace, delivered, self._stream.encode)

    def state(self) -> Any:
        return self._stream.state() if self._rendered == len(self.trace.events) else None

    def restore(self, state: Any) -> None:
        self._stream.restore(state)
