"""A session in memory, and its way to the fact tables and the exporters.

A resumed session goes on from its checkpoint. An exporter that needs every span then gets a second trace, which is
rebuilt from the store. If the checkpoint proves not to be enough, that whole trace takes the place of the first.
All reading is done a page at a time, when delivery has the time for it.
"""

import logging
import time
from collections import deque
from collections.abc import Iterable

from relay.config.settings import Settings
from relay.indexer.indexer import Indexer, indexed_up_to
from relay.indexer.rebuild import PAGE, Rebuild
from relay.model.captures import Capture, CloseCapture
from relay.model.observations import Decoded
from relay.model.trace import Cursor, ForgottenError, Trace
from relay.prices.pricing import Prices
from relay.recorder.checkpoints import Checkpoint, Checkpoints, Source
from relay.recorder.export_queue import Bookmark, bookmark_of
from relay.recorder.remasker import remasker_for
from relay.recorder.tally import Tally
from relay.spec.exporter import Exporter, Feed
from relay.spec.registry import Registry
from relay.store import checkpoints, cursors, sessions
from relay.store.captures import CaptureReader
from relay.store.writer import Writer
from relay.tracker.tracker import Tracker
from relay.util.health import Health

log = logging.getLogger("relay")
_RETRY_SECONDS = 0.5
_WORTH_A_CHECKPOINT = 200  # captures. Fewer are rebuilt in a moment.
_MOST_WAITING_IN_MEMORY = 50


class Services:
    """What all of a run's sessions share."""

    def __init__(self, writer: Writer, registry: Registry, settings: Settings, health: Health, tally: Tally) -> None:
        self.writer = writer
        self.registry = registry
        self.health = health
        self.tally = tally
        self.prices = Prices(settings.prices, saves_rates=True, of_folder=settings.prices_for)
        self.checkpoints = Checkpoints(writer.path, registry, settings, self.prices)
        self.remasker = remasker_for(writer.path, settings.privacy, registry)

    def open(self, session: str, exporters: Iterable[Exporter]) -> "LiveSession":
        return LiveSession(session, exporters, self)


class _StoredRebuild(Rebuild):
    """A rebuild that reads the run's store."""

    def __init__(self, session: str, services: Services, *, is_remasked: bool) -> None:
        prices = services.prices
        super().__init__(session, services.registry, lambda call: prices.in_folder(self.trace.folder).of_call(call))
        self.reader = CaptureReader(session)
        self._writer = services.writer
        self._remask = services.remasker.for_session(session, self.page) if is_remasked else None

    def page(self, start: int, stop: int) -> list[Capture] | None:
        """Return None if the store cannot be read just now."""
        page = self._writer.read(self.reader.page, start, stop)
        if page and any(capture.is_outdated for capture in page):
            from relay.indexer.format_1 import upgrade_through

            upgrade_through(self._writer, self.registry, self.trace.id)
            return self._writer.read(self.reader.page, start, stop)
        return page

    def read_page(self, stop: int) -> bool | None:
        """Feed the next page, masked as this run masks. Return whether there was one, or None if that is not known."""
        start = self.trace.captures
        if (page := self.page(start, min(start + PAGE, stop))) is None:
            return None
        self.feed_page(list(map(self._remask, page)) if self._remask else page)
        return bool(page)


