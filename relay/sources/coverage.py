"""Tells which part of an agent's log relay has already recorded live."""

from collections.abc import Callable, Container, Iterable, Iterator
from enum import Enum, auto

from relay.indexer.reindex import SessionIndex
from relay.model.captures import Attribution, Capture, HookCapture, RequestCapture, Traffic
from relay.model.decisions import Decision
from relay.model.entries import Call, CorruptRows, Entry, Prompt, SubagentStart, Total
from relay.model.messages import MASK, Message, Request, digest
from relay.model.observations import LOG
from relay.model.trace import Trace
from relay.prices.pricing import Prices
from relay.spec.logs import Log
from relay.spec.registry import Registry
from relay.store import captures, sessions
from relay.store.database import Database
from relay.store.sessions import Filter, StoredSession
from relay.util.jsonio import label
from relay.util.structs import Struct

_SLACK = 60_000_000  # an agent may log a turn only at its end


class _Period(Struct):
    """A period in which one run was recording the session."""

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
    """Tells the part of a log that relay has already recorded live.

    The tracker joins a followed log's calls with a run's hooks as they arrive. An import comes later, when the
    session's order is fixed, so it must leave out what was recorded: by reply id, by content, or else by time.
    """

    def __init__(self, recorded: Container[str]) -> None:
        """`recorded` has the keys of the entries whose calls are known to be recorded."""
        self._recorded = recorded
        self._periods: dict[tuple[str, str, int], _Period] = {}
        self._latest: _Period | None = None
        self._reply_ids: set[str] = set()
        self._has_logged_calls = False

    def note_session(self, index: SessionIndex, before: Callable[[Capture], None] = lambda _: None) -> None:
        """Read a stored session, and note what was recorded of it."""
        calls: dict[int, tuple[tuple[str, ...], int, str]] = {}
        for capture, changed in index.read_stored(before):
            self._note_capture(capture, index.trace)
            calls |= {call.index: (call.seen_by, call.started, call.reply.id) for call in changed}
        for seen_by, started, reply_id in calls.values():
            if seen_by == (LOG,):
                self._has_logged_calls = True
            elif period := self._period_over(started, started):
                period.has_calls = True
                period.has_reply_ids |= bool(reply_id) and MASK not in reply_id
                self._reply_ids.add(reply_id)
        self._reply_ids.discard("")

    def _note_capture(self, capture: Capture, trace: Trace) -> None:
        if isinstance(capture, HookCapture | RequestCapture):
            key = trace.id, capture.gateway.run, len(trace.segments)
            self._latest = self._periods.setdefault(key, _Period(capture.at, capture.at))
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
            elif awaiting_call or (self._periods and isinstance(entry, Prompt | SubagentStart)):
                awaiting_call.append(entry)
            else:
                yield entry, self._is_lacking(entry, latest)
        yield from ((each, self._is_lacking(each, _Made.UNWATCHED)) for each in awaiting_call)

    def _how_made(self, call: Call) -> _Made:
        reply_id = label(call.reply.get("id"))
        if reply_id in self._reply_ids or call.key in self._recorded:
            return _Made.RECORDED
        period = self._period_over(call.started, call.at)
        if period is None:
            return _Made.UNWATCHED
        if reply_id and period.has_reply_ids:
            return _Made.BESIDE_A_RUN
        return _Made.RECORDED if period.has_calls else _Made.UNDER_HOOKS

    def _is_lacking(self, entry: Entry, nearest_call: _Made) -> bool:
        if isinstance(entry, Total | CorruptRows):
            return self._has_logged_calls or not self._periods
        if nearest_call is _Made.UNWATCHED:
            return self._period_over(entry.at, entry.at) is None
        return nearest_call is _Made.BESIDE_A_RUN

    def _period_over(self, start: int, end: int) -> _Period | None:
        return next((each for each in self._periods.values() if each.start <= end and start <= each.end), None)


def unnamed_during(database: Database, log: Log) -> list[StoredSession]:
    """List the stored sessions that were active while the log was, and that opened with a call that named none."""
    during = Filter(since=(log.opened_at() or 0) - _SLACK, until=log.active_at() + _SLACK)
    unnamed = []
    for session in sessions.newest_first(database, during):
        match captures.pages_of(database, session.id)(0, 1):
            case [RequestCapture(attribution=Attribution(found_by="none"))]:
                unnamed.append(session)
    return unnamed


def recorded_calls(
    database: Database, registry: Registry, masked: Iterable[Entry], candidates: list[StoredSession]
) -> dict[str, str]:
    """Return the session that holds each logged call, by the entry's key, if one of the candidates holds it."""
    holders: dict[bytes, list[StoredSession]] = {}
    for session in candidates:
        identities: dict[int, bytes] = {}
        for _, calls in SessionIndex(database, session.id, registry, Prices({}), writes=False).read_stored():
            identities |= {call.index: _identity(call.request, call.reply.message) for call in calls}
        for identity in identities.values():
            holders.setdefault(identity, []).append(session)
    recorded = {}
    for entry in masked:
        if isinstance(entry, Call) and (reply := registry.codecs[entry.api].read_reply(entry.reply)):
            request = registry.codecs[entry.api].read_request(entry.request)
            for session in holders.get(_identity(request, reply.message), ()):
                if session.started_at - _SLACK <= entry.at <= session.updated_at + _SLACK:
                    recorded[entry.key] = session.id
    return recorded


def _identity(request: Request, said: Message) -> bytes:
    """Return what is the same of a call in traffic and in a log: its tools' ids, or else its question and answer."""
    if tools := [(tool.id, tool.name) for tool in said.tool_requests]:
        return digest(tools)
    return digest([message.tool_id or message.text.strip() for message in request.history[-1:]], said.text.strip())
