"""Finishes what earlier runs could not: sessions that a crash left open, and exports that never arrived."""

import contextlib
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from relay.model.destination import Destination
from relay.recorder.delivery import Delivery
from relay.spec.exporter import Exporter
from relay.spec.registry import Registry
from relay.store import cursors, ownership, runs
from relay.store.database import Database
from relay.store.runs import Run
from relay.store.writer import Writer
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.health import Health
from relay.util.jsonio import Json

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
_SWEEP_SECONDS = 30
_TRIES = 10  # in one sweep, since other relay processes take the store's lock all the time
_SESSIONS_AT_ONCE = 200
_BYTES_AT_ONCE = 500_000


class _StoreUnavailableError(Exception):
    """The store could not take a change in this sweep."""


class Recovery:
    """Owns the exporters of other runs' destinations. It works a step at a time, so that live traffic never waits."""

    def __init__(self, writer: Writer, delivery: Delivery, registry: Registry, health: Health) -> None:
        self.exporters = {exporter.destination.key: exporter for exporter in delivery.exporters}
        self.interrupted = 0
        self.is_storing = True  # so the store itself may still lack something
        self.remaining = 0  # sessions, roughly: a spooled call counts as one
        self._writer = writer
        self._delivery = delivery
        self._registry = registry
        self._health = health
        self._dead_runs: list[str] | None = None  # the runs that were dead at our start
        self._steps: Generator[bool, None, None] | None = self._sweep()
        self._sweep_at = 0.0

    @property
    def has_work(self) -> bool:
        return self._steps is not None

    def step(self) -> None:
        if self._steps is None and time.monotonic() >= self._sweep_at:
            self._steps = self._sweep()
        if self._steps and not next(self._steps, False):
            self._steps, self._sweep_at = None, time.monotonic() + _SWEEP_SECONDS

    def abandon(self) -> None:
        if self._steps:
            self._steps.close()

    def _sweep(self) -> Generator[bool, None, None]:
        if self._dead_runs is None:
            self._dead_runs = self._writer.read(ownership.dead_runs)
        for name in list(self._dead_runs or ()):
            with contextlib.suppress(_StoreUnavailableError):  # the next sweep tries again
                yield from self._recover_run(Run(self._writer.path, name))
                self._dead_runs = [each for each in self._dead_runs or () if each != name]
        self.is_storing = False
        pending = self._writer.read(cursors.pending_destinations) or {}
        for done, (session, stored) in enumerate(pending.items()):
            self.remaining = len(pending) - done
            exporters = [each for each in map(self._exporter_for, stored) if each and not each.is_down]
            if exporters:
                self._delivery.adopt(session, exporters)
                yield True
        self.remaining = 0

    def _recover_run(self, run: Run) -> Generator[bool, None, None]:
        """Store what a dead run left, and close its sessions."""
        if not run.claim():  # another process is recovering it
            return
        try:
            left = run.notes.get("unplaced", 0)
            for spool in filter(Path.exists, map(run.path, runs.SPOOLS)):
                while stored := (yield from self._persist(self._store_spooled, run, spool)):
                    left = max(0, left - stored)
                    self.remaining = left + self._sessions_of(run)
                    yield True
            if lost := (yield from self._persist(runs.store_cursors_and_losses, run, now())):
                self._health.count("captures lost", "an earlier run ended before it could store them", lost)
            self.remaining = self._sessions_of(run)
            while closed := (yield from self._persist(runs.close_sessions, run, _SESSIONS_AT_ONCE)):
                self.interrupted += sum(closed)
                yield True
            run.release(finished=True)
            self._writer.write(runs.forget, run)
        finally:
            run.release(finished=False)

    def _store_spooled(self, database: Database, run: Run, spool: Path) -> int:
        """Store the spool's next groups, and return how many. All that this needs is in the store, so it may stop."""
        from relay.recorder.ingest import store_spooled

        groups = runs.take_spooled(database, spool, _BYTES_AT_ONCE)
        store_spooled(database, self._registry, run, self._health, [each for group in groups for each in group])
        return len(groups)

    def _sessions_of(self, run: Run) -> int:
        return len(self._writer.read(ownership.owned_by, run.name) or ())

    def _persist(self, change: Callable[[Database, *Ts], T], *arguments: *Ts) -> Generator[bool, None, T]:
        for _ in range(_TRIES):
            if (result := self._writer.attempt(change, *arguments)) is not None:
                return result
            yield True
        raise _StoreUnavailableError

    def _exporter_for(self, stored: Json) -> Exporter | None:
        """Return a stored destination's exporter. One that needs credentials waits for a run that has them."""
        destination = Destination(stored["kind"], stored["where"], stored["options"]).inherited()
        if destination.key not in self.exporters and not stored["has_secrets"]:
            try:
                spec = self._registry.format_of(destination.kind)
                self.exporters[destination.key] = spec.exporter(destination, self._health)
            except RelayError as error:
                self._health.fail(destination.key, str(error))
        return self.exporters.get(destination.key)
