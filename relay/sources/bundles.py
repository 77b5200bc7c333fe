"""Bundles, which carry sessions' masked captures to another store in one file.

Anyone may have written a bundle, so it is checked and opened in a store of its own before anything is imported.

A bundle is JSON lines, compressed with Zstandard. Values and documents are packed as in the store.

    {"format": "relay-bundle", "version": 1}            first
    {"value": 7, "is": PACKED}                          before any line that refers to it
    {"capture": KIND, "at": TIME, "is": PACKED}         in each session's order
"""

import contextlib
import hashlib
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, NamedTuple, get_args, get_origin, get_type_hints

from relay.config.settings import MIB
from relay.indexer.reindex import reindex
from relay.indexer.stale import stale_sessions
from relay.model.captures import Capture, HookCapture, LogCapture, RequestCapture, RunInfo
from relay.model.messages import STAND_IN
from relay.sources import BUNDLE_SUFFIX
from relay.sources.outcome import ImportOutcome
from relay.spec.output import Export
from relay.spec.registry import Registry
from relay.store import captures, imports, log_homes, ownership, sessions
from relay.store.blobs import DEEPEST, BasePacker, Unpacker, blobs_by_level
from relay.store.captures import capture_from, document_of
from relay.store.charges import calls_in
from relay.store.database import Database
from relay.store.imports import LogState
from relay.store.repair import salvage
from relay.store.sessions import Filter, StoredSession
from relay.util.account import local_account
from relay.util.compression import zstd
from relay.util.errors import RelayError
from relay.util.jsonio import Json, as_text, clean, dumps, dumps_exact, loads, parse_object
from relay.util.structs import Struct, replace

if TYPE_CHECKING:  # A replay opens a bundle before the agent starts, and masks nothing.
    from relay.recorder.remasker import Remasker

_NAME = "relay-bundle"
VERSION = 1
_OPTIONS: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1, zstd.CompressionParameter.compression_level: 9}
MOST_BYTES = 1024 * MIB
MOST_LINES = 2_000_000
LARGEST_CAPTURE = 256 * MIB
MOST_IN_ALL = 64 * 1024 * MIB
_LARGEST_NUMBER = 1 << 57  # as a time, about the year 6500
_LONGEST_ID = 1024
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_BAD_DATA = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, sqlite3.IntegrityError)
_ASK_AGAIN = "Nothing of it was imported. Have it exported again."
_hints_of = cache(get_type_hints)


class _LimitError(Exception):
    """Says which limit was passed."""


class _Measure(NamedTuple):
    size: int
    depth: int


def _check_length(size: int, lines: int) -> None:
    if size > MOST_BYTES:
        raise _LimitError(f"it holds more than {MOST_BYTES // MIB:,} MiB once decompressed")
    if lines > MOST_LINES:
        raise _LimitError(f"it has more than {MOST_LINES:,} lines")


def _check_size(size: int) -> None:
    if size > LARGEST_CAPTURE:
        raise _LimitError(f"a capture is larger than {LARGEST_CAPTURE // MIB} MiB")


class _Measures:
    """Owns the size and depth of each value so far. A value that it does not know raises KeyError.

    A few bytes can name a value that names two others, so a size counts all that is named.
    """

    def __init__(self) -> None:
        self._values: dict[int, _Measure] = {}
        self._in_all = 0

    def add_value(self, value: int, packed: Any, own_size: int) -> None:
        self._values[value] = self._measure(packed, own_size)

    def add_capture(self, packed: Any, own_size: int) -> None:
        self._in_all += self._measure(packed, own_size).size
        if self._in_all > MOST_IN_ALL:
            raise _LimitError(f"its captures come to more than {MOST_IN_ALL // 1024 // MIB} GiB, with every repeat")

    def _measure(self, packed: Any, size: int) -> _Measure:
        depth = 0
        for level, blobs in enumerate(blobs_by_level(packed), start=1):
            named = [self._values[blob] for blob in blobs]
            size += sum(each.size for each in named)
            depth = max(depth, level + max((each.depth for each in named), default=0))
            if depth > DEEPEST:
                raise _LimitError(f"a capture is nested deeper than {DEEPEST} levels")
        _check_size(size)
        return _Measure(size, depth)


