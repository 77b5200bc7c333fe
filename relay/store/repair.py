"""Replaces a damaged store with one that holds all that could be salvaged.

A marker file beside the store keeps every process from writing while that goes on. Once the new store is whole, the
marker also holds the outcome. So whichever process next finds the marker can finish a repair that was killed.
"""

import contextlib
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

from relay.store import problems
from relay.store.database import Database
from relay.store.location import inode_of, is_corruption, repair_marker, side_file
from relay.store.salvage import salvage
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.files import write_atomically
from relay.util.jsonio import Json, dumps_exact, parse_object
from relay.util.locks import locked_file
from relay.util.text import plural

_SUFFIXES = ("-wal", "-shm", "-journal", "")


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
        lost = salvage(path, target)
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
