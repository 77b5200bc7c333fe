"""Imports what an agent's log has that the store lacks. An import may be stopped anywhere, and resumed later."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator
from enum import Enum, auto
from functools import partial
from itertools import chain

from relay.indexer.reindex import SessionIndex
from relay.model.captures import Attribution, Capture, CloseCapture, HookCapture, LogCapture, RequestCapture, Traffic
from relay.model.decisions import Decision
from relay.model.entries import Call, CorruptRows, Entry, Prompt, SubagentStart, Total
from relay.model.messages import MASK, Message, Request, digest
from relay.model.observations import LOG
from relay.model.trace import Trace
from relay.prices.pricing import Prices
from relay.recorder.capturer import Capturer
from relay.sources.discovery import FoundLog
from relay.sources.outcome import ImportOutcome
from relay.spec.logs import Log
from relay.spec.registry import Registry
from relay.store import captures, imports, ownership, sessions
from relay.store.database import Database
from relay.store.imports import LogState
from relay.store.sessions import Filter, StoredSession
from relay.util.jsonio import label
from relay.util.structs import Struct

_STILL_RUNNING = 3_600_000_000  # a log that was written so lately may be in mid-turn
_IMPORTED = "imported"  # the reason of the close that an import adds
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


class _Coverage:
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

    def note_session(self, index: SessionIndex, stops_at: Callable[[Capture], bool] = lambda _: False) -> None:
        """Read a stored session, and note what was recorded of it."""
        calls: dict[int, tuple[tuple[str, ...], int, str]] = {}
        for capture, changed in index.read_stored(stops_at):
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


class LogImporter:
    """Turns logs into captures. With no capturer, it only counts what it would store."""

    def __init__(
        self, database: Database, registry: Registry, capturer: Capturer | None, now: int, outcome: ImportOutcome
    ) -> None:
        self._outcome = outcome
        self._database = database
        self._registry = registry
        self._capturer = capturer
        self._now = now
        self._prices = Prices({}, saves_rates=True)
        self._taken: set[str] = set()  # the keys of the entries that were taken, which the store may not have yet
        self._recorded_live: list[str] = []  # those of them that need no capture, but that another log may copy
        self._of_originals: set[str] = set()

    def due(self, found: list[FoundLog]) -> list[FoundLog]:
        """Return the logs that may have news, oldest first, so that a copied history stays with its original."""
        opened: list[tuple[int, int, FoundLog]] = []
        for each in found:
            state = imports.state_of(self._database, each.log.session)
            is_stored = self._database.number_of(each.log.session) is not None
            if state.is_removed and not (each.is_named or is_stored):
                self._outcome.removed.append(each.log.session)
            elif state.stamp == each.log.stamp() and not (state.is_removed and each.is_named):
                self._outcome.unchanged += is_stored
            elif at := each.log.opened_at():
                opened.append((at, each.log.active_at(), each))
        return [each for *_, each in sorted(opened, key=lambda item: item[:2])]

    def spare_originals(self, left_out: Collection[Log], due: list[FoundLog]) -> None:
        """Keep copied entries with their original, even if that is left out. A copy opens at its original's time."""
        openings = {each.log.opened_at() for each in due} if left_out else set()
        for log in left_out if openings else ():
            if log.opened_at() in openings:
                self._of_originals.update(entry.key for entry in log.entries(is_over=True))

    def take(self, found: FoundLog) -> Iterator[None]:
        """Import one log. Yield now and then, so that progress can be shown."""
        log, outcome = found.log, self._outcome
        stamp, is_over = log.stamp(), self._now - log.active_at() > _STILL_RUNNING
        entries: Iterable[Entry] = log.entries(is_over=is_over)
        recorded: dict[str, str] = {}  # under ids that relay made up
        names_none = self._registry.adapters[found.agent.name].knows_traffic_by_content
        if names_none and (candidates := self._unnamed_during(log)):
            entries = list(entries)
            recorded = self._recorded_calls(found, entries, candidates)
        other_ids = [*log.aliases, *sorted(set(recorded.values()))]
        if ownership.in_use(self._database).intersection([log.session, *other_ids]):
            outcome.in_use.append(log.session)
            return
        coverage, index = _Coverage(recorded), self._index_of(log.session)
        coverage.note_session(index, partial(self._take_back_close, index))
        for other in other_ids:
            coverage.note_session(self._index_of(other))
        was_stored = index.trace.captures > 0
        is_split = any(sessions.captures_in(self._database, other) for other in other_ids)
        entries = self._after_first_history(found, entries)
        if stays_removed := imports.state_of(self._database, log.session).is_removed and not found.is_named:
            entries = self._since_its_return(found, entries, index.trace)
        new_entries = self._new_entries(found, coverage.lacking(entries), has_begun=was_stored, is_split=is_split)
        calls_before, has_grown = outcome.model_calls - index.trace.totals.model_calls, False
        new_captures = map(partial(self._to_capture, found), new_entries)
        for _ in captures.append_in_batches(self._database, new_captures, index.add) if self._capturer else new_entries:
            has_grown = True
            yield
        outcome.note(log.session, found.agent.name, was_stored=was_stored, has_grown=has_grown)
        if self._capturer:
            self._finish(found, index, LogState(stamp, stays_removed), is_over=is_over)
            outcome.model_calls = calls_before + index.trace.totals.model_calls  # with those that only a total has
        outcome.faults += index.faults

    def _unnamed_during(self, log: Log) -> list[StoredSession]:
        """List the stored sessions that were active while the log was, and that opened with a call that named none."""
        during = Filter(since=(log.opened_at() or 0) - _SLACK, until=log.active_at() + _SLACK)
        unnamed = []
        for session in sessions.newest_first(self._database, during):
            match captures.pages_of(self._database, session.id)(0, 1):
                case [RequestCapture(attribution=Attribution(found_by="none"))]:
                    unnamed.append(session)
        return unnamed

    def _recorded_calls(self, found: FoundLog, entries: list[Entry], candidates: list[StoredSession]) -> dict[str, str]:
        """Return the session that holds each logged call, by the entry's key, if one of the candidates holds it."""
        holders: dict[bytes, list[StoredSession]] = {}
        for session in candidates:
            identities: dict[int, bytes] = {}
            index = SessionIndex(self._database, session.id, self._registry, self._prices, writes=False)
            for _, calls in index.read_stored():
                identities |= {call.index: _identity(call.request, call.reply.message) for call in calls}
            for identity in identities.values():
                holders.setdefault(identity, []).append(session)
        recorded, codecs = {}, self._registry.codecs
        for entry in (self._to_capture(found, each).entry if self._capturer else each for each in entries):
            if isinstance(entry, Call) and (reply := codecs[entry.api].read_reply(entry.reply)):
                request = codecs[entry.api].read_request(entry.request)
                for session in holders.get(_identity(request, reply.message), ()):
                    if session.started_at - _SLACK <= entry.at <= session.updated_at + _SLACK:
                        recorded[entry.key] = session.id
        return recorded

    def _to_capture(self, found: FoundLog, entry: Entry) -> LogCapture:
        assert self._capturer
        capture = self._capturer.to_capture(found.log.raw_entry(found.agent.name, entry))
        assert isinstance(capture, LogCapture)
        return capture

    def _learn_from(self, found: FoundLog, entry: Entry) -> None:
        """Mask an entry and keep nothing, since a later one may repeat a secret that only this one names."""
        if self._capturer and self._capturer.redactor.masks:
            self._to_capture(found, entry)

    def _after_first_history(self, found: FoundLog, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Learn from the first call before its prompt is taken. Only that call has the history that a fork copied."""
        rest, opening = iter(entries), []
        for entry in rest:
            opening.append(entry)
            if isinstance(entry, Call):
                self._learn_from(found, entry)
                break
        return chain(opening, rest)

    def _since_its_return(self, found: FoundLog, entries: Iterable[Entry], trace: Trace) -> Iterator[Entry]:
        """Keep what came after a removed session was resumed under relay. A total would count the removed part."""
        returned = trace.segments[0].started if trace.segments else trace.updated
        for entry in entries:
            if entry.at >= returned and not isinstance(entry, Total):
                yield entry
            else:
                self._learn_from(found, entry)

    def _index_of(self, session: str) -> SessionIndex:
        return SessionIndex(self._database, session, self._registry, self._prices, writes=self._capturer is not None)

    def _take_back_close(self, index: SessionIndex, capture: Capture) -> bool:
        """Remove the close with which an earlier import cut work short, unless the session has gone on since."""
        is_an_imports_close = isinstance(capture, CloseCapture) and capture.reason == _IMPORTED
        if not (self._capturer and is_an_imports_close and index.tracker.has_unended_work):
            return False
        with self._database.transaction():
            is_last = sessions.captures_in(self._database, index.trace.id) - 1 == capture.position
            if is_last:
                captures.remove_last(self._database, index.trace.id)
        return is_last

    def _new_entries(
        self, found: FoundLog, entries: Iterator[tuple[Entry, bool]], *, has_begun: bool, is_split: bool
    ) -> Iterator[Entry]:
        """Yield the entries to store. A session that `is_split` was recorded live under two ids."""
        for entry, is_lacking in entries:
            if self._is_taken(found, entry):
                self._learn_from(found, entry)
                continue
            adds_to_the_rest = is_lacking and has_begun and not is_split
            if isinstance(entry, Total | CorruptRows) and not adds_to_the_rest:
                continue
            self._taken.add(entry.key)
            if is_lacking:
                has_begun = True
                self._outcome.model_calls += isinstance(entry, Call)
                yield entry
            else:
                self._learn_from(found, entry)
                self._recorded_live.append(entry.key)

    def _is_taken(self, found: FoundLog, entry: Entry) -> bool:
        if entry.key in self._taken or entry.key in self._of_originals:
            return True
        return imports.has_entry(self._database, found.agent.name, entry.key, counts_removed=not found.is_named)

    def _finish(self, found: FoundLog, index: SessionIndex, state: LogState, *, is_over: bool) -> None:
        """Close the session and note its log as read. Work that may be going on stays open, and is read again."""
        database, log, trace = self._database, found.log, index.trace
        is_waiting = (index.tracker.has_unended_work or log.has_kept_back) and not is_over
        with database.transaction():
            if index.tracker.is_open and not is_waiting:
                close = CloseCapture(at=trace.updated, reason=_IMPORTED, attribution=Attribution(log.session))
                (close.position,) = captures.append(database, [close], None)
                index.add([close])
            number = database.number_of(log.session) or 0
            imports.note_entries(database, [(found.agent.name, key, number) for key in self._recorded_live])
            for alias in log.aliases:  # so that a resume under relay goes on in this session
                if trace.segments and database.number_of(alias) is None:
                    sessions.save_key(database, digest("session", alias), log.session, "")
            imports.save_state(database, log.session, state._replace(stamp="") if is_waiting else state)
        if is_waiting:
            self._outcome.waiting[log.session] = log.active_at() + _STILL_RUNNING
        self._taken.clear()
        self._recorded_live.clear()


def _identity(request: Request, said: Message) -> bytes:
    """Return what is the same of a call in traffic and in a log: its tools' ids, or else its question and answer."""
    if tools := [(tool.id, tool.name) for tool in said.tool_requests]:
        return digest(tools)
    return digest([message.tool_id or message.text.strip() for message in request.history[-1:]], said.text.strip())
