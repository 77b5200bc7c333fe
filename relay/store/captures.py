"""Appends captures to their sessions, and reads them back.

A capture is stored as a JSON document. Fields that this version does not know are passed over.
"""

import functools
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

from relay.model.captures import (
    NOT_STORED,
    Attribution,
    Capture,
    CloseCapture,
    GapCapture,
    HookCapture,
    LogCapture,
    RequestCapture,
    ResponseCapture,
    RunInfo,
)
from relay.model.entries import ENTRY_KINDS, Entry
from relay.model.messages import digest
from relay.model.sharing import Shared, once
from relay.store import imports
from relay.store.blobs import Unpacker
from relay.store.database import Database
from relay.util.jsonio import Json

_KINDS: dict[str, type[Capture]] = {
    each.kind: each for each in (HookCapture, LogCapture, RequestCapture, ResponseCapture, CloseCapture, GapCapture)
}


def _stored_fields(kind: type[Any]) -> Json:
    """Each with its default. Those that all captures have are kept beside the data, or not at all."""
    common = {each.name for each in fields(Capture)} if issubclass(kind, Capture) else set()
    return {each.name: each.default for each in fields(kind) if each.name not in common and each.metadata != NOT_STORED}


_FIELDS = {
    kind: _stored_fields(kind)
    for kind in (*_KINDS.values(), *ENTRY_KINDS.values(), Capture, Entry, Attribution, RunInfo)
}


def _written(value: Capture | Entry | Attribution | RunInfo) -> Json:
    values = ((name, getattr(value, name), default) for name, default in _FIELDS[type(value)].items())
    return {name: item for name, item, default in values if item != default and (item or default != ())}


def _known(kind: type[Any], stored: Json) -> Json:
    return {name: value for name, value in stored.items() if name in _FIELDS[kind]}


@functools.lru_cache(maxsize=8)
def _shared_run(run: RunInfo) -> Shared:
    """So that it is stored once."""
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
    """One of an unknown kind keeps its place, and is a fault when it is decoded."""
    capture_type = _KINDS.get(kind, Capture)
    data = _known(capture_type, document["data"])
    if "gateway" in data:
        data["gateway"] = once(_read_run, data["gateway"])
    if "entry" in data:
        data["entry"] = _read_entry(data["entry"])
    attribution = Attribution(**_known(Attribution, document["placement"]))
    return capture_type(at=at, version=document.get("version", 1), attribution=attribution, **data)


def append(database: Database, capture: Capture, run: str | None) -> int:
    """Returns the capture's position in its session, which now belongs to `run`. With None, its owner stays."""
    return append_as(database, capture, run, partial(database.packer.document, value=document_of(capture)))


def append_as(database: Database, capture: Capture, run: str | None, stored_form: Callable[[int], bytes]) -> int:
    """`stored_form` is given the session's number."""
    session, agent = capture.attribution.session, capture.attribution.agent
    row = database.execute("SELECT number, captures FROM sessions WHERE id = ?", (session,)).fetchone()
    if row is None:
        insert = "INSERT INTO sessions (id, agent, started_at, updated_at) VALUES (?, ?, ?, ?)"
        row = database.execute(insert, (session, agent, capture.at, capture.at)).lastrowid, 0
    number, position = row
    database.execute(
        "INSERT INTO captures VALUES (?, ?, ?, ?, ?)", (number, position, capture.kind, capture.at, stored_form(number))
    )
    active_at = 0 if isinstance(capture, CloseCapture) else capture.at
    database.execute(
        "UPDATE sessions SET captures = ?, run = coalesce(?, run), updated_at = max(updated_at, ?) WHERE number = ?",
        (position + 1, run, active_at, number),
    )
    if isinstance(capture, LogCapture):
        imports.note_entry(database, number, capture.agent, capture.entry.key)
        database.execute(
            "UPDATE sessions SET started_at = ?1 WHERE number = ?2 AND started_at > ?1", (capture.at, number)
        )
    return int(position)


def remove_last(database: Database, session: str) -> None:
    """Take back a close. The session's derived rows are then made anew."""
    number = database.number_of(session)
    database.execute("UPDATE sessions SET captures = captures - 1, derived_by = '' WHERE number = ?", (number,))
    last = "SELECT captures FROM sessions WHERE number = ?1"
    database.execute(f"DELETE FROM captures WHERE session = ?1 AND position = ({last})", (number,))


class CaptureReader:
    """Reads one session's captures, and remembers the blobs that they share."""

    def __init__(self, session: str) -> None:
        self._session = session
        self._unpackers: dict[Database, Unpacker] = {}  # a store may be replaced between two pages

    def forget(self) -> None:
        self._unpackers.clear()

    def page(self, database: Database, start: int, stop: int) -> list[Capture]:
        unpacker = self._unpackers.setdefault(database, Unpacker(database.connection))
        rows = database.execute(
            "SELECT position, kind, at, document FROM captures WHERE session = ? AND position >= ? AND position < ?"
            " ORDER BY position",
            (database.number_of(self._session), start, stop),
        ).fetchall()
        page = []
        for position, kind, at, document in rows:
            capture = capture_from(kind, at, unpacker.document(document))
            capture.position = position
            page.append(capture)
        return page


def pages_of(database: Database, session: str) -> Callable[[int, int], list[Capture]]:
    return partial(CaptureReader(session).page, database)
