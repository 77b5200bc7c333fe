"""Decides which logs an import reads, and in which order."""

import os
from collections.abc import Callable

from relay.config.settings import Settings
from relay.masking.known_secrets import credentials_in
from relay.model.captures import RunInfo
from relay.recorder.capturer import capturer_for
from relay.sources.discovery import FoundLog
from relay.sources.logs import LogImporter
from relay.sources.outcome import ImportOutcome
from relay.spec.logs import Skipped
from relay.spec.registry import Registry
from relay.store.database import Database
from relay.util.clock import now
from relay.util.health import Health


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
    capturer = None
    if writes:
        capturer = capturer_for(database.path, settings, registry, Health(), RunInfo())
        capturer.redactor.learn(credentials_in(os.environ))
    importer = LogImporter(database, registry, capturer, now(), outcome)
    older = {each.log for each in logs if since is not None and each.log.active_at() < since}
    due = importer.due([each for each in logs if each.log not in older])
    importer.spare_originals(older, due)
    for done, found in enumerate(due):
        if capturer and (reader := found.agent.logs()):
            capturer.redactor.learn(reader.credentials(found.log, os.environ))
        for _ in importer.take(found):
            on_progress(done, len(due))
