"""The recorder's first stage: masks what arrives, attributes it to a session and stores it, as soon as it can.

A capture passes through these, in order. The first, second and fourth may hold it for a moment.

1. `Resumes`, until a resumed session's secrets are known again.
2. `LogFollower`, until the agent's log has caught up with its hooks.
3. `Capturer`, which masks it.
4. `Attributor`, until a hook says whose call it is.

Each loss on the way becomes a gap. A dead run's spool is masked already, so it takes only the last step.
"""

import contextlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

from relay.model.captures import Attribution, Capture, GapCapture, RequestCapture, Traffic
from relay.model.observations import CallBegan, CallEnded, Decoded, Origin
from relay.model.raw import Raw, RawClose, RawEntry, RawHook, RawLoss, RawRequest, RawResponse, loss_of
from relay.recorder.capturer import Capturer
from relay.recorder.ingest_queue import QUEUE_WAS_FULL, IngestQueue
from relay.recorder.log_follower import LogFollower
from relay.recorder.resumes import Resumes
from relay.spec.agent import PROGRAM
from relay.spec.registry import Registry
from relay.store import ownership, runs, sessions
from relay.store.captures import pages_of
from relay.store.database import Database
from relay.store.runs import Run
from relay.store.writer import Writer
from relay.tracker.attribution.attributor import Attributor
from relay.tracker.attribution.delegations import is_opening
from relay.tracker.attribution.session_keys import SessionKeys
from relay.tracker.decode import decode_capture
from relay.util.clock import Clock
from relay.util.health import Health
from relay.util.jsonio import dumps_exact
from relay.util.lru import Lru

log = logging.getLogger("relay")
FEW_CAPTURES = 50
_SLICE_SECONDS = 0.05
_SLICE_SECONDS_WHEN_BEHIND = 0.25  # a transaction writes the same pages of each index, however little it holds
_SESSIONS_RECALLED = 32
_CAPTURES_RECALLED = 100  # of each
_REMEMBERED = 4096
_UNSURE = "; it named no session, and this was its sender's latest"

_Access = Callable[..., Any]


class Gaps:
    """Owns the losses that are yet to be stored, and what is needed to tell whose they are."""

    def __init__(self, run: str, captures_in: Callable[[str], int]) -> None:
        self._captures_in = captures_in
        self._nobodys = f"lost-{run}"
        self._lost = Counter[tuple[Attribution, str, str]]()
        self._latest_of_client: Lru[bytes, Attribution] = Lru(256)
        self._stored: Lru[str, int] = Lru(_REMEMBERED)
        self._in_old_store: Lru[str, int] = Lru(_REMEMBERED)

    def add(self, attribution: Attribution, what: str, cause: str, number: int = 1) -> None:
        self._lost[Attribution(attribution.session or self._nobodys, attribution.agent), what, cause] += number

    def add_for_client(self, client: bytes, what: str, cause: str, number: int) -> None:
        if latest := self._latest_of_client.get(client):
            self.add(latest, what, cause + _UNSURE, number)
        else:
            self.add(Attribution(), what, cause, number)

    def note_replaced_store(self) -> None:
        """Give each session a gap when it is next heard from. The others stay as deleted as the user left them."""
        for session, number in self._stored.items():
            self._in_old_store.put(session, number + (self._in_old_store.get(session) or 0))
        self._stored.clear()

    def note_attributed(self, capture: Capture) -> None:
        if isinstance(capture, RequestCapture):
            self._latest_of_client.put(capture.client, capture.attribution)

    def note_storing(self, capture: Capture) -> None:
        session = capture.attribution.session
        self._stored.put(session, (self._stored.get(session) or 0) + 1)
        earlier = self._in_old_store.pop(session)
        if earlier and (lost := earlier - self._captures_in(session)) > 0:  # a backup may have them
            self.add(capture.attribution, "earlier capture", "the store was deleted or replaced in mid-run", lost)

    def take(self, at: int) -> list[GapCapture]:
        gaps = [
            GapCapture(at=at, attribution=attribution, number=number, what=what, cause=cause)
            for (attribution, what, cause), number in self._lost.items()
        ]
        self._lost.clear()
        return gaps


def _attributor_for(run: Run, read: _Access, write: _Access) -> Attributor:
    """`read` and `write` call a function of the store with the database, and with the arguments after it."""
    find_key, save_key = partial(read, sessions.find_by_key), partial(write, sessions.save_key)
    keys = SessionKeys(find_key, save_key, run.notes.get("replay", ""))
    return Attributor(keys, partial(read, sessions.agent_of), run.notes.get("agent", ""))


def _decode(capture: Capture, registry: Registry, run: Run, health: Health) -> Decoded:
    try:
        decoded = decode_capture(capture, registry)
    except Exception as error:  # a later version may be able to read it
        log.debug("cannot read a capture", exc_info=True)
        health.count("unreadable bodies", f"a fault in relay: {error!r}")
        capture.attribution = Attribution(f"unreadable-{run.name}", PROGRAM)
        return Decoded(capture)
    match decoded.observations[-1:]:
        case [CallBegan(request=part) | CallEnded(reply=part)] if part.is_unreadable:
            health.count("unreadable bodies", f"a {capture.kind}: {part.incomplete}")
    return decoded


