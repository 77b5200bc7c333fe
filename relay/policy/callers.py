"""Whose call it is, as far as headers and hooks tell at once. Attribution knows better, but later."""

from collections.abc import Sequence
from typing import NamedTuple

from relay.model.messages import Request
from relay.model.observations import Observation, Origin, SubagentSeen
from relay.model.raw import RawRequest
from relay.policy.traffic import lowered
from relay.spec.registry import Registry
from relay.util.jsonio import label
from relay.util.lru import Lru

_LONGEST_WAIT = 10_000_000  # from a hook to the request that it announces


class Caller(NamedTuple):
    agent: str = ""
    session: str = ""
    is_recorded_elsewhere: bool = False  # by another relay, which counts it for its session and the day


class Callers:
    """Owns each subagent's session, and the calls that hooks have announced."""

    def __init__(self, registry: Registry, wrapped_agent: str) -> None:
        self._adapters = registry.adapters
        self._wrapped_agent = wrapped_agent
        self._roots: Lru[str, str] = Lru(10_000)
        self._expected: dict[str, tuple[int, Caller]] = {}
        self._latest_session = ""

    def session_of_hook(self, origin: Origin, observations: Sequence[Observation]) -> str:
        if origin.former_session:
            self._roots.put(origin.session, self._root_of(origin.former_session))
        session = self._noted(origin.session, observations)
        self._latest_session = session or self._latest_session
        return session or (self._latest_session if self._wrapped_agent else "")

    def is_subagent(self, origin: Origin) -> bool:
        return bool(origin.subagent) or (self._root_of(origin.session) != origin.session and not origin.former_session)

    def expect(self, key: str, at: int, caller: Caller) -> None:
        self._expected = {key: each for key, each in self._expected.items() if at - each[0] < _LONGEST_WAIT}
        self._expected[key] = at, caller

    def stop_expecting(self, key: str) -> None:
        self._expected.pop(key, None)

    def of_request(self, raw: RawRequest) -> Caller:
        headers, unread = lowered(raw.headers), Request()
        readings = (
            adapter.read_traffic(headers, unread) for adapter in (*self._adapters.known, self._adapters.unknown)
        )
        observations, origin = next(filter(None, readings), ([], Origin()))
        named = label(headers.get("x-nemo-relay-session-id")) or origin.session or origin.common_session
        if origin.common_parent:
            self._roots.put(named, self._root_of(origin.common_parent))
        if not origin.agent and (announcer := self._announcer(raw.at)):
            return announcer
        session = self._noted(named, observations) or (self._latest_session if self._wrapped_agent else "")
        return Caller(origin.agent or self._wrapped_agent, session)

    def _announcer(self, at: int) -> Caller | None:
        while self._expected:
            announced_at, caller = self._expected.pop(next(iter(self._expected)))
            if at - announced_at < _LONGEST_WAIT:
                return caller
        return None

    def _noted(self, session: str, observations: Sequence[Observation]) -> str:
        root = self._root_of(session)
        for each in observations:
            if isinstance(each, SubagentSeen):
                self._roots.put(each.id, root)
        return root

    def _root_of(self, session: str) -> str:
        return self._roots.get(session) or session
