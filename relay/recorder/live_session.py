"""A session in memory."""

import logging
import time
from collections.abc import Callable, Iterable

from relay.indexer.rebuild import Rebuild
from relay.model.captures import Capture
from relay.model.cursor import Cursor
from relay.model.observations import Decoded
from relay.recorder.export_queue import Bookmark
from relay.recorder.tally import Tally
from relay.spec.exporter import Exporter, Feed
from relay.store import cursors
from relay.store.captures import CaptureReader
from relay.store.derived import Update
from relay.store.writer import Writer
from relay.util.health import Health

log = logging.getLogger("relay")
_RETRY_SECONDS = 0.5


class LiveSession:
    """Owns a session's rebuild, and its feeds to the derived tables and to each exporter."""

    def __init__(
        self,
        rebuild: Rebuild,
        stamp: str,
        exporters: Iterable[Exporter],
        writer: Writer,
        health: Health,
        remask: Callable[[Capture], Capture],
    ) -> None:
        self.tracker, self.trace = rebuild.tracker, rebuild.trace
        self.awaits_close = False
        self._rebuild = rebuild
        self._stamp = stamp
        self.exporters = list(exporters)
        self._writer = writer
        self._health = health
        self._remask = remask
        self._active_at = time.monotonic()
        self._stores_replaced = writer.stores_replaced()
        self._derived = 0
        self._reader = CaptureReader(self.trace.id)
        self._feeds: dict[Exporter, Feed] = {}
        self._saved: dict[Exporter, tuple[int, int]] = {}
        self._retry_at: dict[Exporter, float] = {}

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._active_at

    def catch_up(self, stop: int | None = None) -> None:
        """Reads what an earlier run or another process stored."""
        self._rebuild.catch_up(self._remasked_page if self.exporters else self._page, stop)

    def _page(self, start: int, stop: int) -> list[Capture]:
        page = self._writer.read(self._reader.page, start, stop) or []
        if any(capture.is_outdated for capture in page):
            from relay.indexer.format_1 import upgrade_through

            upgrade_through(self._writer, self._rebuild.registry, self.trace.id)
            return self._writer.read(self._reader.page, start, stop) or []
        return page

    def _remasked_page(self, start: int, stop: int) -> list[Capture]:
        """That run may have masked less than this one does."""
        return list(map(self._remask, self._page(start, stop)))

    def forget_what_was_read(self) -> None:
        """Those messages serve only to read back the next captures."""
        self._reader.forget()

    def take(self, item: Decoded | Bookmark, tally: Tally) -> None:
        """Only what this capture brought about is added to `tally`."""
        position = item.position if isinstance(item, Bookmark) else self._writer.stored_before(item.capture)
        if (replaced := self._writer.stores_replaced()) != self._stores_replaced:
            self._stores_replaced, self._rebuild.read_up_to = replaced, 0  # positions start again
        self.catch_up(position)
        events_before, masked_before = len(self.trace.events), self.trace.masked_values
        if isinstance(item, Bookmark):
            self._read_back(position)
        else:
            self.forget_what_was_read()
            if item.capture.position is None or position >= self._rebuild.read_up_to:
                self._rebuild.feed(item.capture, item)
        self._active_at, self.awaits_close = time.monotonic(), False
        tally.add(self.trace.events[events_before:])
        tally.masked_values += self.trace.masked_values - masked_before

    def _read_back(self, position: int) -> None:
        if self.trace.captures <= position:
            self._rebuild.catch_up(self._page, position + 1)  # this run masked it
        elif position >= self._rebuild.read_up_to:  # the trace holds captures that the store has lost
            for capture in self._page(position, position + 1):
                self._rebuild.feed(capture)

    @property
    def is_behind(self) -> bool:
        return any(feed.wants_more_time for feed in self._feeds.values())

    @property
    def is_in_transit(self) -> bool:
        return any(feed.is_in_transit for feed in self._feeds.values())

    def awaits(self, exporters: Iterable[Exporter]) -> bool:
        return any(self._feeds[each].pending for each in exporters if each in self._feeds)

    def advance(self, *, final: bool = False) -> None:
        while self._rebuild.faults:
            self._health.count("captures not understood", f"a fault in relay at {self._rebuild.faults.pop()}")
        if not self.trace.segments:
            return
        if self._derived != self.trace.captures:
            self._derived = self.trace.captures
            self._writer.write(Update(self.trace, self._stamp).apply)
        for exporter in self.exporters:
            if final or time.monotonic() >= self._retry_at.get(exporter, 0):
                self._advance_feed(exporter, final)
        self.save_cursors(final=final)

    def _advance_feed(self, exporter: Exporter, final: bool) -> None:
        key = exporter.destination.key
        try:
            if exporter not in self._feeds:
                cursor = self._writer.read(cursors.cursor, self.trace.id, key) or Cursor()
                self._feeds[exporter] = exporter.feed_for(self.trace, cursor.delivered_of(self.trace))
            self._feeds[exporter].advance(final=final)
        except Exception as error:  # one exporter's failure touches no other
            log.debug("%s failed", key, exc_info=True)
            self._retry_at[exporter] = time.monotonic() + _RETRY_SECONDS
            cause = error.strerror if isinstance(error, OSError) else repr(error)
            self._health.fail(key, f"cannot export: {cause}. The store has the events; relay will retry.")

    def save_cursors(self, *, final: bool = False) -> None:
        """A file tells for itself how far it got, so only a backend's cursor needs saving as it moves."""
        for exporter, feed in self._feeds.items():
            if final or exporter.is_remote:
                self._save_cursor(exporter, feed)

    def _save_cursor(self, exporter: Exporter, feed: Feed) -> None:
        pending, delivered = feed.pending, feed.delivered  # in this order, since a backend's thread moves them
        if self._saved.get(exporter) != (delivered, pending):
            self._saved[exporter] = delivered, pending
            reached = Cursor.after(self.trace, delivered)
            self._writer.write(cursors.save, self.trace.id, exporter.destination, reached, pending)
