"""The recorder's way to the store. Writes wait here while the store is full, locked or broken."""

import contextlib
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from relay.model.captures import Attribution, Capture, GapCapture
from relay.store import captures, sessions
from relay.store.database import Database
from relay.store.location import advice_for, is_corruption, set_aside
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.health import Health

T = TypeVar("T")
P = ParamSpec("P")
_FAULTS = (sqlite3.Error, OSError, RelayError)
_QUIET_SECONDS = 2.0  # other relay processes take the lock all the time
_RETRY_SECONDS = 0.2
_CHECKPOINT_PAGES = 8000  # an index's page changes many times in so many, and is copied once


class _Write(NamedTuple):
    apply: Callable[[Database], Any]
    weight: int = 200
    capture: Capture | None = None  # if it stores one, `apply` gives its position

    @property
    def loss(self) -> str:
        return "captures not stored" if self.capture else "bookkeeping not stored"


class Writer:
    """Owns a run's connection, and the writes that wait for the next transaction. Any thread may use it."""

    def __init__(self, path: Path, health: Health, max_bytes: int) -> None:
        self.path = path
        self._health = health
        self._max_bytes = max_bytes
        self._lock = threading.RLock()
        self._database: Database | None = None
        self._pending: list[_Write] = []
        self._pending_bytes = 0
        self._unstored = Counter[str]()  # the captures that it had to give up, by session
        self._stores_replaced = 0
        self._failing_since: float | None = None
        self._failed_at = 0.0

    @property
    def is_behind(self) -> bool:
        return bool(self._pending or self._unstored)

    @property
    def is_full(self) -> bool:
        return self._pending_bytes > self._max_bytes

    def stores_replaced(self) -> int:
        """How often the store has been deleted, replaced or set aside under this run."""
        with self._lock:
            self._close_if_replaced()
            return self._stores_replaced

    def unwritten_captures(self) -> list[Capture]:
        with self._lock:
            return [write.capture for write in self._pending if write.capture] + self._gaps()

    def _gaps(self) -> list[Capture]:
        cause = "the store could not take them"
        return [
            GapCapture(at=now(), attribution=Attribution(session), number=number, what="capture", cause=cause)
            for session, number in self._unstored.items()
        ]

    def _give_up(self, write: _Write, cause: str) -> None:
        self._health.count(write.loss, cause)
        if write.capture and write.capture.stands_for:
            self._unstored[write.capture.attribution.session] += write.capture.stands_for

    def append(self, capture: Capture, run: str) -> None:
        """The capture gets its position once it is stored."""
        self._add(_Write(lambda database: captures.append(database, capture, run), capture.weight, capture))

    def write(self, change: Callable[Concatenate[Database, P], object], *args: P.args, **kwargs: P.kwargs) -> None:
        self._add(_Write(lambda database: change(database, *args, **kwargs)))

    def _add(self, write: _Write) -> None:
        with self._lock:
            if not self.is_full:
                self._pending.append(write)
                self._pending_bytes += write.weight
            else:
                self._give_up(write, "the store was out of reach for too long")

    def read(self, query: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """None if the store cannot be read just now."""
        with self._lock:
            try:
                return query(self._database or self._open(), *args, **kwargs)
            except _FAULTS as error:
                self._fail(error)
                return None

    def attempt(self, change: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Now and whole, or else not at all: None if the store cannot be written just now."""
        with self._lock:
            try:
                database = self._open()
                with database.transaction():
                    result = change(database, *args, **kwargs)
            except _FAULTS as error:
                self._fail(error)
                return None
            self._failing_since = None
            self._health.recover("store")
            return result

    def stored_before(self, capture: Capture) -> int:
        """How many of its session's captures the store holds ahead of this one, which may itself still be waiting."""
        if capture.position is not None:
            return capture.position
        with self._lock:
            stored = self.read(sessions.captures_in, capture.attribution.session) or 0
            return stored if capture.position is None else capture.position

    def flush(self) -> bool:
        """Whether everything is now stored."""
        with self._lock:
            if not self.is_behind:
                return True
            if time.monotonic() - self._failed_at < _RETRY_SECONDS:
                return False
            results = self.attempt(self._apply_all)
            if results is None:
                return False
            for write, position in zip(self._pending, results, strict=True):
                if write.capture and write.capture.position is None:
                    write.capture.position = position
            self._pending, self._pending_bytes = [], 0
            self._unstored.clear()
            return True

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
                self._database = None

    def _apply_all(self, database: Database) -> list[Any]:
        given_up_before = self._unstored.copy()
        try:
            results = [self._apply(write, database) for write in self._pending]
            for gap in self._gaps():
                captures.append(database, gap, None)
        except _FAULTS:
            self._unstored = given_up_before  # the others will be tried again
            raise
        return results

    def _apply(self, write: _Write, database: Database) -> Any:
        try:
            with database.savepoint():
                return write.apply(database)
        except (ValueError, OverflowError, RecursionError, sqlite3.DataError, sqlite3.IntegrityError) as error:
            self._give_up(write, repr(error))  # it would fail for ever, and hold up the rest
            return None

    def _open(self) -> Database:
        self._close_if_replaced()
        if self._database is None:
            self._database = Database(self.path, patience=0.1)
            self._database.execute("PRAGMA temp_store = MEMORY")  # else each savepoint's pages go to a file as well
            self._database.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES}")
        return self._database

    def _close_if_replaced(self) -> None:
        if self._database and self._inode() != self._database.inode:
            self.close()
            self._stores_replaced += 1
            self._health.count(
                "store replaced", f"{self.path} was deleted or replaced in mid-run; recording goes on there"
            )

    def _inode(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except OSError:
            return None

    @cached_property
    def _advice(self) -> str:
        return advice_for(self.path)

    def _fail(self, error: Exception) -> None:
        if is_corruption(error):
            with contextlib.suppress(OSError):
                if aside := set_aside(self.path, self._database.inode if self._database else None):
                    self._health.count("corrupt store", f"{error}; it was set aside as {aside}, and a new one started")
                self.close()
                self._stores_replaced += 1
                return
        failed_at = time.monotonic()
        self._failing_since = self._failing_since or failed_at
        is_busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
        if not is_busy or failed_at - self._failing_since > _QUIET_SECONDS:
            self._failed_at = failed_at
            cause = f"cannot write {self.path}: {error}. Captures wait in memory until it clears."
            self._health.fail("store", cause + self._advice)
