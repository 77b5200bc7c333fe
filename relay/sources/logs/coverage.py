"""Tells the part of a log that relay has already recorded live.

The tracker joins a followed log's calls with a run's hooks as they arrive. An import comes later, when the session's
order is fixed, so it must leave out what was recorded: by reply id, by content, or else by time.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from relay.indexer.session import SessionIndex
from relay.model.captures import Capture, HookCapture, RequestCapture, Traffic
from relay.model.decisions import Decision
from relay.model.entries import Call, CorruptRows, Entry, Prompt, SubagentStart, Total
from relay.model.messages import MASK, Message, Request, digest
from relay.model.observations import LOG
from relay.model.trace import Trace
from relay.prices.pricing import Prices
from relay.spec.logs import Log
from relay.spec.registry import Registry
from relay.store import sessions
from relay.store.captures import pages_of
from relay.store.database import Database
from relay.store.sessions import Filter, StoredSession
from relay.util.jsonio import label

_SLACK = 60_000_000  # an agent may log a turn only at its end


@dataclass(slots=True)
class _Stretch:
    """A time in which one run was recording the session."""

    start: int
    end: int
    has_calls: bool = False
    has_reply_ids: bool = False


class _Made(Enum):
    """How a logged call was made."""

    RECORDED = auto()
    UNDER_HOOKS = auto()  # which reported what happened around it
    BESIDE_A_RUN = auto()  # by a second process, while the session was being recorded
    UNWATCHED = auto()


class Coverage:
    """Owns the times at which a session was recorded, and the ids of the replies that were."""

    def __init__(self, recorded: Container[str] = ()) -> None:
        """`recorded` has the keys of the entries whose calls are known to be recorded."""
        self._recorded = recorded
        self._stretches: dict[tuple[str, str, int], _Stretch] = {}
        self._latest: _Stretch | None = None
        self._reply_ids: set[str] = set()
        self._has_logged_calls = False

    def note_session(self, index: SessionIndex, stops_at: Callable[[Capture], bool] = lambda _: False) -> None:
        """Read a stored session, and note what was recorded of it."""
        calls: dict[int, tuple[tuple[str, ...], int, str]] = {}
        for capture, changed in index.read_stored(stops_at):
            self._note_capture(capture, index.trace)
            calls |= {call.index: (call.seen_by, call.started, call.reply.id) for call in changed}
        for seen_by, started, reply_id in calls.values():
            if seen_by == (LOG,):
                self._has_logged_calls = True
            elif stretch := self._stretch_over(started, started):
                stretch.has_calls = True
                stretch.has_reply_ids |= bool(reply_id) and MASK not in reply_id
                self._reply_ids.add(reply_id)
        self._reply_ids.discard("")

    def _note_capture(self, capture: Capture, trace: Trace) -> None:
        if isinstance(capture, HookCapture | RequestCapture):
            key = trace.id, capture.gateway.run, len(trace.segments)
            self._latest = self._stretches.setdefault(key, _Stretch(capture.at, capture.at))
            self._latest.has_calls |= any(Decision.read(each).stops for each in capture.decisions)
        if self._latest and isinstance(capture, HookCapture | Traffic):
            self._latest.end = max(self._latest.end, capture.at)

    def lacking(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, bool]]:
        """Yield each entry, and whether the store lacks it. Of a run that saw only hooks, the store lacks the calls.

        A prompt may be logged before relay hears of its session, so it goes by the call that answers it.
        """
        awaiting_call: list[Entry] = []
        latest = _Made.UNWATCHED
        for entry in entries:
            if isinstance(entry, Call):
                latest = self._how_made(entry)
                yield from ((each, self._is_lacking(each, latest)) for each in awaiting_call)
                awaiting_call = []
                self._has_logged_calls |= latest is not _Made.RECORDED
                yield entry, latest is not _Made.RECORDED
            elif awaiting_call or (self._stretches and isinstance(entry, Prompt | SubagentStart)):
                awaiting_call.append(entry)
            else:
                yield entry, self._is_lacking(entry, latest)
        yield from ((each, self._is_lacking(each, _Made.UNWATCHED)) for each in awaiting_call)

    def _how_made(self, call: Call) -> _Made:
        reply_id = label(call.reply.get("id"))
        if reply_id in self._reply_ids or call.key in self._recorded:
            return _Made.RECORDED
        stretch = self._stretch_over(call.started, call.at)
        if stretch is None:
            return _Made.UNWATCHED
        if reply_id and stretch.has_reply_ids:
            return _Made.BESIDE_A_RUN
        return _Made.RECORDED if stretch.has_calls else _Made.UNDER_HOOKS

    def _is_lacking(self, entry: Entry, nearest_call: _Made) -> bool:
        if isinstance(entry, Total | CorruptRows):
            return self._has_logged_calls or not self._stretches
        if nearest_call is _Made.UNWATCHED:
            return self._stretch_over(entry.at, entry.at) is None
        return nearest_call is _Made.BESIDE_A_RUN

    def _stretch_over(self, start: int, end: int) -> _Stretch | None:
        return next((each for each in self._stretches.values() if each.start <= end and start <= each.end), None)


def unnamed_during(database: Database, log: Log) -> list[StoredSession]:
    """List the stored sessions that were active while the log was, and that opened with a call that named none."""
    during = Filter(since=(log.opened_at() or 0) - _SLACK, until=log.active_at() + _SLACK)
    unnamed = []
    for session in sessions.newest_first(database, during):
        first = pages_of(database, session.id)(0, 1)
        if first and isinstance(first[0], RequestCapture) and first[0].attribution.found_by == "none":
            unnamed.append(session)
    return unnamed


def recorded_calls(
    database: Database, candidates: list[StoredSession], entries: Iterable[Entry], registry: Registry, prices: Prices
) -> dict[str, str]:
    """Return the session that holds each logged call, by the entry's key, if one of the candidates holds it."""
    holders: dict[bytes, list[StoredSession]] = {}
    for session in candidates:
        identities: dict[int, bytes] = {}
        for _, calls in SessionIndex(database, session.id, registry, prices, writes=False).read_stored():
            identities |= {call.index: _identity(call.request, call.reply.message) for call in calls}
        for identity in identities.values():
            holders.setdefault(identity, []).append(session)
    found = {}
    for entry in entries:
        if isinstance(entry, Call) and (reply := registry.codecs[entry.api].read_reply(entry.reply)):
            request = registry.codecs[entry.api].read_request(entry.request)
            for session in holders.get(_identity(request, reply.message), ()):
                if session.started_at - _SLACK <= entry.at <= session.updated_at + _SLACK:
                    found[entry.key] = session.id
    return found


def _identity(request: Request, said: Message) -> bytes:
    """Return what is the same of a call in traffic and in a log: its tools' ids, or else its question and answer."""
    if tools := [(tool.id, tool.name) for tool in said.tool_requests]:
        return digest(tools)
    return digest([message.tool_id or message.text.strip() for message in request.history[-1:]], said.text.strip())
