"""The store, opened for reading, with the extensions and prices that give it meaning."""

import os
from typing import TYPE_CHECKING

from relay.model.trace import Trace
from relay.prices.pricing import Prices
from relay.query.listing import resolve
from relay.spec.registry import Registry
from relay.store import sessions
from relay.store.captures import pages_of
from relay.store.database import Database, open_for_reading
from relay.store.sessions import Filter
from relay.util.errors import RelayError
from relay.util.lru import Lru

if TYPE_CHECKING:
    from relay.indexer.rebuild import Rebuild


class Reader:
    """Owns the traces that were last asked for. It changes nothing."""

    def __init__(self, database: Database, prices: Prices, registry: Registry) -> None:
        self.database = database
        self.prices = prices
        self.registry = registry
        self._rebuilds: Lru[tuple[int | None, str], Rebuild] = Lru(4)
        self._importable: int | None = None

    def reopened(self) -> "Reader":
        """For another thread."""
        database = open_for_reading(self.database.path)
        database.forbid_writes()
        return Reader(database, self.prices, self.registry)

    def rebuild(self, session: str, most: int | None = None) -> "Rebuild":
        """Of the session with exactly this id: up to date, or else `most` captures further than it was.

        Asking again reads only what it has not read yet.
        """
        from relay.indexer.rebuild import Rebuild

        key = self.database.number_of(session), session  # it may have been removed, and recorded anew
        if key[0] is None:
            raise RelayError(f"session {session} is not in the store. List them with: relay sessions")
        rebuild = self._rebuilds.get(key) or self._rebuilds.put(
            key, Rebuild(session, self.registry, self.prices.of_call)
        )
        pages = pages_of(self.database, session)
        if most:
            rebuild.catch_up(pages, rebuild.trace.captures + most)
        if not (most and rebuild.trace.segments):
            rebuild.catch_up(pages)
        if not rebuild.trace.segments:
            raise RelayError(f"nothing in session {session} could be read. Run relay doctor.")
        return rebuild

    def trace(self, session: str) -> Trace:
        return self.rebuild(session).trace

    def named(self, name: str) -> Trace:
        return self.trace(self.resolve(name))

    def resolve(self, name: str) -> str:
        """The id of a session, by whatever a person may call it."""
        try:
            return resolve(self.database, name)
        except RelayError as error:
            raise RelayError(f"{error} {self.import_offer()}".strip()) from None

    def import_offer(self) -> str:
        """Only while the store is empty. The logs are counted once, since the page asks every second."""
        if sessions.total(self.database, Filter()):
            return ""
        if self._importable is None:
            from relay.sources.logs.discovery import importable

            self._importable = importable(self.database, self.registry.agents, os.environ)
        if not self._importable:
            return ""
        found = "1 past session" if self._importable == 1 else f"{self._importable:,} past sessions"
        return f"Your agents' own logs hold {found}, which you can bring in with: relay import"
