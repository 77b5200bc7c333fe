"""Imports the followed logs as they grow, until its standard input closes. `follower` runs it as a process.

Events from the file system make it prompt. It also polls, since there are none for a folder that is yet to be made, on
some disks, or on macOS for a file that stays open.
"""

import contextlib
import logging
import os
import signal
import sqlite3
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import watchfiles

from relay.config.load import load
from relay.config.settings import Settings
from relay.store import location, log_homes, ownership
from relay.store.database import Database
from relay.store.log_homes import LogHome
from relay.wrapper import following, store
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal

_TICK_SECONDS = 0.2
_POLL_FACTOR = 200  # Polling takes at most half a percent of a core, however many logs there are.
_RETRY_SECONDS = 5


class Watcher:
    """Owns the times at which each home is next looked at."""

    def __init__(self, config: Path | None) -> None:
        self._config = config and config.expanduser().absolute()
        self._poll_at: dict[int, float] = {}
        self._tried: dict[int, tuple[object, float]] = {}  # the latest news, and when the same may be tried again
        self._said: set[str] = set()

    def run(self) -> None:
        while True:
            try:
                with contextlib.closing(store.open_store()) as database:
                    self._watch(database)
            except Exception as error:
                self._say(error)
                time.sleep(_RETRY_SECONDS)

    def _say(self, error: Exception) -> None:
        if (cause := following.cause_of(error)) not in self._said:
            self._said.add(cause)
            terminal.warn(f"the store may be behind: {cause}")

    def _watch(self, database: Database) -> None:
        """Return when there are other folders to watch, or when the store has been repaired."""
        trees = _trees(log_homes.followed(database))
        try:
            for paths in _events(trees):
                database.check_current()
                homes = log_homes.followed(database)
                for home in homes:
                    is_touched = any(path.startswith((str(home.path), os.path.realpath(home.path))) for path in paths)
                    if is_touched or time.monotonic() >= self._poll_at.get(home.number, 0):
                        self._look_at(database, home)
                if _trees(homes) != trees:
                    return
        except sqlite3.Error as error:
            store.repair_after(error)

    def _look_at(self, database: Database, home: LogHome) -> None:
        before = time.thread_time()
        news = following.news_in(database, [home])
        self._poll_at[home.number] = time.monotonic() + _POLL_FACTOR * (time.thread_time() - before) - _TICK_SECONDS
        if not news:
            return
        # What a live run holds, or what cannot be taken in, stays news.
        state = news[0].changed, ownership.in_use(database)
        tried, retry_at = self._tried.get(home.number, (None, 0))
        if state == tried and time.monotonic() < retry_at:
            return
        try:
            if (settings := self._present_settings()).follows_logs:
                store.recover_dead_runs(database, settings)
                if following.take_news(database, settings, news, following.ENDLESS):
                    store.catch_up(database)
        except Exception as error:  # The other homes must not wait for this one.
            if location.is_corruption(error):
                raise
            self._say(error)
        self._tried[home.number] = state, time.monotonic() + _RETRY_SECONDS

    def _present_settings(self) -> Settings:
        """Read the config anew. A page may be open for weeks, and must not store what the user has since had masked."""
        try:
            os.getcwd()
        except FileNotFoundError:  # such as a worktree that was removed
            os.chdir("/")
        return load(REGISTRY, self._config)


def _trees(homes: list[LogHome]) -> list[Path]:
    """List the folders to watch with all that is in them. One without levels is only polled: it may hold much else."""
    agents = REGISTRY.agents_by_name
    places = ((home, agents[home.agent].log_places()) for home in homes if home.agent in agents)
    trees = (tree for home, each in places if each and each.levels for tree in each.trees(home.path))
    return list(filter(os.path.isdir, trees))


def _events(trees: list[Path]) -> Iterator[list[str]]:
    """Yield the paths that have changed, or none at each tick."""
    tick = int(_TICK_SECONDS * 1000)
    with contextlib.suppress(OSError, RuntimeError):  # The system may have no more watches to give.
        events = watchfiles.watch(
            *trees,
            watch_filter=None,
            debounce=tick,
            rust_timeout=tick,
            yield_on_timeout=True,
            force_polling=False,
            ignore_permission_denied=True,
        )
        for changes in events if trees else ():
            yield [path for _, path in changes]
    while True:
        yield []
        time.sleep(_TICK_SECONDS)


def _interrupt_when_input_closes() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGINT)


def main(config: Path | None) -> None:
    logging.getLogger().addHandler(terminal.LOG)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A relay in the background hands it on as ignored.
    with contextlib.suppress(KeyboardInterrupt):
        threading.Thread(target=_interrupt_when_input_closes, daemon=True).start()
        Watcher(config).run()


if __name__ == "__main__":
    main(next(map(Path, sys.argv[1:]), None))
