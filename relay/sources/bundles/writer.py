"""Writes stored sessions as a bundle."""

from collections.abc import Iterator, Sequence
from typing import Any

from relay.sources.bundles import NAME, VERSION
from relay.sources.bundles.limits import LimitError, Measures, check_length
from relay.store import packed
from relay.store.blobs import blobs_by_level, decompress
from relay.store.database import Database
from relay.util.compression import zstd
from relay.util.errors import RelayError
from relay.util.jsonio import dumps, loads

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
    measures = Measures()
    for session in sessions:
        for row in packed.rows_of(database, session):
            text = decompress(row.document)
            line, document = b'{"capture":%s,"at":%d,"is":%s}\n' % (dumps(row.kind), row.at, text), loads(text)
            yield from _values_in(database, document, measures)
            measures.add_capture(document, len(line))
            yield line


def _values_in(database: Database, document: Any, measures: Measures) -> Iterator[bytes]:
    """Those that are not yet written."""
    for blobs in blobs_by_level(document):
        for blob in blobs:
            if blob not in measures:
                text = packed.blob_text(database, blob)
                line, value = b'{"value":%d,"is":%s}\n' % (blob, text), loads(text)
                yield from _values_in(database, value, measures)
                measures.add_value(blob, value, len(line))
                yield line
