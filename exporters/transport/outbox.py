"""What waits for one backend, and which of it goes in the next request.

A rejection does not say whether one item is at fault, or something that all share, such as the project's name. So a
rejected batch is only *doubted* until the backend takes some other item, the *witness*. Then the batch is halved until
the items at fault stand alone, and those are dropped. With no witness, nothing is dropped.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

from relay.exporters.transport.failures import BrokenError, RefusedError, RejectedError, SlowError, TooLargeError
from relay.exporters.transport.pacing import BatchLimit

T = TypeVar("T")
_MOST_ITEMS = 512  # in one request, as in OpenTelemetry's SDKs
_WITNESSES = 3  # that are rejected before the backend is taken to refuse everything


@dataclass(slots=True)
class Parcel(Generic[T]):
    item: T
    size: int
    on_passed: Callable[[], None] | None = None  # called once it, and all before it, are settled
    is_settled: bool = False  # taken or dropped
    is_suspect: bool = False  # so that it is no use as a witness


class Outbox(Generic[T]):
    """Any thread may add to it, and one sends. `on_dropped` is told the reason for each item that is given up."""

    def __init__(
        self, send: Callable[[Sequence[T]], None], on_dropped: Callable[[str], None], limit: BatchLimit
    ) -> None:
        self.bytes = 0
        self._send = send
        self._on_dropped = on_dropped
        self._limit = limit
        self._lock = threading.Lock()
        self._queue: deque[Parcel[T]] = deque()
        self._doubted: list[Parcel[T]] = []
        self._rejection = ""
        self._failed_witnesses = 0

    def __bool__(self) -> bool:
        return bool(self._queue)

    def add(self, parcel: Parcel[T]) -> None:
        with self._lock:
            self._queue.append(parcel)
            self.bytes += parcel.size

    @property
    def has_witness(self) -> bool:
        """Whether a batch is doubted, and there is something to try in its place."""
        return self._next_witness() is not None

    def send_next(self) -> None:
        """Raises what `send` does, except that a rejection with no witness becomes a RefusedError."""
        if not self.has_witness:
            self._send_batch()
        if self._doubted:
            self._find_witness()
            doubted, self._doubted = self._doubted, []
            self._sift([parcel for parcel in doubted if not parcel.is_settled])

    def _send_batch(self) -> None:
        self._doubted, self._failed_witnesses = [], 0
        batch = self._next_batch()
        try:
            self._post(batch)
        except TooLargeError as error:
            if len(batch) == 1:
                self._drop(batch[0], error)
        except RejectedError as error:
            self._doubted, self._rejection = batch, str(error)
            if len(batch) == 1 or isinstance(error, BrokenError):
                for parcel in batch:
                    parcel.is_suspect = True

    def _next_batch(self) -> list[Parcel[T]]:
        batch: list[Parcel[T]] = []
        size = 0
        with self._lock:
            for parcel in islice((each for each in self._queue if not each.is_settled), _MOST_ITEMS):
                size += parcel.size
                if batch and size > self._limit.bytes:
                    break
                batch.append(parcel)
        return batch

    def _find_witness(self) -> None:
        while witness := self._next_witness():
            try:
                self._post([witness])
                return
            except RejectedError as error:
                witness.is_suspect, self._rejection = True, str(error)
                self._failed_witnesses += 1
        raise RefusedError(self._rejection)

    def _next_witness(self) -> Parcel[T] | None:
        """The next in line, then the newest, then the smallest: neighbours tend to share an age or a size."""
        if not self._doubted or self._failed_witnesses == _WITNESSES:
            return None
        with self._lock:
            untried = [each for each in self._queue if not (each.is_settled or each.is_suspect)]
        if not untried:
            return None
        choices = untried[0], untried[-1], min(untried, key=lambda each: each.size)
        return choices[self._failed_witnesses % len(choices)]

    def _sift(self, batch: list[Parcel[T]]) -> None:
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

    def _post(self, batch: list[Parcel[T]]) -> None:
        size, began = sum(parcel.size for parcel in batch), time.monotonic()
        try:
            self._send([parcel.item for parcel in batch])
        except SlowError:
            self._limit.timed_out(size)
            raise
        except TooLargeError:
            self._limit.too_large(size)
            raise
        except RefusedError:
            self._doubted = []  # no witness would fare better
            raise
        self._limit.taken(size, time.monotonic() - began)
        self._settle(batch)

    def _drop(self, parcel: Parcel[T], error: RejectedError) -> None:
        self._on_dropped(str(error))
        self._settle([parcel])

    def _settle(self, batch: list[Parcel[T]]) -> None:
        with self._lock:
            for parcel in batch:
                parcel.is_settled = True
            while self._queue and self._queue[0].is_settled:
                passed = self._queue.popleft()
                self.bytes -= passed.size
                if passed.on_passed:
                    passed.on_passed()