def store_spooled(database: Database, registry: Registry, run: Run, health: Health, spooled: list[Capture]) -> None:
    """Store some of a dead run's spooled captures, within a transaction."""

    def access(function: Callable[..., object], *arguments: object) -> object:
        return function(database, *arguments)

    attributed = list(takewhile(lambda capture: capture.attribution.session, spooled))
    runs.append_for(database, run, attributed)  # first, since the others may go on from them
    attributor = _attributor_for(run, access, access)
    others = [_decode(capture, registry, run, health) for capture in spooled[len(attributed) :]]
    if any(isinstance(seen, CallBegan) and is_opening(seen.request) for each in others for seen in each.observations):
        attributor.recall(_latest_stored(database, registry, run))
    ready = [each for decoded in others for each in attributor.place(decoded)]
    runs.append_for(database, run, [each.capture for each in ready + attributor.release_overdue(None)])


def _latest_stored(database: Database, registry: Registry, run: Run) -> list[Decoded]:
    """Read enough of a run to know which tool calls are open, since a new conversation may be the subagent of one."""
    latest: list[Decoded] = []
    for session, count in ownership.recently_active(database, run.name, _SESSIONS_RECALLED):
        try:
            page = pages_of(database, session)(count - _CAPTURES_RECALLED, count)
            latest += [decode_capture(capture, registry) for capture in page if isinstance(capture, Traffic)]
        except Exception:  # its subagents become sessions, and nothing is lost
            log.debug("cannot read a session back", exc_info=True)
    return latest


