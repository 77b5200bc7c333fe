"""Finds the sessions of the captures that a run had only the time to mask."""

import logging
from functools import partial

from relay.model.captures import Attribution, Capture, Traffic
from relay.model.observations import CallBegan, Decoded
from relay.spec.agent import PROGRAM
from relay.spec.registry import Registry
from relay.store import keys, ownership, sessions, settling
from relay.store.captures import pages_of
from relay.store.database import Database
from relay.store.runs import Run
from relay.tracker.attribution.attributor import Attributor
from relay.tracker.attribution.delegations import is_opening
from relay.tracker.attribution.session_keys import SessionKeys
from relay.tracker.decode import decode_capture

log = logging.getLogger("relay")
_SESSIONS_RECALLED = 32
_CAPTURES_RECALLED = 100  # of each


def store_unplaced(database: Database, registry: Registry, run: Run, about_bytes: int) -> int:
    """Stores the next few, and returns how many. All that it knows is in the store, so it may stop at any point."""
    groups, offset = run.unplaced(settling.placed_up_to(database, run), about_bytes)
    if not groups:
        return 0
    settling.note_placed(database, run, offset)
    session_keys = SessionKeys(partial(keys.find, database), partial(keys.save, database))
    attributor = Attributor(session_keys, partial(sessions.agent_of, database), run.notes.get("agent", ""))
    placed: list[Capture] = []
    readable: list[Decoded] = []
    for capture in (each for group in groups for each in group):
        try:
            readable.append(decode_capture(capture, registry))
        except Exception:  # a later version may be able to read it
            log.debug("cannot read a capture", exc_info=True)
            capture.attribution = Attribution(f"unreadable-{run.name}", PROGRAM)
            placed.append(capture)
    if any(map(_opens_a_conversation, readable)):
        attributor.recall(_latest_stored(database, registry, run))
    for decoded in readable:
        placed += [each.capture for each in attributor.place(decoded)]
    for capture in placed + [each.capture for each in attributor.release_overdue(None)]:
        settling.append_for(database, run, capture)
    return len(groups)


def _opens_a_conversation(decoded: Decoded) -> bool:
    return any(isinstance(each, CallBegan) and is_opening(each.request) for each in decoded.observations)


def _latest_stored(database: Database, registry: Registry, run: Run) -> list[Decoded]:
    """Enough of the run to know which tool calls are open."""
    latest: list[Decoded] = []
    for session, count in ownership.recently_active(database, run.name, _SESSIONS_RECALLED):
        try:
            page = pages_of(database, session)(count - _CAPTURES_RECALLED, count)
            latest += [decode_capture(capture, registry) for capture in page if isinstance(capture, Traffic)]
        except Exception:  # its subagents become sessions, and nothing is lost
            log.debug("cannot read a session back", exc_info=True)
    return latest
