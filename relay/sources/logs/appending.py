"""Adds captures to a session and keeps its derived rows in step, in memory that its content does not fill."""

from collections.abc import Callable, Sequence

from relay.indexer.rebuild import Rebuild
from relay.indexer.reindex import stamp_of
from relay.model.captures import Capture, CloseCapture
from relay.model.trace import Trace
from relay.prices.pricing import Prices
from relay.spec.registry import Registry
from relay.store import captures, derived, sessions
from relay.store.database import Database

IMPORTED = "imported"  # the reason of the close that an import adds
CAPTURES_AT_ONCE = 200  # live runs wait for each transaction


class Appender:
    """Owns one session's rebuild."""

    def __init__(self, database: Database, session: str, registry: Registry, prices: Prices, *, writes: bool) -> None:
        self.rebuild = Rebuild(session, registry, prices.of_call)
        self.trace = self.rebuild.trace
        self._database = database
        self._stamp = stamp_of(registry, prices)
        self._derives = writes

    def catch_up(self, on_fed: Callable[[Capture, Trace], None], *, reopens: bool = False) -> None:
        """With `reopens`, work that an earlier import closed for its long silence can go on."""
        pages = captures.pages_of(self._database, self.trace.id)
        while page := pages(self.trace.captures, self.trace.captures + CAPTURES_AT_ONCE):
            for capture in page:
                if reopens and self._cuts_work_short(capture) and self._take_back(capture):
                    return
                self.rebuild.feed(capture)
                on_fed(capture, self.trace)
            if self._derives:
                with self._database.transaction():
                    self._derive()
            self.rebuild.tracker.shed_content()

    def _cuts_work_short(self, capture: Capture) -> bool:
        is_an_imports_close = isinstance(capture, CloseCapture) and capture.reason == IMPORTED
        return is_an_imports_close and self.rebuild.tracker.has_unended_work

    def _take_back(self, close: Capture) -> bool:
        """False if the session has gone on since."""
        with self._database.transaction():
            is_last = sessions.captures_in(self._database, self.trace.id) - 1 == close.position
            if is_last:
                captures.remove_last(self._database, self.trace.id)
        return is_last

    def append(self, batch: Sequence[Capture]) -> None:
        """Within a transaction."""
        for capture, position in zip(batch, captures.append(self._database, batch, None), strict=True):
            capture.position = position
            self._derives &= capture.position == self.trace.captures  # else a live run has added some too
            self.rebuild.feed(capture)
        self._derive()
        self.rebuild.tracker.shed_content()

    def _derive(self) -> None:
        if self._derives and self.trace.segments:
            derived.Update(self.trace, self._stamp).apply(self._database)
