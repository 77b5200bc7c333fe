"""Copies sessions from an opened bundle, and masks them. One that the store has may only be continued."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from relay.indexer.reindex import reindex, stale_sessions
from relay.model.captures import Capture, HookCapture, LogCapture, RequestCapture, RunInfo
from relay.model.messages import STAND_IN
from relay.recorder.remasker import Remasker
from relay.sources.outcome import ImportOutcome
from relay.spec.registry import Registry
from relay.store import captures, charges, imports, ownership, sessions
from relay.store.captures import document_of
from relay.store.database import Database
from relay.store.imports import LogState
from relay.store.sessions import Filter, StoredSession
from relay.util.account import local_account
from relay.util.jsonio import as_text


@dataclass
class BundleImporter:
    database: Database
    registry: Registry
    remasker: Remasker
    outcome: ImportOutcome
    writes: bool
    is_own_store: bool  # the sessions come from a damaged copy of this store, so they keep their owners

    def __post_init__(self) -> None:
        self._here = self.remasker.run(RunInfo(**local_account()._asdict()))
        self._judged_run = lru_cache(maxsize=64)(self._judge_run)

    def take(self, bundle: Database, bundled: StoredSession, path: Path, *, is_named: bool) -> None:
        database, outcome = self.database, self.outcome
        session = bundled.id if database.number_of(bundled.id) else self.remasker.session_id(bundled.id)
        theirs = map(self._judged, self.remasker.captures_of(bundle, bundled.id))
        had = sessions.captures_in(database, session)
        outcome.bundles[session] = str(path)
        if imports.state_of(database, session).is_removed and not (is_named or had):
            outcome.removed.append(session)
        elif session in ownership.in_use(database):
            outcome.in_use.append(session)
        elif not self._is_same_so_far(session, theirs):
            outcome.conflicting.append(session)
        else:
            has_grown = sessions.captures_in(bundle, bundled.id) > had
            outcome.note(session, bundled.agent, was_stored=had > 0, has_grown=has_grown)
            if has_grown:
                outcome.model_calls += _calls_in(bundle, bundled.id) - _calls_in(database, session)
            if has_grown and self.writes:
                self._append(session, theirs)
                imports.copy_tags_and_cursors(bundle, database, session)

    def _judged(self, capture: Capture) -> Capture:
        if isinstance(capture, HookCapture | LogCapture | RequestCapture) and not self.is_own_store:
            capture.gateway = self._judged_run(capture.gateway)
        return capture

    def _judge_run(self, run: RunInfo) -> RunInfo:
        """A run is this user's own only if the same account made it. What the sender's store thought does not count."""
        here = self._here
        return replace(run, is_own=(run.user, run.host, run.home) == (here.user, here.host, here.home))

    def _is_same_so_far(self, session: str, theirs: Iterator[Capture]) -> bool:
        """Compare the two under today's settings, since either may have been masked under others."""
        is_equal, lacks_content = True, False
        for one, other in zip(self.remasker.captures_of(self.database, session), theirs, strict=False):
            if (one.kind, one.at) != (other.kind, other.at):
                return False
            if document_of(self._judged(one)) != (document := document_of(other)):
                is_equal = False
                lacks_content = lacks_content or STAND_IN.search(as_text(document)) is not None
        return is_equal or lacks_content  # without its content, only its times tell that it is the same

    def _append(self, session: str, rest: Iterator[Capture]) -> None:
        database = self.database
        renamed = (replace(each, attribution=replace(each.attribution, session=session)) for each in rest)
        list(captures.append_in_batches(database, renamed, lambda _: imports.save_state(database, session, LogState())))
        self.outcome.faults += reindex(database, self.registry, stale_sessions(database, Filter(session=session)))


def _calls_in(database: Database, session: str) -> int:
    return sum(each.charge.calls for each in charges.of_sessions(database, Filter(session=session)))
