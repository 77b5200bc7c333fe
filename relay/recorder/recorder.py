"""Runs ingest and delivery beside the gateway, which only ever adds to the queue.

Each has a thread, so that neither a slow export nor a long rebuild keeps a capture from the disk.
"""

import contextlib
import logging
import math
import sqlite3
import threading
import time
from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from relay.config.settings import Settings
from relay.indexer.stale import stale_sessions
from relay.model.captures import RunInfo
from relay.model.raw import RawClose
from relay.recorder.capturer import capturer_for
from relay.recorder.export_runner import EXIT_SECONDS, ExportRunner
from relay.recorder.ingest import FEW_CAPTURES, Ingest
from relay.recorder.ingest_queue import IngestQueue
from relay.recorder.log_follower import Following, LogFollower
from relay.spec.registry import Registry
from relay.store import schema
from relay.store.database import Database
from relay.util.clock import Clock, now
from relay.util.errors import RelayError
from relay.util.jsonio import Json
from relay.util.structs import replace, to_json

log = logging.getLogger("relay")
_GATHER_SECONDS = 0.04  # one transaction for a burst, and no work while its first call is being forwarded
# In steady traffic each stage works in rounds. Much of a round's cost is the same however little it holds.
_INGEST_ROUND_SECONDS = 0.1  # also how much a kill can lose
_DELIVERY_ROUND_SECONDS = 0.5
_GIVE_WAY_SECONDS = 0.1
_TOO_MANY_TO_STORE = 1000  # at exit
_HURRY_SECONDS = 0.5


class Launched(NamedTuple):
    """What a run knows before anything comes through it."""

    info: RunInfo = RunInfo()
    agent: str = ""  # that it wraps, if any
    credentials: Sequence[str] = ()
    following: Following | None = None