def render(export: Export) -> Iterator[bytes]:
    compressor, size = zstd.ZstdCompressor(options=_OPTIONS), 0
    try:
        for number, line in enumerate(_lines(export.reader.database, [export.trace.id, *export.others]), start=1):
            size += len(line)
            _check_length(size, number)
            yield compressor.compress(line)
    except _LimitError as error:
        raise RelayError(f"no relay could open this bundle: {error}. Export fewer sessions at once.") from None
    yield compressor.flush()


def _lines(database: Database, sessions: Sequence[str]) -> Iterator[bytes]:
    yield dumps({"format": _NAME, "version": VERSION}) + b"\n"
    packer = _LinePacker()
    for session in sessions:
        for capture in captures.read_all(database, session):
            yield from packer.lines_of(capture)


class _LinePacker(BasePacker):
    """Packs captures as a bundle's lines. The format has no chunks, so each list names all of its objects."""

    def __init__(self) -> None:
        super().__init__()
        self._measures = _Measures()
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


def is_bundle(path: Path) -> bool:
    return path.is_file() and (path.suffix == BUNDLE_SUFFIX or _header_of(path).get("format") == _NAME)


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
        except _LimitError as error:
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
            _check_length(size, lines)
    header = _header_of(path)
    if header.get("format") != _NAME or type(header.get("version")) is not int:
        raise RelayError(f"{path} is no bundle. Make one with: relay export SESSION -o NAME{BUNDLE_SUFFIX}")
    if header["version"] > VERSION:
        raise RelayError(
            f"{path} was written by a newer relay (bundle format {header['version']}; this one reads up to {VERSION}). "
            "Upgrade relay."
        )


def _load(path: Path, database: Database) -> None:
    measures, unpacker = _Measures(), Unpacker(database.connection)
    with zstd.open(path) as file, database.transaction():
        file.readline()
        for number, line in enumerate(iter(partial(file.readline, LARGEST_CAPTURE + 1), b""), start=2):
            _check_size(len(line))
            try:
                _load_line(line, database, measures, unpacker)
            except _BAD_DATA as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
                raise RelayError(f"{path} is damaged at line {number}: {cause[:200]}. {_ASK_AGAIN}") from None


def _load_line(line: bytes, database: Database, measures: _Measures, unpacker: Unpacker) -> None:
    fields = loads(line)
    content = fields["is"]
    if "value" in fields:
        measures.add_value(fields["value"], content, len(line))
        database.packer.put(fields["value"], content)
        return
    measures.add_capture(content, len(line))
    document = zstd.compress(dumps_exact(content))
    capture = capture_from(fields["capture"], fields["at"], unpacker.document(document))
    _check_capture(capture)
    if capture.kind != fields["capture"]:
        raise ValueError("it is a kind of capture that this relay does not know")
    captures.append(database, [capture], None, [document])


def _check_capture(capture: Capture) -> None:
    """Raise ValueError if a field lacks the type that the rest of relay trusts it to have, or an id cannot be used."""
    if wrong := _wrong_field(capture):
        raise ValueError(f'its field "{wrong}" has the wrong type')
    session = capture.attribution.session
    if not 0 < len(session) <= _LONGEST_ID or session != clean(session):
        raise ValueError("it names no session")
    if not all(map(_UUID.fullmatch, (capture.attribution.kept_ids or {}).values())):
        raise ValueError("it gives a span an id that is no UUID")


def _wrong_field(value: Any) -> str:
    hints = _hints_of(type(value))  # type: ignore[arg-type]
    return next((name for name in value.__struct_fields__ if not _fits(getattr(value, name), hints[name])), "")


