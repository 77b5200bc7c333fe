"""One `relay import`: what it reads, in which order, and what it says when it has finished."""

import contextlib
import logging
import math
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from relay.config.settings import Settings
from relay.recorder.remasker import remasker_for
from relay.sources import BUNDLE_SUFFIX, discovery
from relay.sources.bundles import BundleImporter, is_bundle, opened, salvaged
from relay.sources.changes import note_seen
from relay.sources.discovery import FoundLog
from relay.sources.importer import end_for_export, import_logs
from relay.sources.outcome import ImportOutcome
from relay.sources.survey import follow, surveys_of, usual_homes
from relay.spec.logs import Skipped
from relay.store import cursors, imports, log_homes, sessions
from relay.store.database import Database
from relay.store.location import damaged_copies, import_lock, store_path
from relay.store.log_homes import LogHome
from relay.store.sessions import Filter
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.jsonio import Json
from relay.util.locks import locked_file
from relay.wrapper import following, store
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal
from relay.wrapper.render.terminal import one_line, plural

log = logging.getLogger("relay")
_LISTED = 5


class Import:
    """Carries out one `relay import`, and reports what came of it."""

    def __init__(
        self,
        settings: Settings,
        names: Sequence[str],
        agent: str | None,
        since: int | None,
        *,
        writes: bool,
        follows: bool = False,
    ) -> None:
        """`names` are paths, or ids of sessions."""
        self._settings = settings
        self._names = names
        self._agent = REGISTRY.agents_by_name[agent] if agent else None
        self._agents = [self._agent] if self._agent else REGISTRY.agents
        self._since = since
        self._writes = writes
        self._follows = follows and writes and settings.follows_logs and not names
        self._newly_followed: list[str] = []  # the agents' titles
        self._progress = terminal.Progress(after=1)
        self._bar = terminal.ProgressBar("importing")
        self._is_stopped = False
        self._logs: list[FoundLog] = []
        self.outcome = ImportOutcome()
        self.skipped = Skipped()
        self.errors: list[str] = []  # of what was named

    @property
    def has_failed(self) -> bool:
        return bool(self.errors or self.outcome.conflicting or self._is_stopped)

    def run(self, *, exports: bool) -> None:
        paths = [path for name in self._names if name and (path := Path(name).expanduser()).exists()]
        ids = [name for name in self._names if Path(name).expanduser() not in paths or not name]
        named_bundles = [path for path in paths if _is_damaged_copy(path) or is_bundle(path)]
        found_bundles = [each for path in paths if path.is_dir() for each in sorted(path.rglob(f"*{BUNDLE_SUFFIX}"))]
        if self._agent and not (self._names or self._agent.logs()):
            raise RelayError(f"relay reads no logs of {self._agent.title}. Record it with: relay {self._agent.command}")
        named = self._named_logs([path for path in paths if path not in named_bundles], ids) if self._names else []
        with self._store() as database:
            try:
                for bundle in filter(Path.is_file, [*named_bundles, *found_bundles]):
                    self._take_bundle(database, bundle, is_named=bundle in named_bundles)
                if self._names:
                    self._take_logs(database, named)
                else:
                    self._take_usual_logs(database)
            except KeyboardInterrupt:
                self._is_stopped = True
            finally:
                self._bar.close()
            if exports and self._writes:
                self._export(database)

    @contextlib.contextmanager
    def _store(self) -> Iterator[Database]:
        is_needed = self._writes or store_path().exists()
        database = store.open_store(to_write=self._writes) if is_needed else Database.temporary()
        with contextlib.closing(database):
            store.upgrade_old_sessions(database)
            if not self._writes:
                database.forbid_writes()
                yield database
                return
            lock = import_lock(database.path)
            with locked_file(lock, lambda: terminal.say("waiting for another relay import to finish.")):
                store.recover_dead_runs(database, self._settings)  # or what they recorded would come in again
                yield database

    def _take_usual_logs(self, database: Database) -> None:
        surveys = surveys_of(database, self._stored_homes(database), REGISTRY.agents_by_name) if self._writes else []
        logs = discovery.usual_logs(self._agents, os.environ, self.skipped)
        self._take_logs(database, logs)
        for survey in surveys:
            if survey.home.since < (self._since or 0):
                continue  # This import left out what following must still take in, or a report must count as lacking.
            note_seen(database, survey, [each for each in logs if each.agent.name == survey.home.agent], self.outcome)

    def _stored_homes(self, database: Database) -> list[LogHome]:
        """Store the agents' homes, and any consent. That comes first, so that reports finish a stopped import."""
        homes = list(usual_homes(database, self._agents, os.environ))
        with database.transaction():
            if not self._follows:
                return [log_homes.save(database, home) for home in homes]
            new = (REGISTRY.agents_by_name[home.agent].title for home in homes if not home.is_followed)
            self._newly_followed = list(dict.fromkeys(new))
            config_files = following.config_files_of(self._settings)
            return [follow(database, home, self._since or 0, config_files) for home in homes]

    def _named_logs(self, paths: list[Path], ids: list[str]) -> list[FoundLog]:
        agents, skipped = self._agents, self.skipped
        found = discovery.logs_at(paths, agents, skipped)
        for path in paths:
            if path.is_dir() or any(path in each.log.files for each in found):
                continue
            if path in skipped.files:
                self.errors.append(f"{path}: {skipped.files.pop(path)}.")
            elif not path.stat().st_size:
                self.errors.append(f"{path}: it is empty.")
        usual = discovery.usual_logs(agents, os.environ, Skipped()) if ids else []
        return found + [discovery.named(name, usual) for name in ids]

    def _take_logs(self, database: Database, logs: list[FoundLog]) -> None:
        self._logs = logs
        take = partial(import_logs, database, REGISTRY, self._settings, logs, self.outcome, skipped=self.skipped)
        take(since=self._since, writes=self._writes, workers=os.cpu_count() or 1, on_progress=self._say_progress)

    def _take_bundle(self, database: Database, path: Path, *, is_named: bool) -> None:
        remasker = remasker_for(store_path(), self._settings.privacy, REGISTRY, writes=self._writes)
        is_own = _is_damaged_copy(path)
        if is_own and path.name.endswith(("-wal", "-shm", "-journal")):  # a pattern names a store's side files too
            return
        importer = BundleImporter(database, REGISTRY, remasker, self.outcome, writes=self._writes, is_own_store=is_own)
        try:
            with salvaged(path, REGISTRY, terminal.warn) if is_own else opened(path, REGISTRY) as bundle:
                chosen = sessions.newest_first(
                    bundle, Filter(self._agent.name if self._agent else None, since=self._since)
                )
                for done, session in enumerate(reversed(chosen)):
                    self._say_progress(done, len(chosen))
                    importer.take(bundle, session, path, is_named=is_named)
        except RelayError as error:
            self.errors.append(str(error))

    def _say_progress(self, done: int, total: int) -> None:
        if sys.stderr.isatty():
            self._bar.show(done, total)
        elif done < total:
            calls = plural(self.outcome.model_calls, "model call")
            self._progress.say(f"reading session {done + 1:,} of {total:,}; {calls} so far.")

    def _export(self, database: Database) -> None:
        """Export what was imported. It is marked pending first, so that a later run delivers what this one cannot."""
        with database.transaction():
            logs = (each.log for each in self._logs if not self._since or each.log.active_at() >= self._since)
            followed = [log.session for log in logs if imports.take_for_export(database, log.session)]
            for session in dict.fromkeys([*self.outcome.changed, *filter(database.number_of, followed)]):
                end_for_export(database, session)
                for destination in self._settings.destinations:
                    cursors.mark_pending(database, session, destination.storable())
        if not self._is_stopped:
            store.recover(database, self._settings, math.inf)

    def as_json(self) -> Json:
        outcome, skipped = self.outcome, self.skipped
        return {
            "dry_run": not self._writes,
            "sessions": outcome.changed,
            "new": outcome.new.total(),
            "grown": outcome.grown,
            "unchanged": outcome.unchanged,
            "model_calls": outcome.model_calls,
            "removed": outcome.removed,
            "in_use": outcome.in_use,
            "conflicting": outcome.conflicting,
            "torn_lines": skipped.torn_lines,
            "damaged_rows": skipped.damaged_rows,
            "unknown_rows": dict(skipped.unknown_rows),
            "skipped_files": {str(path): cause for path, cause in skipped.files.items()},
            "errors": self.errors,
        }

    def report(self) -> None:
        outcome = self.outcome
        if outcome.changed:
            terminal.say(_changes(outcome, is_dry_run=not self._writes))
        elif not self.has_failed:
            terminal.say(self._no_change())
        terminal.say(*_left_alone(outcome))
        terminal.warn(*_skipped(self.skipped))
        if outcome.faults:
            terminal.warn(f"left out {plural(len(outcome.faults), 'capture')}. The first: {outcome.faults[0]}")
        for session in outcome.conflicting:
            terminal.fail(
                f"the store has another recording of {session}. To take the bundle's, first run: relay rm {session}"
            )
        for error in self.errors:
            terminal.fail(error)
        if self._newly_followed:
            terminal.say(following.announcement(self._newly_followed))
        if self._is_stopped:
            terminal.warn("stopped. To go on from here, run relay import again.")
        elif outcome.changed and self._writes:
            first, *others = outcome.changed
            terminal.say("to see them: relay sessions" if others else f"to see it: relay show {first}")

    def _no_change(self) -> str:
        if self.outcome.unchanged or self.outcome.removed or self.outcome.in_use:
            return "nothing is new."
        if self._since is not None:
            return "found no session that was active since then. Leave out --since to import older ones."
        if self._names:
            return "found no session there."
        titles = ", ".join(agent.title for agent in self._agents if agent.logs())
        return f"found no past sessions of {titles}. If the logs are elsewhere, name their folder: relay import PATH"


