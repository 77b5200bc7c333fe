"""The recorder's way to the store. Writes wait here while the store is full, locked or broken."""

import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, TypeVar, TypeVarTuple

from relay.model.captures import Attribution, Capture, GapCapture
from relay.store import captures, cursors, sessions
from relay.store.database import Database
from relay.store.location import ReplacedError, advice_for, inode_of, is_corruption
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.health import Health
from relay.util.jsonio import Json

if TYPE_CHECKING:
    from relay.store.repair import BackgroundRepair

T = TypeVar("T")
P = ParamSpec("P")
Ts = TypeVarTuple("Ts")
_FAULTS = (sqlite3.Error, OSError, RelayError)
_REFUSALS = (ValueError, OverflowError, RecursionError, sqlite3.DataError, sqlite3.IntegrityError)  # for good
_NO_ROOM = "the store was out of reach for too long"
_CHANGE_WEIGHT = 200
_QUIET_SECONDS = 2.0  # other relay processes take the lock all the time
_RETRY_SECONDS = 0.2
_CHECKPOINT_PAGES = 8000  # an index's page changes many times in so many, and is copied once


class _Append(NamedTuple):
    batch: Sequence[Capture]
    run: str


class _Change(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Any, ...]


class Writer:
    """Owns a run's connection, and the writes that wait for the next transaction. Any thread may use it."""

    def __init__(self, path: Path, health: Health, max_bytes: int) -> None:
        self.path = path
        self._health = health
        self._max_bytes = max_bytes
        self._lock = threading.RLock()
        self._database: Database | None = None
        self._pending: list[_Append | _Change] = []
        self._pending_bytes = 0
        self._unstored = Counter[str]()  # the captures that it had to give up, by session
        self._stores_replaced = 0
        self._awaits_repair = False
        self._failing_since: float | None = None
        self._failed_at = 0.0

    @property
    def is_behind(self) -> bool:
        return bool(self._pending or self._unstored)

    @property
    def is_full(self) -> bool:
        return self._pending_bytes > self._max_bytes

    def stores_replaced(self) -> int:
        """Return how often the store has been deleted, replaced or repaired under this run."""
        with self._lock:
            if self._close_if_replaced():
                self.flush()  # or the captures that wait would be taken for ones that the new store has lost
            return self._stores_replaced

    def unwritten_captures(self) -> list[Capture]:
        with self._lock:
            batches = [write.batch for write in self._pending if isinstance(write, _Append)]
            return [capture for batch in batches for capture in batch] + self._gaps()

    def unwritten_cursors(self) -> list[Json]:
        with self._lock:
            changes = [write for write in self._pending if isinstance(write, _Change)]
            return [change.arguments[0] for change in changes if change.function is cursors.save]

    def _gaps(self) -> list[Capture]:
        cause = "the store could not take them"
        return [
            GapCapture(at=now(), attribution=Attribution(session), number=number, what="capture", cause=cause)
            for session, number in self._unstored.items()
        ]

    def _give_up(self, capture: Capture, cause: str) -> None:
        self._health.count("captures not stored", cause)
        if capture.stands_for:
            self._unstored[capture.attribution.session] += capture.stands_for

    def append(self, batch: Sequence[Capture], run: str) -> None:
        """Queue captures for the next transaction. Each gets its position once it is stored."""
        with self._lock:
            taken = []
            for capture in batch:
                if self.is_full:
                    self._give_up(capture, _NO_ROOM)
                else:
                    taken.append(capture)
                    self._pending_bytes += capture.weight
            if taken:
                self._pending.append(_Append(taken, run))

    def write(self, change: Callable[[Database, *Ts], object], *args: *Ts) -> None:
        """Queue any other change for the next transaction."""
        with self._lock:
            if self.is_full:
                self._health.count("bookkeeping not stored", _NO_ROOM)
            else:
                self._pending.append(_Change(change, args))
                self._pending_bytes += _CHANGE_WEIGHT

    def read(self, query: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Run the query. Return None if the store cannot be read just now."""
        with self._lock:
            try:
                return query(self._database or self._open(), *args, **kwargs)
            except _FAULTS as error:
                if self._has_repaired(error):
                    return self.read(query, *args, **kwargs)
                self._fail(error)
                return None

    def attempt(self, change: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Make the change at once, in its own transaction. Return None if the store cannot be written just now."""
        with self._lock:
            try:
                database = self._open()
                with database.transaction():
                    result = change(database, *args, **kwargs)
            except _FAULTS as error:
                if self._has_repaired(error):
                    return self.attempt(change, *args, **kwargs)
                self._fail(error)
                return None
            self._failing_since = None
            self._health.recover("store")
            return result

    def stored_before(self, capture: Capture) -> int:
        """Count the session's stored captures ahead of this one, which may itself still be waiting."""
        if capture.position is not None:
            return capture.position
        with self._lock:
            stored = self.read(sessions.captures_in, capture.attribution.session) or 0
            return stored if capture.position is None else capture.position

    def flush(self) -> bool:
        """Try to store all that waits, in one transaction. Return whether everything is now stored."""
        with self._lock:
            if not self.is_behind:
                return True
            if time.monotonic() - self._failed_at < _RETRY_SECONDS:
                return False
            stored = self.attempt(self._apply_all)
            if stored is None:
                return False
            for capture, position in stored:
                if capture.position is None:
                    capture.position = position
            self._pending, self._pending_bytes = [], 0
            self._unstored.clear()
            return True

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
                self._database = None

    def _apply_all(self, database: Database) -> list[tuple[Capture, int]]:
        """Make the waiting writes, and return each capture that was stored with its position."""
        given_up_before = self._unstored.copy()
        stored = []
        try:
            for write in self._pending:
                if isinstance(write, _Append):
                    stored += self._append(database, write.batch, write.run)
                else:
                    self._change(database, write)
            captures.append(database, self._gaps(), None)
        except _FAULTS:
            self._unstored = given_up_before  # the others will be tried again
            raise
        return stored

    def _append(self, database: Database, batch: Sequence[Capture], run: str) -> list[tuple[Capture, int]]:
        """Store a batch. A capture that the store would always refuse is given up, or it would hold up the rest."""
        try:
            with database.savepoint():
                return list(zip(batch, captures.append(database, batch, run), strict=True))
        except _REFUSALS as error:
            if len(batch) == 1:
                self._give_up(batch[0], repr(error))
                return []
        return [stored for capture in batch for stored in self._append(database, [capture], run)]

    def _change(self, database: Database, change: _Change) -> None:
        try:
            with database.savepoint():
                change.function(database, *change.arguments)
        except _REFUSALS as error:
            self._health.count("bookkeeping not stored", repr(error))

    def _open(self) -> Database:
        self._close_if_replaced()
        if self._database is None:
            self._database = Database(self.path, patience=0.1)
            self._database.execute("PRAGMA temp_store = MEMORY")  # else each savepoint's pages go to a file as well
            self._database.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES}")
        return self._database

    def _close_if_replaced(self) -> bool:
        if not self._database or inode_of(self.path) == self._database.inode:
            return False
        self.close()
        self._stores_replaced += 1
        if not self._awaits_repair:
            cause = f"{self.path} was deleted or replaced in mid-run; recording goes on there"
            self._health.count("store replaced", cause)
        self._awaits_repair, self._failed_at = False, 0.0
        return True

    @cached_property
    def _advice(self) -> str:
        return advice_for(self.path)

    @cached_property
    def _repair(self) -> "BackgroundRepair":
        from relay.store.repair import BackgroundRepair

        return BackgroundRepair(self.path, self._health)

    def _has_repaired(self, error: Exception) -> bool:
        """If the error shows damage, have the store repaired. Return whether it is worth trying again at once."""
        if isinstance(error, ReplacedError):
            return self._close_if_replaced()
        if not is_corruption(error):
            return False
        self._awaits_repair = True
        has_ended = self._repair.run(self._database.inode if self._database else inode_of(self.path))
        return self._close_if_replaced() or has_ended

    def _fail(self, error: Exception) -> None:
        failed_at = time.monotonic()
        self._failing_since = self._failing_since or failed_at
        is_busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
        if not is_busy or failed_at - self._failing_since > _QUIET_SECONDS:
            self._failed_at = failed_at
            cause = f"cannot write {self.path}: {error}. Captures wait in memory until it clears."
            self._health.fail("store", cause + self._advice)
