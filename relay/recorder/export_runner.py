"""Delivery and recovery for one run, from its start to its leaving the store."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from relay.config.settings import Settings
from relay.model.destination import Destination
from relay.recorder.delivery import Delivery
from relay.recorder.recovery import Recovery
from relay.spec.registry import Registry
from relay.store import cursors, problems
from relay.store.liveness import live_runs
from relay.store.problems import Problem
from relay.store.runs import Run, count_by_session
from relay.store.writer import Writer
from relay.util.clock import now
from relay.util.health import Health
from relay.util.jsonio import Json
from relay.util.structs import replace

EXIT_SECONDS = 2.3  # with what follows, about 3
_LAST_CHANCE_SECONDS = 0.3
_ALWAYS_FINISHED = 10  # so few sessions are not worth a later start's while
_ALWAYS_READ = 500  # and nor are so few captures


class ExportRunner:
    """Owns a run's lock, its way to the store, and its exporters. It starts no thread and takes no traffic."""

    def __init__(self, store: Path, settings: Settings, registry: Registry, health: Health) -> None:
        self.health = health
        self.run = Run(store)
        self.writer = Writer(store, health, settings.limits.max_queue_bytes)
        destinations = _destinations(store, settings)
        self.exporters = [registry.format_of(each.kind).exporter(each, health) for each in destinations]
        self.delivery = Delivery(self.run.name, self.writer, registry, settings, self.exporters, health)
        self.recovery = Recovery(self.writer, self.delivery, registry, health)
        self.undelivered: dict[str, int] = {}  # by destination, once it has finished
        self.deadline = math.inf  # for work that a later start can do as well
        self.users_deadline = math.inf  # for all work, once the user will not wait
        self.needs_whole_store = False  # so the deadline is for exports alone
        self.is_unfinished = False  # it has left work for that start
        self._saved_problems: dict[str, Json] = {}

    def save_problems(self) -> None:
        current = self.health.problems()
        for kind, each in current.items():
            if each != self._saved_problems.get(kind):
                self.writer.write(problems.save, self.run.name, now(), Problem(kind, each["count"], each["cause"]))
        self._saved_problems = current

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self.deadline

    @property
    def is_cut_short(self) -> bool:
        return time.monotonic() > self.users_deadline

    def finish(self, tell: Callable[[int], None] = lambda _: None) -> None:
        """Give recovery and every exporter a last chance. `tell` hears how many sessions remain."""
        exporters = self.recovery.exporters.values()
        for exporter in exporters:
            exporter.hurry()
        self.delivery.advance(final=True)
        while (is_recovering := self._goes_on_recovering()) or self._goes_on_reading():
            if is_recovering:
                self.recover_a_little()
            self.delivery.advance()
            self.delivery.evict_idle()
            tell(self.recovery.remaining)
        self._await_backends_and_store()
        self.is_unfinished = self.recovery.has_work or self.delivery.unread_adopted > 0
        self.delivery.release_all()
        self._leave(is_finished=not self.recovery.has_work)

    def _goes_on_recovering(self) -> bool:
        recovery = self.recovery
        is_needed = recovery.remaining <= _ALWAYS_FINISHED or (self.needs_whole_store and recovery.is_storing)
        return recovery.has_work and (is_needed or not self.is_overdue)

    def _goes_on_reading(self) -> bool:
        """Tell whether the rebuilds get more time. The destinations that wait for one stay pending if they do not.

        This run's own sessions have no deadline but the user's, since a script may read their files at once.
        """
        own, adopted = self.delivery.unread_own, self.delivery.unread_adopted
        is_needed = own + adopted <= _ALWAYS_READ or (own > 0 and not self.is_cut_short)
        return self.delivery.is_reading and (is_needed or not self.is_overdue)

    def hand_over(self) -> None:
        """Leave this run's open sessions to the next start, which finds them as it finds a dead run's."""
        self.delivery.save_cursors()
        self._await_backends_and_store()
        self.delivery.save_cursors()
        self.is_unfinished = True
        self._leave(is_finished=False)

    def recover_a_little(self) -> None:
        self.recovery.step()
        remaining = self.recovery.remaining
        self.run.note(recovering=remaining if remaining > _ALWAYS_FINISHED else 0)

    def _await_backends_and_store(self) -> None:
        began = time.monotonic()
        while self._is_waiting() and time.monotonic() < began + EXIT_SECONDS:
            if self.is_overdue and time.monotonic() > began + _LAST_CHANCE_SECONDS:
                return
            time.sleep(0.01)
            self.delivery.advance()

    def _is_waiting(self) -> bool:
        reachable = [each for each in self.recovery.exporters.values() if each.is_remote and not each.is_down]
        return self.delivery.awaits(reachable) or self.writer.is_behind

    def _leave(self, *, is_finished: bool) -> None:
        self.recovery.abandon()
        self.save_problems()
        is_stored = self._leave_store()
        self.run.note(has_ended=True)
        self.run.release(finished=is_finished and is_stored and not self.run.notes.get("queued"))
        for exporter in self.recovery.exporters.values():
            exporter.close()

    def _leave_store(self) -> bool:
        is_stored = self.writer.flush()
        self.run.note(unstored={})
        if unwritten := self.writer.unwritten_captures():
            try:
                self.run.spool(unwritten)
                self.health.count("captures spooled", "the next start of relay will store them", len(unwritten))
            except OSError as error:
                self.health.count("captures not stored", str(error), len(unwritten))
                self.run.note(unstored=count_by_session(unwritten))
        if not is_stored:
            self.run.keep_cursors(self.writer.unwritten_cursors())
        ours = {exporter.destination.key for exporter in self.exporters}
        pending = self.writer.read(cursors.pending) or {}
        self.undelivered = {key: number for key, number in pending.items() if key in ours}
        self.writer.close()
        return is_stored


def _destinations(store: Path, settings: Settings) -> list[Destination]:
    """Return this run's destinations. One that another run is filling is marked, so that it is not emptied."""
    in_use = {(each["kind"], each["where"]) for run in live_runs(store).values() for each in run["destinations"]}
    return [each.inherited() if (each.kind, each.where) in in_use else each for each in settings.destinations]


def recovery_runner(store: Path, settings: Settings, registry: Registry) -> ExportRunner:
    """Return a runner for a command that records nothing, and only calls `finish`."""
    # Our destinations only lend their credentials to those of dead runs.
    lent = tuple(each.inherited() for each in settings.destinations if each.secrets)
    runner = ExportRunner(store, replace(settings, destinations=lent), registry, Health())
    runner.needs_whole_store = True
    runner.run.claim()
    return runner