def catch_up(settings: Settings) -> None:
    """Take in all that is new in the followed logs, however long it takes. The hourly sync runs this."""
    with contextlib.closing(store.open_store()) as database:
        if not (homes := log_homes.followed(database)):
            raise RelayError("relay follows no agent's logs yet. To start, run: relay import")
        store.upgrade_old_sessions(database)
        store.recover_dead_runs(database, settings)
        started_at = now()
        changed = following.take_news(database, settings, following.news_in(database, homes), following.ENDLESS)
        with database.transaction():
            for home in homes:
                log_homes.note_sync(database, home, started_at)
    log.info("%s", f"took in what was new in {plural(len(changed), 'session')}." if changed else "nothing is new.")


def _is_damaged_copy(path: Path) -> bool:
    return any(map(path.samefile, damaged_copies(store_path())))


def _changes(outcome: ImportOutcome, *, is_dry_run: bool) -> str:
    imported, added = ("would import", "would add") if is_dry_run else ("imported", "added")
    parts = []
    if outcome.new:
        agents = ", ".join(f"{number:,} {one_line(agent, 40)}" for agent, number in outcome.new.most_common())
        parts.append(f"{imported} {plural(outcome.new.total(), 'session')} ({agents})")
    if outcome.grown:
        parts.append(f"{added} to {plural(outcome.grown, 'session')}")
    return f"{' and '.join(parts)}, with {'about ' if is_dry_run else ''}{plural(outcome.model_calls, 'model call')}."


