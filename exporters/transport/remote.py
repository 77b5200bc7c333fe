"""Sends to a backend from a thread of its own, so that one that hangs holds up nothing else."""

import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from relay.config.settings import MIB
from relay.exporters.transport.failures import BusyError, RefusedError
from relay.exporters.transport.http import Poster, timeout_of
from relay.exporters.transport.outbox import BatchLimit, Item, Outbox, Schedule
from relay.model.destination import Destination
from relay.model.trace import Event, Trace
from relay.spec.exporter import Exporter, Feed
from relay.util.errors import RelayError
from relay.util.health import Health
from relay.util.text import inflected

T = TypeVar("T")
_QUEUE_BYTES = 8 * MIB
_ITEM_OVERHEAD = 200
_COMMAND_TRIES = 4  # in a row, and the longest wait between them, while somebody watches `relay export`
_COMMAND_WAIT = 70.0


class Remote(Exporter, Generic[T]):
    is_remote = True
    batch_bytes = 2 * MIB
    needs_every_event = True  # else its renderer keeps no state, and is spared those that an earlier run sent

    def __init__(self, destination: Destination, health: Health) -> None:
        super().__init__(destination, health)
        self.poster = Poster(destination)
        limit = BatchLimit(self.batch_bytes, timeout_of(destination))
        self._outbox: Outbox[T] = Outbox(self._send_and_recover, self.count_rejected, limit)
        self._schedule = Schedule()
        self._changed = threading.Condition()  # guards the schedule, and is never held during a request
        self._thread: threading.Thread | None = None
        self._is_closed = False

    @abstractmethod
    def renderer(self, trace: Trace) -> Callable[[Event], list[T]]:
        """Return a function that is given the trace's events in order, and returns the items to send for each."""

    @abstractmethod
    def size(self, item: T) -> int: ...

    @abstractmethod
    def send(self, items: Sequence[T]) -> None: ...

    def counts(self, event: Event) -> bool:
        """Tell whether the event becomes one of this exporter's `unit`s."""
        return True

    def feed_for(self, trace: Trace, delivered: int) -> Feed:
        return RemoteFeed(self, trace, delivered, self.renderer(trace))

    @property
    def has_room(self) -> bool:
        return self._outbox.bytes < _QUEUE_BYTES

    def enqueue(self, feed: Feed, position: int, items: list[T]) -> None:
        """Queue the items. Once they have arrived, the feed has reached `position`."""
        *others, last = items
        with self._changed:
            if not self._outbox:
                self._schedule.gather(time.monotonic())
            for item in others:
                self._outbox.add(self._item_of(item))
            self._outbox.add(self._item_of(last, partial(setattr, feed, "delivered", position)))
            self._follow_schedule()
        if self._thread is None:
            self._thread = threading.Thread(target=self._send_for_ever, name=self.destination.kind, daemon=True)
            self._thread.start()

    def hurry(self) -> None:
        with self._changed:
            self._schedule.hurry(time.monotonic())
            self._follow_schedule()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def count_rejected(self, reason: str, number: int = 1) -> None:
        self.health.count(f"{self.unit} rejected", f"by {self.destination.where}: {reason}", number)

    def _item_of(self, item: T, on_passed: Callable[[], None] | None = None) -> Item[T]:
        return Item(item, self.size(item) + _ITEM_OVERHEAD, on_passed)

    def _follow_schedule(self) -> None:
        if self._schedule.is_refused and self._outbox.has_probe:
            self._schedule.resume()
        self.is_down = self._schedule.is_down
        self._changed.notify()

    def _await_turn(self) -> bool:
        """Wait until a request is due. Return False once the exporter is closed."""
        with self._changed:
            while not self._is_closed:
                wait = self._schedule.due - time.monotonic()
                if self._outbox and wait <= 0:
                    return True
                self._changed.wait(wait if self._outbox else None)
        return False

    def _send_for_ever(self) -> None:
        while self._await_turn():
            began = time.monotonic()
            try:
                self._outbox.send_next()
            except Exception as error:
                self.health.fail(self.destination.key, f"cannot send: {error}. {self._outlook(error)}")
                with self._changed:
                    self._schedule.failed(error, began, time.monotonic())
                    self._follow_schedule()

    def _outlook(self, error: Exception) -> str:
        kept = f"Unsent {self.unit} are kept"
        if isinstance(error, RefusedError):
            return f"{kept}. Check the endpoint, its key and the project; the next run of relay sends them."
        if isinstance(error, BusyError) and error.wait:
            return f"{kept}, and retried after the {error.wait:.0f} s that it asked for."
        return f"{kept} and retried."

    def _send_and_recover(self, items: Sequence[T]) -> None:
        self.send(items)
        self.health.recover(self.destination.key)
        with self._changed:
            self._schedule.succeeded()
            self._follow_schedule()

    def items_of(self, trace: Trace) -> list[T]:
        render = self.renderer(trace)
        return [item for event in trace.events for item in render(event)]

    def send_whole(self, trace: Trace) -> str:
        """Send a whole trace from this thread, for `relay export`. Return a count of what was sent."""
        items = self.items_of(trace)
        for item in items:
            self._outbox.add(self._item_of(item))
        try:
            while self._outbox:
                self._send_next_patiently()
        except (BusyError, RefusedError) as error:
            mend = (
                "Try again later." if isinstance(error, BusyError) else "Check the endpoint, its key and the project."
            )
            raise RelayError(f"cannot send to {self.destination.where}: {error}. {mend}") from None
        if rejected := self.health.problems().get(f"{self.unit} rejected"):
            were = inflected(rejected["count"], "was", "were")
            raise RelayError(f"{rejected['count']} of {self.counted(len(items))} {were} rejected {rejected['cause']}.")
        return self.counted(len(items))

    def _send_next_patiently(self) -> None:
        for tries in range(1, _COMMAND_TRIES + 1):
            try:
                self._outbox.send_next()
                return
            except BusyError as error:
                now = time.monotonic()
                self._schedule.failed(error, now, now)
                if tries == _COMMAND_TRIES or self._schedule.due - now > _COMMAND_WAIT:
                    raise
                time.sleep(self._schedule.due - now)


class RemoteFeed(Feed, Generic[T]):
    def __init__(self, remote: Remote[T], trace: Trace, delivered: int, render: Callable[[Event], list[T]]) -> None:
        super().__init__(trace, delivered)
        self._remote = remote
        self._render = render
        self._already_sent = self.delivered
        self._rendered = 0 if remote.needs_every_event else self.delivered
        self._enqueued = 0

    @property
    def is_in_transit(self) -> bool:
        return self._enqueued > self.delivered

    @property
    def pending(self) -> int:
        return sum(map(self._remote.counts, self.trace.events[self.delivered :]))

    def skip_to(self, delivered: int) -> None:
        if not self.is_in_transit:  # else an arrival would set `delivered` back
            self.delivered = self._already_sent = max(self.delivered, delivered)

    def advance(self, *, final: bool) -> None:
        events = self.trace.events
        while self._rendered < len(events) and self._remote.has_room:
            event, self._rendered = events[self._rendered], self._rendered + 1
            if (items := self._render(event)) and self._rendered > self._already_sent:
                self._enqueued = self._rendered
                self._remote.enqueue(self, self._rendered, items)
