"""Brings stored rows up to date, after an upgrade, a change of prices, or a run that died before it wrote them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from relay.indexer.format_1 import upgrade_stored
from relay.indexer.indexer import Indexer
from relay.indexer.rebuild import Rebuild
from relay.indexer.rows import repriced
from relay.indexer.session import SessionIndex
from relay.indexer.stale import stale_sessions
from relay.prices.pricing import Prices
from relay.spec.registry import Registry
from relay.store import facts, ownership, search_index
from relay.store.blobs import DamagedError
from relay.store.captures import pages_of
from relay.store.database import Database
from relay.store.facts import Stale
from relay.store.sessions import Filter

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
