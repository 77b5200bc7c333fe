"""Stores what a log has that the store lacks. It may be stopped anywhere, and goes on from there the next time."""

from collections.abc import Collection, Iterator

from relay.model.captures import Attribution, Capture, CloseCapture, LogCapture
from relay.model.entries import Call, CorruptRows, Entry, Total
from relay.model.messages import digest
from relay.model.raw import RawEntry
from relay.model.trace import Trace
from relay.prices.pricing import Prices
from relay.recorder.capturer import Capturer
from relay.sources.logs.appending import CAPTURES_AT_ONCE, IMPORTED, Appender
from relay.sources.logs.coverage import Coverage
from relay.sources.logs.discovery import Found
from relay.sources.logs.unnamed_sessions import recorded_calls, unnamed_during
from relay.sources.outcome import Outcome
from relay.spec.logs import Log
from relay.spec.registry import Registry
from relay.store import imports, keys, ownership
from relay.store.database import Database
from relay.store.imports import LogState

_STILL_RUNNING = 3_600_000_000  # a log that was written so lately may be in mid-turn
_BYTES_AT_ONCE = 4 << 20


class Importer:
    """With no capturer, it writes nothing."""

    def __init__(
        self, database: Database, registry: Registry, capturer: Capturer | None, now: int, outcome: Outcome
    ) -> None:
        self._outcome = outcome
        self._database = database
        self._registry = registry
        self._capturer = capturer
        self._now = now
        self._prices = Prices({}, saves_cards=True)
        self._unstored: set[str] = set()  # the keys of the entries that were taken, and are not in the store
        self._of_originals: set[str] = set()

    def due(self, found: list[Found]) -> list[Found]:
        """Those that may have something new, the oldest first, so that a copied history stays with its original."""
        opened: list[tuple[int, int, Found]] = []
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

    def spare_originals(self, left_out: Collection[Log], due: list[Found]) -> None:
        """A copy opens at its original's time. What it copies stays with the original, even one that is left out."""
        openings = {each.log.opened_at() for each in due} if left_out else set()
        for log in left_out if openings else ():
            if log.opened_at() in openings:
                self._of_originals.update(entry.key for entry in log.entries(is_over=True))

    def take(self, found: Found) -> Iterator[None]:
        """Yields now and then, for progress to be shown."""
        log, outcome = found.log, self._outcome
        stamp, is_over = log.stamp(), self._now - log.active_at() > _STILL_RUNNING
        entries, recorded = self._entries_and_recorded_calls(found, is_over=is_over)
        other_ids = [*log.aliases, *sorted(set(recorded.values()))]
        if ownership.in_use(self._database).intersection([log.session, *other_ids]):
            outcome.in_use.append(log.session)
            return
        coverage = Coverage(recorded)
        stored = self._stored(log.session, coverage, reopens=self._capturer is not None)
        was_stored = stored.trace.captures > 0
        calls_of_other_sessions = outcome.model_calls - stored.trace.totals.model_calls
        later_parts = [self._stored(alias, coverage).trace for alias in other_ids]
        is_split = any(part.captures for part in later_parts)
        if stays_removed := imports.state_of(self._database, log.session).is_removed and not found.is_named:
            entries = _since_its_return(entries, stored.trace)
        taken = 0
        for batch in self._batches(found, coverage.lacking(entries), stored, is_split):
            taken += batch
            yield
        outcome.note(log.session, found.agent.name, was_stored=was_stored, has_grown=taken > 0)
        if self._capturer:
            self._finish(log, stored, LogState(stamp, stays_removed), is_over=is_over)
            # With those that only a total has.
            outcome.model_calls = calls_of_other_sessions + stored.trace.totals.model_calls
        outcome.faults += stored.rebuild.faults

    def _entries_and_recorded_calls(self, found: Found, *, is_over: bool) -> tuple[Iterator[Entry], dict[str, str]]:
        """Give the log's entries, and the session of each call that was recorded under an id that relay made up."""
        log = found.log
        names_none = self._registry.adapters[found.agent.name].knows_traffic_by_content
        if not (candidates := unnamed_during(self._database, log) if names_none else []):
            return log.entries(is_over=is_over), {}
        entries = list(log.entries(is_over=is_over))
        masked = (self._admit(found, entry).entry if self._capturer else entry for entry in entries)
        return iter(entries), recorded_calls(self._database, candidates, masked, self._registry, self._prices)

    def _admit(self, found: Found, entry: Entry) -> LogCapture:
        log = found.log
        assert self._capturer
        capture = self._capturer.admit(RawEntry(found.agent.name, log.session, entry, log.project, log.version))
        assert isinstance(capture, LogCapture)
        return capture

    def _stored(self, session: str, coverage: Coverage, *, reopens: bool = False) -> Appender:
        stored = Appender(self._database, session, self._registry, self._prices, writes=self._capturer is not None)
        stored.catch_up(coverage.note_capture, reopens=reopens)
        coverage.note_trace(stored.trace)
        return stored

    def _batches(
        self, found: Found, entries: Iterator[tuple[Entry, bool]], stored: Appender, is_split: bool
    ) -> Iterator[int]:
        """How many entries each one took. A session that `is_split` was recorded live under two ids."""
        batch: list[Capture] = []
        covered: list[str] = []
        taken = weight = 0
        has_begun = stored.trace.captures > 0
        for entry, is_lacking in entries:
            if self._is_taken(found, entry):
                continue
            if isinstance(entry, Total | CorruptRows) and (is_split or not (is_lacking and has_begun)):
                continue
            self._unstored.add(entry.key)
            if not is_lacking:
                covered.append(entry.key)
                continue
            taken, has_begun = taken + 1, True
            self._outcome.model_calls += isinstance(entry, Call)
            if self._capturer:
                batch.append(self._admit(found, entry))
                weight += batch[-1].weight
            if taken >= CAPTURES_AT_ONCE or weight >= _BYTES_AT_ONCE:
                self._store(found, batch, covered, stored)
                yield taken
                batch, covered, taken, weight = [], [], 0, 0
        self._store(found, batch, covered, stored)
        yield taken

    def _is_taken(self, found: Found, entry: Entry) -> bool:
        if entry.key in self._unstored or entry.key in self._of_originals:
            return True
        return imports.has_entry(self._database, found.agent.name, entry.key, counts_removed=not found.is_named)

    def _store(self, found: Found, batch: list[Capture], covered: list[str], stored: Appender) -> None:
        """The keys of what was recorded live are kept too, since another log may copy it."""
        if not (self._capturer and (batch or covered)):
            return
        database = self._database
        with database.transaction():
            stored.append(batch)
            number = database.number_of(found.log.session) or 0
            imports.note_entries(database, [(found.agent.name, key, number) for key in covered])
        self._unstored.clear()

    def _finish(self, log: Log, stored: Appender, state: LogState, *, is_over: bool) -> None:
        """Work that may still be going on is left open, and its log is read again."""
        database, trace = self._database, stored.trace
        is_waiting = (stored.rebuild.tracker.has_unended_work or log.has_kept_back) and not is_over
        with database.transaction():
            if stored.rebuild.tracker.is_open and not is_waiting:
                stored.append([CloseCapture(at=trace.updated, reason=IMPORTED, attribution=Attribution(log.session))])
            for alias in log.aliases:  # so that a resume under relay goes on in this session
                if trace.segments and database.number_of(alias) is None:
                    keys.save(database, digest("session", alias), log.session, "")
            imports.save_state(database, log.session, state._replace(stamp="") if is_waiting else state)


def _since_its_return(entries: Iterator[Entry], trace: Trace) -> Iterator[Entry]:
    """Of a session that was removed and then resumed under relay. A total would count the removed part."""
    returned = trace.segments[0].started if trace.segments else trace.updated
    return (entry for entry in entries if entry.at >= returned and not isinstance(entry, Total))
