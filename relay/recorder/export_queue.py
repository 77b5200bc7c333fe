"""The way from ingest to delivery."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from relay.config.settings import MIB
from relay.model.observations import Decoded

_MAX_BYTES = 8 * MIB  # of new text. As objects, small captures take four times that.


class Bookmark(NamedTuple):
    """Stands for a capture that is to be read back from the store."""

    session: str
    position: int


class Backlog:
    """Stored captures that delivery has yet to take. Past its limit it keeps only their places."""

    def __init__(self) -> None:
        self.arrived = threading.Event()
        self._queue: deque[Decoded | Bookmark] = deque()
        self._bytes = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, batch: list[Decoded]) -> None:
        with self._lock:
            for decoded in batch:
                capture = decoded.capture
                if self._bytes > _MAX_BYTES and capture.weight and capture.position is not None:
                    self._queue.append(Bookmark(capture.attribution.session, capture.position))
                else:
                    self._queue.append(decoded)
                    self._bytes += capture.weight
        self.arrived.set()

    def take(self, seconds: float) -> Iterator[Decoded | Bookmark]:
        deadline = time.monotonic() + seconds
        while self._queue and time.monotonic() < deadline:
            with self._lock:
                item = self._queue.popleft()
                if isinstance(item, Decoded):
                    self._bytes -= item.capture.weight
            yield item
