"""The store, opened for reading, with the extensions and prices that give it meaning."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from relay.model.money import Charge, Sums
from relay.prices.pricing import Prices
from relay.spec.registry import Registry
from relay.store import sessions
from relay.store.database import Database
from relay.store.sessions import Filter, StoredSession
from relay.store.tags import normalized
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.jsonio import clean
from relay.util.structs import replace

if TYPE_CHECKING:
    from relay.model.trace import Trace

K = TypeVar("K")
NOTHING_RECORDED = "no session has been recorded yet. Record one with a command from relay --help, or try relay demo."


class Reader:
    """Answers queries from a connection that changes nothing."""

    def __init__(self, database: Database, prices: Prices, registry: Registry) -> None:
        self.database = database
        self.prices = prices
        self.registry = registry

    def priced(self, folder: str, listed: Charge) -> Charge:
        """Return a stored charge at the user's own prices for its session's folder."""
        return self.prices.in_folder(folder).overlaid(listed)

    def sums(self, charges: Iterable[tuple[K, str, Charge]]) -> defaultdict[K, Sums]:
        """Add up stored charges by their keys. Each is given as its key, its folder and itself."""
        sums: defaultdict[K, Sums] = defaultdict(Sums)
        for key, folder, charge in charges:
            sums[key].add_charge(self.priced(folder, charge))
        return sums

    def session(self, session: str) -> StoredSession:
        """Return the session with exactly this id."""
        if not (found := sessions.find(self.database, session)):
            raise RelayError(f"session {session} is not in the store. List them with: relay sessions")
        return found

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
        if stop is None:
            rebuild.end_if_idle(now())
        if not rebuild.trace.segments:
            raise RelayError(f"nothing in session {session} could be read. Run relay doctor.")
        return rebuild.trace

    def resolve(self, name: str) -> str:
        """Return the id of a session, by whatever a person may call it."""
        return resolve(self.database, name)

    def resolve_filter(self, typed: Filter) -> Filter:
        """Return a filter that a person gave, with each name as the store has it."""
        spec = self.registry.agents_by_name.get(typed.agent or "")
        if typed.project == "":
            raise RelayError("--project is empty. Give a folder, such as ., or a folder's name.")
        return replace(
            typed,
            agent=spec.name if spec else typed.agent and clean(typed.agent),
            project=typed.project and _project(typed.project),
            run=None if typed.run is None else _resolve_run(self.database, typed.run),
            tag=None if typed.tag is None else normalized(typed.tag),
        )


def _project(given: str) -> str:
    """Return a folder's repository. A bare name is kept, since it may be any project's."""
    from relay.util.git import repository_root

    is_a_path = "/" in given or given.startswith((".", "~"))
    return (repository_root(os.path.abspath(os.path.expanduser(given))) if is_a_path else "") or given


def resolve(database: Database, name: str) -> str:
    """Return the id of the session that a person means by an id, a unique prefix of one, or `last`."""
    if name != "last":
        return _by_prefix(clean(name), partial(sessions.starting_with, database), "session", "relay sessions")
    if not (latest := sessions.newest_first(database, Filter(), 1)):
        raise RelayError(NOTHING_RECORDED)
    return latest[0].id


def _resolve_run(database: Database, name: str) -> str:
    """Return the id of the run that a person means, as `resolve` does for a session."""
    if name != "last":
        return _by_prefix(clean(name), partial(sessions.runs_starting_with, database), "run", "relay usage --by run")
    if not (run := sessions.latest_run(database)):
        raise RelayError("no run has been recorded yet. Record one with relay run, or try relay demo.")
    return run


def _by_prefix(prefix: str, starting_with: Callable[[str], list[str]], noun: str, command: str) -> str:
    if not (found := starting_with(prefix) if prefix else []):
        raise RelayError(f'no {noun}\'s id starts with "{prefix}". List them with: {command}')
    if len(found) > 1 and prefix not in found:
        raise RelayError(f'"{prefix}" starts several {noun}s ({", ".join(found[:5])}). Give more of the id.')
    return found[0]
