"""Tells which of an agent's logs have changed. Every report asks, so this opens no log and loads no reader."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence

from relay.spec.agent import AgentSpec
from relay.spec.places import LogFile, LogPlaces
from relay.store import log_homes, ownership
from relay.store.database import Database
from relay.store.imports import READER_VERSION
from relay.store.log_homes import LogHome
from relay.util.clock import now

_SECOND = 1_000_000
_FINE_TICK = 50_000
_COARSE_TICK = 2 * _SECOND  # of a file system that keeps whole seconds


class Survey:
    """The files in one home, as they were at one moment. A file's mark changes whenever the file does."""

    def __init__(self, database: Database, home: LogHome, places: LogPlaces, *, needs_times: bool = True) -> None:
        self.home, self.places = home, places
        self._is_by_name = not (needs_times or home.number)  # No file was ever seen, so each is news without a stat.
        self._files: dict[int, tuple[str, str, int]] = {}  # by mark. A plain tuple takes far less time to make.
        self.started_at = now()
        for tree in places.trees(home.path):
            self._scan(str(tree), places.levels)
        self._ended_at = now()
        self.changed = self._files.keys() - log_homes.marks(database, home, not_due_at=self.started_at)
        if self.changed and (in_use := ownership.in_use(database)):  # These stay unseen until their runs let them go.
            self.changed = {mark for mark in self.changed if places.session_named(self.file(mark)) not in in_use}

    @property
    def marks(self) -> Collection[int]:
        return self._files.keys()

    def file(self, mark: int) -> LogFile:
        folder, name, changed_ns = self._files[mark]
        return LogFile(folder, name, changed_ns // 1000)

    def is_settled(self, mark: int) -> bool:
        """Tell whether any later change must give another mark. One within the same tick of the clock may not."""
        changed_at = self.file(mark).changed_at
        tick = _FINE_TICK if changed_at % _SECOND else _COARSE_TICK
        return not self.started_at - tick <= changed_at <= self._ended_at + tick

    def _scan(self, folder: str, levels: Sequence[str]) -> None:
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)  # so that no stat walks the whole path
        except OSError:
            return
        files, suffixes, within = self._files, self.places.suffixes, []
        try:
            for entry in list(os.scandir(descriptor)):
                try:
                    is_log = (name := entry.name).endswith(suffixes)
                    if is_log and self._is_by_name:
                        files[len(files)] = folder, name, 0
                    elif is_log:
                        state = entry.stat()
                        at = state.st_mtime_ns
                        # Unlike a string's, the hash of numbers is the same in each process.
                        files[hash((READER_VERSION, state.st_ino, state.st_mode, state.st_size, at))] = folder, name, at
                    elif levels and entry.is_dir():
                        within.append(f"{folder}/{name}{levels[0]}")
                except OSError:  # It was deleted just now, or is a broken link.
                    continue
        finally:
            os.close(descriptor)
        for each in within:
            self._scan(each, levels[1:])


def usual_homes(database: Database, agents: Sequence[AgentSpec], environment: Mapping[str, str]) -> Iterator[LogHome]:
    """Yield the homes that these agents have in this environment, each with what the store knows of it."""
    known = {(home.agent, home.path): home for home in log_homes.stored(database)}
    for agent in agents:
        places = agent.log_places()
        for path in dict.fromkeys(path.absolute() for path in (places.homes(environment) if places else ())):
            yield known.get((agent.name, path)) or LogHome(agent.name, path)


def surveys_of(
    database: Database, homes: Sequence[LogHome], agents: Mapping[str, AgentSpec], *, needs_times: bool = True
) -> list[Survey]:
    """Survey the homes. One of an agent that this relay does not know is left out."""
    places = ((home, agents[home.agent].log_places()) for home in homes if home.agent in agents)
    return [Survey(database, home, each, needs_times=needs_times) for home, each in places if each]


def follow(database: Database, home: LogHome, since: int, config_files: Sequence[str]) -> LogHome:
    """Store the user's consent to follow a home. What an earlier consent let in stays in."""
    since = min(since, home.since) if home.is_followed else since
    if not home.is_followed or since < home.since:
        log_homes.forget_seen(database, home)  # Some of those were left out.
    return log_homes.save(database, home._replace(is_followed=True, since=since, config_files=tuple(config_files)))
