"""Keeps a run's settings file for Claude Code's background sessions. Checked against Claude Code 2.1.358.

A background session saves the path that `--settings` named, and reads that file each time that it starts again. It
fails if the file is gone. Its process may come from a service that was started earlier, with none of our variables.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import BinaryIO

from relay.util.files import data_folder, make_folder, write_atomically
from relay.util.jsonio import Json, obj, parse_object, string
from relay.util.locks import is_held_in_locked_folder, locked_file, locked_folder


def own_folder() -> Path:
    return data_folder() / "claude-code"


class SettingsFile:
    """The file that gives one run's hooks and URL to Claude Code.

    Its lease says how to clean up, and is locked while the run lives. So a later run can clean up after a power cut.
    """

    def __init__(self, path: Path, claude_folder: Path, own: Json) -> None:
        """`own` is what the user gave with `--settings`."""
        self._path = path
        self._claude_folder = claude_folder
        self._own = own
        self._lease = own_folder() / f"{path.stem.lstrip('.')}.lease"
        self.locks: list[BinaryIO] = []

    def write(self, settings: Json, undo: contextlib.ExitStack) -> None:
        with contextlib.suppress(OSError):  # the run itself can do without a lease
            make_folder(own_folder())
            with locked_folder(own_folder()):
                _clean_up_after_dead_runs()
                self._take_lease(undo)
        make_folder(self._path.parent)
        write_atomically(self._path, [json.dumps(settings).encode()])
        undo.callback(self.clean_up)

    def _take_lease(self, stack: contextlib.ExitStack) -> None:
        about = {"path": str(self._path), "claude_folder": str(self._claude_folder.absolute()), "own": self._own}
        write_atomically(self._lease, [json.dumps(about).encode()])
        lock = stack.enter_context(locked_file(self._lease))
        os.fsync(lock.fileno())
        self.locks.append(lock)

    def is_in_use(self) -> bool:
        """Tell whether a background session that was started with this file is running."""
        import psutil

        roster = parse_object(_read(self._claude_folder / "daemon/roster.json")) or {}
        workers = map(obj, obj(roster.get("workers")).values())
        pids = [worker.get("pid") for worker in workers if self._path.name in json.dumps(worker)]
        return any(isinstance(pid, int) and psutil.pid_exists(pid) for pid in pids)

    def clean_up(self) -> None:
        """Leave a stopped background session with what it would have had without relay."""
        jobs = self._claude_folder.glob("jobs/*/state.json")
        if any(self._path.name.encode() in _read(job) for job in jobs):
            write_atomically(self._path, [json.dumps(self._own).encode()])
        else:
            self._path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._lease.unlink()


def _clean_up_after_dead_runs() -> None:
    for lease in own_folder().glob("*.lease"):
        if is_held_in_locked_folder(lease):
            continue
        about = parse_object(_read(lease)) or {}
        with contextlib.suppress(OSError):  # its disk may be back for the next run
            if path := string(about.get("path")):
                SettingsFile(Path(path), Path(string(about.get("claude_folder"))), obj(about.get("own"))).clean_up()
            lease.unlink(missing_ok=True)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
