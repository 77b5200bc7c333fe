"""Makes sessions' derived rows anew, when another version made them or a run died before it had."""

from collections.abc import Iterable, Iterator

from relay.prices.pricing import Prices
from relay.spec.registry import Registry
from relay.store import derived, ownership
from relay.store.blobs import DamagedError
from relay.store.captures import pages_of
from relay.store.database import Database
from relay.tracker import TRACKER_VERSION

_WEIGHT_AT_ONCE = 500_000  # a transaction for each small session would write far more than the rows


def stamp_of(registry: Registry, prices: Prices) -> str:
    """The extensions are in it, since a program's traffic is read with every agent's markers."""
    extensions = ",".join(spec.name for spec in registry.agents) + "," + ",".join(api.name for api in registry.apis)
    return f"tracker-{TRACKER_VERSION} {prices.stamp} {extensions}"


def sessions_to_derive(database: Database, registry: Registry, *, everything: bool = False) -> list[str]:
    """Those that a live run is recording are left to it."""
    stale = derived.stale_sessions(database, None if everything else stamp_of(registry, Prices({})))
    in_use = ownership.in_use(database) if stale else set()
    return [session for session in stale if session not in in_use]


def derive_anew(database: Database, registry: Registry, sessions: Iterable[str]) -> Iterator[str]:
    """Each session changes whole, so it may be stopped anywhere. Yields the faults that it meets."""
    from relay.indexer.format_1 import upgrade_stored
    from relay.indexer.rebuild import Rebuild

    prices = Prices({})
    stamp = stamp_of(registry, prices)
    updates: list[derived.Update] = []
    weight = 0
    for session in sessions:
        rebuild = Rebuild(session, registry, prices.of_call)
        try:
            upgrade_stored(database, registry, session)
            rebuild.catch_up(pages_of(database, session))
        except DamagedError as error:
            yield f"session {session} is damaged, so its totals are as they were: {error}"
            continue
        updates.append(derived.Update(rebuild.trace, stamp))
        weight += rebuild.tracker.weight
        if weight > _WEIGHT_AT_ONCE:
            _apply(database, updates)
            updates, weight = [], 0
        yield from (f"left out {fault}" for fault in rebuild.faults)
    _apply(database, updates)


def _apply(database: Database, updates: list[derived.Update]) -> None:
    if updates:
        with database.transaction():
            for update in updates:
                update.apply(database, anew=True)
