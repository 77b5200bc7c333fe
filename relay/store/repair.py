"""Replaces a damaged store with one that holds all that could be salvaged.

A marker file beside the store keeps every process from writing while that goes on. Once the new store is whole, the
marker also holds the outcome. So whichever process next finds the marker can finish a repair that was killed.
"""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path

from relay.store import problems
from relay.store.database import Database
from relay.store.location import check_version, inode_of, is_corruption, repair_marker, side_file
from relay.store.pages import Pages
from relay.store.salvage import KEPT_TABLES, Losses, salvage
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.files import write_atomically
from relay.util.health import Health
from relay.util.jsonio import Json, dumps_exact, parse_object
from relay.util.locks import locked_file
from relay.util.text import plural

_SUFFIXES = ("-wal", "-shm", "-journal", "")
_WAIT_SECONDS = 2.0  # enough for a small store, so that its run goes on as if nothing had happened
_PAUSE_SECONDS = 30.0
_SESSIONS_NAMED = 5


def repair(path: Path, inode: int | None, before_waiting: Callable[[], None] = lambda: None) -> str:
    """Repair the store, and return what to tell the user. Return "" if it is no longer the file with this inode."""
    marker, new = repair_marker(path), side_file(path, ".new")
    with locked_file(path.with_name("repair.lock"), before_waiting):
        if not marker.exists() and (inode is None or inode_of(path) != inode):
            return ""
        marker.touch(0o600)
        if not (outcome := parse_object(marker.read_bytes())):
            try:
                outcome = _build(path, new)
                write_atomically(marker, [dumps_exact(outcome)])
            except (OSError, sqlite3.Error) as error:
                advice = "It was left as it is. A repair needs free space of up to twice the store's size."
                raise RelayError(f"{path} is damaged, and could not be repaired: {error}. {advice}") from error
            finally:
                if not marker.stat().st_size:
                    _move(new, None)
                    marker.unlink()
        if new.exists():
            _move(path, path.with_name(outcome["kept_as"]) if outcome["kept_as"] else None)
            new.rename(path)
        marker.unlink()
        return str(outcome["message"])


def _build(path: Path, new: Path) -> Json:
    _await_last_writer(path)
    _move(new, None)
    with contextlib.closing(Database(new, migrates=False)) as target:
        lost = salvage_into(target, path)
        message = f"repaired {path}: {plural(target.value('SELECT count(*) FROM sessions'), 'session')} kept"
        kept_as = ""
        if lost:
            kept_as = f"{path.name}.corrupt-{time.strftime('%Y%m%d-%H%M%S')}-{inode_of(path)}"
            message += f". Lost: {lost}. The damaged file is kept beside it as {kept_as}."
            problems.save(target, kept_as, now(), problems.Problem("data lost to damage", 1, message))
        else:
            message += ", and nothing was lost."
        target.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # unlike closing, this raises if the disk is full
    return {"message": message, "kept_as": kept_as}


def salvage_into(target: Database, damaged: Path) -> str:
    """Fill an empty store from a damaged one, which is only read. Return what was lost, if anything."""
    log = b""
    with contextlib.suppress(FileNotFoundError):
        log = side_file(damaged, "-wal").read_bytes()
    with damaged.open("rb", buffering=0) as file:
        pages = Pages(file, log)
        check_version(damaged, pages.user_version)
        losses = salvage(pages, target)
    target.migrate()
    return _describe(losses)


def _await_last_writer(path: Path) -> None:
    """Wait for a transaction that began before the marker was there."""
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as connection:
            connection.execute("BEGIN IMMEDIATE")
    except sqlite3.Error as error:
        if not is_corruption(error):
            raise


def _move(path: Path, to: Path | None) -> None:
    """Rename a store with its side files, or with None delete them."""
    for suffix in _SUFFIXES:
        with contextlib.suppress(FileNotFoundError):
            if to:
                side_file(path, suffix).rename(side_file(to, suffix))
            else:
                side_file(path, suffix).unlink()


def _describe(losses: Losses) -> str:
    counts = [plural(losses.captures, "capture")] if losses.captures else []
    counts += [plural(len(losses.blobs), "stored text")] if losses.blobs else []
    parts = [" and ".join(counts)] if counts else []
    if losses.sessions:
        names = sorted(losses.sessions)
        more = ", …" if len(names) > _SESSIONS_NAMED else ""
        parts[0] += f", marked in {plural(len(names), 'session')} ({', '.join(names[:_SESSIONS_NAMED])}{more})"
    # A session's row counts its captures and they name their blobs, so those losses are known exactly.
    unknown = losses.damaged_tables - {"sessions", "captures", "blobs"}
    if {"sessions", "captures"} <= losses.damaged_tables:
        unknown.add("sessions")
    if unknown:
        parts.append("perhaps some " + ", ".join(sorted({KEPT_TABLES[table] for table in unknown})))
    return "; ".join(parts)


class BackgroundRepair:
    """Repairs the store for a recording run, whose captures wait in memory meanwhile."""

    def __init__(self, path: Path, health: Health) -> None:
        self._path = path
        self._health = health
        self._thread: threading.Thread | None = None
        self._next_try = 0.0

    def run(self, inode: int | None) -> bool:
        """Start a repair, unless one is under way or has just ended. Return whether it ended within a moment."""
        if (self._thread and self._thread.is_alive()) or time.monotonic() < self._next_try:
            return False
        self._thread = threading.Thread(target=self._repair, args=(inode,), name="repair", daemon=True)
        self._thread.start()
        self._thread.join(_WAIT_SECONDS)
        return not self._thread.is_alive()

    def _repair(self, inode: int | None) -> None:
        try:
            message = repair(self._path, inode) or "another relay has repaired it"
        except (OSError, RelayError) as error:
            message = str(error)
        finally:
            self._next_try = time.monotonic() + _PAUSE_SECONDS
        self._health.count("corrupt store", message)
