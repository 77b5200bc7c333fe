"""Finds the sessions that agents have logged."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from relay.config.settings import Privacy
from relay.spec.agent import AgentSpec
from relay.spec.logs import Log, Logs, Skipped
from relay.util.errors import RelayError


class FoundLog(NamedTuple):
    agent: AgentSpec
    log: Log
    is_named: bool = False  # so it comes in even if the user once removed it
    is_followed: bool = False  # rather than imported at the user's command
    privacy: Privacy | None = None  # that of the import joined with that of its project


def usual_logs(agents: Sequence[AgentSpec], environment: Mapping[str, str], skipped: Skipped) -> list[FoundLog]:
    found = []
    for agent, logs in _with_logs(agents):
        files = sorted(logs.usual_files(environment))
        own = [FoundLog(agent, log) for log in logs.find(files, skipped)]
        _note_unclaimed(files, own, skipped, f"it is no log of {agent.title} that can be read")
        found += own
    return found


def logs_at(paths: Sequence[Path], agents: Sequence[AgentSpec], skipped: Skipped) -> list[FoundLog]:
    """Find the logs at these paths. A file counts as naming its session, unless it holds several."""
    named = [path for path in paths if not path.is_dir()]
    within = [file for path in paths if path.is_dir() for file in _files_under(path, skipped)]
    found: list[FoundLog] = []
    candidates: list[Path] = []
    for agent, logs in _with_logs(agents):
        files = list(dict.fromkeys([*named, *filter(logs.may_be_log, within)]))
        found += [FoundLog(agent, log) for log in logs.find(files, skipped)]
        candidates += files
    titles = " or ".join(agent.title for agent, _ in _with_logs(agents))
    cause = f"it is no bundle, and no log of {titles} that can be read" if titles else "it is no bundle"
    _note_unclaimed(candidates, found, skipped, cause)
    holders = ([each.log for each in found if path in each.log.files] for path in named)
    chosen = {logs[0] for logs in holders if len(logs) == 1}
    return [each._replace(is_named=each.log in chosen) for each in found]


def named(name: str, among: Sequence[FoundLog]) -> FoundLog:
    """Return the log with this id, or the only one whose id starts with it."""
    fitting = {each.log.session: each for each in among if name and each.log.session.startswith(name)}
    if name in fitting or len(fitting) == 1:
        return fitting[min(fitting)]._replace(is_named=True)
    if fitting:
        listed = ", ".join(list(fitting)[:5])
        raise RelayError(f'"{name}" starts several logged sessions ({listed}). Give more of the id.')
    raise RelayError(f'"{name}" is no file or folder, nor the id of a logged session. Check its spelling.')


def _with_logs(agents: Sequence[AgentSpec]) -> Iterator[tuple[AgentSpec, Logs]]:
    return ((agent, logs) for agent in agents if (logs := agent.logs()))


def _files_under(folder: Path, skipped: Skipped) -> Iterator[Path]:
    def note(error: OSError) -> None:
        skipped.files[Path(error.filename)] = error.strerror or "it cannot be listed"

    for parent, _, names in os.walk(folder, onerror=note):
        yield from (Path(parent, name) for name in sorted(names))


def _note_unclaimed(files: Sequence[Path], found: Sequence[FoundLog], skipped: Skipped, cause: str) -> None:
    claimed = {path for each in found for path in each.log.files} | skipped.empty
    for path in files:
        if path in claimed or (path.is_file() and not path.stat().st_size):
            continue
        skipped.files.setdefault(path, cause if os.access(path, os.R_OK) else "it cannot be read")
