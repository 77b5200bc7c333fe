"""Keeps following from taking a session that a live run is recording, but has yet to store.

Once a run has stored a capture of a session, the importer itself leaves that session alone.
"""

import time
from collections import deque

from relay.model.entries import Prompt, Total
from relay.sources.discovery import FoundLog
from relay.spec.agent import PROGRAM
from relay.spec.logs import Log
from relay.spec.registry import Registry
from relay.store import liveness, ownership
from relay.store.database import Database
from relay.util.clock import now

_LONGEST_START_SECONDS = 1
_ROUND_SECONDS = 0.3  # in which a run takes in what has arrived
_LONGEST_CALL = 600_000_000


def await_starting_runs(database: Database) -> None:
    """Let each run store its first captures. Until it has, nothing tells that their session's log is its own."""
    deadline = time.monotonic() + _LONGEST_START_SECONDS
    for run in liveness.live_runs(database.path):
        while liveness.notes_of(database.path, run).get("queued") and not ownership.owned_by(database, run, 1):
            if time.monotonic() > deadline:
                return
            time.sleep(0.05)


def perhaps_recorded(database: Database, registry: Registry, logs: list[FoundLog]) -> list[str]:
    """Return the sessions that must wait, since a run may be recording their traffic under an id of its own.

    Such a log is matched with its traffic by a reply, which both must have stored first.
    """
    runs = liveness.live_runs(database.path)
    if not (gateways := [run for run, notes in runs.items() if notes.get("agent", "") in ("", PROGRAM)]):
        return []
    nameless = (each.log for each in logs if registry.adapters[each.agent.name].knows_traffic_by_content)
    recent = (log for log in nameless if log.active_at() > now() - _LONGEST_CALL)
    if not (unstored := [log for log in recent if database.number_of(log.session) is None]):
        return []
    time.sleep(_ROUND_SECONDS)
    if any(liveness.holds_captures(database.path, run) for run in gateways):
        return [log.session for log in unstored]
    return [log.session for log in unstored if _awaits_a_reply(log)]


def _awaits_a_reply(log: Log) -> bool:
    entries = log.afresh(is_counted=False).entries(is_over=False)
    last = deque((entry for entry in entries if not isinstance(entry, Total)), maxlen=1)
    return any(isinstance(entry, Prompt) for entry in last)
