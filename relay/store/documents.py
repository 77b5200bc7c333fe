"""A capture as JSON, for the store and the spool. Fields that this version does not know are passed over."""

import functools
from dataclasses import fields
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
