"""Saves the pruned state of a session that leaves memory, so that a resume need not read its earlier captures.

A checkpoint is a pickle, which only this installation may read: it is signed with the store's salt, and can hold
nothing but relay's own data classes. The signature also covers all that a rebuild depends on: the code, the prices,
the privacy settings and the credentials that are masked. After a change to any of those the checkpoint is ignored, so
no text in it can get past today's masking.
"""

import hashlib
import hmac
import importlib
import io
import logging
import os
import pickle
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import relay
from relay.config.settings import Settings
from relay.indexer.indexer import State
from relay.masking.known_secrets import credentials_in
from relay.model.messages import digest
from relay.model.shared import Shared
from relay.prices.pricing import Prices
from relay.recorder.redaction import salt_of
from relay.spec.logs import Log
from relay.spec.registry import Registry
from relay.tracker import TRACKER_VERSION
from relay.util.compression import zstd
from relay.util.structs import Struct

log = logging.getLogger("relay")
_SIGNATURE_BYTES = 32
_PACKAGES = ("relay.model.", "relay.spec.", "relay.tracker.", "relay.indexer.", "relay.hooks.")
_WITH_STATE = ("relay.tracker.", "relay.hooks.")
_CONTAINERS = {"collections": ("Counter", "defaultdict", "deque"), "builtins": ("dict", "float")}


Source = Literal["stored", "remasked", "imported"]  # of the captures that it was made from


class Checkpoint(NamedTuple):
    tracker: dict[str, Any]
    indexer: State
    feeds: dict[str, Any]  # by destination
    folder: str = ""
    prices: str = ""  # that folder's, when it was saved
    log: Log | None = None  # with its offsets, if an import saved this


def dumps(checkpoint: Checkpoint) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file, protocol=5)
    pickler.dispatch_table = {Shared: _without_cache}
    pickler.dump(tuple(checkpoint))
    return zstd.compress(file.getvalue())


def _without_cache(shared: Shared) -> tuple[Any, ...]:
    """A log reader's messages have no digest, and stay shared so that each is masked only once more."""
    return *((dict, ()) if shared.digest else (Shared, ({}, b""))), None, None, iter(shared.items())


def objects_in(value: object) -> Iterable[object]:
    """Return every object that a checkpoint of this value would hold."""
    found: dict[int, object] = {}

    class Walker(pickle.Pickler):
        dispatch_table = {Shared: _without_cache}

        def persistent_id(self, each: object) -> None:
            found[id(each)] = each

    Walker(io.BytesIO()).dump(value)
    return found.values()


def loads(data: bytes) -> Checkpoint:
    return Checkpoint(*_Unpickler(io.BytesIO(zstd.decompress(data))).load())


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Allow no function but the one that makes a struct, and only the classes that hold a session's state."""
        is_path = module.startswith("pathlib") and name.endswith("Path")
        if is_path or name in _CONTAINERS.get(module, ()) or (module.startswith("msgspec.") and name == "rebuild"):
            return super().find_class(module, name)
        found = super().find_class(module, name) if module.startswith(_PACKAGES) else object
        is_own_class = isinstance(found, type) and found.__module__ == module
        if is_own_class and (issubclass(found, Struct | tuple | Shared) or module.startswith(_WITH_STATE)):
            return found
        raise pickle.UnpicklingError(f"a checkpoint may not hold {module}.{name}")


class Checkpoints:
    """Owns the key that signs checkpoints. A failure costs only a rebuild, so none is reported."""

    def __init__(self, store: Path, registry: Registry, settings: Settings, prices: Prices) -> None:
        self._store = store
        self._prices = prices
        self._prices_for = settings.prices_for
        extensions = [each.name for each in registry.agents], [each.name for each in registry.apis]
        self._terms = _code_version(), extensions, repr(settings.privacy)

    @cached_property
    def _key(self) -> bytes:
        credentials = sorted(set(credentials_in(os.environ)))
        return salt_of(self._store) + digest(*self._terms, self._prices.stamp, credentials)

    def _signature(self, session: str, source: Source, data: bytes) -> bytes:
        return hmac.digest(self._key, digest(session, source) + data, "sha256")

    def opened(self, session: str, source: Source, stored: bytes | None) -> Checkpoint | None:
        if stored is None:
            return None
        try:
            signature, data = stored[:_SIGNATURE_BYTES], stored[_SIGNATURE_BYTES:]
            if not hmac.compare_digest(signature, self._signature(session, source, data)):
                return None
            checkpoint = loads(data)
            return checkpoint if checkpoint.prices == repr(self._prices_for(checkpoint.folder)) else None
        except Exception:
            log.debug("cannot load a checkpoint", exc_info=True)
            return None

    def signed(self, session: str, source: Source, checkpoint: Checkpoint) -> bytes | None:
        try:
            data = dumps(checkpoint._replace(prices=repr(self._prices_for(checkpoint.folder))))
        except Exception:  # such as a tool's arguments that are nested too deeply
            log.debug("cannot save a checkpoint", exc_info=True)
            return None
        return self._signature(session, source, data) + data


def _code_version() -> list[object]:
    """Cover the source of the saved classes too, since a new field needs no new `TRACKER_VERSION`."""
    folders = (Path(importlib.import_module(package.rstrip(".")).__path__[0]) for package in _PACKAGES)
    source = b"".join(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
    return [relay.__version__, TRACKER_VERSION, hashlib.sha256(source).hexdigest()]
