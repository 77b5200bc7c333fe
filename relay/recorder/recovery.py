"""Finishes what earlier runs could not: sessions that a crash left open, and exports that never arrived."""

import time
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import TypeVar

from relay.model.destination import Destination
from relay.recorder.delivery import Delivery
from relay.spec.exporter import Exporter
from relay.spec.registry import Registry, exporter_for
from relay.store import cursors, ownership, runs
from relay.store.database import Database
from relay.store.runs import Run
from relay.store.writer import Writer
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.health import Health
from relay.util.jsonio import Json

T = TypeVar("T")
_SWEEP_SECONDS = 30
_TRIES = 10  # in one sweep, since other relay processes take the store's lock all the time
_SESSIONS_AT_ONCE = 200
_BYTES_AT_ONCE = 500_000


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
            if (yield from self._recover_run(Run(self._writer.path, name))):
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

    def _recover_run(self, run: Run) -> Generator[bool, None, bool]:
        """Store what a dead run left, and close its sessions. Return False if the store could not take that."""
        if not run.claim():  # another process is recovering it
            return True
        is_recovered = False
        try:
            for part in (self._store_spools, self._store_losses, self._close_sessions):
                if not (yield from part(run)):
                    return False
            is_recovered = True
            return True
        finally:
            run.release(finished=is_recovered)
            if is_recovered:
                self._writer.write(runs.forget, run)

    def _store_spools(self, run: Run) -> Generator[bool, None, bool]:
        left = run.notes.get("unplaced", 0)
        for spool in run.spools():
            while stored := (yield from self._persist(partial(self._store_spooled, run, spool))):
                left = max(0, left - stored)
                self.remaining = left + self._sessions_of(run)
                yield True
            if stored is None:
                return False
        return bool((yield from self._persist(partial(runs.store_cursors, run=run))))

    def _store_spooled(self, run: Run, spool: Path, database: Database) -> int:
        """Store the spool's next groups, and return how many. All that this needs is in the store, so it may stop."""
        from relay.recorder.ingest import store_spooled

        groups = runs.take_spooled(database, spool, _BYTES_AT_ONCE)
        store_spooled(database, self._registry, run, self._health, [each for group in groups for each in group])
        return len(groups)

    def _store_losses(self, run: Run) -> Generator[bool, None, bool]:
        lost = yield from self._persist(partial(runs.store_losses, run=run, at=now()))
        if lost:
            self._health.count("captures lost", "an earlier run ended before it could store them", lost)
        return lost is not None

    def _close_sessions(self, run: Run) -> Generator[bool, None, bool]:
        self.remaining = self._sessions_of(run)
        while closed := (yield from self._persist(partial(runs.close_sessions, run=run, limit=_SESSIONS_AT_ONCE))):
            self.interrupted += sum(closed)
            yield True
        return closed is not None

    def _sessions_of(self, run: Run) -> int:
        return len(self._writer.read(ownership.owned_by, run.name) or ())

    def _persist(self, change: Callable[[Database], T]) -> Generator[bool, None, T | None]:
        for _ in range(_TRIES):
            if (result := self._writer.attempt(change)) is not None:
                return result
            yield True
        return None

    def _exporter_for(self, stored: Json) -> Exporter | None:
        """Return a stored destination's exporter. One that needs credentials waits for a run that has them."""
        destination = Destination(stored["kind"], stored["where"], stored["options"]).inherited()
        if destination.key not in self.exporters and not stored["has_secrets"]:
            try:
                self.exporters[destination.key] = exporter_for(destination, self._registry, self._health)
            except RelayError as error:
                self._health.fail(destination.key, str(error))
        return self.exporters.get(destination.key)