class LiveSession:
    """Owns a session's rebuilds, the captures that wait for them, and its feeds."""

    def __init__(self, session: str, exporters: Iterable[Exporter], services: Services) -> None:
        self.exporters = list(exporters)
        self.awaits_close = False
        self._services = services
        self._writer = services.writer
        self._is_remasked = bool(self.exporters)
        self._rebuild = self._new_rebuild(session)
        self._whole: _StoredRebuild | None = None  # only beside a pruned one
        self._stop = 0  # the captures before this position must be read before the next that waits
        self._waiting: deque[Decoded | Bookmark] = deque()
        self._unstored: list[Decoded] = []  # fed before the store had them, so a whole rebuild may not find them there
        self._active_at = time.monotonic()
        self._stores_replaced = self._writer.stores_replaced()
        self._indexed = 0  # how many captures the indexer has been shown
        self._indexer: Indexer | None = None
        self._feeds: dict[Exporter, Feed] = {}
        self._saved: dict[Exporter, tuple[Cursor, int]] = {}
        self._retry_at: dict[Exporter, float] = {}
        self._source: Source = "remasked" if self._is_remasked else "stored"
        saved = self._writer.read(checkpoints.load, session)
        self._checkpoint = services.checkpoints.opened(session, self._source, saved)
        if self._checkpoint:
            self._rebuild.tracker.restore(self._checkpoint.tracker)
            self._rebuild.read_up_to = self.trace.captures

    def _new_rebuild(self, session: str) -> _StoredRebuild:
        return _StoredRebuild(session, self._services, is_remasked=self._is_remasked)

    @property
    def tracker(self) -> Tracker:
        return self._rebuild.tracker

    @property
    def trace(self) -> Trace:
        return self._rebuild.trace

    @property
    def weight(self) -> int:
        return self.tracker.weight + (self._whole.tracker.weight if self._whole else 0)

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._active_at

    @property
    def unread(self) -> int:
        """How many captures the trace has yet to take. Until it has, nothing is exported."""
        return max(0, self._stop - self.trace.captures) + len(self._waiting)

    @property
    def unread_by_whole(self) -> int:
        """How many captures the whole trace lacks, if an exporter needs one beside the pruned trace."""
        if not self.trace.pruned_captures or all(each.takes_pruned_traces for each in self.exporters):
            return 0
        return self.trace.captures - (self._whole.trace.captures if self._whole else 0)

    @property
    def unread_in_all(self) -> int:
        return self.unread + self.unread_by_whole

    def forget_what_was_read(self) -> None:
        """Free the messages that serve only to read the next captures faster."""
        for rebuild, unread in ((self._rebuild, self.unread), (self._whole, self.unread_by_whole)):
            if rebuild and not unread:
                rebuild.reader.forget()

    def expect_all_stored(self) -> None:
        self._stop = self._writer.read(sessions.captures_in, self.trace.id) or 0

    def take(self, item: Decoded | Bookmark) -> None:
        """Feed one of this run's captures, or keep it until those before it have been read."""
        self._active_at, self.awaits_close = time.monotonic(), False
        is_next = not self.unread
        self._waiting.append(bookmark_of(item) if len(self._waiting) > _MOST_WAITING_IN_MEMORY else item)
        if is_next:
            self.read_a_little()

    def read_a_little(self) -> None:
        """Read one page of earlier captures, or else take the next capture that waits."""
        try:
            if self.trace.captures < self._stop:
                self._read_earlier()
            elif self._waiting:
                self._take_next()
        except ForgottenError:
            self._start_over()

    def _read_earlier(self) -> None:
        if self._rebuild.read_page(self._stop):
            return
        for decoded in self._unstored:
            if decoded.position >= self.trace.captures:
                self._rebuild.feed(decoded.capture, decoded)
        self._stop = 0
        if self._waiting:  # The store lacks the rest, so the session goes on without it.
            self._feed_next(self._position_of(self._waiting[0]))

    def _position_of(self, item: Decoded | Bookmark) -> int:
        return item.position if isinstance(item, Bookmark) else self._writer.stored_before(item.capture)

    def _take_next(self) -> None:
        self._stop = self._position_of(self._waiting[0])
        if self.trace.captures >= self._stop:
            self._feed_next(self._stop)

    def _feed_next(self, position: int) -> None:
        rebuild, trace, item = self._rebuild, self.trace, self._waiting[0]
        if (replaced := self._writer.stores_replaced()) != self._stores_replaced:
            self._stores_replaced, rebuild.read_up_to = replaced, 0  # Positions start again.
        events_before, masked_before = len(trace.events), trace.masked_values
        if isinstance(item, Decoded):
            if item.capture.position is None or position >= rebuild.read_up_to:
                self._feed(item)
        elif position >= rebuild.read_up_to:
            for capture in rebuild.page(position, position + 1) or ():  # This run masked it.
                rebuild.feed(capture)
        self._waiting.popleft()
        tally = self._services.tally
        tally.add(trace.events[events_before:])
        tally.masked_values += trace.masked_values - masked_before
        if not (isinstance(item, Decoded) and isinstance(item.capture, CloseCapture)):
            tally.note_session(trace)

    def _feed(self, decoded: Decoded) -> None:
        is_unstored = decoded.capture.position is None
        self._rebuild.reader.forget()
        self._rebuild.feed(decoded.capture, decoded)
        if is_unstored and self.trace.pruned_captures:
            self._unstored.append(decoded)
        if self._whole and self._whole.trace.captures == decoded.position:
            self._whole.feed(decoded.capture, decoded)

    def read_a_little_of_whole(self) -> bool:
        """Read one page into the whole trace. Return False if it must wait for the store."""
        whole = self._whole = self._whole or self._new_rebuild(self.trace.id)
        has_read = whole.read_page(self.trace.captures)
        if has_read is False and not self._writer.is_behind:  # The store has lost the rest.
            whole.trace.captures, whole.is_as_stored = self.trace.captures, False
        return bool(has_read)

    def _start_over(self) -> None:
        """Replace the pruned trace with a whole one. Each feed follows once it has nothing in transit."""
        self._indexer = None
        log.debug("the checkpoint of %s is not enough", self.trace.id, exc_info=True)
        self._stop = max(self._stop, self.trace.captures)
        self._rebuild, self._whole = self._whole or self._new_rebuild(self.trace.id), None
        self._indexed, self._checkpoint = 0, None

    @property
    def is_behind(self) -> bool:
        return self.unread_in_all > 0 or any(map(self._has_work_for, self._feeds))

    def _has_work_for(self, exporter: Exporter) -> bool:
        """Go by a backend's saved cursor too, since its thread may have delivered the rest since that was saved."""
        _, pending = self._saved.get(exporter, (None, 0))
        is_unsaved = exporter.is_remote and pending > 0
        return is_unsaved or self._feeds[exporter].wants_more_time or not self._is_current(exporter)

    @property
    def is_in_transit(self) -> bool:
        return any(feed.is_in_transit for feed in self._feeds.values())

    def awaits(self, exporters: Iterable[Exporter]) -> bool:
        return any(self._feeds[each].pending or not self._is_current(each) for each in exporters if each in self._feeds)

    def advance(self, *, final: bool = False) -> None:
        """Index and export what is new. With `final`, hold nothing back, and note what is still to be exported."""
        while self._rebuild.faults:
            fault = self._rebuild.faults.pop()
            self._services.health.count("captures not understood", f"a fault in relay at {fault}")
        if not (self.trace.segments or self.unread):
            return
        try:
            self._index()
            for exporter in self.exporters:
                if final or time.monotonic() >= self._retry_at.get(exporter, 0):
                    self._advance_feed(exporter, final)
        except ForgottenError:
            self._start_over()
        self.save_cursors(final=final)

    def _index(self) -> None:
        """Write the rows of what has been read so far, so that a rebuild's indexing is done in slices too."""
        trace, services = self.trace, self._services
        if self._indexed == trace.captures or not trace.segments:
            return
        if self._indexer is None:
            indexed = self._writer.read(indexed_up_to, trace.id) or 0
            state = self._checkpoint.indexer if self._checkpoint else None
            self._indexer = Indexer(trace, services.registry.adapters, services.prices, indexed, state)
        self._indexed = trace.captures
        self._writer.write(self._indexer.update().apply)

    def _trace_for(self, exporter: Exporter) -> Trace | None:
        """Return None while the trace that this exporter needs is still being read."""
        if self.unread:
            return None
        if exporter.takes_pruned_traces or not self.trace.pruned_captures:
            return self.trace
        return self._whole.trace if self._whole and not self.unread_by_whole else None

    def _is_current(self, exporter: Exporter) -> bool:
        """Tell whether the exporter's feed has all the session's events in view."""
        feed = self._feeds.get(exporter)
        return feed is not None and feed.trace is self._trace_for(exporter)

    def _advance_feed(self, exporter: Exporter, final: bool) -> None:
        key = exporter.destination.key
        if (trace := self._trace_for(exporter)) is None:
            return
        try:
            if not self._is_current(exporter):
                if exporter in self._feeds and self._feeds[exporter].is_in_transit:
                    return
                self._feeds[exporter] = self._new_feed(exporter, trace)
            elif exporter.is_remote and trace.read_back and self._rebuild.is_as_stored:  # Runs may take turns with it.
                self._feeds[exporter].skip_to(self._stored_cursor(exporter).delivered_of(trace))
            self._feeds[exporter].advance(final=final)
        except ForgottenError:
            raise
        except Exception as error:  # One exporter's failure touches no other.
            log.debug("%s failed", key, exc_info=True)
            self._retry_at[exporter] = time.monotonic() + _RETRY_SECONDS
            cause = error.strerror if isinstance(error, OSError) else repr(error)
            self._services.health.fail(key, f"cannot export: {cause}. The store has the events; relay will retry.")

    def _new_feed(self, exporter: Exporter, trace: Trace) -> Feed:
        key = exporter.destination.key
        if former := self._feeds.get(exporter):
            cursor = Cursor.after(former.trace, former.delivered)
        else:
            cursor = self._stored_cursor(exporter)
        if cursor.captures < trace.pruned_captures:
            raise ForgottenError(f"what {key} has yet to get")
        feed = exporter.feed_for(trace, cursor.delivered_of(trace))
        if self._checkpoint and trace is self.trace:
            feed.restore(self._checkpoint.feeds.get(key))
        return feed

    def _stored_cursor(self, exporter: Exporter) -> Cursor:
        return self._writer.read(cursors.cursor, self.trace.id, exporter.destination.key) or Cursor()

    def save_cursors(self, *, final: bool = False) -> None:
        """Save each backend's cursor. A file tells for itself how far it got, so its cursor waits for `final`."""
        for exporter, feed in self._feeds.items():
            if final or exporter.is_remote:
                self._save_cursor(exporter, feed)
        for exporter in self.exporters if final else ():
            if exporter not in self._feeds and exporter not in self._saved:
                self._saved[exporter] = Cursor(), 1
                self._writer.write(cursors.mark_pending, self.trace.id, exporter.destination.storable())

    def _save_cursor(self, exporter: Exporter, feed: Feed) -> None:
        pending = feed.pending  # It comes first, since a backend's thread moves `delivered`.
        reached = Cursor.after(feed.trace, feed.delivered if pending else len(feed.trace.events))
        if exporter in self.exporters and not self._is_current(exporter):
            pending = max(pending, 1)
        if self._saved.get(exporter) != (reached, pending):
            self._saved[exporter] = reached, pending
            self._writer.write(cursors.save, cursors.row_of(self.trace, exporter.destination, reached, pending))

    def close(self) -> None:
        """Save the cursors, and a checkpoint if it is worth one. The session is of no use afterwards."""
        self.save_cursors()
        trace, indexer = self.trace, self._indexer
        if trace.captures < _WORTH_A_CHECKPOINT or trace.captures == trace.pruned_captures:
            return
        is_at_rest = self._indexed == trace.captures and not (self.unread or self.tracker.has_unended_work)
        if indexer and is_at_rest and self._rebuild.is_as_stored:
            done = {each: feed for each, feed in self._feeds.items() if feed.trace is trace and not feed.pending}
            states = {exporter.destination.key: feed.state() for exporter, feed in done.items()}
            indexer.prune()
            self.tracker.prune()
            checkpoint = Checkpoint(self.tracker.state(), indexer.state, states, trace.folder)
            # It never waits with the captures, which a disk that has no room for it would then refuse too.
            if data := self._services.checkpoints.signed(trace.id, self._source, checkpoint):
                self._writer.attempt(checkpoints.save, trace.id, trace.captures, data)
