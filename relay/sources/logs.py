"""Imports what one agent's log has that the store lacks. An import may be stopped anywhere, and resumed later."""

import contextlib
import gc
import os
from collections.abc import Container, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain, islice

from relay.config.settings import Privacy, Settings
from relay.indexer.reindex import OvertakenError, SessionIndex, reindex
from relay.indexer.stale import stale_sessions
from relay.masking.known_secrets import credentials_in
from relay.model.captures import Attribution, Capture, CloseCapture, LogCapture, RunInfo
from relay.model.entries import Call, CorruptRows, Description, Entry, Total
from relay.model.facts import Summary
from relay.model.messages import digest
from relay.model.trace import IMPORTED, STILL_RUNNING, Trace
from relay.prices.pricing import Prices
from relay.recorder.capturer import capturer_for
from relay.recorder.checkpoints import Checkpoint, Checkpoints, objects_in
from relay.sources.coverage import Coverage, recorded_calls, unnamed_during
from relay.sources.discovery import FoundLog
from relay.sources.mending import Mending
from relay.sources.outcome import ImportOutcome
from relay.spec.logs import Log, extent_of
from relay.spec.registry import Registry
from relay.store import captures, charges, checkpoints, imports, ownership, sessions
from relay.store.database import Database
from relay.store.imports import READER_VERSION, LogState
from relay.store.sessions import Filter
from relay.util.health import Health
from relay.util.structs import replace

_KEYS_AT_ONCE = 100
_MOST_UNSTUDIED = 5000  # entries
_TRIES = 3
_OBJECTS_OF_A_LONG_SESSION = 200_000
# A checkpoint is saved once so many captures have come since the last. An old log seldom grows.
_WORTH_A_CHECKPOINT = 50
_WORTH_ONE_WHEN_OLD = 1000
_OLD = 86_400_000_000


class _ChangedError(Exception):
    """An entry that was stored from the end of a file is no longer as it was."""


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Nearly all that an import makes lasts as long as its session, so an early search for cycles finds none."""
    young, *older = gc.get_threshold()
    gc.set_threshold(max(young, _OBJECTS_OF_A_LONG_SESSION), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


class LogImporter:
    """Owns what one process needs to import logs. Unless it `writes`, it only counts what it would store."""

    def __init__(self, database: Database, registry: Registry, settings: Settings, now: int, *, writes: bool) -> None:
        self.database = database
        self.registry = registry
        self.now = now
        self.settings = settings
        self.prices = Prices({}, saves_rates=True)
        self.capturer = capturer_for(database.path, settings, registry, Health(), RunInfo()) if writes else None
        self._stricter: dict[Privacy, LogImporter] = {}
        self.counted: set[str] = set()  # the keys of the entries that a dry run would have stored
        if self.capturer:
            self.capturer.redactor.learn(credentials_in(os.environ))

    @cached_property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.database.path, self.registry, Settings(privacy=self.settings.privacy), self.prices)

    @_collecting_seldom()
    def take(self, found: FoundLog, outcome: ImportOutcome, spared: Container[str] = ()) -> None:
        """Import one log, but for the entries whose keys are `spared`."""
        if self.capturer and found.privacy and found.privacy != self.settings.privacy:
            self._with(found.privacy).take(found, outcome, spared)
            return
        database, session = self.database, found.log.session
        if self.capturer and (logs := found.agent.logs()):
            self.capturer.redactor.learn(logs.credentials(found.log, os.environ))
        if (was_stored := sessions.captures_in(database, session) > 0) and self.capturer:
            stale = stale_sessions(database, Filter(session=session), for_search=False)
            outcome.faults += reindex(database, self.registry, stale)
        before = _size_of(database, session)
        mends = imports.state_of(database, session).reader_version != READER_VERSION
        for _ in range(_TRIES):
            reading = _Reading(self, found, spared, outcome)
            try:
                is_read = reading.mend() if mends and self.capturer else reading.add_what_is_new()
                break
            except _ChangedError:
                mends = True
            except OvertakenError:
                continue
        else:
            is_read = False
        self._forget()
        if not is_read:
            outcome.in_use.append(session)
            return
        after = _size_of(database, session)
        outcome.note(session, found.agent.name, was_stored=was_stored, has_grown=after != before or reading.is_lacking)
        outcome.model_calls += after[0] - before[0] if self.capturer else reading.calls

    def _with(self, privacy: Privacy) -> "LogImporter":
        if privacy not in self._stricter:
            settings = replace(self.settings, privacy=privacy)
            self._stricter[privacy] = LogImporter(self.database, self.registry, settings, self.now, writes=True)
        return self._stricter[privacy]

    def _forget(self) -> None:
        """Let go of a session's messages, which the next one will not have."""
        self.database.packer.forget()
        if self.capturer:
            self.capturer.redactor.forget_session()