class Recorder:
    """Owns the two threads. `clock` is the one that the producers stamp their captures with."""

    def __init__(
        self,
        store: Path,
        settings: Settings,
        registry: Registry,
        queue: IngestQueue,
        launched: Launched,
        clock: Clock = now,
    ) -> None:
        self.queue = queue
        self.health = queue.health
        self.runner = runner = ExportRunner(store, settings, registry, self.health)
        self.tally = runner.delivery.tally
        self._clock = clock
        self._about = {"port": launched.info.port, "format": schema.VERSION}
        self._delivery = runner.delivery
        info = replace(launched.info, run=runner.run.name)
        capturer = capturer_for(store, settings, registry, self.health, info)
        capturer.redactor.learn(launched.credentials)
        follower = LogFollower(launched.agent, launched.following, self.health) if launched.following else None
        runner.run.note(agent=launched.agent, replay=capturer.run.replay)  # for whoever attributes its captures
        pass_on = self._delivery.queue.add
        self._ingest = Ingest(queue, capturer, registry, runner.writer, runner.run, pass_on, follower)
        self._reindexing = _reindexing(store, registry)
        self._has_closed_all = False
        self._stopping = threading.Event()
        self._ingest_rests = threading.Event()
        self._ingest_rests.set()
        self._ingesting = threading.Thread(target=self._ingest_until_stopped, name="ingest", daemon=True)
        self._delivering = threading.Thread(target=self._deliver_until_stopped, name="delivery", daemon=True)

    def start(self) -> None:
        self.claim_run()
        self.queue.progress = self._progress
        self._ingesting.start()
        self._delivering.start()

    def stop(self, patience: float = EXIT_SECONDS, tell: Callable[[int], None] = lambda _: None) -> None:
        """Store every capture, then close and export for as long as `patience` allows. Rebuilds are finished.

        Call once nothing more will be submitted. `tell` hears how many captures remain to be stored.
        """
        self.runner.deadline = min(self.runner.deadline, time.monotonic() + patience)
        self._stopping.set()
        self.queue.arrived.set()
        self._delivery.queue.arrived.set()
        while self._delivering.is_alive():
            self._delivering.join(0.1)
            tell(self.queue.captures)

    def hurry(self) -> None:
        """Cut `stop` short, since the user will not wait. A signal's handler may call this."""
        runner = self.runner
        runner.users_deadline = min(runner.users_deadline, time.monotonic() + _HURRY_SECONDS)
        runner.deadline = min(runner.deadline, runner.users_deadline)

    def _progress(self) -> Json:
        recorded = to_json(self.tally.totals) | {"turns": self.tally.turns, "tool_calls": self.tally.tool_calls}
        ignored, in_memory = self._ingest.attributor.ignored_hooks, len(self._delivery.sessions)
        return {"recorded": recorded, "ignored_hooks": ignored, "sessions_in_memory": in_memory}

    def claim_run(self) -> None:
        if not self.runner.run.is_claimed:
            destinations = [each.destination.storable() for each in self.runner.exporters]
            self.runner.run.claim(self._about | {"destinations": destinations})

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:
            log.debug("the recorder stumbled", exc_info=True)
            self.health.count("recorder faults", repr(error))

    def _ingest_until_stopped(self) -> None:
        next_round = 0.0
        while not self._stopping.is_set():
            is_waiting = self.runner.writer.is_behind or self._ingest.is_holding
            self.queue.arrived.wait(0.25 if is_waiting else 1)  # even when idle, to notice a deleted store
            self._stopping.wait(max(_GATHER_SECONDS, next_round - time.monotonic()))
            next_round = time.monotonic() + _INGEST_ROUND_SECONDS
            self.queue.arrived.clear()
            self._ingest_rests.clear()
            self._guarded(self._drain_queue)
            self._ingest_rests.set()
        self._guarded(self._empty_queue)
        self._guarded(lambda: self._ingest.release_held(self._clock()))

    def _drain_queue(self) -> None:
        self.claim_run()
        self._ingest.drain(self._clock, self._stopping.is_set)

    def _empty_queue(self) -> None:
        self.claim_run()
        lacks_time = len(self.queue) > _TOO_MANY_TO_STORE and self.runner.deadline < math.inf
        empty = self._ingest.spool_queue if lacks_time else self._ingest.drain
        empty(self._clock, lambda: self.runner.is_cut_short)

    def _deliver_until_stopped(self) -> None:
        while not self._stopping.is_set():
            if len(self.queue) > FEW_CAPTURES:  # only what is stored is safe, so ingest gets the interpreter
                self._stopping.wait(_GATHER_SECONDS)
                continue
            is_busy = bool(self._delivery.queue)
            self._guarded(self._deliver_a_slice)
            self._guarded(self.runner.recover_a_little)
            self._guarded(self.runner.save_problems)
            if not (self.runner.recovery.has_work or self._delivery.queue or self._delivery.is_reading):
                self._stopping.wait(_DELIVERY_ROUND_SECONDS if is_busy else 0)
                if not self._delivery.queue.arrived.wait(rest := 0.1 if self._delivery.has_work else 1):
                    self._guarded(partial(self._reindex_for, rest))
            self._delivery.queue.arrived.clear()
        self._reindexing.close()
        self._ingesting.join()
        if dropped := self.queue.captures:
            self.health.count("captures dropped", "relay was told to stop before it had stored them", dropped)
        elif self.runner.run.notes.get("unplaced"):
            self._guarded(self._drain_export_queue)
        else:
            self._guarded(self._close_sessions)
        self._guarded(self.runner.finish if self._has_closed_all else self.runner.hand_over)

    def _reindex_for(self, seconds: float) -> None:
        """Bring earlier sessions' rows up to date, until this run has work of its own."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(sqlite3.Error, OSError, RelayError):  # The next report does the rest, or says why not.
            for _ in self._reindexing:
                self._give_way()
                if self._delivery.queue.arrived.is_set() or time.monotonic() > deadline:
                    return

    def _deliver_a_slice(self) -> None:
        self._delivery.take_a_slice(self._give_way)
        for close in self._delivery.evict_idle():
            self.queue.submit(close)
        undelivered = self._delivery.undelivered
        self.runner.run.note(uncounted=undelivered if undelivered > FEW_CAPTURES else 0)

    def _give_way(self) -> None:
        """Two busy threads would hand the interpreter to and fro at every query, which slows both."""
        self._ingest_rests.wait(_GIVE_WAY_SECONDS)

    def _drain_export_queue(self) -> None:
        """Deliver until exit gives up. Only the user makes it give up on a resumed session's rebuild."""
        while undelivered := self._delivery.undelivered:
            left = undelivered if self.runner.is_cut_short else len(self._delivery.queue)
            if self.runner.is_overdue and left > FEW_CAPTURES:
                return
            self._deliver_a_slice()

    def _close_sessions(self) -> None:
        """Ingest's thread has ended, so this one does its work too."""
        self._drain_export_queue()
        sessions = [] if self._delivery.undelivered else self._delivery.open_sessions()
        for start in range(0, len(sessions), FEW_CAPTURES):
            if self.runner.is_overdue and len(sessions) - start > FEW_CAPTURES:
                return
            for session in sessions[start : start + FEW_CAPTURES]:
                self.queue.submit(RawClose(self._clock(), session, "shutdown"))
            self._ingest.drain(self._clock)
            self._drain_export_queue()
        self._has_closed_all = not self._delivery.undelivered


def _reindexing(store: Path, registry: Registry) -> Generator[object, None, None]:
    """Yield after each step of indexing the stale sessions. A report in an agent's sandbox cannot do that itself."""
    with contextlib.closing(Database(store, patience=2)) as database:
        for stale in stale_sessions(database):
            from relay.indexer.reindex import reindex_in_steps

            yield from reindex_in_steps(database, registry, stale.session)
