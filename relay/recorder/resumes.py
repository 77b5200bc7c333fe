"""Teaches the masker a resumed session's secrets again, before anything new of that session is masked.

relay stores nothing of a secret, so it learns from what the agent keeps: the log that its hooks name, or else the
history in its next model call. The prompt's hook comes before that call, so captures wait here briefly, in order.
"""

import logging
import os
import time
from collections import deque
from collections.abc import Callable

from relay.model.captures import RunInfo
from relay.model.observations import CallAnnounced, Origin
from relay.model.raw import Raw, RawHook, RawRequest, RawResponse, lowered
from relay.recorder.capturer import Capturer
from relay.spec.logs import Skipped
from relay.spec.registry import Registry
from relay.util.jsonio import dumps_exact, label, parse_object
from relay.util.lru import Lru

log = logging.getLogger("relay")
_READING_SECONDS = 2  # of CPU, for one log
_WAIT = 20_000_000  # on a busy machine, OpenCode 1.19.5 took 5 s from a prompt to its call
_WAITS = 3  # for one session, since its calls may never pass through relay
_MOST_HELD_BYTES = 64 << 20


class Resumes:
    """Owns the sessions whose history is yet to be seen, and the captures that wait for it."""

    def __init__(self, capturer: Capturer, registry: Registry, is_from_earlier_run: Callable[[Origin], bool]) -> None:
        self.held: deque[Raw] = deque()
        self._held_bytes = 0
        self._held_names: set[str] = set()  # of their sessions and exchanges; "" if one could be any session's
        self._capturer = capturer
        self._redactor = capturer.redactor
        self._registry = registry
        self._is_from_earlier_run = is_from_earlier_run
        self._waits_left: Lru[str, int] = Lru(4096)  # of each session that a hook has named
        self._awaited: set[str] = set()
        self._last_awaited_at = 0  # when one of those last sent a hook

    def admit(self, raw: Raw) -> list[Raw]:
        """Take a capture, and return those that may now be masked."""
        session = ""
        try:
            if isinstance(raw, RawHook) and self._redactor.masks:
                self._note_hook(raw, session := label(raw.payload.get("session_id")))
            elif isinstance(raw, RawRequest) and self._awaited:
                session = self._note_request(raw)
        except Exception:  # the capture must not be lost with it
            log.debug("cannot learn from a session's history", exc_info=True)
        name = raw.exchange if isinstance(raw, RawResponse) else session
        if name and name not in self._awaited and self._held_names.isdisjoint((name, "")):
            return [raw]  # It is another session's, so it goes ahead.
        self._held_names |= {name, raw.exchange} if isinstance(raw, RawRequest) else {name}
        self.held.append(raw)
        self._held_bytes += raw.size
        return self.release(raw.at)

    def release(self, now: float) -> list[Raw]:
        """Return the captures that need wait no longer."""
        if now - self._last_awaited_at > _WAIT:
            for session in self._awaited:
                self._waits_left.put(session, (self._waits_left.get(session) or 1) - 1)
            self._awaited.clear()
        released = []
        while self.held and not self._must_wait(self.held[0], now):
            released.append(self.held.popleft())
            self._held_bytes -= released[-1].size
        if not self.held:
            self._held_names.clear()
        return released

    def _must_wait(self, raw: Raw, now: float) -> bool:
        return bool(self._awaited) and now - raw.at <= _WAIT and self._held_bytes < _MOST_HELD_BYTES

    def _note_hook(self, hook: RawHook, session: str) -> None:
        if (waits_left := self._waits_left.get(session)) == 0:
            return
        observations, origin = self._registry.adapters[hook.agent].read_hook(hook.payload, RunInfo())
        if waits_left is None:
            self._waits_left.put(session, 0)
            self._redactor.sanitizer.note_ids(hook.payload)
            is_resumed = hook.payload.get("source") in ("resume", "fork") or self._is_from_earlier_run(origin)
            if self._learn_from_log(hook) or not is_resumed:
                return
            self._waits_left.put(session, _WAITS)
        self._awaited.add(session)
        self._last_awaited_at = hook.at
        self._redactor.study(dumps_exact(hook.payload))
        if any(isinstance(each, CallAnnounced) and each.request.history for each in observations):
            self._stop_waiting_for(session)

    def _learn_from_log(self, hook: RawHook) -> bool:
        """Read the log that a hook names. Return whether there was one, and there was time for all of it."""
        agent = self._registry.agents_by_name.get(hook.agent)
        if not (agent and agent.has_growing_logs and (logs := agent.logs())):
            return False
        session, paths = logs.named_by(hook.payload)
        if not ((own := logs.follow(session, os.environ, 0, Skipped())) and all(map(own.add, paths))):
            return False
        deadline = time.thread_time() + _READING_SECONDS
        for row in own.rows():
            self._redactor.study(dumps_exact(row))
            if time.thread_time() > deadline:
                return False
        return own.opened_at() is not None

    def _note_request(self, raw: RawRequest) -> str:
        """Learn from a request, and return the session that it names, if any."""
        body, _ = self._capturer.decompress(raw.body, raw.headers)
        self._redactor.study(body)
        request = self._registry.codecs[raw.api].read_request(parse_object(body) or {})
        _, origin = self._registry.adapters.read_traffic(lowered(raw.headers), request)
        if request.tools and not (origin.side or origin.subagent):  # a side call has little of the history
            for session in [origin.session] if origin.session else list(self._awaited):
                self._stop_waiting_for(session)
        return origin.session

    def _stop_waiting_for(self, session: str) -> None:
        if session in self._awaited:
            self._awaited.remove(session)
            self._waits_left.put(session, 0)