def _left_alone(outcome: ImportOutcome) -> Iterator[str]:
    if outcome.unchanged:
        yield f"already in the store: {plural(outcome.unchanged, 'session')}."
    if outcome.in_use:
        yield f"still being recorded by a running relay: {plural(len(outcome.in_use), 'session')}."
    if removed := outcome.removed:
        sessions = plural(len(removed), "session")
        name = outcome.bundles.get(removed[-1], removed[-1])
        yield f"left out {sessions} that you removed. To bring one back: relay import {shlex.quote(name)}"


def _skipped(skipped: Skipped) -> Iterator[str]:
    numbers = {"torn last line": skipped.torn_lines, "damaged row": skipped.damaged_rows}
    parts = [plural(number, noun) for noun, number in numbers.items() if number]
    if unknown := skipped.unknown_rows:
        kinds = ", ".join(kind for kind, _ in unknown.most_common(_LISTED))
        parts.append(f"{plural(unknown.total(), 'unknown row')} ({kinds})")
    if parts:
        yield f"skipped {', '.join(parts)}."
    files = list(skipped.files.items())
    yield from (f"skipped {path}: {cause}." for path, cause in files[:_LISTED])
    if files[_LISTED:]:
        yield f"skipped {plural(len(files) - _LISTED, 'more file')}; --json lists all."
