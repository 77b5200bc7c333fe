"""Keeps one session's rows in step with the captures that an import stores, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence

from relay.indexer.indexer import Indexer, indexed_up_to
from relay.indexer.rebuild import Rebuild
from relay.model.captures import Capture
from relay.model.spans import ModelCall
from relay.prices.pricing import Prices
from relay.spec.registry import Registry
from relay.store import captures
from relay.store.database import Database

_PAGE = 200


class SessionIndex:
    """Owns one session's rebuild. It drops the content of finished work as it goes."""

    def __init__(self, database: Database, session: str, registry: Registry, prices: Prices, *, writes: bool) -> None:
        self._rebuild = Rebuild(session, registry, prices.of_call)
        self.trace = self._rebuild.trace
        self.faults = self._rebuild.faults
        self._database = database
        self._indexer = Indexer(self.trace, registry.adapters, prices, indexed_up_to(database, session))
        self._writes = writes

    @property
    def is_open(self) -> bool:
        return self._rebuild.tracker.is_open

    @property
    def has_unended_work(self) -> bool:
        return self._rebuild.tracker.has_unended_work

    def read_stored(
        self, stops_at: Callable[[Capture], bool] = lambda _: False
    ) -> Iterator[tuple[Capture, list[ModelCall]]]:
        """Take in the session's stored captures. Yield each, with the model calls that it began or ended."""
        trace, pages = self.trace, captures.pages_of(self._database, self.trace.id)
        while page := pages(trace.captures, trace.captures + _PAGE):
            for capture in page:
                if stops_at(capture):
                    return
                before = len(trace.events)
                self._rebuild.feed(capture)
                yield capture, [event.span for event in trace.events[before:] if isinstance(event.span, ModelCall)]
            if self._writes:
                with self._database.transaction():
                    self._write_rows()

    def add(self, batch: Sequence[Capture]) -> None:
        """Take in captures that were just appended, within the same transaction."""
        for capture in batch:
            self._writes &= capture.position == self.trace.captures  # else a live run has added some too
            self._rebuild.feed(capture)
        self._write_rows()

    def _write_rows(self) -> None:
        if self._writes and self.trace.segments:
            self._indexer.update().apply(self._database)
