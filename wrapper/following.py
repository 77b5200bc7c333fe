"""Takes in what is new in the followed logs, and says what a report lacks. With no news, it loads no reader."""

import contextlib
import math
import os
import sqlite3
import time
from collections.abc import Collection, Sequence
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from relay.config.settings import Privacy, Settings
from relay.sources.survey import Survey, surveys_of, usual_homes
from relay.store import location, log_homes, ownership, sessions
from relay.store.database import Database
from relay.store.log_homes import LogHome
from relay.util.errors import RelayError
from relay.util.locks import locked_within
from relay.util.structs import replace
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal

CATCH_UP = "relay import --catch-up"
_LISTED = 5
_JUST_CHANGED = 10_000_000


class Patience(NamedTuple):
    """How many seconds to wait for another import, and how many to spend on this one."""

    waiting: float
    working: float


OF_A_REPORT = Patience(3, 15)
OF_A_STATUS_LINE = Patience(0.5, 2)
ENDLESS = Patience(math.inf, math.inf)


class BehindError(RelayError):
    """The logs have news that was not taken in. The message says why, and what to do."""


def keep_up(database: Database, settings: Settings, patience: Patience = OF_A_REPORT) -> None:
    """Take in the news before a report. If that fails, say so and let the report go on."""
    try:
        if settings.follows_logs:
            take_news(database, settings, news_in(database, log_homes.followed(database)), patience)
    except Exception as error:
        if location.is_corruption(error):
            raise  # The command starts again once the store is repaired.
        terminal.warn(f"this report may be behind: {cause_of(error)}")


def cause_of(error: Exception) -> str:
    if isinstance(error, BehindError):
        return str(error)
    told = str(error) if isinstance(error, RelayError | OSError | sqlite3.Error) else f"a fault in relay: {error!r}"
    return f"the agents' logs could not be taken in ({told.removesuffix('.')}). To try again, run: {CATCH_UP}"


def take_news(database: Database, settings: Settings, surveys: list[Survey], patience: Patience) -> list[str]:
    """Import what these surveys saw change, and return the sessions that are new or have grown."""
    if not surveys:
        return []
    if database.is_read_only or database.is_temporary:
        raise BehindError(
            "the store is read-only here, so what is new in the agents' logs is left out. "
            f"To take it in, run {CATCH_UP} where the store can be written."
        )
    with locked_within(location.import_lock(database.path), patience.waiting) as held:
        if not held:
            raise BehindError("another relay is still importing the agents' logs. Try again when it is done.")
        if held.has_waited:  # The other import may have done it all.
            surveys = news_in(database, [survey.home for survey in surveys])
        if surveys and ownership.dead_runs(database):  # What they recorded would come in again.
            raise BehindError("a killed relay's record must be stored before the agents' logs. Run: relay recover")
        return _take_each(database, settings, surveys, time.monotonic() + patience.working)


def news_in(database: Database, homes: Sequence[LogHome]) -> list[Survey]:
    """Survey the homes, and return those in which something has changed."""
    return [survey for survey in surveys_of(database, homes, REGISTRY.agents_by_name) if survey.changed]


def _take_each(database: Database, settings: Settings, surveys: list[Survey], deadline: float) -> list[str]:
    """A fault in one home is raised only after the others have been taken in."""
    changed: list[str] = []
    faults = []
    for survey in surveys:
        try:
            changed += _take(database, settings, survey, deadline)
        except (BehindError, sqlite3.Error):
            raise
        except Exception as error:
            faults.append(error)
    if faults:
        raise faults[0]
    return changed


