"""Exclusive locks between processes. No other module locks a file.

A lock belongs to an open file, and ends when the last descriptor of that file is closed. So it cannot outlive its
owner, as a pid can, and a forked process that keeps the descriptor keeps the lock. On Windows a lock also bars others
from reading, so what they must read belongs in another file.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

_POLL_SECONDS = 0.002


def lock(descriptor: int, *, wait: bool = True) -> bool:
    """Lock an open file until it is closed. Without `wait`, return False if another has the lock."""
    import filelock  # it takes 20 ms, and a report needs it only while a run has files

    return filelock.lock_descriptor(descriptor, blocking=wait, poll_interval=_POLL_SECONDS)


@contextlib.contextmanager
def locked_file(path: Path, before_waiting: Callable[[], None] = lambda: None) -> Iterator[BinaryIO]:
    """Hold a lock on a file, which is made if it is missing."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "rb") as file:
        if not lock(file.fileno(), wait=False):
            before_waiting()
            lock(file.fileno())
        yield file


class Held(NamedTuple):
    has_waited: bool


@contextlib.contextmanager
def locked_within(path: Path, seconds: float) -> Iterator[Held | None]:
    """Hold a lock on a file as `locked_file` does. Yield None instead if another still has it after so long."""
    deadline, has_waited = time.monotonic() + seconds, False
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "rb") as file:
        while not (is_locked := lock(file.fileno(), wait=False)) and time.monotonic() < deadline:
            has_waited = True
            time.sleep(10 * _POLL_SECONDS)
        yield Held(has_waited) if is_locked else None


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Hold a lock on the folder itself, which leaves no file behind in it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        lock(descriptor)
        yield
    finally:
        os.close(descriptor)


def is_held(path: Path) -> bool:
    """Return whether a live process has a lock on the file."""
    try:
        with locked_folder(path.parent):
            return is_held_in_locked_folder(path)
    except OSError:
        return False


def is_held_in_locked_folder(path: Path) -> bool:
    """The probe takes the file's lock for a moment, so without the folder's lock two probes would see each other."""
    for mode in ("r+b", "rb"):  # NFS locks only what is open for writing, and a sandbox may refuse that
        with contextlib.suppress(OSError), path.open(mode) as file:
            return not lock(file.fileno(), wait=False)
    return False
