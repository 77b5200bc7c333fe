"""Makes a session's trace from its captures. Live recording, resume, recovery, export and reports all use this."""

import logging
from collections.abc import Callable

from relay.model.captures import Attribution, Capture, CloseCapture
from relay.model.observations import Decoded
from relay.model.trace import IMPORTED, STILL_RUNNING, Event, ForgottenError, Trace
from relay.spec.registry import Registry
from relay.tracker.decode import decode_capture
from relay.tracker.spans import Ids, Pricer
from relay.tracker.tracker import Tracker

log = logging.getLogger("relay")
PAGE = 50
_MOST_WEIGHT = 16 << 20  # bytes of trace, past which one that nothing exports is pruned. Few sessions reach it.
_FAULTS_KEPT = 20
_NO_END = 1 << 62

Pages = Callable[[int, int], list[Capture] | None]  # the stored captures from one position up to another


class Rebuild:
    """Owns a session's tracker, and the faults met in feeding it."""

    def __init__(self, session: str, registry: Registry, price: Pricer, ids: Ids | None = None) -> None:
        self.tracker = Tracker(session, registry.adapters, price, ids)
        self.faults: list[str] = []
        self.read_up_to = 0  # of the stored captures
        self.is_as_stored = True  # it has been fed the store's captures, all of them and no others
        self.registry = registry

    @property
    def trace(self) -> Trace:
        return self.tracker.trace

    def catch_up(self, pages: Pages, stop: int | None = None) -> None:
        """Feed the stored captures a page at a time, so that writing can go on."""
        trace, stop = self.trace, _NO_END if stop is None else stop
        while trace.captures < stop and (page := pages(trace.captures, min(trace.captures + PAGE, stop))):
            self.feed_page(page)

    def feed_page(self, page: list[Capture]) -> None:
        for capture in page:
            self.feed(capture)
            self.read_up_to = self.trace.captures
            self.trace.read_back += 1

    def feed(self, capture: Capture, decoded: Decoded | None = None) -> None:
        """Feed one capture. A fault in it is noted, and costs no other. Only `ForgottenError` is raised."""
        self.is_as_stored &= capture.position == self.trace.captures
        capture.position = max(capture.position or 0, self.trace.captures)  # it may not have reached the store
        self.trace.captures = capture.position + 1
        try:
            self.tracker.feed(decoded or decode_capture(capture, self.registry))
        except ForgottenError:
            self.trace.captures = capture.position
            del self.trace.events[self.trace.events_before(capture.position) :]
            raise
        except Exception as error:
            log.debug("cannot interpret a capture", exc_info=True)
            self.faults.append(f"capture {capture.position} of session {self.trace.id}: {error!r}")
            self.trace.faults = [*self.trace.faults, self.faults[-1]][:_FAULTS_KEPT]

    def end_if_idle(self, now: int) -> None:
        """End an imported session that has nothing under way, or has long been silent. Feed it nothing afterwards.

        No close is stored for this, since the log may go on.
        """
        trace, is_unended = self.trace, self.tracker.has_unended_work
        if trace.is_imported and self.tracker.is_open and (not is_unended or now - trace.updated > STILL_RUNNING):
            position = trace.captures
            self.feed(CloseCapture(at=trace.updated, reason=IMPORTED, attribution=Attribution(trace.id)))
            trace.captures, trace.is_imported, trace.is_cut_short = position, True, is_unended


class BoundedRebuild(Rebuild):
    """A rebuild whose trace is pruned whenever it has grown large, and read again if a capture needs what is gone."""

    def __init__(self, session: str, registry: Registry, price: Pricer, pages: Pages) -> None:
        super().__init__(session, registry, price)
        self.pages = pages
        self._price = price
        self._prunes = True

    @property
    def is_large(self) -> bool:
        return self._prunes and self.tracker.weight > _MOST_WEIGHT

    def take(self, capture: Capture) -> list[Event]:
        """Feed one capture, and return the events that it adds."""
        try:
            self.feed(capture)
        except ForgottenError:
            self.start_over()
            self.feed(capture)
        return self.trace.events[self.trace.events_before(self.trace.captures - 1) :]

    def start_over(self) -> None:
        """Rebuild what was pruned, and keep all of it from now on, so that no session is read more than twice."""
        stop = self.trace.captures
        super().__init__(self.trace.id, self.registry, self._price)
        self._prunes = False
        self.catch_up(self.pages, stop)
