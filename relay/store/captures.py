"""Appends captures to their sessions, and reads them back.

A capture is stored as a JSON document. Fields that this version does not know are passed over.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from relay.model import captures as model
from relay.model.captures import CAPTURE_KINDS, NOT_STORED, Attribution, Capture, RunInfo
from relay.model.entries import ENTRY_KINDS, Call, Entry
from relay.model.messages import digest
from relay.model.shared import Shared, once
from relay.store import facts, imports, upgrades
from relay.store.blobs import LOST, DamagedError, Unpacker
from relay.store.database import Database
from relay.util.jsonio import Json
from relay.util.structs import Struct, fields

_PAGE = 50
_OPENING = 3  # captures
_CAPTURES_AT_ONCE = 400  # live runs wait for each transaction
_BYTES_AT_ONCE = 4 << 20
_DAMAGED = "it is damaged in the store"
_PARTLY_DAMAGED = "a part of it is damaged in the store"


def _stored_fields(kind: Any) -> Json:
    """Return the stored fields with their defaults. Those that all captures have are stored elsewhere, if at all."""
    left_out = (*Capture.__struct_fields__, *NOT_STORED) if issubclass(kind, Capture) else ()
    return {each.name: each.default for each in fields(kind) if each.name not in left_out}


_FIELDS = {
    kind: _stored_fields(kind)
    for kind in (*CAPTURE_KINDS.values(), *ENTRY_KINDS.values(), Capture, Entry, Attribution, RunInfo)
}


def _written(value: Capture | Entry | Attribution | RunInfo) -> Json:
    stored = _FIELDS[type(value)].items()
    return {name: item for name, usual in stored if (item := getattr(value, name)) != usual and (item or usual != ())}


def _known(kind: type[Any], stored: Json) -> Json:
    return {name: value for name, value in stored.items() if name in _FIELDS[kind]}


@functools.lru_cache(maxsize=8)
def _shared_run(run: RunInfo) -> Shared:
    """Return the run as a shared object, so that it is stored once."""
    stored = _written(run) | {"port": run.port}
    return Shared(stored, digest(stored))


def _read_run(stored: Json) -> RunInfo:
    return RunInfo(**_known(RunInfo, stored))


def _read_entry(stored: Json) -> Entry:
    entry_type = ENTRY_KINDS.get(stored["kind"], Entry)
    return entry_type(**_known(entry_type, stored))


def document_of(capture: Capture) -> Json:
    data = _written(capture)
    if "gateway" in data:
        data["gateway"] = _shared_run(data["gateway"])
    if "entry" in data:
        data["entry"] = {"kind": data["entry"].kind} | _written(data["entry"])
    return {"version": capture.version, "placement": _written(capture.attribution), "data": data}


def capture_from(kind: str, at: int, document: Json) -> Capture:
    """Return the capture in a document. One of an unknown kind keeps its place, and is a fault when decoded."""
    capture_type = CAPTURE_KINDS.get(kind, Capture)
    data = _known(capture_type, document["data"])
    for name in ("gateway", "headers"):  # many captures share these, and can be read without them
        if data.get(name) == LOST:
            data[name] = {}
    if "gateway" in data:
        data["gateway"] = once(_read_run, data["gateway"])
    if "entry" in data:
        data["entry"] = _read_entry(data["entry"])
    attribution = Attribution(**_known(Attribution, document["placement"]))
    return capture_type(at=at, version=document.get("version", 1), attribution=attribution, **data)


def append(
    database: Database, batch: Sequence[Capture], run: str | None, documents: Sequence[bytes] | None = None
) -> list[int]:
    """Store each capture at the end of its session, and return their positions. Every producer comes through here.

    The sessions now belong to `run`, or keep their owners if that is None. A producer that has packed the captures
    already gives their `documents`. Call this within a transaction.
    """
    ends: dict[str, _SessionEnd] = {}
    rows, entries = [], []
    for index, capture in enumerate(batch):
        session = capture.attribution.session
        if (end := ends.get(session)) is None:
            end = ends[session] = _end_of_session(database, capture)
        document = documents[index] if documents else _packed(database, end, capture)
        rows.append((end.number, end.captures, capture.kind, capture.at, document))
        end.captures += 1
        if capture.is_outdated:
            upgrades.note_outdated(database, session, end.captures)
        if not isinstance(capture, model.CloseCapture):
            end.updated_at = max(end.updated_at, capture.at)
        if isinstance(capture, model.LogCapture):
            end.started_at = min(end.started_at, capture.at)
            entries.append((capture.agent, capture.entry.key, end.number))
    database.connection.executemany("INSERT INTO captures VALUES (?, ?, ?, ?, ?)", rows)
    database.connection.executemany(
        "UPDATE sessions SET captures = ?, started_at = ?, updated_at = ?, run = coalesce(?, run) WHERE number = ?",
        [(end.captures, end.started_at, end.updated_at, run, end.number) for end in ends.values()],
    )
    imports.note_entries(database, entries)
    return [row[1] for row in rows]


def append_in_batches(database: Database, captures: Iterable[Capture]) -> None:
    """Store any number of captures, with a transaction for each batch."""
    for batch in batches_of(captures):
        with database.transaction(), database.packer.in_blocks():
            append(database, batch, None)


def batches_of(captures: Iterable[Capture]) -> Iterator[list[Capture]]:
    batch, weight = [], 0
    for capture in captures:
        batch.append(capture)
        weight += capture.weight
        if len(batch) >= _CAPTURES_AT_ONCE or weight >= _BYTES_AT_ONCE:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch


class _SessionEnd(Struct):
    """The part of a session's row that an append changes."""

    number: int
    captures: int
    started_at: int
    updated_at: int


