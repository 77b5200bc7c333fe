"""Finds the sessions of the files that a survey saw change, and afterwards notes those files as seen."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from relay.sources.discovery import FoundLog
from relay.sources.outcome import ImportOutcome
from relay.sources.survey import Survey
from relay.spec.agent import AgentSpec
from relay.spec.logs import Log, Skipped
from relay.store import log_homes
from relay.store.database import Database
from relay.store.log_homes import SeenFile, session_key

_UNTIL_RETRY = 60_000_000


def changed_logs(database: Database, survey: Survey, agent: AgentSpec, skipped: Skipped) -> list[FoundLog]:
    """Return each session that has a changed file, with all its files. No other session's file is opened."""
    if not (reader := agent.logs()):
        return []
    paths = _paths(survey, survey.changed)
    while True:
        logs = list(reader.group(sorted(filter(reader.may_be_log, paths)), skipped))
        claimed = {path for log in logs for path in log.files}
        if not (more := _paths(survey, set(_relatives(database, survey, logs))) - paths - claimed):
            return [FoundLog(agent, log, is_followed=True) for log in logs]
        paths |= more


def _paths(survey: Survey, marks: set[int]) -> set[Path]:
    return {survey.places.log_of(survey.file(mark)) for mark in marks if mark in survey.marks}


def _relatives(database: Database, survey: Survey, logs: list[Log]) -> Iterator[int]:
    """Yield the marks of these sessions' files, and those of the left-out sessions that they may have copied."""
    home, places = survey.home, survey.places
    yield from log_homes.marks_of(database, home, {log.session for log in logs})
    if home.since:
        yield from log_homes.marks_left_out(database, home, {log.opened_at() for log in logs})
    # A subagent's file may name only its parent, or a live run may have kept the session's own file unseen.
    if headless := {log.session for log in logs if not any(log.session in path.name for path in log.files)}:
        yield from (mark for mark in survey.marks if places.session_named(survey.file(mark)) in headless)


def note_seen(
    database: Database, survey: Survey, found: Sequence[FoundLog], outcome: ImportOutcome, unread: Sequence[Path] = ()
) -> None:
    """Note the surveyed files as seen, once the logs that were `found` in them have been imported.

    The marks are from before the import, so whatever was written since then is still news.
    """
    held: dict[Path, list[Log]] = {}
    for each in found:
        for path in each.log.files:
            held.setdefault(path.absolute(), []).append(each.log)
    in_use, retried, seen = set(outcome.in_use), set(unread), []
    for mark in survey.changed:
        path = survey.places.log_of(survey.file(mark))
        logs = held.get(path, [])
        times = [outcome.waiting[log.session] for log in logs if log.session in outcome.waiting]
        if path in retried:
            times.append(survey.started_at + _UNTIL_RETRY)
        if not survey.is_settled(mark) or any(log.session in in_use for log in logs):
            times.append(survey.started_at)
        is_left_out = survey.home.since and len(logs) == 1 and database.number_of(logs[0].session) is None
        session = session_key(logs[0].session) if logs else 0
        seen.append(SeenFile(mark, session, min(times, default=None), logs[0].opened_at() if is_left_out else None))
    with database.transaction():
        log_homes.note_seen(
            database, survey.home, seen, log_homes.marks(database, survey.home).difference(survey.marks)
        )
        log_homes.note_sync(database, survey.home, survey.started_at)