def _take(database: Database, settings: Settings, survey: Survey, deadline: float) -> list[str]:
    from relay.sources.changes import changed_logs, note_seen
    from relay.sources.importer import import_logs
    from relay.sources.live_runs import await_starting_runs, perhaps_recorded
    from relay.sources.outcome import ImportOutcome
    from relay.spec.logs import Skipped

    home, outcome, skipped = survey.home, ImportOutcome(), Skipped()
    agent = REGISTRY.agents_by_name[home.agent]
    logs = changed_logs(database, survey, agent, skipped)
    await_starting_runs(database)
    outcome.in_use += perhaps_recorded(database, REGISTRY, logs)
    due = [each for each in logs if each.log.session not in outcome.in_use]
    settings = replace(settings, privacy=_strictest_privacy(settings, home.config_files))
    with contextlib.closing(terminal.ProgressBar(f"taking in {agent.title}'s logs")) as bar:

        def on_progress(done: int, total: int) -> None:
            bar.show(done, total)
            if 0 < done < total and time.monotonic() > deadline:
                left = terminal.plural(total - done, "logged session")
                raise BehindError(f"it lacks the news of up to {left}. To take in the rest now, run: {CATCH_UP}")

        since = home.since or None
        import_logs(
            database,
            REGISTRY,
            settings,
            due,
            outcome,
            skipped=skipped,
            since=since,
            workers=os.cpu_count() or 1,
            on_progress=on_progress,
        )
    unread = _newly_unreadable(database, survey, skipped.files) if skipped.files else []
    terminal.warn(*(f"skipped {path}: {skipped.files[path]}." for path in unread[:_LISTED]))
    if unread[_LISTED:]:
        terminal.warn(f"skipped {terminal.plural(len(unread) - _LISTED, 'more file')}; relay import --json lists all.")
    if outcome.faults:
        terminal.warn(f"left out {terminal.plural(len(outcome.faults), 'capture')}. The first: {outcome.faults[0]}")
    note_seen(database, survey, logs, outcome, unread)
    return outcome.changed


def _newly_unreadable(database: Database, survey: Survey, skipped: Collection[Path]) -> list[Path]:
    """Return the skipped files to warn of, and to try once more. Each state of a file is returned only once.

    One that has only just changed stays news instead, since its agent may still be making it.
    """
    files = {mark: survey.file(mark) for mark in survey.changed}
    paths = {mark: path for mark, file in files.items() if (path := survey.places.log_of(file)) in skipped}
    young = {path for mark, path in paths.items() if abs(survey.started_at - files[mark].changed_at) < _JUST_CHANGED}
    survey.changed -= {mark for mark, path in paths.items() if path in young}
    return sorted({paths[mark] for mark in paths.keys() - log_homes.marks(database, survey.home)} - young)


def _strictest_privacy(settings: Settings, config_files: Sequence[str]) -> Privacy:
    """Join the user's masking with that in force at their consent. Where a report is run must make no difference."""
    from relay.config.load import load

    at_consent = (load(REGISTRY, path).privacy for path in map(Path, config_files) if path.is_file())
    return reduce(Privacy.joined, at_consent, settings.privacy_for(""))


def announcement(titles: Sequence[str]) -> str:
    return (
        f"from now on, reports first take in what is new in the logs of {', '.join(titles)}. "
        "To stop that, set follow = false under [logs] in config.toml."
    )


def config_files_of(settings: Settings) -> list[str]:
    """Return the files that can set masking."""
    from relay.config.files import PLUGINS

    return [str(path) for path in settings.files if path.name == PLUGINS]


def say_what_lacks(database: Database, settings: Settings) -> None:
    with contextlib.suppress(OSError, sqlite3.Error, RelayError):  # A hint must not cost the report.
        terminal.say(*filter(None, [lacking_line(database, settings)]))


def lacking_line(database: Database, settings: Settings) -> str:
    """Say how many sessions the store lacks of the logs that are not followed, or return "" if it lacks none."""
    from relay.sources.lacking import lacking

    if not settings.follows_logs and sessions.total(database, sessions.Filter()):
        return ""
    homes = list(usual_homes(database, REGISTRY.agents, os.environ))
    others = [home for home in homes if not (home.is_followed and settings.follows_logs)]
    surveys = surveys_of(database, others, REGISTRY.agents_by_name, needs_times=False)
    counts = [(survey.home.agent, lacking(database, survey)) for survey in surveys]
    if not (number := sum(count.sessions for _, count in counts)):
        return ""
    agents = [REGISTRY.agents_by_name[name] for name in dict.fromkeys(name for name, count in counts if count.sessions)]
    about = "" if all(count.is_exact for _, count in counts) else "about "
    whose = f"{agents[0].title} has" if len(agents) == 1 else "your agents have"
    command = f"relay import --agent {agents[0].command}" if len(agents) == 1 and others != homes else "relay import"
    aim = "To take in their logs from now on" if len(agents) > 1 else "To take in its logs from now on"
    aim = aim if settings.follows_logs else "To take that in"
    return f"the store lacks {about}{terminal.plural(number, 'session')} that {whose} logged. {aim}, run: {command}"
