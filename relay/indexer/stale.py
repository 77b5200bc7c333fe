"""Tells which sessions' rows are out of date. Every report asks, so nothing here loads the indexer."""

from relay.prices.source import price_stamp
from relay.store import facts, ownership
from relay.store.database import Database
from relay.store.facts import Stale, Versions
from relay.store.search_index import SEARCH_VERSION
from relay.store.sessions import Filter
from relay.tracker import TRACKER_VERSION


def stale_sessions(database: Database, chosen: Filter | None = None, *, for_search: bool = True) -> list[Stale]:
    """Return the sessions that need some work, the newest first. A live run indexes its own new captures."""
    current = Versions(TRACKER_VERSION, price_stamp(), SEARCH_VERSION)
    stale = facts.stale_sessions(database, current, chosen or Filter())
    in_use = ownership.in_use(database) if any(each.is_behind for each in stale) else set()
    stale = [each._replace(is_behind=each.is_behind and each.session not in in_use) for each in stale]
    return [each for each in stale if each.needs_rows or each.needs_prices or (each.needs_search and for_search)]
