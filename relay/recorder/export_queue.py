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


def bookmark_of(item: Decoded | Bookmark) -> Decoded | Bookmark:
    """Return a capture's place in the store. One that is not there yet, or weighs nothing, stands for itself."""
    if isinstance(item, Decoded) and item.capture.weight and item.capture.position is not None:
        return Bookmark(item.attribution.session, item.capture.position)
    return item


class ExportQueue:
    """Stored captures that delivery has yet to take. Past its limit it keeps only their places."""

    def __init__(self) -> None:
        self.arrived = threading.Event()
        self._queue: deque[Decoded | Bookmark] = deque()
        self._bytes_added = self._bytes_taken = 0  # one thread adds and one takes, so neither needs a lock

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, batch: list[Decoded]) -> None:
        for decoded in batch:
            item = bookmark_of(decoded) if self._bytes_added - self._bytes_taken > _MAX_BYTES else decoded
            if isinstance(item, Decoded):
                self._bytes_added += item.capture.weight
            self._queue.append(item)
        self.arrived.set()

    def take(self, seconds: float) -> Iterator[Decoded | Bookmark]:
        deadline = time.monotonic() + seconds
        while self._queue and time.monotonic() < deadline:
            item = self._queue.popleft()
            if isinstance(item, Decoded):
                self._bytes_taken += item.capture.weight
            yield item
