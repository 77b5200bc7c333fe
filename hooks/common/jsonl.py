"""Reads a file of JSON lines that another program may be writing, and never changes it."""

import contextlib
import errno
import io
import os
import stat
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import chain, repeat
from pathlib import Path
from typing import Any, BinaryIO

from relay.config.settings import MIB
from relay.util.clock import EPOCH
from relay.util.compression import zstd
from relay.util.jsonio import Json, parse_object, string

_LONGEST_LINE = 32 * MIB
READ_FAULTS = (OSError, EOFError, zstd.ZstdError)
_BYTES_AT_ONCE = 1 << 16  # a session may have hundreds of files, so none stays open, or is read far ahead
_FIRST_BYTES = 1 << 12  # Often only the first row is wanted.
_LAST_BYTES = MIB


def time_of(stamp: Any) -> int | None:
    try:
        moment = datetime.fromisoformat(string(stamp))
    except ValueError:
        return None
    at = ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - EPOCH) // timedelta.resolution
    return at if at > 0 and moment.year < 9000 else None


def open_regular(path: Path) -> io.BufferedReader:
    """Open a regular file, and refuse any other. Opening a pipe in the usual way would wait for its writer."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "it is no regular file")
    return open(descriptor, "rb")


class Lines:
    """Owns a place in one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.number = 0  # of the last row that was given
        self.is_torn = False  # its last line is not whole, or not yet
        self.offset = 0

    def rows(self) -> Iterator[Json | None]:
        """Yield the new rows, with None for a line that is no JSON object."""
        for line in self._packed_lines() if self.path.suffix == ".zst" else self._plain_lines():
            row = parse_object(line) if len(line) <= _LONGEST_LINE else None
            is_blank = row is None and not line.strip()
            self.is_torn = row is None and not (is_blank or line.endswith(b"\n"))
            if self.is_torn:
                self.offset -= len(line)
                return
            if not is_blank:
                self.number += 1
                yield row

    def _plain_lines(self) -> Iterator[bytes]:
        for size in chain([_FIRST_BYTES], repeat(_BYTES_AT_ONCE)):
            with open_regular(self.path) as file:
                file.seek(self.offset)
                data = file.read(size) + _next_line(file)
                self.offset = file.tell()
            yield from io.BytesIO(data)
            if len(data) < size:
                return

    def checksum(self) -> int | None:
        """Return a checksum of all that was read, as the file has it now. Return None if the file is shorter."""
        checksum = 0
        with contextlib.suppress(OSError), open_regular(self.path) as file:
            while part := file.read(min(MIB, self.offset - file.tell())):
                checksum = zlib.crc32(part, checksum)
            return checksum if file.tell() == self.offset else None
        return None

    def find(self, part: bytes) -> int | None:
        """Return the offset of a part of a line that was read."""
        with contextlib.suppress(OSError), open_regular(self.path) as file:
            while (start := file.tell()) < self.offset and (data := file.read(MIB) + file.readline(_LONGEST_LINE)):
                if (found := data.find(part, 0, self.offset - start)) >= 0:
                    return start + found
        return None

    def text_at(self, offset: int, size: int) -> str:
        with open_regular(self.path) as file:
            file.seek(offset)
            return file.read(size).decode(errors="replace")

    def _packed_lines(self) -> Iterator[bytes]:
        """Yield a compressed file's lines only once, since such a file no longer grows."""
        if not self.number:
            with open_regular(self.path) as file, zstd.open(file) as unpacked:
                yield from iter(lambda: _next_line(unpacked), b"")


def _next_line(file: "BinaryIO | zstd.ZstdFile") -> bytes:
    line = rest = file.readline(_LONGEST_LINE)
    if len(line) < _LONGEST_LINE or line.endswith(b"\n"):
        return line
    while rest and not rest.endswith(b"\n"):
        rest = file.readline(MIB)
    return b"too long\n"


def first_rows(path: Path) -> Iterator[Json]:
    """Yield rows from the file's start, for as long as they can be read."""
    try:
        yield from filter(None, Lines(path).rows())
    except READ_FAULTS:
        return


def last_rows(path: Path, holding: bytes = b"") -> Iterator[Json]:
    """Yield the last few rows, the latest first."""
    try:
        with open_regular(path) as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _LAST_BYTES))
            data = file.read(_LAST_BYTES)
    except OSError:
        return
    end = len(data)
    while (found := data.rfind(holding or b"{", 0, end)) >= 0:
        start, stop = data.rfind(b"\n", 0, found) + 1, data.find(b"\n", found, end)
        if row := parse_object(data[start : end if stop < 0 else stop]):
            yield row
        end = start
