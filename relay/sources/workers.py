"""Imports whole sessions in several processes. Each reads, masks and tracks by itself, and they take turns to write."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from relay.config.settings import Limits, Privacy, Settings
from relay.sources.discovery import FoundLog
from relay.sources.logs import LogImporter
from relay.sources.outcome import ImportOutcome
from relay.spec.logs import Skipped
from relay.spec.registry import Registry
from relay.store.database import Database
from relay.util.clock import now
from relay.util.errors import RelayError

_PATIENCE_SECONDS = 600  # Another worker may be mending a long session, in one transaction.
_importer: LogImporter  # a worker's own


def take_in_workers(
    workers: int,
    store: Path,
    registry: Registry,
    settings: Settings,
    groups: list[list[FoundLog]],
    spared: set[str],
    outcome: ImportOutcome,
    skipped: Skipped,
) -> Generator[int, None, None]:
    """Import the groups in their order, and yield how many logs each had."""
    context = multiprocessing.get_context("spawn")  # SQLite's locks do not survive a fork.
    arguments = store, registry, settings.privacy, settings.limits
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, context, _start, arguments) as pool:
        try:
            tasks = {pool.submit(_take, [_apart(each) for each in group], spared): group for group in groups}
            for task in as_completed(tasks):
                its_outcome, its_skipped = task.result()
                outcome.add(its_outcome)
                skipped.add(its_skipped)
                yield len(tasks[task])
        except BrokenProcessPool:
            raise RelayError("a process of the import was killed, perhaps for lack of memory. Import again.") from None
        finally:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()  # It has nothing more to do, or the import may be stopped anywhere.


def _apart(found: FoundLog) -> FoundLog:
    return found._replace(log=found.log.afresh(is_counted=False))


def _start(store: Path, registry: Registry, privacy: Privacy, limits: Limits) -> None:
    global _importer
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    settings = Settings(privacy=privacy, limits=limits)
    _importer = LogImporter(Database(store, _PATIENCE_SECONDS), registry, settings, now(), writes=True)


def _end_with_parent() -> None:
    """The parent holds the import's lock, so no worker may outlive it."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _take(group: list[FoundLog], spared: set[str]) -> tuple[ImportOutcome, Skipped]:
    outcome, skipped = ImportOutcome(), Skipped()
    for found in group:
        _importer.take(found, outcome, spared)
        skipped.add(found.log.skipped)
    return outcome, skipped