def _size_of(database: Database, session: str) -> tuple[int, int, int]:
    """Return a session's calls, its spans and its latest time. Reading it anew may leave all three as they were."""
    summary = stored.summary if (stored := sessions.find(database, session)) else Summary()
    return charges.calls_in(database, session), summary.spans, summary.updated


class _Reading:
    """One reading of one log."""

    def __init__(self, importer: LogImporter, found: FoundLog, spared: Container[str], outcome: ImportOutcome) -> None:
        self.is_lacking = False  # whether a dry run has met an entry that the store lacks
        self.calls = 0
        self._importer = importer
        self._database = importer.database
        self._capturer = importer.capturer
        self._agent, self._log, self._is_named = found.agent.name, found.log.afresh(), found.is_named
        self._is_followed = found.is_followed
        self._spared = spared
        self._outcome = outcome
        self._state = imports.state_of(self._database, self._log.session)
        self._stamp, self._active_at = self._log.stamp(), self._log.active_at()
        self._is_over = importer.now - self._active_at > STILL_RUNNING
        self._taken = set[str]() if self._capturer else importer.counted  # the store may not have these keys yet
        self._recorded_live: list[str] = []  # those of them that need no capture, but that another log may copy
        self._extents: dict[str, int] = {}  # of the entries that were provisional, as they are now
        self._unstudied: list[Entry] = []
        self._has_added = False

    def add_what_is_new(self) -> bool:
        """Return False if a live run has the session."""
        index = self._index_of(self._log.session)
        self._restore(index)
        return self._import(index, self._log.entries(is_over=self._is_over))

    def mend(self) -> bool:
        """Import the log anew, in one transaction, so that the session is never seen in part."""
        with self._database.transaction():
            if self._is_in_use([]):
                return False
            logged = self._log.afresh(is_counted=False).entries(is_over=self._is_over)
            mending = Mending(self._database, self._agent, self._log.session, logged)
            self._state = self._state._replace(provisional={})
            entries = mending.entries(self._log.entries(is_over=self._is_over))
            if not self._import(self._index_of(self._log.session), entries):
                raise OvertakenError  # so that nothing stays taken back
            mending.finish()
        return True

    def _index_of(self, session: str) -> SessionIndex:
        importer = self._importer
        return SessionIndex(self._database, session, importer.registry, importer.prices, writes=bool(self._capturer))

    def _is_in_use(self, other_ids: list[str]) -> bool:
        return not ownership.in_use(self._database).isdisjoint([self._log.session, *self._log.aliases, *other_ids])

    def _import(self, index: SessionIndex, entries: Iterable[Entry]) -> bool:
        database, registry, log = self._database, self._importer.registry, self._log
        recorded: dict[str, str] = {}  # under ids that relay made up
        if registry.adapters[self._agent].knows_traffic_by_content and (candidates := unnamed_during(database, log)):
            entries = list(entries)
            masked = (self._to_capture(each).entry if self._capturer else each for each in entries)
            recorded = recorded_calls(database, registry, masked, candidates)
        other_ids = [*log.aliases, *sorted(set(recorded.values()))]
        if self._is_in_use(other_ids):
            return False
        coverage = Coverage(recorded)
        coverage.note_session(index, partial(self._refuse_early_close, index))
        others = [self._index_of(other) for other in other_ids]
        for other in others:
            coverage.note_session(other)
        entries = self._after_first_history(entries) if not index.trace.captures else entries
        if self._state.is_removed and not self._is_named:
            entries = self._since_its_return(entries, index.trace)
        is_split = any(other.trace.captures for other in others)
        new = self._new_entries(coverage.lacking(entries), has_begun=index.trace.captures > 0, is_split=is_split)
        if self._capturer is None:
            kinds = [isinstance(entry, Call) for entry in new]
            self.is_lacking, self.calls = bool(kinds), sum(kinds)
            return True
        for batch in captures.batches_of(map(self._to_capture, new)):
            weight = index.tracker.weight
            index.add(batch, partial(self._refuse_if_taken, batch))
            if index.tracker.weight < weight:  # Spans were pruned, and they refer to each other.
                gc.collect()
            self._has_added = True
        extents = log.provisional() | self._extents
        if any(extents.get(key) != extent for key, extent in self._state.provisional.items()):
            raise _ChangedError
        for each in (index, *others):
            self._describe(each)
        self._finish(index)
        return True

    def _to_capture(self, entry: Entry) -> LogCapture:
        assert self._capturer
        capture = self._capturer.to_capture(self._log.raw_entry(self._agent, entry))
        assert isinstance(capture, LogCapture)
        return capture

    def _pass_over(self, entry: Entry) -> None:
        """Keep an entry for the masker to learn from, since a later one may repeat a secret that only it names."""
        if self._capturer and self._capturer.redactor.masks:
            self._unstudied.append(entry)
        if len(self._unstudied) > _MOST_UNSTUDIED:
            self._study()

    def _study(self) -> None:
        for entry in self._unstudied:
            self._to_capture(entry)
        self._unstudied.clear()

    def _after_first_history(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Learn from the first call before its prompt is taken. Only that call has the history that a fork copied."""
        rest, opening = iter(entries), []
        for entry in rest:
            opening.append(entry)
            if isinstance(entry, Call):
                self._pass_over(entry)
                break
        return chain(opening, rest)

    def _since_its_return(self, entries: Iterable[Entry], trace: Trace) -> Iterator[Entry]:
        """Keep what came after a removed session was resumed under relay. A total would count the removed part."""
        returned = trace.segments[0].started if trace.segments else trace.updated
        for entry in entries:
            if entry.at >= returned and not isinstance(entry, Total):
                yield entry
            else:
                self._pass_over(entry)

    def _refuse_early_close(self, index: SessionIndex, capture: Capture) -> None:
        """Have the log read anew if an export has cut its work short, unless the session has gone on since."""
        is_an_imports_close = isinstance(capture, CloseCapture) and capture.reason == IMPORTED
        is_early = self._capturer and is_an_imports_close and index.tracker.has_unended_work
        if is_early and sessions.captures_in(self._database, index.trace.id) - 1 == capture.position:
            raise _ChangedError

    def _new_entries(
        self, entries: Iterator[tuple[Entry, bool]], *, has_begun: bool, is_split: bool
    ) -> Iterator[Entry]:
        """Yield the entries to store. A session that `is_split` was recorded live under two ids."""
        while some := list(islice(entries, _KEYS_AT_ONCE)):
            stored = self._stored_among(entry for entry, _ in some)
            for entry, is_lacking in some:
                if entry.key in self._state.provisional:
                    self._extents[entry.key] = extent_of(entry)
                if entry.key in stored or entry.key in self._taken or entry.key in self._spared:
                    self._pass_over(entry)
                    continue
                adds_to_the_rest = is_lacking and has_begun and not is_split
                if isinstance(entry, Total | CorruptRows) and not adds_to_the_rest:
                    continue
                self._taken.add(entry.key)
                if is_lacking:
                    has_begun = True
                    self._study()
                    yield entry
                else:
                    self._pass_over(entry)
                    self._recorded_live.append(entry.key)

    def _stored_among(self, entries: Iterable[Entry]) -> set[str]:
        released = self._log.released_keys or {}
        keys = {key: entry.key for entry in entries for key in (entry.key, released.pop(entry.key, entry.key))}
        taken = imports.taken(self._database, self._agent, keys, counts_removed=not self._is_named)
        return {keys[key] for key in taken}

    def _refuse_if_taken(self, batch: list[Capture]) -> None:
        """Another process may just have stored these calls, from a log that this one copies."""
        entries = (each.entry for each in batch if isinstance(each, LogCapture))
        if self._stored_among(entry for entry in entries if isinstance(entry, Call)):
            raise OvertakenError

    def _describe(self, index: SessionIndex) -> None:
        """Store what the log says of its session, if no capture has said it. A daemon sees no folder or branch."""
        trace = index.trace
        capture = self._to_capture(Description(at=trace.updated, key=f"{trace.id} {trace.captures}"))
        run, is_in_its_repository = capture.gateway, trace.repository in ("", capture.gateway.repository)
        adds_a_branch = run.branch and not trace.branch and is_in_its_repository
        if trace.segments and (adds_a_branch or (run.project and not trace.folder) or run.name not in ("", trace.name)):
            capture.attribution = Attribution(trace.id, trace.agent, found_by="log")
            index.add([capture])

    def _finish(self, index: SessionIndex) -> None:
        """Note the log as read. Work that may be going on is read again later, even if the log stays as it is."""
        database, log, trace = self._database, self._log, index.trace
        is_waiting = (index.tracker.has_unended_work or log.has_kept_back) and not self._is_over
        provisional = {key: extent for key, extent in log.provisional().items() if key not in self._recorded_live}
        state = LogState(
            stamp="" if is_waiting else self._stamp,
            is_removed=self._state.is_removed and not self._is_named,
            provisional=provisional,
            awaits_export=self._state.awaits_export or (self._is_followed and self._has_added),
        )
        checkpoint = self._checkpoint_of(index)

        def save() -> None:
            number = database.number_of(log.session) or 0
            imports.note_entries(database, [(self._agent, key, number) for key in self._recorded_live])
            for alias in log.aliases:  # so that a resume under relay goes on in this session
                if trace.segments and database.number_of(alias) is None:
                    sessions.save_key(database, digest("session", alias), log.session, "")
            imports.save_state(database, log.session, state)
            if checkpoint:
                checkpoints.save(database, log.session, trace.captures, checkpoint)

        index.finish(self._importer.now, save)
        self._outcome.faults += index.faults
        if is_waiting:
            self._outcome.waiting[log.session] = self._active_at + STILL_RUNNING + 1

    def _restore(self, index: SessionIndex) -> None:
        """Go on from the session's checkpoint, and from the log's offsets if it has them."""
        session = self._log.session
        if not (self._capturer and (stored := checkpoints.load(self._database, session))):
            return
        checkpoint = self._importer.checkpoints.opened(session, "imported", stored)
        if checkpoint and index.restore(checkpoint.tracker, checkpoint.indexer) and checkpoint.log:
            self._log = self._log.continuing(checkpoint.log)
            self._capturer.redactor.recall(self._log.secrets())

    def _checkpoint_of(self, index: SessionIndex) -> bytes | None:
        trace, is_old = index.trace, self._importer.now - self._active_at > _OLD
        is_worth_one = trace.captures - index.restored_captures >= (
            _WORTH_ONE_WHEN_OLD if is_old else _WORTH_A_CHECKPOINT
        )
        # Which calls a run has recorded is told from all its captures, so such a session is read whole.
        if not is_worth_one or trace.runs or self._log.has_halted or (index.tracker.has_unended_work and self._is_over):
            return None
        checkpoint = Checkpoint(*index.pruned(), {}, log=self._bookmarked())
        return self._importer.checkpoints.signed(trace.id, "imported", checkpoint)

    def _bookmarked(self) -> Log | None:
        """A reader's state holds the log's own text. It is kept only if the store could keep all of that as it is."""
        assert self._capturer
        if self._importer.settings.privacy.metadata_only:
            return None
        self._study()
        redactor = self._capturer.redactor
        if (secrets := redactor.named_secrets()) is None or (log := self._log.bookmarked(secrets)) is None:
            return None
        return None if any(map(redactor.sanitizer.would_change, objects_in(log))) else log
