"""Decides which logs an import reads, in which order, and in how many processes."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

from relay.config.settings import Settings
from relay.model.captures import Attribution, CloseCapture
from relay.model.trace import IMPORTED
from relay.sources.discovery import FoundLog
from relay.sources.logs import LogImporter
from relay.sources.outcome import ImportOutcome
from relay.spec.logs import Skipped
from relay.spec.registry import Registry
from relay.store import captures, imports, sessions
from relay.store.database import Database
from relay.util.clock import now
from relay.util.errors import RelayError

_WORTH_WORKERS = 16 << 20  # bytes of logs. A worker takes a moment to start.
_MOST_WORKERS = 4  # They take turns to write.
_UNTIL_MASKING_IS_RETRIED = 60_000_000


class _Due(NamedTuple):
    found: FoundLog
    opened_at: int
    active_at: int


def import_logs(
    database: Database,
    registry: Registry,
    settings: Settings,
    logs: list[FoundLog],
    outcome: ImportOutcome,
    *,
    skipped: Skipped,
    since: int | None = None,
    writes: bool = True,
    workers: int = 1,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """Import what is new in these logs. The caller holds the store's import lock."""
    due = list(_due(database, logs, outcome))
    left_out = [each for each in due if since is not None and each.active_at < since]
    due = [each for each in due if since is None or each.active_at >= since]
    due = list(_with_privacy(due, settings, skipped, outcome))
    if not due:
        return
    groups, spared = _in_groups(due), _keys_of_originals(left_out, due)
    workers = min(workers, _MOST_WORKERS, len(groups))
    if writes and workers > 1 and sum(each.found.log.size() for each in due) > _WORTH_WORKERS:
        from relay.sources.workers import take_in_workers

        finished = take_in_workers(workers, database.path, registry, settings, groups, spared, outcome, skipped)
    else:
        finished = _take_here(LogImporter(database, registry, settings, now(), writes=writes), groups, spared, outcome)
    with contextlib.closing(finished):
        for done in accumulate(finished):
            on_progress(done, len(due))


def _take_here(
    importer: LogImporter, groups: list[list[FoundLog]], spared: set[str], outcome: ImportOutcome
) -> Generator[int, None, None]:
    for found in chain.from_iterable(groups):
        importer.take(found, outcome, spared)
        yield 1


def _due(database: Database, logs: list[FoundLog], outcome: ImportOutcome) -> Iterator[_Due]:
    """Yield the logs that may have news."""
    for each in logs:
        state = imports.state_of(database, each.log.session)
        is_stored = database.number_of(each.log.session) is not None
        is_read = state.stamp == each.log.stamp() and state.reader_version == imports.READER_VERSION
        if state.is_removed and not (each.is_named or is_stored):
            outcome.removed.append(each.log.session)
        elif is_read and not (state.is_removed and each.is_named):
            outcome.unchanged += is_stored
        elif opened_at := each.log.opened_at():
            yield _Due(each, opened_at, each.log.active_at())


def _with_privacy(due: list[_Due], settings: Settings, skipped: Skipped, outcome: ImportOutcome) -> Iterator[_Due]:
    """Add to each log the masking of its own project. Leave it out while that cannot be read."""
    for each in due:
        try:
            privacy = settings.privacy.joined(settings.privacy_for(each.found.log.folder()))
        except RelayError as error:
            cause = (
                f"its project's masking cannot be read ({str(error).removesuffix('.')}). Mend that, and import again"
            )
            skipped.files[each.found.log.files[0]] = cause
            outcome.waiting[each.found.log.session] = now() + _UNTIL_MASKING_IS_RETRIED
        else:
            yield each._replace(found=each.found._replace(privacy=privacy))


def _in_groups(due: list[_Due]) -> list[list[FoundLog]]:
    """Return the logs in groups, the newest first. A group has those that may copy each other, the oldest first.

    A copy opens with its original's first row, or else lies beside it and opens with one of its later rows.
    """
    groups: list[list[_Due]] = []
    latest_in: dict[Path, tuple[list[_Due], int]] = {}  # each folder's last group, and when that was last active
    group: list[_Due] = []
    for each in sorted(due, key=lambda each: (each.opened_at, each.active_at)):
        folder = each.found.log.files[0].parent
        beside, until = latest_in.get(folder, ([], 0))
        if not (group and group[-1].opened_at == each.opened_at):
            group = beside if each.opened_at <= until else []
        if not group:
            groups.append(group)
        group.append(each)
        latest_in[folder] = group, max(until, each.active_at)
    groups.sort(key=lambda group: -max(each.active_at for each in group))
    return [[each.found for each in group] for group in groups]


def _keys_of_originals(left_out: list[_Due], due: list[_Due]) -> set[str]:
    """Keep copied entries with their original, even if that is left out."""
    openings = {each.opened_at for each in due}
    originals = (each.found.log.afresh(is_counted=False) for each in left_out if each.opened_at in openings)
    return {entry.key for log in originals for entry in log.entries(is_over=True)}


def end_for_export(database: Database, session: str) -> None:
    """Store the end of an imported session that is at rest, since a backend needs one and cannot take it back."""
    stored = sessions.find(database, session)
    if stored and stored.summary.is_imported and stored.summary.ended and stored.run is None:
        close = CloseCapture(at=stored.summary.updated, reason=IMPORTED, attribution=Attribution(session))
        captures.append(database, [close], None)
