"""What a command does before it reads the store."""

import contextlib
import signal
import sqlite3
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from relay.config.settings import Settings
from relay.indexer.reindex import derive_anew, sessions_to_derive
from relay.prices.pricing import Prices
from relay.query.reader import Reader
from relay.store import liveness, ownership, upgrades
from relay.store.blobs import DamagedError
from relay.store.database import Database, open_for_reading
from relay.store.location import (
    ReplacedError,
    inode_of,
    is_corruption,
    is_writable,
    refuse_during_repair,
    refuse_unusable,
    store_path,
)
from relay.util.errors import RelayError
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal

if TYPE_CHECKING:
    from relay.recorder.export_runner import Outlet

_SILENT_CAPTURES = 50
_SILENT_SESSIONS = 20  # so few are brought up to date before anyone wonders


def open_reader(settings: Settings, *, needs_totals: bool) -> Reader:
    """Finish what dead runs left, index what is behind if `needs_totals`, and return a reader. It writes nothing."""
    database = open_store(to_write=False)
    if not (database.is_read_only or database.is_temporary):
        recover_dead_runs(database, settings)
    _say_what_others_have_in_hand(database.path)
    if needs_totals and not database.is_read_only:
        _derive_if_there_is_room(database)
    upgrade_old_sessions(database)
    database.forbid_writes()
    return Reader(database, Prices(settings.prices), REGISTRY)


def open_store(*, to_write: bool = True) -> Database:
    """Open the store. One that is only to be read may be read-only; a warning then says whether it is behind."""
    path = store_path()
    refuse_unusable(path)
    if is_writable(path):
        refuse_during_repair(path)
    elif to_write:
        raise RelayError(f"{path} is read-only here. Run this command outside the sandbox, or as the store's owner.")
    database = open_for_reading(path)
    if (database.is_read_only or database.is_temporary) and (undone := " and ".join(_work_undone(database))):
        terminal.warn(
            f"this report may be behind: the store is read-only here, so {undone}. "
            "To catch up, run relay recover where the store can be written."
        )
    return database


def repair_after(error: sqlite3.Error) -> None:
    """Repair the store if the error shows damage, and say what came of it. Any other error is raised again."""
    from relay.store.repair import repair

    path = store_path()
    if isinstance(error, ReplacedError):
        return
    if not (is_corruption(error) or isinstance(error, DamagedError)):
        raise error
    if not is_writable(path):
        raise RelayError(f"{path} is damaged, and read-only here. Where it can be written, run: relay recover")
    terminal.warn(f"repairing the store, which is damaged: {error}.")
    if outcome := repair(path, inode_of(path), lambda: terminal.say("waiting for another relay's repair to finish.")):
        terminal.warn(outcome)


def _work_undone(database: Database) -> Iterator[str]:
    if runs := ownership.dead_runs(database):
        yield f"{terminal.plural(len(runs), 'unfinished run')} could not be recovered"
    if database.is_read_only and (sessions := sessions_to_derive(database, REGISTRY)):
        yield f"{terminal.plural(len(sessions), 'session')} could not be indexed"


def recover_dead_runs(database: Database, settings: Settings) -> None:
    """Recover dead runs for a moment only, since the user is waiting for something else."""
    if ownership.dead_runs(database):
        from relay.recorder.export_runner import EXIT_SECONDS

        if not recover(database, settings, EXIT_SECONDS).is_unfinished and ownership.dead_runs(database):
            terminal.warn("recovery is unfinished: the store could not take what a run left, so totals may be too low.")
        database.check_current()  # recovery may have met damage, and repaired the store


def recover(database: Database, settings: Settings, patience: float) -> "Outlet":
    from relay.recorder.export_runner import recovery_outlet
    from relay.wrapper.render import summary

    outlet = recovery_outlet(database.path, settings, REGISTRY)
    outlet.deadline = time.monotonic() + patience

    def stop_early(*_: object) -> None:
        outlet.deadline, outlet.needs_whole_store = 0, False

    progress = terminal.Progress(after=3)
    before = signal.signal(signal.SIGINT, stop_early)  # in good order, so that nothing is sent twice
    terminal.LOG.held = deque(maxlen=0)  # the summary has every warning
    try:
        outlet.finish(lambda left: progress.say(f"recovering: {terminal.plural(left, 'session')} to go."))
    finally:
        terminal.LOG.held = None
        signal.signal(signal.SIGINT, before)
    summary.report(outlet)
    if not outlet.deadline:
        raise KeyboardInterrupt
    return outlet


def _say_what_others_have_in_hand(store: Path) -> None:
    if sessions := liveness.sessions_being_recovered(store):
        terminal.warn(f"recovery is unfinished: another relay has {terminal.plural(sessions, 'session')} to go.")
    if (captures := liveness.captures_being_counted(store)) > _SILENT_CAPTURES:
        terminal.warn(f"a running relay has yet to count {captures:,} captures, so totals are behind.")


def _derive_if_there_is_room(database: Database) -> None:
    try:
        derive(database, sessions_to_derive(database, REGISTRY))
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
            raise
        terminal.warn("the store's disk is full, so totals and search may be out of date. Free space with: relay prune")


def upgrade_old_sessions(database: Database) -> None:
    """Indexing upgrades a session of format 1, which must not be exported or compared before that."""
    if outdated := upgrades.outdated_sessions(database):
        in_use = ownership.in_use(database)
        derive(database, [session for session in outdated if session not in in_use])


def derive(database: Database, sessions: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        shown: Iterable[str] = sessions
        if len(sessions) > _SILENT_SESSIONS:
            label = f"relay: bringing the totals of {len(sessions):,} sessions up to date"
            shown = stack.enter_context(click.progressbar(sessions, label=label, file=sys.stderr))
        faults = list(derive_anew(database, REGISTRY, shown))
    for fault in faults:
        terminal.warn(fault)
