"""Keeps a watcher of the logs running beside a long-lived command, once the user has agreed to following.

The watcher is a process of its own, since an import in a thread would hold up the page or the gateway.
"""

import contextlib
import sqlite3
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from relay.config.settings import Settings
from relay.store.location import import_lock, store_path
from relay.util.errors import RelayError
from relay.wrapper.render import terminal

_CHECK_SECONDS = 0.5
_RESTART_SECONDS = 30
_EXIT_SECONDS = 5


@contextlib.contextmanager
def following_logs(settings: Settings, config: Path | None) -> Iterator[None]:
    """Follow the logs meanwhile. `config` is the file that --config named."""
    if not settings.follows_logs:
        yield
        return
    stop = threading.Event()
    thread = threading.Thread(target=_keep_running, args=(config, stop), name="follower", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _keep_running(config: Path | None, stop: threading.Event) -> None:
    while not _is_anything_followed():
        if stop.wait(_CHECK_SECONDS):
            return
    while not stop.is_set():
        try:
            cause = _run_watcher(config, stop)
        except OSError as error:
            cause = str(error)
        if not stop.is_set():
            terminal.warn(
                f"the watcher of the agents' logs stopped ({cause}). It starts again in {_RESTART_SECONDS} s."
            )
            stop.wait(_RESTART_SECONDS)


def _run_watcher(config: Path | None, stop: threading.Event) -> str:
    """Return how it ended. It ends when its input closes, so it does not outlive even a killed relay."""
    argv = [sys.executable, "-P", "-m", "relay.wrapper.run.watcher", *([str(config)] if config else [])]
    watcher = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    while watcher.poll() is None and not stop.wait(_CHECK_SECONDS):
        pass
    try:
        watcher.communicate(timeout=_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        watcher.kill()
    return f"exit code {watcher.wait()}"


def _is_anything_followed() -> bool:
    path = store_path()
    with contextlib.suppress(OSError, sqlite3.Error, RelayError):  # The command itself reports a store's faults.
        if import_lock(path).exists() and path.exists():  # Until a first import, the store is left alone.
            from relay.store import log_homes
            from relay.store.database import open_for_reading

            with contextlib.closing(open_for_reading(path)) as database:
                return not (database.is_read_only or database.is_temporary) and bool(log_homes.followed(database))
    return False
