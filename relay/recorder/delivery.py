"""The recorder's second stage: from stored captures to records and exports, within bounded memory."""

import time
from collections.abc import Callable
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from relay.config.settings import MIB, Settings
from relay.model.captures import CloseCapture
from relay.model.observations import Decoded
from relay.model.raw import RawClose
from relay.recorder.export_queue import Bookmark, ExportQueue
from relay.recorder.tally import Tally
from relay.spec.exporter import Exporter
from relay.spec.registry import Registry
from relay.store import ownership
from relay.store.writer import Writer
from relay.util.health import Health

if TYPE_CHECKING:
    from relay.recorder.live_session import LiveSession, Services

_MAX_SESSIONS = 256
_SESSIONS_AT_ONCE = 100  # exporting their captures costs far more than taking them
_TAKING_SECONDS = 0.1
_READING_SECONDS = 0.05  # between two rounds of exports
_MAX_WEIGHT = 64 * MIB
_KEPT_WHATEVER_THEY_WEIGH = 4
_LINGER_SECONDS = 60  # after a session's end, for side calls and subagents that outlive it


class Delivery:
    """Owns the sessions that are in memory. It stores no capture: a close is only asked for, by what it returns."""

    def __init__(
        self,
        run: str,
        writer: Writer,
        registry: Registry,
        settings: Settings,
        exporters: list[Exporter],
        health: Health,
    ) -> None:
        self.queue = ExportQueue()
        self.tally = Tally()
        self.sessions: dict[str, LiveSession] = {}  # least recently active first
        self.exporters = exporters
        self.is_reading = False  # the last `advance` left stored captures unread for lack of time
        self._run = run
        self._writer = writer
        self._registry = registry
        self._settings = settings
        self._health = health
        self._idle_seconds = settings.limits.idle_session_seconds
        self._behind: dict[str, None] = {}
        self._evicted_unended: set[str] = set()
        self._adopted: set[str] = set()
        self._leaving: dict[str, LiveSession] = {}  # evicted, with items still on their way to a backend

    @property
    def has_work(self) -> bool:
        return bool(self._behind or self._leaving)

    @property
    def undelivered(self) -> int:
        """How many captures this run's own sessions must yet take before they can be indexed and exported."""
        unread = sum(self.sessions[each].unread for each in self._behind if each not in self._adopted)
        return len(self.queue) + unread

    @property
    def unread_own(self) -> int:
        """How many stored captures this run's own sessions have yet to read, for their whole traces too."""
        return sum(self.sessions[each].unread_in_all for each in self._behind if each not in self._adopted)

    @property
    def unread_adopted(self) -> int:
        return sum(self.sessions[each].unread_in_all for each in self._adopted)

    def take_a_slice(self, pause: Callable[[], None]) -> None:
        """Feed queued captures to their sessions for a moment, then index and export them."""
        touched = set()
        for item in self.queue.take(_TAKING_SECONDS):
            session = item.session if isinstance(item, Bookmark) else item.attribution.session
            self._take(session, item)
            touched.add(session)
            if len(touched) >= _SESSIONS_AT_ONCE:
                break
            pause()
        self.advance(pause=pause)

    def _take(self, session: str, item: Decoded | Bookmark) -> None:
        is_close = isinstance(item, Decoded) and isinstance(item.capture, CloseCapture)
        if not is_close and (session not in self.sessions or session in self._adopted):
            self.tally.sessions += 1
        if session in self._adopted:  # It is resumed here, so it gets our destinations from now on.
            if set(self.sessions[session].exporters) <= set(self.exporters):
                self._end_adoption(session)  # What has been rebuilt so far is kept.
            else:
                self._evict(self.sessions[session])
        self._pick_up(session, self.exporters).take(item)

    def adopt(self, session: str, exporters: list[Exporter]) -> None:
        """Deliver what an earlier run recorded, to that run's destinations."""
        is_in_hand = session in self.sessions or session in self._leaving
        if not is_in_hand and self._writer.attempt(ownership.take_for_delivery, session, self._run):
            self._adopted.add(session)
            self._pick_up(session, exporters).expect_all_stored()

    def _end_adoption(self, session: str) -> None:
        self._adopted.remove(session)
        self._writer.write(ownership.end_delivery, session, self._run)

    def _pick_up(self, session: str, exporters: list[Exporter]) -> "LiveSession":
        # A new feed would send again what the old one has on its way.
        live = self.sessions.pop(session, None) or self._leaving.pop(session, None)
        live = live or self._services.open(session, exporters)
        self._evicted_unended.discard(session)
        live.exporters = exporters
        self.sessions[session] = live
        self._behind[session] = None
        return live

    @cached_property
    def _services(self) -> "Services":
        """Load the tracker and the indexer with the first session, so that the agent's start does not wait for them."""
        from relay.recorder.live_session import Services

        return Services(self._writer, self._registry, self._settings, self._health, self.tally)

    def advance(self, *, final: bool = False, pause: Callable[[], None] = lambda: None) -> None:
        """Read stored captures for a moment, then index and export. `pause` is called between the steps."""
        try:
            self._read(pause)
        finally:  # One session that cannot be read must not stop the others.
            self._export(final, pause)

    def _export(self, final: bool, pause: Callable[[], None]) -> None:
        for session in list(self.sessions if final else self._behind):
            pause()
            live, is_adopted = self.sessions[session], session in self._adopted
            if is_adopted or not final or self._owns(session):
                live.advance(final=final or is_adopted)
            if live.is_behind:
                self._behind[session] = None
            else:
                self._behind.pop(session, None)
        for session, live in list(self._leaving.items()):
            if not live.is_in_transit:
                self._leaving.pop(session).close()
        self._writer.flush()
        self.is_reading |= any(self.sessions[session].unread for session in self._behind)

    def _read(self, pause: Callable[[], None]) -> None:
        """Let the shortest reading go first, so that a long rebuild holds up no other session."""
        deadline = time.monotonic() + _READING_SECONDS
        behind = [self.sessions[session] for session in self._behind]
        for live in sorted(behind, key=lambda each: each.unread):
            while live.unread and time.monotonic() < deadline:
                live.read_a_little()
        for live in sorted(behind, key=lambda each: each.unread_by_whole):
            while live.unread_by_whole and time.monotonic() < deadline and live.read_a_little_of_whole():
                pause()
        self.is_reading = time.monotonic() >= deadline and any(live.unread_in_all for live in behind)

    def awaits(self, exporters: list[Exporter]) -> bool:
        is_leaving = any(live.is_in_transit and live.awaits(exporters) for live in self._leaving.values())
        return is_leaving or any(live.awaits(exporters) for live in self.sessions.values())

    def evict_idle(self) -> list[RawClose]:
        """Evict the idle sessions. Return the closes that must be stored before some of them can go."""
        if self._writer.is_behind and not self._writer.is_full:
            return []  # they could not be picked up again
        closes = []
        weight = sum(live.weight for live in self.sessions.values())
        for session, live in list(self.sessions.items()):
            if live.idle_seconds > 1:
                live.forget_what_was_read()
            is_idle = self._is_idle(live)
            may_go = is_idle or self._is_done(live) or self._is_crowded(live, weight)
            if not may_go or live.tracker.has_call_in_flight or live.awaits_close or live.unread_in_all:
                continue
            if is_idle and live.tracker.is_open and live.tracker.may_end_when_idle and self._owns(session):
                live.awaits_close = True
                closes.append(RawClose(live.trace.updated, session, "idle", only_if_idle=True))
            else:
                weight -= live.weight
                self._evict(live)
        return closes

    def _is_idle(self, live: "LiveSession") -> bool:
        goes_on = live.trace.segments and live.trace.end_reason is None
        return live.idle_seconds > (self._idle_seconds if goes_on else min(self._idle_seconds, _LINGER_SECONDS))

    def _is_done(self, live: "LiveSession") -> bool:
        session = live.trace.id
        return session in self._adopted and not (live.tracker.is_open or session in self._behind)

    def _is_crowded(self, live: "LiveSession", weight: int) -> bool:
        is_too_heavy = weight > _MAX_WEIGHT and live.idle_seconds > 1 and not self._is_among_latest(live)
        return is_too_heavy or len(self.sessions) > _MAX_SESSIONS

    def _is_among_latest(self, live: "LiveSession") -> bool:
        """Tell whether the session is so recent that its next call would bring it straight back."""
        return live.trace.id in islice(reversed(self.sessions), _KEPT_WHATEVER_THEY_WEIGH)

    def _owns(self, session: str) -> bool:
        is_others = self._writer.read(ownership.is_others, session, self._run)
        return self._writer.is_behind or not is_others

    def open_sessions(self) -> list[str]:
        """Return the sessions that only this process can close, evicted or not. Those with unended work come first."""
        stored = self._writer.read(ownership.owned_by, self._run) or []
        in_memory = [session for session, live in self.sessions.items() if live.tracker.is_open and self._owns(session)]
        unended = self._evicted_unended | {
            session for session in in_memory if self.sessions[session].tracker.has_unended_work
        }
        evicted = [session for session in stored if session not in self.sessions]
        return sorted(in_memory + evicted, key=lambda session: session not in unended)

    def save_cursors(self) -> None:
        for live in (*self.sessions.values(), *self._leaving.values()):
            live.save_cursors()

    def release_all(self) -> None:
        for live in list(self.sessions.values()):
            self._evict(live)
        while self._leaving:
            self._leaving.popitem()[1].close()

    def _evict(self, live: "LiveSession") -> None:
        session = live.trace.id
        was_in_transit = live.is_in_transit
        if session in self._adopted or self._owns(session):  # else our copy is stale
            live.advance(final=True)
        if live.tracker.has_unended_work and len(self._evicted_unended) < _MAX_SESSIONS:
            self._evicted_unended.add(session)
        if not live.tracker.is_open:
            self._writer.write(ownership.release, session, self._run, live.trace.captures)
        if session in self._adopted:
            self._end_adoption(session)
        del self.sessions[session]
        self._behind.pop(session, None)
        if was_in_transit or live.is_in_transit:
            self._leaving[session] = live
        else:
            live.close()