def _fits(value: Any, hint: Any) -> bool:
    origin, inner = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return any(_fits(value, each) for each in inner)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(each, inner[1]) for each in value.values())
    if origin is Sequence:
        return isinstance(value, list | tuple) and all(_fits(each, inner[0]) for each in value)
    if hint in (int, float):
        return type(value) in (int, hint) and 0 <= value < _LARGEST_NUMBER
    if hint is Any or origin is not None:
        return True
    return isinstance(value, hint) and not (isinstance(value, Struct) and _wrong_field(value))


class BundleImporter(Struct, dict=True):
    """Copies sessions from an opened bundle, and masks them. One that the store has may only be continued."""

    database: Database
    registry: Registry
    remasker: "Remasker"
    outcome: ImportOutcome
    writes: bool
    is_own_store: bool  # the sessions come from a damaged copy of this store, so they keep their owners

    def __post_init__(self) -> None:
        self._here = self.remasker.run(RunInfo(**local_account()._asdict()))
        self._judged_run = lru_cache(maxsize=64)(self._judge_run)

    def take(self, bundle: Database, bundled: StoredSession, path: Path, *, is_named: bool) -> None:
        database, outcome = self.database, self.outcome
        session = bundled.id if database.number_of(bundled.id) else self.remasker.session_id(bundled.id)
        theirs = map(self._judged, self.remasker.captures_of(bundle, bundled.id))
        had = sessions.captures_in(database, session)
        outcome.bundles[session] = str(path)
        if imports.state_of(database, session).is_removed and not (is_named or had):
            outcome.removed.append(session)
        elif session in ownership.in_use(database):
            outcome.in_use.append(session)
        elif not self._is_same_so_far(session, theirs):
            outcome.conflicting.append(session)
        else:
            has_grown = sessions.captures_in(bundle, bundled.id) > had
            outcome.note(session, bundled.agent, was_stored=had > 0, has_grown=has_grown)
            if has_grown:
                outcome.model_calls += calls_in(bundle, bundled.id) - calls_in(database, session)
            if has_grown and self.writes:
                self._append(session, theirs)
                imports.copy_tags_and_cursors(bundle, database, session)

    def _judged(self, capture: Capture) -> Capture:
        if isinstance(capture, HookCapture | LogCapture | RequestCapture) and not self.is_own_store:
            capture.gateway = self._judged_run(capture.gateway)
        return capture

    def _judge_run(self, run: RunInfo) -> RunInfo:
        """A run is this user's own only if the same account made it. What the sender's store thought does not count."""
        here = self._here
        return replace(run, is_own=(run.user, run.host, run.home) == (here.user, here.host, here.home))

    def _is_same_so_far(self, session: str, theirs: Iterator[Capture]) -> bool:
        """Compare the two under today's settings, since either may have been masked under others."""
        is_equal, lacks_content = True, False
        for one, other in zip(self.remasker.captures_of(self.database, session), theirs, strict=False):
            if (one.kind, one.at) != (other.kind, other.at):
                return False
            if document_of(self._judged(one)) != (document := document_of(other)):
                is_equal = False
                lacks_content = lacks_content or STAND_IN.search(as_text(document)) is not None
        return is_equal or lacks_content  # without its content, only its times tell that it is the same

    def _append(self, session: str, rest: Iterator[Capture]) -> None:
        database = self.database
        renamed = (replace(each, attribution=replace(each.attribution, session=session)) for each in rest)
        if imports.state_of(database, session).is_removed:  # Following passed over what its log has gained since.
            for home in log_homes.followed(database):
                log_homes.forget_seen(database, home)
        imports.save_state(database, session, LogState())
        captures.append_in_batches(database, renamed)
        self.outcome.faults += reindex(database, self.registry, stale_sessions(database, Filter(session=session)))
