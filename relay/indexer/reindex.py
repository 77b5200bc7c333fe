"""Writes the rows of sessions that no live run is indexing.

Rows go stale after an upgrade, a change of prices, or a run that died before it wrote them. `reindex` is the fast way
to mend them: it holds a whole session in memory, and writes many small ones in one transaction. `SessionIndex` works a
page at a time in bounded memory, for an import and for a daemon that has a moment to spare.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from relay.indexer.format_1 import upgrade_stored
from relay.indexer.indexer import Indexer, indexed_up_to
from relay.indexer.rebuild import BoundedRebuild, Rebuild
from relay.indexer.rows import repriced
from relay.indexer.stale import stale_sessions
from relay.model.captures import Capture
from relay.model.spans import ModelCall
from relay.model.trace import ForgottenError
from relay.prices.pricing import Prices
from relay.spec.registry import Registry
from relay.store import facts, ownership, search_index
from relay.store.blobs import DamagedError
from relay.store.captures import pages_of
from relay.store.database import Database
from relay.store.facts import Stale
from relay.store.sessions import Filter

_PAGE = 200
_ROWS_AT_ONCE = 2000  # A transaction for each small session would write far more than the rows.

_Write = Callable[[Database], None]


def reindex(database: Database, registry: Registry, sessions: Iterable[Stale]) -> Iterator[str]:
    """Do that work, and yield the faults that it meets. Each session changes whole, so it may be stopped anywhere."""
    prices = Prices({})
    writes: list[_Write] = []
    rows = 0
    for place, stale in enumerate(sessions):
        if not place:
            writes.append(search_index.drop_if_outdated)
        number = database.number_of(stale.session) or 0
        try:
            for write, size, faults in _work_on(database, registry, prices, stale, number):
                writes.append(write)
                rows += size
                yield from (f"left out {fault}" for fault in faults)
        except DamagedError as error:
            yield f"session {stale.session} is damaged, so its totals are as they were: {error}"
        if rows > _ROWS_AT_ONCE:
            _write(database, writes)
            writes, rows = [], 0
    _write(database, writes)


def reindex_in_steps(database: Database, registry: Registry, session: str) -> Iterator[object]:
    """Do the same for one session in short steps and bounded memory, unless a live run has it."""
    if session in ownership.in_use(database):
        return
    alone = Filter(session=session)  # Another process may have done it by now.
    if any(each.needs_rows for each in stale_sessions(database, alone)):
        upgrade_stored(database, registry, session)
        yield from SessionIndex(database, session, registry, Prices({}), writes=True).read_stored()
    yield list(reindex(database, registry, stale_sessions(database, alone)))


def _work_on(
    database: Database, registry: Registry, prices: Prices, stale: Stale, number: int
) -> Iterator[tuple[_Write, int, list[str]]]:
    """Yield each write, with about how many rows it holds, and the faults met in making it."""
    needs_rebuild = stale.needs_rows
    if stale.needs_prices and not needs_rebuild:
        indexed = facts.versions_of(database, number).indexed
        if (charges := repriced(facts.charges_with_terms(database, number), prices)) is None:
            needs_rebuild = True
        else:
            yield lambda store: facts.save_charges(store, number, indexed, charges, prices.stamp), len(charges), []
    if needs_rebuild:
        upgrade_stored(database, registry, stale.session)
        rebuild = Rebuild(stale.session, registry, prices.of_call)
        rebuild.catch_up(pages_of(database, stale.session))
        update = Indexer(rebuild.trace, registry.adapters, prices).update()
        yield update.apply, len(update.rows), rebuild.faults
    if stale.needs_search:
        yield partial(search_index.index, session=number), facts.versions_of(database, number).spans, []


def _write(database: Database, writes: list[_Write]) -> None:
    if writes:
        with database.transaction():
            for write in writes:
                write(database)


class SessionIndex(BoundedRebuild):
    """A session's rebuild, with the indexer that writes its rows."""

    def __init__(self, database: Database, session: str, registry: Registry, prices: Prices, *, writes: bool) -> None:
        super().__init__(session, registry, prices.of_call, pages_of(database, session))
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
