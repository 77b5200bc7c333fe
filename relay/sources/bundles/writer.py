"""Writes stored sessions as a bundle."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from relay.model.captures import Capture
from relay.sources.bundles import NAME, VERSION
from relay.sources.bundles.checks import LimitError, Measures, check_length
from relay.store import captures
from relay.store.blobs import BasePacker
from relay.store.database import Database
from relay.util.compression import zstd
from relay.util.errors import RelayError
from relay.util.jsonio import dumps, dumps_exact

_OPTIONS: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1, zstd.CompressionParameter.compression_level: 9}


def bundle_of(database: Database, sessions: Sequence[str]) -> Iterator[bytes]:
    compressor, size = zstd.ZstdCompressor(options=_OPTIONS), 0
    try:
        for number, line in enumerate(_lines(database, sessions), start=1):
            size += len(line)
            check_length(size, number)
            yield compressor.compress(line)
    except LimitError as error:
        raise RelayError(f"no relay could open this bundle: {error}. Export fewer sessions at once.") from None
    yield compressor.flush()


def _lines(database: Database, sessions: Sequence[str]) -> Iterator[bytes]:
    yield dumps({"format": NAME, "version": VERSION}) + b"\n"
    packer = _LinePacker()
    for session in sessions:
        for capture in captures.read_all(database, session):
            yield from packer.lines_of(capture)


class _LinePacker(BasePacker):
    """Packs captures as a bundle's lines. The format has no chunks, so each list names all of its objects."""

    def __init__(self) -> None:
        super().__init__()
        self._measures = Measures()
        self._numbers: dict[bytes, int] = {}  # of the values so far, by their hashes
        self._lines: list[bytes] = []

    def lines_of(self, capture: Capture) -> list[bytes]:
        """Return a line for each of the capture's values that is new, and then its own."""
        self._lines = []
        packed = self.pack(0, captures.document_of(capture))
        line = dumps_exact({"capture": capture.kind, "at": capture.at, "is": packed}) + b"\n"
        self._measures.add_capture(packed, len(line))
        return [*self._lines, line]

    def blob(self, session: int, packed: Any) -> int:
        text = dumps_exact(packed)
        key = hashlib.sha256(text).digest()
        if key not in self._numbers:
            self._numbers[key] = number = len(self._numbers) + 1
            self._lines.append(b'{"value":%d,"is":%s}\n' % (number, text))
            self._measures.add_value(number, packed, len(self._lines[-1]))
        return self._numbers[key]
