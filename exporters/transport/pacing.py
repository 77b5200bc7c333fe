"""The pace of requests to one backend: when the next may go, and how large it may be. Nothing here reads a clock."""

import math
import random
from collections.abc import Callable

from relay.exporters.transport.failures import BusyError, RefusedError

_GATHER_SECONDS = 0.25
_OUTAGE_PAUSES = 0.5, 10.0  # the first and the longest
_REFUSAL_PAUSES = 120.0, 1800.0
_LONGEST_ASKED_WAIT = 24 * 3600.0
_EXIT_SECONDS = 2.0  # a wait that ends this soon after the exit began is sat out
_FIRST_BATCH_BYTES = 256 << 10  # small, so that even a short run gets something through to a slow backend
_CALM_AFTER_TOO_LARGE = 16  # requests that must be taken before a larger one is risked


class Schedule:
    """Owns the time of the next request. `chance` gives a number from 0 to 1."""

    def __init__(self, chance: Callable[[], float] = random.random) -> None:
        self.due = -math.inf
        self.is_down = False
        self.is_refused = False
        self._chance = chance
        self._outages = self._refusals = 0  # in a row
        self._is_binding = False  # the pause is the backend's word, so that an exit does not cut it short
        self._exit_began: float | None = None

    def gather(self, now: float) -> None:
        """The first of a burst waits for the rest."""
        if self._exit_began is None:
            self.due = max(self.due, now + _GATHER_SECONDS)

    def succeeded(self) -> None:
        self._outages = self._refusals = 0
        self.resume()

    def resume(self) -> None:
        self.due = -math.inf
        self.is_down = self.is_refused = self._is_binding = False

    def failed(self, error: Exception, began: float, now: float) -> None:
        asked = error.wait if isinstance(error, BusyError) else None
        self.is_refused = isinstance(error, RefusedError)
        self._is_binding = self.is_refused or asked is not None
        if self.is_refused:
            pause = self._backed_off(*_REFUSAL_PAUSES, self._refusals)
            self._refusals += 1
        else:
            pause = self._backed_off(*_OUTAGE_PAUSES, self._outages)
            self._outages += 1
        if asked is not None:
            pause = max(pause, min(asked, _LONGEST_ASKED_WAIT) * (1 + self._chance() / 10))
        self.due, self.is_down = now + pause, True
        if self._exit_began is not None and (self._is_binding or began < self._exit_began):
            self.hurry(self._exit_began)

    def hurry(self, now: float) -> None:
        """The process is about to exit, so it gets one more try if the backend allows that in time."""
        self._exit_began = now
        if not self._is_binding:
            self.due = -math.inf
        self.is_down = self.due > now + _EXIT_SECONDS

    def _backed_off(self, first: float, longest: float, failures: int) -> float:
        ceiling = min(math.ldexp(first, min(failures, 32)), longest)
        return ceiling * (1 + self._chance()) / 2


class BatchLimit:
    """Owns how many bytes a request may hold. An item that is larger goes alone."""

    def __init__(self, most: int, timeout: float) -> None:
        self.bytes = min(_FIRST_BATCH_BYTES, most)
        self._most = most
        self._timeout = timeout
        self._calm_needed = 0

    def taken(self, size: int, seconds: float) -> None:
        if self._calm_needed:
            self._calm_needed -= 1
        elif seconds < self._timeout / 4:  # so twice as much still leaves time to spare
            self.bytes = min(max(self.bytes, 2 * size), self._most)

    def timed_out(self, size: int) -> None:
        """It shrinks fast, since each wrong guess costs a whole time-out."""
        self.bytes = min(self.bytes, size // 4)

    def too_large(self, size: int) -> None:
        self.bytes = min(self.bytes, size // 2)
        self._calm_needed = _CALM_AFTER_TOO_LARGE
