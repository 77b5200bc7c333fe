"""Finds the processes that may still call a run's gateway."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil


class Clients:
    def __init__(self, urls: Sequence[str], has_others: Callable[[], bool], agent: int = 0) -> None:
        """`has_others` finds clients by the agent's own files. `agent` is the agent's process id, if it still runs."""
        self._urls = re.compile("|".join(rf"{re.escape(url)}\b" for url in urls))
        self._has_others = has_others
        self._self = psutil.Process()
        self._found: list[psutil.Process] = []
        with contextlib.suppress(psutil.Error):  # by its id, since an agent may hide its environment
            self._found += [psutil.Process(agent)] if agent else []

    def remain(self) -> bool:
        if not any(map(_is_alive, self._found)):
            self._found = list(filter(self._is_client, psutil.process_iter()))
        return bool(self._found) or self._has_others()

    def _is_client(self, process: psutil.Process) -> bool:
        try:
            # With a fixed port, an older process may have the same URL from the user.
            if process == self._self or process.create_time() < self._self.create_time():
                return False
            if environment := _environment_of(process):
                return any(map(self._urls.search, environment.values()))
            return self._may_be_left_behind(process)
        except (psutil.Error, OSError):  # it has ended, or the system has no control groups
            return False

    def _may_be_left_behind(self, process: psutil.Process) -> bool:
        """Tell whether it may be our orphan, which an ancestor of ours adopts and which keeps our control group."""
        if process.uids().real != self._self.uids().real or not _is_alive(process):
            return False
        is_adopted = process.parent() in self._self.parents()
        return is_adopted and _control_group(process) == _control_group(self._self)


def _environment_of(process: psutil.Process) -> dict[str, str]:
    """Return a process's environment. It is empty if hidden, or overwritten by a title as in gunicorn and puma."""
    try:
        return process.environ()
    except psutil.AccessDenied:
        return {}


def _control_group(process: psutil.Process) -> bytes:
    return Path(f"/proc/{process.pid}/cgroup").read_bytes()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
