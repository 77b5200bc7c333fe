"""Takes back what was imported of a session, so that its log can be read anew.

That is needed when an entry was stored before all of it was logged, and when an earlier release read the log. Nothing
is lost by it: a turn that the log no longer has is kept, and so is all that a run recorded or that came before a run.
"""

import heapq
from collections.abc import Iterable, Iterator
from operator import attrgetter

from relay.model.captures import Capture, CloseCapture, LogCapture
from relay.model.entries import Call, Entry, Prompt, ToolResult
from relay.model.trace import IMPORTED
from relay.store import captures, cursors, imports, removal, sessions
from relay.store.database import Database

_Identity = tuple[str, int, str]


def _identity(entry: Entry) -> _Identity:
    """Return what is the same of an entry for every release, unlike its key."""
    at = entry.started if isinstance(entry, Call) else entry.at
    return entry.kind, at, entry.tool_id if isinstance(entry, ToolResult) else ""


def _is_imported(capture: Capture) -> bool:
    if isinstance(capture, CloseCapture):
        return capture.reason == IMPORTED
    return isinstance(capture, LogCapture) and not capture.gateway.run


class Mending:
    """Owns what is known of one session's earlier import. Use it within one transaction."""

    def __init__(self, database: Database, agent: str, session: str, logged: Iterable[Entry]) -> None:
        """Take back the imported captures at the session's end. `logged` is all that the log has now."""
        self._database = database
        self._agent, self._session = agent, session
        self._exported = cursors.times_of(database, session)
        self._in_log: set[object] = {name for entry in logged for name in (entry.key, _identity(entry))}
        self._staying: set[_Identity] = set()
        self._new_keys: list[str] = []  # of the staying entries, which the next import must not take again
        self._lacked: list[Entry] = []  # by the log
        start, keys = self._read_stored()
        captures.truncate(database, session, start)
        imports.forget_entries(database, agent, keys)

    def _read_stored(self) -> tuple[int, list[str]]:
        """Return the position after the last capture that a run stored, and the keys of the entries from there on."""
        start, keys, identities, turn = 0, list[str](), set[_Identity](), list[Entry]()
        for capture in captures.read_all(self._database, self._session):
            if isinstance(capture, LogCapture):
                entry = capture.entry
                identities.add(_identity(entry))
                keys.append(entry.key)
                if isinstance(entry, Prompt):
                    self._keep_if_billed(turn)
                if self._in_log.isdisjoint((entry.key, _identity(entry))):
                    turn.append(entry)
            if not _is_imported(capture):
                self._staying |= identities
                start, keys, identities, turn, self._lacked = (capture.position or 0) + 1, [], set(), [], []
        self._keep_if_billed(turn)
        return start, keys

    def _keep_if_billed(self, turn: list[Entry]) -> None:
        """Keep the entries of a turn that the log lacks, if a call is among them. Any others were a reader's fault."""
        if any(isinstance(entry, Call) for entry in turn):
            self._lacked += turn
        turn.clear()

    def entries(self, logged: Iterable[Entry]) -> Iterator[Entry]:
        """Yield the entries to import in place of those that were taken back."""
        return heapq.merge(self._lacked, self._new_among(logged), key=attrgetter("order"))

    def _new_among(self, logged: Iterable[Entry]) -> Iterator[Entry]:
        for entry in logged:
            if _identity(entry) in self._staying:
                self._new_keys.append(entry.key)
            else:
                yield entry

    def finish(self) -> None:
        number = self._database.number_of(self._session) or 0
        imports.note_entries(self._database, [(self._agent, key, number) for key in self._new_keys])
        cursors.move_to(self._database, self._session, self._exported)
        if number and not sessions.captures_in(self._database, self._session):
            removal.delete_rows(self._database, number)
