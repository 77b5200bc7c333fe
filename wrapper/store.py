"""Opens the store for a command, and first repairs, recovers and indexes what needs it."""

import contextlib
import signal
import sqlite3
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from relay.config.settings import Settings
from relay.indexer.stale import stale_sessions
from relay.prices.pricing import Prices
from relay.query.reader import Reader, resolve
from relay.store import facts, liveness, location, ownership, sessions, upgrades
from relay.store.database import Database, open_for_reading
from relay.store.sessions import Filter
from relay.util.errors import RelayError
from relay.wrapper import following
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal

if TYPE_CHECKING:
    from relay.recorder.export_runner import ExportRunner

_SILENT_CAPTURES = 50
_SILENT_SESSIONS = 20  # so few are brought up to date before anyone wonders
_LONGEST_WAIT_SECONDS = 2


def open_reader(
    settings: Settings, *, needs_totals: bool = False, needs_search: bool = False, named: Sequence[str] = ()
) -> Reader:
    """Recover what dead runs left, take in the followed logs, and return a reader that writes nothing.

    With `needs_totals`, every session's rows are first brought up to date. Else only those of the `named` ones are.
    """
    database = open_store(to_write=False)
    if not (database.is_read_only or database.is_temporary):
        recover_dead_runs(database, settings)
    following.keep_up(database, settings)
    is_far_behind = _warn_of_unfinished_work(database.path)
    if needs_totals:
        catch_up(database, for_search=needs_search)
        if not is_far_behind:
            await_live_runs(database, ownership.in_use(database))
    for name in named:
        catch_up_with(database, name)
    upgrade_old_sessions(database)
    database.forbid_writes()
    return reader_of(database, settings)


def reader_of(database: Database, settings: Settings) -> Reader:
    return Reader(database, Prices(settings.prices, of_folder=settings.prices_for), REGISTRY)


def open_store(*, to_write: bool = True) -> Database:
    """Open the store. One that is only to be read may be read-only; a warning then says whether it is behind."""
    path = location.store_path()
    location.refuse_unusable(path)
    if location.is_writable(path):
        location.refuse_during_repair(path)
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

    path = location.store_path()
    if isinstance(error, location.ReplacedError):
        return
    if not location.is_corruption(error):
        raise error
    if not location.is_writable(path):
        raise RelayError(f"{path} is damaged, and read-only here. Where it can be written, run: relay recover")
    terminal.warn(f"repairing the store, which is damaged: {error}.")
    inode = location.inode_of(path)
    if outcome := repair(path, inode, lambda: terminal.say("waiting for another relay's repair to finish.")):
        terminal.warn(outcome)


def reopen_after(error: sqlite3.Error) -> Database:
    """Return the repaired and indexed store, for a command that goes on reading after it has met damage."""
    repair_after(error)
    database = open_store(to_write=False)
    catch_up(database)
    database.forbid_writes()
    return database


def _work_undone(database: Database) -> Iterator[str]:
    if runs := ownership.dead_runs(database):
        yield f"{terminal.plural(len(runs), 'unfinished run')} could not be recovered"
    if database.is_read_only and (stale := stale_sessions(database)):
        yield f"{terminal.plural(len(stale), 'session')} could not be indexed"


def recover_dead_runs(database: Database, settings: Settings) -> None:
    """Recover dead runs for a moment only, since the user is waiting for something else."""
    if ownership.dead_runs(database):
        from relay.recorder.export_runner import EXIT_SECONDS

        if not recover(database, settings, EXIT_SECONDS).is_unfinished and ownership.dead_runs(database):
            terminal.warn("recovery is unfinished: the store could not take what a run left, so totals may be too low.")
        database.check_current()  # recovery may have met damage, and repaired the store


def recover(database: Database, settings: Settings, patience: float) -> "ExportRunner":
    """Store and export what earlier runs left, for at most `patience` seconds."""
    from relay.recorder.export_runner import recovery_runner
    from relay.wrapper.render import summary

    runner = recovery_runner(database.path, settings, REGISTRY)
    runner.deadline = time.monotonic() + patience

    def stop_early(*_: object) -> None:
        runner.deadline, runner.needs_whole_store = 0, False

    progress = terminal.Progress(after=3)
    before = signal.signal(signal.SIGINT, stop_early)  # in good order, so that nothing is sent twice
    terminal.LOG.held = deque(maxlen=0)  # the summary has every warning
    try:
        runner.finish(lambda left: progress.say(f"recovering: {terminal.plural(left, 'session')} to go."))
    finally:
        terminal.LOG.held = None
        signal.signal(signal.SIGINT, before)
    summary.report(runner)
    if not runner.deadline:
        raise KeyboardInterrupt
    return runner


def _warn_of_unfinished_work(store: Path) -> bool:
    """Warn of other processes' unfinished work. Return whether a running relay is too far behind to wait for."""
    if left := liveness.sessions_being_recovered(store):
        terminal.warn(f"recovery is unfinished: another relay has {terminal.plural(left, 'session')} to go.")
    if (captures := liveness.captures_being_counted(store)) > _SILENT_CAPTURES:
        terminal.warn(f"a running relay has yet to count {captures:,} captures, so totals are behind.")
    return captures > _SILENT_CAPTURES


def catch_up(database: Database, chosen: Filter | None = None, *, for_search: bool = True) -> int:
    """Bring the sessions' rows up to date, the newest first. Return how many needed it."""
    stale = [] if database.is_read_only else stale_sessions(database, chosen, for_search=for_search)
    if not stale:
        return 0
    from relay.indexer.reindex import reindex

    with contextlib.ExitStack() as stack:
        shown: Iterable[facts.Stale] = stale
        if len(stale) > _SILENT_SESSIONS:
            label = f"relay: bringing the totals of {len(stale):,} sessions up to date"
            shown = stack.enter_context(click.progressbar(stale, label=label, file=sys.stderr))
        try:
            faults = list(reindex(database, REGISTRY, shown))
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                raise
            faults = ["the store's disk is full, so totals and search may be out of date. Free space with: relay prune"]
    terminal.warn(*faults)
    return len(stale)


def catch_up_with(database: Database, name: str) -> None:
    """Bring one session's rows up to date. `name` is an id, a prefix of one, or "last"."""
    try:
        session = resolve(database, name)
    except RelayError:  # The reader says so in full.
        return
    catch_up(database, Filter(session=session), for_search=False)
    await_live_runs(database, {session} & ownership.in_use(database))


def await_live_runs(database: Database, recorded: Iterable[str]) -> None:
    """Wait until these sessions have the rows of what is stored by now. Their runs write them a moment later."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    for session, stored in [(each, sessions.captures_in(database, each)) for each in recorded]:
        while facts.versions_of(database, database.number_of(session)).indexed < stored:
            if time.monotonic() > deadline:
                terminal.warn(f"a running relay has yet to index the latest steps of {session}, so they are left out.")
                return
            time.sleep(0.05)


def upgrade_old_sessions(database: Database) -> None:
    """Upgrade the sessions of format 1 by indexing them. They must not be exported or compared before that."""
    if upgrades.outdated_sessions(database):
        catch_up(database, for_search=False)
