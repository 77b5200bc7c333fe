"""The recorder's way to the store. Writes wait here while the store is full, locked or broken."""

import math
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, TypeVarTuple

from relay.model.captures import Attribution, Capture, GapCapture
from relay.store import captures, cursors, sessions
from relay.store.database import Database
from relay.store.location import ReplacedError, advice_for, inode_of, is_corruption
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.health import Health
from relay.util.jsonio import Json

T = TypeVar("T")
P = ParamSpec("P")
Ts = TypeVarTuple("Ts")
_FAULTS = (sqlite3.Error, OSError, RelayError)
_REFUSALS = (ValueError, OverflowError, RecursionError, sqlite3.DataError, sqlite3.IntegrityError)  # for good
_NO_ROOM = "the store was out of reach for too long"
_CHANGE_WEIGHT = 200
_QUIET_SECONDS = 2.0  # other relay processes take the lock all the time
_RETRY_SECONDS = 0.2
_REPAIR_WAIT_SECONDS = 2.0  # enough for a small store, so that its run goes on as if nothing had happened
_REPAIR_PAUSE_SECONDS = 30.0
_CHECKPOINT_PAGES = 8000  # an index's page changes many times in so many, and is copied once


class Writer:
    """Owns a run's connection, and the writes that wait for the next transaction. Any thread may use it."""

    def __init__(self, path: Path, health: Health, max_bytes: int) -> None:
        self.path = path
        self._health = health
        self._max_bytes = max_bytes
        self._lock = threading.RLock()
        self._database: Database | None = None
        self._pending: list[tuple[Callable[..., object], tuple[Any, ...]]] = []  # functions and their arguments
        self._pending_bytes = 0
        self._unstored = Counter[str]()  # the captures that it had to give up, by session
        self._stores_replaced = 0
        self._awaits_repair = False
        self._next_repair = 0.0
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
            batches = [arguments[0] for function, arguments in self._pending if function is captures.append]
            return [capture for batch in batches for capture in batch] + self._gaps()

    def unwritten_cursors(self) -> list[Json]:
        with self._lock:
            return [arguments[0] for function, arguments in self._pending if function is cursors.save]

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
                self._pending.append((captures.append, (taken, run)))

    def write(self, change: Callable[[Database, *Ts], object], *args: *Ts) -> None:
        """Queue any other change for the next transaction."""
        with self._lock:
            if self.is_full:
                self._health.count("bookkeeping not stored", _NO_ROOM)
            else:
                self._pending.append((change, args))
                self._pending_bytes += _CHANGE_WEIGHT

    def read(self, query: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Run the query. Return None if the store cannot be read just now."""
        return self._guarded(lambda: query(self._database or self._open(), *args, **kwargs))

    def attempt(self, change: Callable[[Database, *Ts], T], *args: *Ts) -> T | None:
        """Make the change at once, in its own transaction. Return None if the store cannot be written just now."""

        def commit() -> T:
            database = self._open()
            with database.transaction():
                result = change(database, *args)
            self._failing_since = None
            self._health.recover("store")
            return result

        return self._guarded(commit)

    def _guarded(self, work: Callable[[], T]) -> T | None:
        with self._lock:
            try:
                return work()
            except _FAULTS as error:
                if self._has_repaired(error):
                    return self._guarded(work)
                self._fail(error)
                return None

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
            for function, arguments in self._pending:
                if function is captures.append:
                    stored += self._append(database, *arguments)
                else:
                    self._change(database, function, *arguments)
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

    def _change(self, database: Database, function: Callable[..., object], *arguments: object) -> None:
        try:
            with database.savepoint():
                function(database, *arguments)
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

    def _has_repaired(self, error: Exception) -> bool:
        """If the error shows damage, have the store repaired. Return whether it is worth trying again at once."""
        if isinstance(error, ReplacedError):
            return self._close_if_replaced()
        if not is_corruption(error):
            return False
        self._awaits_repair = True
        if time.monotonic() < self._next_repair:
            return self._close_if_replaced()
        self._next_repair = math.inf
        inode = self._database.inode if self._database else inode_of(self.path)
        thread = threading.Thread(target=self._repair, args=(inode,), name="repair", daemon=True)
        thread.start()
        thread.join(_REPAIR_WAIT_SECONDS)  # captures wait in memory for a longer one
        return self._close_if_replaced() or not thread.is_alive()

    def _repair(self, inode: int | None) -> None:
        from relay.store.repair import repair

        try:
            message = repair(self.path, inode) or "another relay has repaired it"
        except (OSError, RelayError) as error:
            message = str(error)
        finally:
            self._next_repair = time.monotonic() + _REPAIR_PAUSE_SECONDS
        self._health.count("corrupt store", message)

    def _fail(self, error: Exception) -> None:
        failed_at = time.monotonic()
        self._failing_since = self._failing_since or failed_at
        is_busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
        if not is_busy or failed_at - self._failing_since > _QUIET_SECONDS:
            self._failed_at = failed_at
            cause = f"cannot write {self.path}: {error}. Captures wait in memory until it clears."
            self._health.fail("store", cause + self._advice)
