"""Upgrades a session that store format 1 recorded, once, so that the tracker need know nothing of that format.

Format 1 made a span's id from the number of events before it, and counted a destination's progress in events too.
Here the session is tracked with that count. Each old id is then written into the capture that starts its span, so it
travels with bundles and copies, and each count becomes a cursor.
"""

import logging
from collections.abc import Iterator

from relay.indexer.rebuild import PAGE, Pages, Rebuild
from relay.model.captures import Capture, ResponseCapture
from relay.model.messages import digest
from relay.model.observations import Decoded, Observation, SubagentSeen, TurnEnded
from relay.model.trace import Cursor, Trace
from relay.prices.pricing import Prices
from relay.spec.registry import Registry
from relay.store.captures import CaptureReader, pages_of
from relay.store.database import Database
from relay.store.upgrades import Outdated, Upgrade, outdated, save
from relay.store.writer import Writer
from relay.tracker.decode import decode_capture
from relay.tracker.spans import Ids, SpanKey, uuid7
from relay.util.errors import RelayError
from relay.util.structs import replace

log = logging.getLogger("relay")
_TRIES = 20  # other relay processes take the store's lock all the time
# The kinds of span that format 1 had. Whatever the tracker newly emits must take a kind of its own.
_WORK = ("segment", "turn", "subagent", "side task", "model call", "tool call")
_MARKS = ("compaction", "hook", "late report", "announced call not seen", "reply rejected")


def upgrade_stored(database: Database, registry: Registry, session: str) -> None:
    """Upgrade the session if it needs that. It changes in one transaction, so this may be stopped anywhere."""
    while old := outdated(database, session):
        upgrade = _upgrade_of(old, pages_of(database, session), registry)
        with database.transaction():
            save(database, upgrade)


def upgrade_through(writer: Writer, registry: Registry, session: str) -> None:
    """Do the same for a run that is recording. Raise RelayError if that fails, so that nothing is exported twice."""
    reader = CaptureReader(session)
    while old := writer.read(outdated, session):
        upgrade = _upgrade_of(old, lambda start, stop: writer.read(reader.page, start, stop), registry)
        if all(writer.attempt(save, upgrade) is None for _ in range(_TRIES)):
            raise RelayError(f"session {session} cannot be upgraded until the store can be written")


def _upgrade_of(old: Outdated, pages: Pages, registry: Registry) -> Upgrade:
    """Track the session as format 1 did, and return what must be stored."""
    counter = _EventCounter(old.session, registry)
    for start in range(0, old.captures, PAGE):
        if (page := pages(start, min(start + PAGE, old.captures))) is None:
            raise RelayError(f"session {old.session} cannot be upgraded until the store can be read")
        for capture in page:
            counter.feed(capture)
    return counter.upgrade(old)


class _RecordedIds(Ids):
    """Gives today's ids, even where an old one is already kept, and notes the kind of each."""

    def __init__(self, session: str) -> None:
        super().__init__(session)
        self.kinds: dict[str, str] = {}

    def keep_from(self, capture: Capture) -> None:
        pass

    def new(self, key: SpanKey) -> str:
        span_id = super().new(key)
        self.kinds[span_id] = key.kind
        return span_id


class _EventCounter:
    """Feeds a session to today's tracker, and picks out the events that format 1 had."""

    def __init__(self, session: str, registry: Registry) -> None:
        self._registry = registry
        self._ids = _RecordedIds(session)
        self._rebuild = Rebuild(session, registry, Prices({}).of_call, self._ids)
        self._kept_ids: dict[int, dict[str, str]] = {}  # by the position of each capture of format 1
        self._subagents = {""}

    def feed(self, capture: Capture) -> None:
        if capture.version == 1:
            self._kept_ids[capture.position or 0] = {}
            if isinstance(capture, ResponseCapture):
                capture.is_final = True
        try:
            decoded = decode_capture(capture, self._registry)
        except Exception:  # every later rebuild reports it
            log.debug("cannot interpret a capture", exc_info=True)
            return
        self._rebuild.feed(capture, replace(decoded, observations=list(self._observations_in(decoded))))

    def _observations_in(self, decoded: Decoded) -> Iterator[Observation]:
        """Format 1 counted a subagent wherever a turn ended under an id that it had not met."""
        subagent = decoded.attribution.subagent
        for observation in decoded.observations:
            if isinstance(observation, TurnEnded) and subagent not in self._subagents and decoded.capture.version == 1:
                yield SubagentSeen(subagent)
            self._subagents.add(subagent)
            yield observation

    def upgrade(self, old: Outdated) -> Upgrade:
        trace = self._rebuild.trace
        old_ids: dict[str, str] = {}
        counted: list[int] = []  # the places in `trace.events` of format 1's events
        for place, (span, is_end, position) in enumerate(trace.events):
            if position not in self._kept_ids:
                continue
            if not is_end and self._ids.kinds[span.id] in _WORK + _MARKS:
                old_ids[span.id] = uuid7(span.started, digest(trace.id, len(counted), span.started))
                self._kept_ids[position][span.id] = old_ids[span.id]
            if span.id in old_ids:
                counted.append(place)
        for event in trace.events:
            event.span.id = old_ids.get(event.span.id, event.span.id)
        cursors = {key: _cursor_after(trace, counted[:count]) for key, count in old.delivered.items()}
        return Upgrade(old, self._kept_ids, cursors)


def _cursor_after(trace: Trace, places: list[int]) -> Cursor:
    return Cursor.after(trace, places[-1] + 1) if places else Cursor()
