"""Counts the logged sessions that the store lacks, by their files' names and with no reader."""

from typing import NamedTuple

from relay.sources.survey import Survey
from relay.store import log_homes
from relay.store.database import Database

_MOST_GLANCES = 100


class Lacking(NamedTuple):
    sessions: int
    is_exact: bool = True


def lacking(database: Database, survey: Survey, before: int | None = None) -> Lacking:
    """Count the sessions that were never recorded, imported or removed. `before` counts only those idle since then."""
    places = survey.places
    files = list(map(survey.file, survey.changed))
    named = {session: file for file in files if (session := places.session_named(file))}
    times = {session: file.changed_at for session, file in named.items()} if before else dict.fromkeys(named, 0)
    if not named:
        times = dict(each for file in files for each in places.sessions_in(file))
    unknown = log_homes.unknown_among(database, (each for each, at in times.items() if not before or at < before))
    if not (named and unknown):
        return Lacking(len(unknown))
    # Some files hold a subagent, or nothing that was said. Of many, a sample tells how common that is.
    sample = [session for session in named if session in unknown][:_MOST_GLANCES]
    share = sum(places.is_session(named[session]) for session in sample) / len(sample)
    return Lacking(round(share * len(unknown)), is_exact=len(sample) == len(unknown))
