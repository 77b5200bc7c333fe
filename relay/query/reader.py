"""The store, opened for reading, with the extensions and prices that give it meaning."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from relay.prices.pricing import Prices
from relay.query.listing import resolve, resolve_run
from relay.spec.registry import Registry
from relay.store import sessions
from relay.store.database import Database
from relay.store.sessions import Filter, StoredSession
from relay.store.tags import spelled
from relay.util.errors import RelayError
from relay.util.jsonio import clean

if TYPE_CHECKING:
    from relay.model.trace import Trace


class Reader:
    """A connection that changes nothing."""

    def __init__(
        self, database: Database, prices: Prices, registry: Registry, importable: Callable[[], int] = lambda: 0
    ) -> None:
        """`importable` counts the sessions in the agents' own logs."""
        self.database = database
        self.prices = prices
        self.registry = registry
        self._importable = cache(importable)  # The page asks every second.

    def session(self, session: str) -> StoredSession:
        """Return the session with exactly this id."""
        if not (found := sessions.newest_first(self.database, Filter(session=session))):
            raise RelayError(f"session {session} is not in the store. List them with: relay sessions")
        return found[0]

    def indexed(self, session: str) -> StoredSession:
        """Return a session that has rows to show."""
        if not (stored := self.session(session)).summary.spans:
            raise RelayError(f"nothing in session {session} could be read yet. Run relay doctor if that lasts.")
        return stored

    def named(self, name: str) -> StoredSession:
        return self.indexed(self.resolve(name))

    def trace(self, session: str, stop: int | None = None) -> "Trace":
        """Rebuild a session from its captures, or from those before `stop`. Only export and replay need so much."""
        from relay.indexer.rebuild import Rebuild
        from relay.store.captures import pages_of

        rebuild = Rebuild(session, self.registry, self.prices.in_folder(self.session(session).summary.folder).of_call)
        rebuild.catch_up(pages_of(self.database, session), stop)
        if not rebuild.trace.segments:
            raise RelayError(f"nothing in session {session} could be read. Run relay doctor.")
        return rebuild.trace

    def resolve(self, name: str) -> str:
        """Return the id of a session, by whatever a person may call it."""
        try:
            return resolve(self.database, name)
        except RelayError as error:
            raise RelayError(f"{error} {self.import_offer()}".strip()) from None

    def import_offer(self) -> str:
        """Return an offer to import, while the store is empty."""
        if sessions.total(self.database, Filter()) or not (number := self._importable()):
            return ""
        found = "1 past session" if number == 1 else f"{number:,} past sessions"
        return f"Your agents' own logs hold {found}, which you can bring in with: relay import"


@dataclass
class Choice:
    agent: str | None = None
    project: str | None = None
    since: int | None = None
    until: int | None = None
    run: str | None = None
    tag: str | None = None
    failed: bool = False

    def as_filter(self, reader: Reader) -> Filter:
        spec = reader.registry.agents_by_name.get(self.agent or "")
        if self.project == "":
            raise RelayError("--project is empty. Give a folder, such as ., or a folder's name.")
        return Filter(
            agent=spec.name if spec else self.agent and clean(self.agent),
            project=self.project and _project(self.project),
            since=self.since,
            until=self.until,
            run=None if self.run is None else resolve_run(reader.database, self.run),
            tag=None if self.tag is None else spelled(self.tag),
            has_failures=self.failed,
        )


def _project(given: str) -> str:
    """Return a folder's repository. A bare name is kept, since it may be any project's."""
    from relay.util.git import repository_root

    is_a_path = "/" in given or given.startswith((".", "~"))
    return (repository_root(os.path.abspath(os.path.expanduser(given))) if is_a_path else "") or given
