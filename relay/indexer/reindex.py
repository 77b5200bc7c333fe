"""Writes the rows of sessions that no live run is indexing.

Rows go stale after an upgrade, a change of prices, or a run that died before it wrote them. `reindex` is the fast way
to mend them: it holds a whole session in memory, and writes many small ones in one transaction. `SessionIndex` works a
page at a time in bounded memory, for an import and for a daemon that has a moment to spare.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from relay.indexer.format_1 import upgrade_stored
from relay.indexer.indexer import Indexer, State, Update, indexed_up_to
from relay.indexer.rebuild import BoundedRebuild, Rebuild
from relay.indexer.rows import repriced
from relay.indexer.stale import stale_sessions
from relay.model.captures import Capture
from relay.model.spans import ModelCall
from relay.model.trace import ForgottenError
from relay.prices.pricing import Prices
from relay.spec.registry import Registry
from relay.store import captures, facts, ownership, search_index, sessions
from relay.store.blobs import DamagedError
from relay.store.captures import pages_of
from relay.store.database import Database
from relay.store.facts import Stale
from relay.store.sessions import Filter
from relay.util.clock import now

_PAGE = 200
_RECALLED = 8  # captures, among which is the last model call
_ROWS_AT_ONCE = 2000  # A transaction for each small session would write far more than the rows.

_Write = Callable[[Database], None]


def reindex(database: Database, registry: Registry, stale_ones: Iterable[Stale]) -> Iterator[str]:
    """Do that work, and yield the faults that it meets. Each session changes whole, so it may be stopped anywhere."""
    prices = Prices({})
    writes: list[_Write] = []
    rows = 0
    for place, stale in enumerate(stale_ones):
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
        index = SessionIndex(database, session, registry, Prices({}), writes=True)
        yield from index.read_stored()
        index.finish(now())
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
        rebuild.end_if_idle(now())
        update = Indexer(rebuild.trace, registry.adapters, prices).update()
        yield update.apply, len(update.rows), rebuild.faults
    if stale.needs_search:
        yield partial(search_index.index, session=number), facts.versions_of(database, number).spans, []


def _write(database: Database, writes: list[_Write]) -> None:
    if writes:
        with database.transaction():
            for write in writes:
                with database.packer.in_blocks():
                    write(database)


class OvertakenError(Exception):
    """Another process has stored captures since these were worked out."""


class SessionIndex(BoundedRebuild):
    """A session's rebuild, with the indexer that writes its rows."""

    def __init__(self, database: Database, session: str, registry: Registry, prices: Prices, *, writes: bool) -> None:
        super().__init__(session, registry, prices.of_call, self._page)
        self._database = database
        self._prices = prices
        self._writes = writes
        self._stored = pages_of(database, session)
        self.restored_captures = 0
        self._unstored: Sequence[Capture] = ()
        self._indexer = self._new_indexer()

    def _page(self, start: int, stop: int) -> list[Capture]:
        return self._stored(start, stop) or [each for each in self._unstored if start <= (each.position or 0) < stop]

    def _new_indexer(self, state: State | None = None) -> Indexer:
        indexed = indexed_up_to(self._database, self.trace.id)
        return Indexer(self.trace, self.registry.adapters, self._prices, indexed, state)

    def start_over(self) -> None:
        super().start_over()
        self._indexer = self._new_indexer()

    def restore(self, tracker: dict[str, Any], indexer: State) -> bool:
        """Go on from a checkpoint, if the session's rows have got as far. Return whether they have."""
        if indexed_up_to(self._database, self.trace.id) < (captures := tracker["trace"].captures):
            return False
        self.tracker.restore(tracker)
        self.restored_captures = captures
        self._indexer = self._new_indexer(indexer)
        self._stored(captures - _RECALLED, captures)  # The history that they hold must not be stored again.
        return True

    def pruned(self) -> tuple[dict[str, Any], State]:
        """Forget what is finished, and return what a checkpoint must keep."""
        self._indexer.prune()
        self.tracker.prune()
        return self.tracker.state(), self._indexer.state

    def read_stored(
        self, before: Callable[[Capture], None] = lambda _: None
    ) -> Iterator[tuple[Capture, list[ModelCall]]]:
        """Take in the session's stored captures. Yield each, with the model calls that it began or ended."""
        while page := self.pages(self.trace.captures, self.trace.captures + _PAGE):
            for capture in page:
                before(capture)
                yield capture, [event.span for event in self.take(capture) if isinstance(event.span, ModelCall)]
            self._write(lambda: None)

    def add(self, batch: Sequence[Capture], before: Callable[[], None] = lambda: None) -> None:
        """Append captures, and write their rows. They are tracked first, so that other writers wait less.

        `before` is called within the transaction.
        """
        start, self._unstored = self.trace.captures, batch
        for position, capture in enumerate(batch, start):
            capture.position = position
        for capture in batch:
            self.take(capture)

        def append() -> None:
            before()
            if sessions.captures_in(self._database, self.trace.id) != start:
                raise OvertakenError
            captures.append(self._database, batch, None)

        self._write(append)
        self._unstored = ()

    def finish(self, now: int, before: Callable[[], None] = lambda: None) -> None:
        """Write the rows of the session as it stands, ended if it is idle. The index is of no use afterwards."""
        try:
            self.end_if_idle(now)
        except ForgottenError:
            self.start_over()
            self.end_if_idle(now)
        self._write(before)

    def _write(self, before: Callable[[], None]) -> None:
        if self._writes:
            update = self._update() if self.trace.segments else None
            with self._database.transaction(), self._database.packer.in_blocks():
                before()
                if update:
                    update.apply(self._database)
        if self.is_large:
            self.pruned()

    def _update(self) -> Update:
        try:
            return self._indexer.update()
        except ForgottenError:
            self.start_over()
            return self._indexer.update()
