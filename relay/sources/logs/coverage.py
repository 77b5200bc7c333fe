"""Tells the part of a log that relay has already recorded live."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from relay.indexer.session import SessionIndex
from relay.model.captures import Capture, HookCapture, RequestCapture, Traffic
from relay.model.decisions import Decision
from relay.model.entries import Call, CorruptRows, Entry, Prompt, SubagentStart, Total
from relay.model.messages import MASK
from relay.model.observations import LOG
from relay.model.trace import Trace
from relay.util.jsonio import label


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
