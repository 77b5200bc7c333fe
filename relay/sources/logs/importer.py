"""Stores what a log has that the store lacks. It may be stopped anywhere, and goes on from there the next time."""

from collections.abc import Collection, Iterator
from functools import partial

from relay.indexer.session import SessionIndex
from relay.model.captures import Attribution, Capture, CloseCapture, LogCapture
from relay.model.entries import Call, CorruptRows, Entry, Total
from relay.model.messages import digest
from relay.model.trace import Trace
from relay.prices.pricing import Prices
from relay.recorder.capturer import Capturer
from relay.sources.logs.coverage import Coverage, recorded_calls, unnamed_during
from relay.sources.logs.discovery import FoundLog
from relay.sources.outcome import ImportOutcome
from relay.spec.logs import Log
from relay.spec.registry import Registry
from relay.store import captures, imports, ownership, sessions
from relay.store.database import Database
from relay.store.imports import LogState

_STILL_RUNNING = 3_600_000_000  # a log that was written so lately may be in mid-turn
_IMPORTED = "imported"  # the reason of the close that an import adds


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
        entries, recorded = self._entries_and_recorded_calls(found, is_over=is_over)
        other_ids = [*log.aliases, *sorted(set(recorded.values()))]
        if ownership.in_use(self._database).intersection([log.session, *other_ids]):
            outcome.in_use.append(log.session)
            return
        coverage, index = Coverage(recorded), self._index_of(log.session)
        coverage.note_session(index, partial(self._take_back_close, index))
        for other in other_ids:
            coverage.note_session(self._index_of(other))
        was_stored = index.trace.captures > 0
        is_split = any(sessions.captures_in(self._database, other) for other in other_ids)
        if stays_removed := imports.state_of(self._database, log.session).is_removed and not found.is_named:
            entries = _since_its_return(entries, index.trace)
        new_entries = self._new_entries(found, coverage.lacking(entries), has_begun=was_stored, is_split=is_split)
        calls_before, has_grown = outcome.model_calls - index.trace.totals.model_calls, False
        for _ in self._store(found, new_entries, index) if self._capturer else new_entries:
            has_grown = True
            yield
        outcome.note(log.session, found.agent.name, was_stored=was_stored, has_grown=has_grown)
        if self._capturer:
            self._finish(found, index, LogState(stamp, stays_removed), is_over=is_over)
            outcome.model_calls = calls_before + index.trace.totals.model_calls  # with those that only a total has
        outcome.faults += index.faults

    def _entries_and_recorded_calls(self, found: FoundLog, *, is_over: bool) -> tuple[Iterator[Entry], dict[str, str]]:
        """Return the log's entries, and the session of each call that was recorded under an id that relay made up."""
        log = found.log
        names_none = self._registry.adapters[found.agent.name].knows_traffic_by_content
        if not (candidates := unnamed_during(self._database, log) if names_none else []):
            return log.entries(is_over=is_over), {}
        entries = list(log.entries(is_over=is_over))
        masked = (self._to_capture(found, entry).entry if self._capturer else entry for entry in entries)
        return iter(entries), recorded_calls(self._database, candidates, masked, self._registry, self._prices)

    def _to_capture(self, found: FoundLog, entry: Entry) -> LogCapture:
        log = found.log
        assert self._capturer
        capture = self._capturer.to_capture(log.raw_entry(found.agent.name, entry))
        assert isinstance(capture, LogCapture)
        return capture

    def _index_of(self, session: str) -> SessionIndex:
        return SessionIndex(self._database, session, self._registry, self._prices, writes=self._capturer is not None)

    def _take_back_close(self, index: SessionIndex, capture: Capture) -> bool:
        """Remove the close with which an earlier import cut work short, unless the session has gone on since."""
        is_an_imports_close = isinstance(capture, CloseCapture) and capture.reason == _IMPORTED
        if not (self._capturer and is_an_imports_close and index.has_unended_work):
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
                self._recorded_live.append(entry.key)

    def _is_taken(self, found: FoundLog, entry: Entry) -> bool:
        if entry.key in self._taken or entry.key in self._of_originals:
            return True
        return imports.has_entry(self._database, found.agent.name, entry.key, counts_removed=not found.is_named)

    def _store(self, found: FoundLog, entries: Iterator[Entry], index: SessionIndex) -> Iterator[int]:
        return captures.append_in_batches(self._database, map(partial(self._to_capture, found), entries), index.add)

    def _finish(self, found: FoundLog, index: SessionIndex, state: LogState, *, is_over: bool) -> None:
        """Close the session and note its log as read. Work that may be going on stays open, and is read again."""
        database, log, trace = self._database, found.log, index.trace
        is_waiting = (index.has_unended_work or log.has_kept_back) and not is_over
        with database.transaction():
            if index.is_open and not is_waiting:
                close = CloseCapture(at=trace.updated, reason=_IMPORTED, attribution=Attribution(log.session))
                (close.position,) = captures.append(database, [close], None)
                index.add([close])
            number = database.number_of(log.session) or 0
            imports.note_entries(database, [(found.agent.name, key, number) for key in self._recorded_live])
            for alias in log.aliases:  # so that a resume under relay goes on in this session
                if trace.segments and database.number_of(alias) is None:
                    sessions.save_key(database, digest("session", alias), log.session, "")
            imports.save_state(database, log.session, state._replace(stamp="") if is_waiting else state)
        self._taken.clear()
        self._recorded_live.clear()


def _since_its_return(entries: Iterator[Entry], trace: Trace) -> Iterator[Entry]:
    """Keep what came after a removed session was resumed under relay. A total would count the removed part."""
    returned = trace.segments[0].started if trace.segments else trace.updated
    return (entry for entry in entries if entry.at >= returned and not isinstance(entry, Total))
