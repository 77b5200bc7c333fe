"""Keeps a run's ports open for as long as any process has their address.

The agent outlives a wrapper that is killed, and a server or a background session outlives the agent. None of them can
be given another URL. So the wrapper forks a keeper, which sleeps until the wrapper has gone and then takes its place.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO

_POLL_SECONDS = 1
_NO_AGENT = 0


class Keeper:
    """The wrapper's handle on the keeper. Make it before any thread starts."""

    def __init__(self, kept: Sequence[socket.socket | BinaryIO], take_over: Callable[[int], None]) -> None:
        """`kept` stay open in the keeper, and `take_over` runs there with the agent's process id, or 0 if it ended."""
        self.has_taken_over = False
        reading, self._writing = os.pipe()
        gc.freeze()  # If the keeper collected an SQLite connection of the wrapper's, that would delete the store's WAL.
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _detach([reading, *(each.fileno() for each in kept)])
                with open(reading, "rb") as pipe:  # which ends when the wrapper does, however that happens
                    *_, agent = _NO_AGENT, *pipe.read().split()
                take_over(int(agent))
            finally:
                os._exit(0)  # what is further up the stack is the wrapper's to finish
        os.close(reading)

    def watch(self, agent: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._writing, b"%d\n" % agent)

    def hand_over(self) -> None:
        """Let the keeper take over now, unless someone has killed it."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self._writing, b"%d\n" % _NO_AGENT)
            os.close(self._writing)
            self.has_taken_over = True

    def dismiss(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        os.close(self._writing)


def serve_while(
    is_needed: Callable[[], bool],
    listeners: Sequence[socket.socket],
    gateway: Callable[[], AbstractContextManager[object]],
) -> None:
    """Start the gateway only at the first connection, since most processes that outlive a run never call it."""
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    while not terminated.is_set() and is_needed():
        if select.select(listeners, [], [], _POLL_SECONDS)[0]:
            with gateway():
                while not terminated.wait(_POLL_SECONDS) and is_needed():
                    pass
            return


def _detach(kept: Sequence[int]) -> None:
    """Let go of the terminal, of pipes whose readers wait for their end, and of the wrapper's other locks."""
    os.setsid()
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor not in kept:
            os.dup2(null, descriptor)  # closing it would free a number that some object still holds
