"""Keeps one session's rows in step with the captures that an import stores, in bounded memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from relay.indexer.indexer import Indexer, indexed_up_to
from relay.indexer.rebuild import BoundedRebuild
from relay.model.captures import Capture
from relay.model.spans import ModelCall
from relay.model.trace import ForgottenError
from relay.prices.pricing import Prices
from relay.spec.registry import Registry
from relay.store import captures
from relay.store.database import Database

_PAGE = 200


class SessionIndex(BoundedRebuild):
    """A session's rebuild, with the indexer that writes its rows."""

    def __init__(self, database: Database, session: str, registry: Registry, prices: Prices, *, writes: bool) -> None:
        super().__init__(session, registry, prices.of_call, captures.pages_of(database, session))
        self._database = database
        self._prices = prices
        self._writes = writes
        self._indexer = self._new_indexer()

    def _new_indexer(self) -> Indexer:
        return Indexer(self.trace, self.registry.adapters, self._prices, indexed_up_to(self._database, self.trace.id))

    def start_over(self) -> None:
        super().start_over()
        self._indexer = self._new_indexer()

    def read_stored(
        self, stops_at: Callable[[Capture], bool] = lambda _: False
    ) -> Iterator[tuple[Capture, list[ModelCall]]]:
        """Take in the session's stored captures. Yield each, with the model calls that it began or ended."""
        while page := self.pages(self.trace.captures, self.trace.captures + _PAGE):
            for capture in page:
                if stops_at(capture):
                    return
                yield capture, [event.span for event in self.take(capture) if isinstance(event.span, ModelCall)]
            with self._database.transaction() if self._writes else contextlib.nullcontext():
                self._write_rows_and_prune()

    def add(self, batch: Sequence[Capture]) -> None:
        """Take in captures that were just appended, within the same transaction."""
        for capture in batch:
            self._writes &= capture.position == self.trace.captures  # else a live run has added some too
            self.take(capture)
        self._write_rows_and_prune()

    def _write_rows_and_prune(self) -> None:
        if self._writes and self.trace.segments:
            try:
                update = self._indexer.update()
            except ForgottenError:
                self.start_over()
                update = self._indexer.update()
            update.apply(self._database)
        if self.is_large:
            self._indexer.prune()
            self.tracker.prune()
