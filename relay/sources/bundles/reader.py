"""Opens a bundle, which anyone may have written, in a store of its own. Only what works there goes further."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from relay.config.settings import MIB
from relay.indexer.reindex import reindex, stale_sessions
from relay.sources.bundles import NAME, SUFFIX, VERSION
from relay.sources.bundles.checks import LARGEST_CAPTURE, LimitError, Measures, check, check_length, check_size
from relay.spec.registry import Registry
from relay.store import captures
from relay.store.blobs import Unpacker
from relay.store.captures import capture_from
from relay.store.database import Database
from relay.store.salvage import salvage
from relay.util.compression import zstd
from relay.util.errors import RelayError
from relay.util.jsonio import Json, dumps_exact, loads, parse_object

_BAD_DATA = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, sqlite3.IntegrityError)
_ASK_AGAIN = "Nothing of it was imported. Have it exported again."


def is_bundle(path: Path) -> bool:
    return path.is_file() and (path.suffix == SUFFIX or _header_of(path).get("format") == NAME)


def _header_of(path: Path) -> Json:
    with contextlib.suppress(OSError, EOFError, zstd.ZstdError), zstd.open(path) as file:
        return parse_object(file.readline(4096)) or {}
    return {}


@contextlib.contextmanager
def opened(path: Path, registry: Registry) -> Iterator[Database]:
    with contextlib.closing(Database.temporary()) as database:
        try:
            _check_whole(path)
            _load(path, database)
        except (EOFError, zstd.ZstdError):
            raise RelayError(f"{path} is no bundle, or was cut short or changed on its way. {_ASK_AGAIN}") from None
        except LimitError as error:
            raise RelayError(f"{path} is past a bundle's limits: {error}. Nothing of it was imported.") from None
        try:  # a session whose totals cannot be stored would fail every later report
            list(reindex(database, registry, stale_sessions(database)))
        except _BAD_DATA as error:
            raise RelayError(f"{path} holds a session that cannot be read: {error}. {_ASK_AGAIN}") from None
        yield database


@contextlib.contextmanager
def salvaged(path: Path, registry: Registry, on_loss: Callable[[str], None]) -> Iterator[Database]:
    """Open what is left of a damaged store as if it were a bundle."""
    with contextlib.closing(Database.temporary(migrates=False)) as database:
        if lost := salvage(path, database):
            on_loss(f"{path} has lost {lost}.")
        list(reindex(database, registry, stale_sessions(database, for_search=False)))
        yield database


def _check_whole(path: Path) -> None:
    """Check the bundle's length and header, which is quick, before the slow work begins."""
    size = lines = 0
    with zstd.open(path) as file:
        while part := file.read(MIB):
            size, lines = size + len(part), lines + part.count(b"\n")
            check_length(size, lines)
    header = _header_of(path)
    if header.get("format") != NAME or type(header.get("version")) is not int:
        raise RelayError(f"{path} is no bundle. Make one with: relay export SESSION -o NAME{SUFFIX}")
    if header["version"] > VERSION:
        raise RelayError(
            f"{path} was written by a newer relay (bundle format {header['version']}; this one reads up to {VERSION}). "
            "Upgrade relay."
        )


def _load(path: Path, database: Database) -> None:
    measures, unpacker = Measures(), Unpacker(database.connection)
    with zstd.open(path) as file, database.transaction():
        file.readline()
        for number, line in enumerate(iter(partial(file.readline, LARGEST_CAPTURE + 1), b""), start=2):
            check_size(len(line))
            try:
                _load_line(line, database, measures, unpacker)
            except _BAD_DATA as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
                raise RelayError(f"{path} is damaged at line {number}: {cause[:200]}. {_ASK_AGAIN}") from None


def _load_line(line: bytes, database: Database, measures: Measures, unpacker: Unpacker) -> None:
    fields = loads(line)
    content = fields["is"]
    if "value" in fields:
        measures.add_value(fields["value"], content, len(line))
        database.packer.put(fields["value"], content)
        return
    measures.add_capture(content, len(line))
    document = zstd.compress(dumps_exact(content))
    capture = capture_from(fields["capture"], fields["at"], unpacker.document(document))
    check(capture)
    if capture.kind != fields["capture"]:
        raise ValueError("it is a kind of capture that this relay does not know")
    captures.append(database, [capture], None, [document])
