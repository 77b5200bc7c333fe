"""Keeps one session's rows in step with the captures that an import stores, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence

from relay.indexer.indexer import Indexer, indexed_up_to
from relay.indexer.rebuild import MOST_WEIGHT, Rebuild
from relay.model.captures import Capture
from relay.model.spans import ModelCall
from relay.model.trace import ForgottenError, Trace
from relay.prices.pricing import Prices
from relay.spec.registry import Registry
from relay.store import captures
from relay.store.database import Database

_PAGE = 200


class SessionIndex:
    """Owns one session's rebuild, and prunes it whenever it has grown large."""

    def __init__(self, database: Database, session: str, registry: Registry, prices: Prices, *, writes: bool) -> None:
        self._database = database
        self._registry = registry
        self._prices = prices
        self._writes = writes
        self._prunes = True
        self._start(session)

    def _start(self, session: str) -> None:
        self._rebuild = Rebuild(session, self._registry, self._prices.of_call)
        indexed = indexed_up_to(self._database, session)
        self._indexer = Indexer(self.trace, self._registry.adapters, self._prices, indexed)

    def _start_over(self) -> None:
        """Rebuild what was pruned, and keep all of it from now on, so that no session is read more than twice."""
        session, stop = self.trace.id, self.trace.captures
        self._prunes = False
        self._start(session)
        self._rebuild.catch_up(captures.pages_of(self._database, session), stop)

    @property
    def trace(self) -> Trace:
        return self._rebuild.trace

    @property
    def faults(self) -> list[str]:
        return self._rebuild.faults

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
        pages = captures.pages_of(self._database, self.trace.id)
        while page := pages(self.trace.captures, self.trace.captures + _PAGE):
            for capture in page:
                if stops_at(capture):
                    return
                self._feed(capture)
                events = self.trace.events[self.trace.events_before(self.trace.captures - 1) :]
                yield capture, [event.span for event in events if isinstance(event.span, ModelCall)]
            if self._writes:
                with self._database.transaction():
                    self._write_rows()
            self._prune_if_large()

    def add(self, batch: Sequence[Capture]) -> None:
        """Take in captures that were just appended, within the same transaction."""
        for capture in batch:
            self._writes &= capture.position == self.trace.captures  # else a live run has added some too
            self._feed(capture)
        self._write_rows()
        self._prune_if_large()

    def _feed(self, capture: Capture) -> None:
        try:
            self._rebuild.feed(capture)
        except ForgottenError:
            self._start_over()
            self._rebuild.feed(capture)

    def _write_rows(self) -> None:
        if self._writes and self.trace.segments:
            try:
                update = self._indexer.update()
            except ForgottenError:
                self._start_over()
                update = self._indexer.update()
            update.apply(self._database)

    def _prune_if_large(self) -> None:
        if self._prunes and self._rebuild.tracker.weight > MOST_WEIGHT:
            self._indexer.prune()
            self._rebuild.tracker.prune()
