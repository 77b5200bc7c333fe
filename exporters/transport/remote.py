"""Sends to a backend from a thread of its own, so that one that hangs holds up nothing else."""

import math
import random
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from relay.config.settings import MIB
from relay.exporters.transport.failures import BusyError, RefusedError
from relay.exporters.transport.http import Poster, timeout_of
from relay.exporters.transport.outbox import BatchLimit, Item, Outbox
from relay.model.destination import Destination
from relay.model.trace import Event, Trace
from relay.spec.exporter import Exporter, Feed
from relay.util.errors import RelayError
from relay.util.health import Health
from relay.util.text import inflected

T = TypeVar("T")
_QUEUE_BYTES = 8 * MIB
_ITEM_OVERHEAD = 200
_CHECK = "Check the endpoint, its key and the project"
_COMMAND_TRIES = 4  # in a row, and the longest wait between them, while somebody watches `relay export`
_COMMAND_WAIT = 70.0
_GATHER_SECONDS = 0.25
_OUTAGE_PAUSES = 0.5, 10.0  # the first and the longest
_REFUSAL_PAUSES = 120.0, 1800.0
_LONGEST_ASKED_WAIT = 24 * 3600.0
_EXIT_SECONDS = 2.0  # a wait that ends this soon after the exit began is sat out


class Schedule:
    """Decides the time of the next request. `chance` gives a number from 0 to 1."""

    def __init__(self, chance: Callable[[], float] = random.random) -> None:
        self.due = -math.inf
        self.is_down = False
        self.is_refused = False
        self._chance = chance
        self._outages = self._refusals = 0  # in a row
        self._is_binding = False  # the pause is the backend's word, so that an exit does not cut it short
        self._exit_began: float | None = None

    def gather(self, now: float) -> None:
        """Make the first item of a burst wait for the rest."""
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
        """Allow one more try before the process exits, if the backend permits that in time."""
        self._exit_began = now
        if not self._is_binding:
            self.due = -math.inf
        self.is_down = self.due > now + _EXIT_SECONDS

    def _backed_off(self, first: float, longest: float, failures: int) -> float:
        ceiling = min(math.ldexp(first, min(failures, 32)), longest)
        return ceiling * (1 + self._chance()) / 2


class Remote(Exporter, Generic[T]):
    """Queues the items that its feeds render, and sends them in batches."""

    is_remote = True
    batch_bytes = 2 * MIB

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
    def feed_for(self, trace: Trace, delivered: int) -> "RemoteFeed[T]": ...

    @abstractmethod
    def size(self, item: T) -> int: ...

    @abstractmethod
    def send(self, items: Sequence[T]) -> None: ...

    def counts(self, event: Event) -> bool:
        """Tell whether the event becomes one of this exporter's `unit`s."""
        return True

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
            return f"{kept}. {_CHECK}; the next run of relay sends them."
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
        render = self.feed_for(trace, 0).render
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
            mend = "Try again later." if isinstance(error, BusyError) else f"{_CHECK}."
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
    """`render` is given the trace's events in order, and returns the items to send for each."""

    def __init__(self, remote: Remote[T], trace: Trace, delivered: int, render: Callable[[Event], list[T]]) -> None:
        super().__init__(trace, delivered)
        self._remote = remote
        self.render = render
        self._rendered = self._already_sent = self.delivered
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
            if (items := self.render(event)) and self._rendered > self._already_sent:
                self._enqueued = self._rendered
                self._remote.enqueue(self, self._rendered, items)
