"""Finds the session of a side call that names none, from what each session is doing at the time."""

from collections import deque
from collections.abc import Callable

from relay.model import observations as seen
from relay.model.messages import Request
from relay.model.observations import COMPACTION, Decoded, Observation, Origin
from relay.spec.agent import PROGRAM
from relay.tracker.attribution.session_keys import Match, Owner
from relay.util.lru import Lru
from relay.util.structs import Struct, field

_RECENT = 600_000_000
_QUOTE = 200
_SHORTEST_COMPACTION = 1000


class Activity(Struct):
    session: str
    agent: str
    at: int = 0
    client: bytes = b""  # of the calls that its hooks announced
    prompts: deque[str] = field(default_factory=lambda: deque(maxlen=4))
    answer: str = ""
    last_result: str = ""
    in_turn: bool = False
    in_call: bool = False
    running_tools: int = 0
    quoted: int = 0

    def note_prompt(self, prompt: str) -> None:
        if (start := prompt.strip()[:_QUOTE]) and start not in self.prompts:
            self.prompts.append(start)

    def note_answer(self, answer: str) -> None:
        self.answer = answer.strip()[:_QUOTE] or self.answer

    def note(self, observation: Observation) -> None:
        match observation:
            case seen.TurnStarted(side=""):
                self.in_turn = True
                self.note_prompt(observation.prompt)
            case seen.TurnAnswered():
                self.note_answer(observation.answer)
            case seen.TurnEnded() | seen.SessionEnded():
                self.in_turn, self.in_call, self.running_tools = False, False, 0
            case seen.CallAnnounced():
                self.in_call, self.running_tools = True, 0
            case seen.CallReported():
                self.in_call = False
            case seen.ToolStarted():
                self.running_tools += 1
            case seen.ToolEnded():
                self.running_tools = max(0, self.running_tools - 1)
                self.last_result = observation.result[:_QUOTE]


class Activities:
    """Owns what each recent session is doing."""

    def __init__(self, wrapped_agent: str, stored_agent: Callable[[str], str | None]) -> None:
        self._stored_agent = stored_agent
        self._wrapped_agent = wrapped_agent
        self._activities: Lru[str, Activity] = Lru(2048)
        self._clients_with_hooks: Lru[bytes, bool] = Lru(2048)

    def of(self, session: str) -> Activity | None:
        """Return a session's activity, or None if there is no such session here or in the store."""
        if activity := self._activities.get(session):
            return activity
        agent = self._stored_agent(session)
        return None if agent is None else self._activities.put(session, Activity(session, agent))

    def touch(self, session: str, agent: str, at: int) -> Activity:
        """Note that a session is active. It may be a new one."""
        activity = self.of(session) or self._activities.put(
            session, Activity(session, agent or self._wrapped_agent or PROGRAM)
        )
        if agent and activity.agent in ("", PROGRAM):
            activity.agent = agent
        activity.at = at
        return activity

    def note_client(self, activity: Activity, client: bytes) -> None:
        activity.client = client
        self._clients_with_hooks.put(client, True)

    def latest_of_wrapped_agent(self) -> Activity | None:
        """Return the wrapped agent's latest session. A gateway that serves one agent has no other callers."""
        ours = (each for each in self._activities.newest_first() if each.agent == self._wrapped_agent)
        return next(ours, None) if self._wrapped_agent else None

    def side_call_of(self, decoded: Decoded, request: Request) -> Match | None:
        """Find the session for which a request is a side call, if it is one."""
        origin, client = decoded.origin, decoded.client
        if not origin.side and (request.tools or any(message.role != "user" for message in request.history)):
            return None
        if not (origin.side or self._wrapped_agent or self._clients_with_hooks.get(client)):
            return None  # a batch of small calls must not look through every session, each time
        recent = [each for each in self._activities.newest_first() if decoded.at - each.at < _RECENT]
        text = request.history[-1].text if request.history else ""
        if origin.side:
            return _find_subject(origin, text, recent)
        busy = [each for each in recent if client and each.client == client and each.in_turn and not each.in_call]
        if len(text) < _SHORTEST_COMPACTION:
            busy = [each for each in busy if each.running_tools]
        if not busy:  # a gateway that serves one agent has no other callers
            ours = [each for each in recent if each.agent == self._wrapped_agent]
            return Match(Owner(ours[0].session), "timing", "auxiliary") if ours else None
        quoted = [each for each in busy if any(part and part in text for part in (each.last_result, *each.prompts))]
        found = (quoted or busy)[0]
        side = "auxiliary" if found.running_tools else COMPACTION
        return Match(Owner(found.session), "content" if quoted else "timing", side)


def _find_subject(origin: Origin, text: str, recent: list[Activity]) -> Match | None:
    if origin.quotes:
        start = origin.quotes.strip()[:_QUOTE]
        quoted = [each for each in recent if start in each.prompts]
    else:
        recent = [each for each in recent if each.agent == origin.agent]
        quoted = [each for each in recent if any(prompt in text for prompt in each.prompts)]
    if quoted:
        # Of sessions with the same prompt: the one with the same answer, then the one that has waited longest.
        order = quoted[::-1] if origin.quotes else quoted
        found = min(order, key=lambda each: (bool(origin.quotes) and each.answer not in text, each.quoted))
        found.quoted += 1
        return Match(Owner(found.session), "content", origin.side)
    same_agent = [each for each in recent if each.agent == origin.agent]
    return Match(Owner(same_agent[0].session), "timing", origin.side) if same_agent else None