class Ingest:
    """Owns everything between the queue and the store."""

    def __init__(
        self,
        queue: IngestQueue,
        capturer: Capturer,
        registry: Registry,
        writer: Writer,
        run: Run,
        pass_on: Callable[[list[Decoded]], None],
        follower: LogFollower | None,
    ) -> None:
        self.attributor = _attributor_for(run, writer.read, writer.write)
        self._registry = registry
        self._run = run
        self._health = queue.health
        self._follower = follower
        self._resumes = Resumes(capturer, registry, self._is_from_earlier_run)
        self._queue = queue
        self._capturer = capturer
        self._writer = writer
        self._pass_on = pass_on
        self._hook_sources: Lru[int, str] = Lru(2048)
        self._last_seen: Lru[str, int] = Lru(2048)
        self._gaps = Gaps(run.name, lambda session: writer.read(sessions.captures_in, session) or 0)
        self._stores_replaced = 0
        self._spooled = 0

    @property
    def is_holding(self) -> bool:
        return bool(self._spooled or self._follower or self._resumes.held)

    def drain(self, clock: Clock, must_stop: Callable[[], bool] = lambda: False) -> None:
        """Store all that the queue holds, with one transaction for each slice of time."""
        while True:
            ready: list[Decoded] = []
            at = clock()
            is_behind = len(self._queue) > FEW_CAPTURES
            for raw in self._queue.take(_SLICE_SECONDS_WHEN_BEHIND if is_behind else _SLICE_SECONDS):
                ready += self._take_unless_followed(self._resumes.admit(raw))
                at = raw.at  # with a backlog, a hook that is not late may still be in the queue
            ready += self._take_unless_followed(self._resumes.release(at))
            at = self._resumes.held[0].at if self._resumes.held else at
            for raw in () if self._follower is None else self._follower.release(at):
                ready += self._take(raw)
            # For the next start to count, should this one be killed.
            self._run.note(queued=self._queue.captures + len(self._resumes.held) + len(self._follower or ()))
            self._store(ready + self.attributor.release_overdue(at), at)
            self._run.note(unstored=runs.count_by_session(self._writer.unwritten_captures()))
            if not self._queue or must_stop():
                return

    def spool_queue(self, clock: Clock, must_stop: Callable[[], bool]) -> None:
        """Mask and spool a long queue at exit. Masking is a quarter of the work, and all that cannot wait."""
        groups: dict[object, list[Capture]] = {}
        ready: list[Decoded] = []
        for raw in self._all_admitted(must_stop):
            key = raw.exchange if isinstance(raw, RawRequest | RawResponse) else len(groups)
            is_under_way = isinstance(raw, RawResponse) and key not in groups
            if is_under_way or isinstance(raw, RawClose | RawLoss):
                ready += self._take(raw)
            elif capture := self._capture_of(raw):
                groups.setdefault(key, []).append(capture)
        self._store(ready + self.attributor.release_overdue(None), clock())
        try:
            self._run.spool([], list(groups.values()))
        except OSError:
            for capture in (each for group in groups.values() for each in group):
                self._store(self._attribute(capture), capture.at)
        else:
            number = sum(map(len, groups.values()))
            self._health.count("captures spooled", "they are masked, and the next start of relay stores them", number)
        self._run.note(queued=self._queue.captures)

    def _all_admitted(self, must_stop: Callable[[], bool]) -> Iterator[Raw]:
        while self._queue and not must_stop():
            for raw in self._queue.take(_SLICE_SECONDS):
                yield from self._resumes.admit(raw)
        yield from self._resumes.release(math.inf)

    def release_held(self, at: int) -> None:
        """Store what waits for a hook or a log, once nothing more will come."""
        ready = self._take_unless_followed(self._resumes.release(math.inf))
        last = () if self._follower is None else self._follower.release_all(at)
        ready += [each for raw in last for each in self._take(raw)]
        self._store(ready + self.attributor.release_overdue(None), at)
        self._run.note(queued=self._queue.captures)

    def _is_from_earlier_run(self, origin: Origin) -> bool:
        session = self.attributor.session_named_by(origin)
        return not self._last_seen.get(session) and bool(self._writer.read(sessions.captures_in, session))

    def _take_unless_followed(self, raws: list[Raw]) -> list[Decoded]:
        unheld = (raw for raw in raws if self._follower is None or not self._follower.holds(raw))
        return [each for raw in unheld for each in self._take(raw)]

    def _take(self, raw: Raw) -> list[Decoded]:
        capture = self._capture_of(raw)
        try:
            ready = self._attribute(capture) if capture else []
        except Exception as error:
            self._note_fault(raw, error)
            return []
        for each in ready:
            self._last_seen.put(each.attribution.session, each.at)
            self._gaps.note_attributed(each.capture)
        return ready

    def _attribute(self, capture: Capture) -> list[Decoded]:
        return self.attributor.place(_decode(capture, self._registry, self._run, self._health))

    def _capture_of(self, raw: Raw) -> Capture | None:
        try:
            return self._mask(raw)
        except Exception as error:
            self._note_fault(raw, error)
            return None

    def _note_fault(self, raw: Raw, error: Exception) -> None:
        log.debug("cannot record a capture", exc_info=error)
        self._health.count("captures dropped", f"a fault in relay: {error!r}")
        if isinstance(raw, RawHook | RawRequest):
            self._note_loss(loss_of(raw, "a fault in relay"))
        elif isinstance(raw, RawResponse):
            self._gaps.add(self.attributor.attribution_of(raw.exchange), "response", "a fault in relay")
        elif isinstance(raw, RawEntry):
            self._gaps.add(Attribution(raw.session, raw.agent), "log entry", "a fault in relay")

    def _mask(self, raw: Raw) -> Capture | None:
        if isinstance(raw, RawLoss):
            self._note_loss(raw)
            return None
        if isinstance(raw, RawResponse) and raw.is_dropped and not raw.is_fetch:
            self._gaps.add(self.attributor.attribution_of(raw.exchange), "response", QUEUE_WAS_FULL)
        self._capturer.learn_from(raw)
        if isinstance(raw, RawHook) and self._is_second_copy(raw):
            return None
        if isinstance(raw, RawClose) and raw.only_if_idle and (self._last_seen.get(raw.session) or 0) > raw.at:
            return None
        return self._capturer.to_capture(raw)

    def _note_loss(self, loss: RawLoss) -> None:
        attribution, client = Attribution(), b""
        if loss.sample:
            try:
                capture = self._capturer.to_capture(loss.sample)
                client = capture.client if isinstance(capture, RequestCapture) else b""
                origin = decode_capture(capture, self._registry).origin
                attribution = Attribution(self.attributor.session_named_by(origin), origin.agent)
            except Exception:  # it may be the very fault that caused the loss
                log.debug("cannot tell whose a lost capture was", exc_info=True)
        if attribution.session:
            self._gaps.add(attribution, loss.what, loss.cause, loss.number)
        else:
            self._gaps.add_for_client(client, loss.what, loss.cause, loss.number)

    def _is_second_copy(self, raw: RawHook) -> bool:
        """Tell whether another source has sent this hook, as a plugin and shell hooks both do. A retry is kept."""
        source = next((value for name, value in raw.headers if name.lower() == "x-nemo-relay-hook-source"), "")
        key = hash(dumps_exact(raw.payload))
        first = self._hook_sources.get(key)
        if first is None:
            self._hook_sources.put(key, source)
            return False
        return first != source

    def _store(self, ready: list[Decoded], at: int) -> None:
        if (replaced := self._writer.stores_replaced()) != self._stores_replaced:
            self._stores_replaced = replaced
            self._gaps.note_replaced_store()
        for each in ready:
            self._gaps.note_storing(each.capture)
        ready += [decode_capture(gap, self._registry) for gap in self._gaps.take(at)]
        self._writer.append([each.capture for each in ready], self._run.name)
        self._writer.flush()
        if ready:
            self._pass_on(ready)
        held = self.attributor.held
        if len(held) != self._spooled or (held and ready):
            self._spooled = len(held)
            with contextlib.suppress(OSError):  # they are still in memory
                self._run.spool(held)
