"""Saves the pruned state of a session that leaves memory, so that a resume need not read its earlier captures.

A checkpoint is a pickle, which only this installation may read: it is signed with the store's salt, and can hold
nothing but relay's own data classes. The signature also covers all that a rebuild depends on: the code, the prices,
the privacy settings and the credentials that are masked. After a change to any of those the checkpoint is ignored, so
no text in it can get past today's masking.
"""

import hashlib
import hmac
import io
import logging
import os
import pickle
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import relay
from relay.config.settings import Settings
from relay.indexer.indexer import State
from relay.masking.known_secrets import credentials_in
from relay.model.messages import digest
from relay.model.shared import Shared
from relay.prices.pricing import Prices
from relay.recorder.redaction import salt_of
from relay.spec.registry import Registry
from relay.store import checkpoints
from relay.store.writer import Writer
from relay.tracker import TRACKER_VERSION
from relay.util.compression import zstd
from relay.util.structs import Struct

log = logging.getLogger("relay")
_SIGNATURE_BYTES = 32
_PACKAGES = ("relay.model.", "relay.spec.", "relay.tracker.", "relay.indexer.")
_CONTAINERS = ("collections.Counter", "collections.defaultdict", "builtins.dict", "builtins.float")


class Checkpoint(NamedTuple):
    tracker: dict[str, Any]
    indexer: State
    feeds: dict[str, Any]  # by destination
    folder: str = ""
    prices: str = ""  # that folder's, when it was saved


def dumps(checkpoint: Checkpoint) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file, protocol=5)
    pickler.dispatch_table = {Shared: lambda shared: (dict, (), None, None, iter(shared.items()))}
    pickler.dump(tuple(checkpoint))
    return zstd.compress(file.getvalue(), 1)


def loads(data: bytes) -> Checkpoint:
    return Checkpoint(*_Unpickler(io.BytesIO(zstd.decompress(data))).load())


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Allow no function but the one that makes a struct, and no class that does I/O."""
        if f"{module}.{name}" in _CONTAINERS or (module.startswith("msgspec.") and name == "rebuild"):
            return super().find_class(module, name)
        found = super().find_class(module, name) if module.startswith(_PACKAGES) else object
        is_own_class = isinstance(found, type) and found.__module__ == module
        if is_own_class and (issubclass(found, Struct | tuple) or module.startswith("relay.tracker.")):
            return found
        raise pickle.UnpicklingError(f"a checkpoint may not hold {module}.{name}")


class Checkpoints:
    """Owns the key that signs this run's checkpoints. A failure costs only a rebuild, so none is reported."""

    def __init__(self, writer: Writer, registry: Registry, settings: Settings, prices: Prices) -> None:
        self._writer = writer
        self._prices = prices
        self._prices_for = settings.prices_for
        extensions = [each.name for each in registry.agents], [each.name for each in registry.apis]
        self._terms = _code_version(), extensions, repr(settings.privacy)

    @cached_property
    def _key(self) -> bytes:
        credentials = sorted(set(credentials_in(os.environ)))
        return salt_of(self._writer.path) + digest(*self._terms, self._prices.stamp, credentials)

    def _signature(self, session: str, is_remasked: bool, data: bytes) -> bytes:
        return hmac.digest(self._key, digest(session, is_remasked) + data, "sha256")

    def load(self, session: str, *, is_remasked: bool) -> Checkpoint | None:
        if (stored := self._writer.read(checkpoints.load, session)) is None:
            return None
        try:
            signature, data = stored[:_SIGNATURE_BYTES], stored[_SIGNATURE_BYTES:]
            if not hmac.compare_digest(signature, self._signature(session, is_remasked, data)):
                return None
            checkpoint = loads(data)
            return checkpoint if checkpoint.prices == repr(self._prices_for(checkpoint.folder)) else None
        except Exception:
            log.debug("cannot load a checkpoint", exc_info=True)
            return None

    def save(self, session: str, captures: int, checkpoint: Checkpoint, *, is_remasked: bool) -> None:
        try:
            data = dumps(checkpoint._replace(prices=repr(self._prices_for(checkpoint.folder))))
        except Exception:  # such as a tool's arguments that are nested too deeply
            log.debug("cannot save a checkpoint", exc_info=True)
            return
        # It never waits with the captures, which a disk that has no room for it would then refuse too.
        self._writer.attempt(checkpoints.save, session, captures, self._signature(session, is_remasked, data) + data)


def _code_version() -> list[object]:
    """Cover the source of the saved classes too, since a new field needs no new `TRACKER_VERSION`."""
    root = Path(relay.__file__).parent
    files = sorted(path for package in _PACKAGES for path in (root / package.split(".")[1]).glob("*.py"))
    source = b"".join(path.read_bytes() for path in files)
    return [relay.__version__, TRACKER_VERSION, hashlib.sha256(source).hexdigest()]
