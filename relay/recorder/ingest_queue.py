"""The recorder's bounded queue. It takes captures before the recorder has even loaded."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from relay.model.raw import Raw, RawClose, RawHook, RawLoss, RawRequest, RawResponse, loss_of
from relay.util.health import Health
from relay.util.jsonio import Json
from relay.util.structs import replace

QUEUE_WAS_FULL = "the recorder's queue was full"
_MAX_SAMPLES = 10_000


class IngestQueue:
    """Holds raw captures. Any number of threads may submit, and one takes."""

    def __init__(self, max_bytes: int) -> None:
        self.health = Health()
        self.arrived = threading.Event()
        self.progress: Callable[[], Json] = dict  # the recorder's, once there is one
        self._max_bytes = max_bytes
        self._queue: deque[Raw] = deque()
        self._bytes = 0
        self._closes = 0
        self._samples = 0
        self._unsampled: RawLoss | None = None  # the queued losses that have no sample
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def captures(self) -> int:
        """Count what is queued, leaving out requests to close a session."""
        return len(self._queue) - self._closes

    def submit(self, raw: Raw) -> bool:
        """Queue a capture without waiting. If there is no room, queue a note of its loss and return False."""
        with self._lock:
            fits = not (self._bytes and raw.size) or self._bytes + raw.size <= self._max_bytes
            if fits:
                self._bytes += raw.size
                self._closes += isinstance(raw, RawClose)
                self._queue.append(raw)
            else:
                self._queue_in_place_of(raw)
        if not fits:
            self.health.count("captures dropped", f"{QUEUE_WAS_FULL}; see max_queue_bytes")
        if not self.arrived.is_set():
            self.arrived.set()
        return fits

    def _queue_in_place_of(self, raw: Raw) -> None:
        if isinstance(raw, RawResponse):  # its call must still end
            self._queue.append(
                replace(raw, chunks=[], arrivals=[], size=0, cut=f"dropped: {QUEUE_WAS_FULL}", is_dropped=True)
            )
        elif isinstance(raw, RawHook | RawRequest) and self._samples < _MAX_SAMPLES:
            self._samples += 1
            self._queue.append(loss_of(raw, QUEUE_WAS_FULL))
        elif self._unsampled:
            self._unsampled.number += 1
        else:
            self._unsampled = RawLoss(raw.at, None, "capture", QUEUE_WAS_FULL)
            self._queue.append(self._unsampled)

    def take(self, seconds: float) -> Iterator[Raw]:
        deadline = time.monotonic() + seconds
        while self._queue and time.monotonic() < deadline:
            with self._lock:
                raw = self._queue.popleft()
                self._bytes -= raw.size
                self._closes -= isinstance(raw, RawClose)
                if raw is self._unsampled:
                    self._unsampled = None
                elif isinstance(raw, RawLoss) and raw.cause == QUEUE_WAS_FULL:
                    self._samples -= 1
            yield raw

    def status(self) -> Json:
        problems = self.health.problems()
        state = "degraded" if any(problem["ongoing"] for problem in problems.values()) else "ok"
        return {"status": state, "problems": problems, "queued_bytes": self._bytes} | self.progress()