def _packed(database: Database, end: _SessionEnd, capture: Capture) -> bytes:
    """A session opens with a system prompt and tools that others have too, so those get rows that can be shared."""
    if end.captures >= _OPENING:
        return database.packer.document(end.number, document_of(capture))
    with database.packer.in_blocks(False):
        return database.packer.document(end.number, document_of(capture))


def _end_of_session(database: Database, first: Capture) -> _SessionEnd:
    """Read the row of the capture's session, and make it first if the session is new."""
    session, agent = first.attribution.session, first.attribution.agent
    query = "SELECT number, captures, started_at, updated_at FROM sessions WHERE id = ?"
    if row := database.execute(query, (session,)).fetchone():
        return _SessionEnd(*row)
    insert = "INSERT INTO sessions (id, agent, started_at, updated_at) VALUES (?, ?, ?, ?)"
    number = database.execute(insert, (session, agent, first.at, first.at)).lastrowid
    assert number is not None
    return _SessionEnd(number, 0, first.at, first.at)


def truncate(database: Database, session: str, position: int) -> None:
    """Take back the imported captures from this position on. The session's rows are then made anew."""
    number = database.number_of(session)
    database.execute("UPDATE sessions SET captures = ? WHERE number = ?", (position, number))
    database.execute("DELETE FROM captures WHERE session = ? AND position >= ?", (number, position))
    facts.invalidate(database, number)


class CaptureReader:
    """Reads one session's captures, and remembers the blobs that they share.

    Damage to one row costs no other. A capture that cannot be read comes back as a gap, and one that has lost a blob
    says so.
    """

    def __init__(self, session: str) -> None:
        self._session = session
        self._unpackers: dict[Database, Unpacker] = {}  # a store may be replaced between two pages

    def forget(self) -> None:
        self._unpackers.clear()

    def page(self, database: Database, start: int, stop: int) -> list[Capture]:
        number = database.number_of(self._session) or 0
        unpacker = self._unpackers.setdefault(database, database.packer.unpacker(number))
        rows = database.execute(
            "SELECT position, kind, at, document FROM captures WHERE session = ? AND position >= ? AND position < ?"
            " ORDER BY position",
            (number, start, stop),
        ).fetchall()
        page = []
        for position, kind, at, document in rows:
            capture = self._read(unpacker, kind, at, document)
            capture.position = position
            page.append(capture)
        return page

    def _read(self, unpacker: Unpacker, kind: str, at: int, document: bytes) -> Capture:
        losses = unpacker.losses
        try:
            capture = capture_from(kind, at, unpacker.document(document))
        except (DamagedError, ValueError, LookupError, TypeError, AttributeError):
            attribution = Attribution(self._session)
            return model.GapCapture(at=at, attribution=attribution, number=1, what="capture", cause=_DAMAGED)
        if unpacker.losses > losses:
            _mark_incomplete(capture)
        return capture


def _mark_incomplete(capture: Capture) -> None:
    if isinstance(capture, model.Traffic | model.HookCapture):
        capture.cut = _PARTLY_DAMAGED
    elif isinstance(capture, model.LogCapture) and isinstance(capture.entry, Call):
        capture.entry.incomplete = _PARTLY_DAMAGED


def pages_of(database: Database, session: str) -> Callable[[int, int], list[Capture]]:
    return partial(CaptureReader(session).page, database)


def read_all(database: Database, session: str) -> Iterator[Capture]:
    """Yield a session's captures in order, reading a page at a time."""
    pages = pages_of(database, session)
    for start in range(0, database.value("SELECT captures FROM sessions WHERE id = ?", session) or 0, _PAGE):
        yield from pages(start, start + _PAGE)
