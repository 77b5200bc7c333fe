"""Brings stored rows up to date, after an upgrade, a change of prices, or a run that died before it wrote them."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from pathlib import Path

from relay.prices.pricing import Prices
from relay.spec.registry import Registry
from relay.store import facts, ownership, search_index
from relay.store.blobs import DamagedError
from relay.store.database import Database
from relay.store.facts import Stale, Versions
from relay.store.sessions import Filter
from relay.tracker import TRACKER_VERSION

_ROWS_AT_ONCE = 2000  # A transaction for each small session would write far more than the rows.

_Write = Callable[[Database], None]


def stale_sessions(database: Database, chosen: Filter | None = None, *, for_search: bool = True) -> list[Stale]:
    """Return the sessions that need some work, the newest first. A live run indexes its own new captures."""
    current = Versions(TRACKER_VERSION, Prices({}).stamp, search_index.SEARCH_VERSION)
    stale = facts.stale_sessions(database, current, chosen or Filter())
    in_use = ownership.in_use(database) if any(each.is_behind for each in stale) else set()
    stale = [each._replace(is_behind=each.is_behind and each.session not in in_use) for each in stale]
    return [each for each in stale if each.needs_rows or each.needs_prices or (each.needs_search and for_search)]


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


def reindex_in_steps(path: Path, registry: Registry) -> Generator[object, None, None]:
    """Do the same work in short steps and bounded memory, for a run that has a moment to spare.

    A report in an agent's sandbox cannot write, so it sees only the sessions that something else has indexed.
    """
    with contextlib.closing(Database(path, patience=2)) as database:
        for session in [each.session for each in stale_sessions(database)]:
            from relay.indexer.format_1 import upgrade_stored
            from relay.indexer.session import SessionIndex

            if session in ownership.in_use(database):
                continue
            alone = Filter(session=session)  # Another process may have done it by now.
            if any(each.needs_rows for each in stale_sessions(database, alone)):
                upgrade_stored(database, registry, session)
                yield from SessionIndex(database, session, registry, Prices({}), writes=True).read_stored()
            yield list(reindex(database, registry, stale_sessions(database, alone)))


def _work_on(
    database: Database, registry: Registry, prices: Prices, stale: Stale, number: int
) -> Iterator[tuple[_Write, int, list[str]]]:
    """Yield each write, with about how many rows it holds, and the faults met in making it."""
    from relay.indexer.format_1 import upgrade_stored
    from relay.indexer.indexer import Indexer
    from relay.indexer.rebuild import Rebuild
    from relay.indexer.rows import repriced
    from relay.store.captures import pages_of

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
