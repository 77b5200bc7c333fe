"""Holds what waits for one backend, and chooses what goes in the next request.

A rejection does not say whether one item is at fault, or something that all share, such as the project's name. So a
rejected batch is only *doubted* until the backend takes some other item, the *probe*. Then the batch is halved until
the items at fault stand alone, and those are dropped. With no probe, nothing is dropped.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Generic, TypeVar

from relay.exporters.transport.failures import BrokenError, RefusedError, RejectedError, SlowError, TooLargeError
from relay.util.structs import Struct, field

T = TypeVar("T")
_FIRST_BATCH_BYTES = 256 << 10  # small, so that even a short run gets something through to a slow backend
_CALM_AFTER_TOO_LARGE = 16  # requests that must be taken before a larger one is risked
_MOST_ITEMS = 512  # in one request, as in OpenTelemetry's SDKs
_PROBES = 3  # that are rejected before the backend is taken to refuse everything


class BatchLimit:
    """Learns how many bytes a request may hold. An item that is larger goes alone."""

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
        """Shrink the limit fast, since each wrong guess costs a whole time-out."""
        self.bytes = min(self.bytes, size // 4)

    def too_large(self, size: int) -> None:
        self.bytes = min(self.bytes, size // 2)
        self._calm_needed = _CALM_AFTER_TOO_LARGE


class Item(Struct, Generic[T]):
    content: T
    size: int
    on_passed: Callable[[], None] | None = None  # called once it, and all before it, are done
    is_done: bool = False  # taken or dropped
    is_suspect: bool = False  # so that it is no use as a probe


class Outbox(Struct, Generic[T], eq=False):
    """A queue that any thread adds to, and one sends from. `_on_dropped` is told why each item is given up."""

    _send: Callable[[Sequence[T]], None]
    _on_dropped: Callable[[str], None]
    _limit: BatchLimit
    bytes: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _queue: deque[Item[T]] = field(default_factory=deque)
    _doubted: list[Item[T]] = []
    _rejection: str = ""
    _failed_probes: int = 0

    def __bool__(self) -> bool:
        return bool(self._queue)

    def add(self, item: Item[T]) -> None:
        with self._lock:
            self._queue.append(item)
            self.bytes += item.size

    @property
    def has_probe(self) -> bool:
        """Tell whether a batch is doubted, and there is an item to try in its place."""
        return self._next_probe() is not None

    def send_next(self) -> None:
        """Send one batch. Raise what `send` does, but a RefusedError for a rejection after which no probe is taken."""
        if not self.has_probe:
            self._send_batch()
        if self._doubted:
            self._find_probe()
            doubted, self._doubted = self._doubted, []
            self._sift([item for item in doubted if not item.is_done])

    def _send_batch(self) -> None:
        self._doubted, self._failed_probes = [], 0
        batch = self._next_batch()
        try:
            self._post(batch)
        except TooLargeError as error:
            if len(batch) == 1:
                self._drop(batch[0], error)
        except RejectedError as error:
            self._doubted, self._rejection = batch, str(error)
            if len(batch) == 1 or isinstance(error, BrokenError):
                for item in batch:
                    item.is_suspect = True

    def _next_batch(self) -> list[Item[T]]:
        batch: list[Item[T]] = []
        size = 0
        with self._lock:
            for item in islice((each for each in self._queue if not each.is_done), _MOST_ITEMS):
                size += item.size
                if batch and size > self._limit.bytes:
                    break
                batch.append(item)
        return batch

    def _find_probe(self) -> None:
        while probe := self._next_probe():
            try:
                self._post([probe])
                return
            except RejectedError as error:
                probe.is_suspect, self._rejection = True, str(error)
                self._failed_probes += 1
        raise RefusedError(self._rejection)

    def _next_probe(self) -> Item[T] | None:
        """Return the next in line, then the newest, then the smallest, since neighbours tend to share a fault."""
        if not self._doubted or self._failed_probes == _PROBES:
            return None
        with self._lock:
            untried = [each for each in self._queue if not (each.is_done or each.is_suspect)]
        if not untried:
            return None
        choices = untried[0], untried[-1], min(untried, key=lambda each: each.size)
        return choices[self._failed_probes % len(choices)]

    def _sift(self, batch: list[Item[T]]) -> None:
        if not batch:
            return
        try:
            self._post(batch)
        except RejectedError as error:
            if len(batch) == 1:
                self._drop(batch[0], error)
                return
            self._sift(batch[: len(batch) // 2])
            self._sift(batch[len(batch) // 2 :])

    def _post(self, batch: list[Item[T]]) -> None:
        size, began = sum(item.size for item in batch), time.monotonic()
        try:
            self._send([item.content for item in batch])
        except SlowError:
            self._limit.timed_out(size)
            raise
        except TooLargeError:
            self._limit.too_large(size)
            raise
        except RefusedError:
            self._doubted = []  # no probe would fare better
            raise
        self._limit.taken(size, time.monotonic() - began)
        self._finish(batch)

    def _drop(self, item: Item[T], error: RejectedError) -> None:
        self._on_dropped(str(error))
        self._finish([item])

    def _finish(self, batch: list[Item[T]]) -> None:
        with self._lock:
            for item in batch:
                item.is_done = True
            while self._queue and self._queue[0].is_done:
                passed = self._queue.popleft()
                self.bytes -= passed.size
                if passed.on_passed:
                    passed.on_passed()
