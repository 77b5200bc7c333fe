"""Describes what a capture tells us, in terms that belong to no agent."""

from relay.model.captures import Attribution, Capture, HookCapture, LogCapture, RequestCapture, RunInfo
from relay.model.decisions import Decision
from relay.model.entries import Total
from relay.model.messages import Message, Reply, Request, ToolRequest
from relay.util.jsonio import Json
from relay.util.structs import Struct, field, replace

COMPACTION = "compaction"  # the label of a side call that compacts the history
HOOK, MIDDLEWARE, LOG, WIRE = "hook", "middleware", "log", "wire"  # the sources that may see a call
FAILED_ATTEMPTS = "failed attempts"  # a kind of call that a source may not see
NOT_ROUTED = "model calls not recorded"  # the name of a mark
HANDED_OVER = "turn handed to another program"  # a mark: the agent asks before it works where no policy reaches
LAST_CALL = "summary at the iteration limit"  # a mark: the agent asks before a call that its middleware will not see
SIDE_CALLS_UNSEEN = "side calls not recorded"  # a mark: the agent's plugin has found no way to see them
NO_RUN = RunInfo()


class Observation(Struct):
    pass


class SessionStarted(Observation):
    pass


class SessionEnded(Observation):
    """The agent says that its session has ended. Subagents and side calls may go on."""

    reason: str = ""


class RecordingStopped(Observation):
    """relay itself says that nothing more will come for what is open."""

    reason: str


class CapturesLost(Observation):
    number: int
    what: str
    cause: str


class TurnStarted(Observation):
    prompt: str
    injected: bool = False
    side: str = ""  # the whole turn is a side task
    restated: bool = False  # by a later hook, in case the turn's own went missing
    is_mid_turn: bool = False  # the work of the turn before goes on in this one


class TurnAnswered(Observation):
    answer: str


class TurnEnded(Observation):
    error: str = ""


class CallAnnounced(Observation):
    """A hook says that a model call is about to be made. Retries may reuse the key."""

    key: str
    request: Request
    routed: bool  # the gateway should see this call too
    provider: str = ""
    upstream: str = ""
    vendor: str = ""  # see `ModelCall.vendor`
    offers_tools: bool | None = None
    whole_history: bool = False  # the request's history is just as it was sent
    only_without_wire: bool = False  # it adds nothing to the traffic, so it counts only if there is none
    source: str = HOOK
    unseen: tuple[str, ...] = ()  # the kinds of call that its source cannot see
    can_wait: bool = False  # the agent asks again if the reply tells it to wait
    makes_other_calls: bool = False  # the agent answers it by calling several models


class CallReported(Observation):
    """A hook says how an announced call went."""

    key: str
    reply: Reply
    attempt: str = ""  # tells one failure of a key from the next
    final: bool = True  # no retry will follow
    routed: bool = False
    only_without_wire: bool = False
    source: str = HOOK  # middleware's report comes before the hook's, and may be the only one


class ReplyQuoted(Observation):
    """The agent's own copy of the last reply, which may have reasoning that the report of the call lacked."""

    message: Message


class CallBegan(Observation):
    """A request reached the gateway."""

    exchange: str
    request: Request
    upstream: str = ""
    vendor: str = ""  # see `ModelCall.vendor`
    is_withheld: bool = False  # the enforcer stopped it there


class CallEnded(Observation):
    exchange: str
    reply: Reply
    first_token_at: int | None = None


class CallLogged(Observation):
    """The agent's own log has a call, which has ended."""

    request: Request
    reply: Reply
    started: int
    provider: str = ""
    upstream: str = ""
    vendor: str = ""  # see `ModelCall.vendor`
    unseen: tuple[str, ...] = ()


class TotalLogged(Observation):
    total: Total


class ReplyFetched(Observation):
    """A client asked how a call that runs in the background has gone."""

    reply: Reply


class ToolStarted(Observation):
    request: ToolRequest
    folder: str = ""  # from which its relative paths start, if that is not the project's


class ToolEnded(Observation):
    request: ToolRequest
    result: str
    error: str = ""
    duration: int | None = None
    provisional: bool = False  # what the model is shown may say more, so wait for that
    child: str = ""  # the subagent that it spawned
    error_if_unreported: str = ""  # a tool that really ran would have had a provisional report before this one


class PersonAsked(Observation):
    """A person is asked whether a tool may run. With no id or name, the tool is the latest."""

    request: ToolRequest
    has_answered: bool = False


class SubagentSeen(Observation):
    id: str
    parent: str | None = None  # "" is the root agent, None is unknown
    role: str = ""
    goal: str = ""
    hints: tuple[str, ...] = ()  # to compare with `Spawn.hints`
    aliases: tuple[str, ...] = ()
    spawned_by_sender: bool = False  # the parent is whichever agent sent the hook
    tool_id: str = ""  # of the call that spawned it
    is_named_by_task: bool = False  # so one that gets the same task later has the same id, until it is placed
    since: int | None = None  # when it began, if that was before this capture


class SubagentEnded(Observation):
    id: str
    answer: str = ""
    error: str = ""


class CompactionStarted(Observation):
    pass


class CompactionEnded(Observation):
    summary: str = ""


class Decided(Observation):
    decision: Decision


class Noted(Observation):
    name: str
    data: Json


class Origin(Struct):
    """Whatever a capture says of where it comes from."""

    agent: str = ""
    version: str = ""
    session: str = ""
    former_session: str = ""  # an id that this session had before
    common_session: str = ""  # from a header that many clients and gateways use. An agent's hooks count for more.
    common_parent: str = ""  # the session that started that one
    subagent: str = ""
    turn: str = ""
    side: str = ""
    is_announced: bool = False  # the agent's hooks, if it has any, tell whose this request is
    in_conversation: bool = False  # the agent says that this is no side call
    side_unless_first: str = ""  # a side call, if the conversation has been offering tools and this call does not
    quotes: str = ""  # how the prompt that this side call is about begins
    answer_tools: tuple[str, ...] = ()  # offered only to carry the final answer, so nothing runs for them
    model: str = ""
    project: str = ""  # the folder that the agent works in
    identifiers: dict[str, str] = {}  # conversation_id, generation_id, request_id
    metadata: Json = {}


Reading = tuple[list[Observation], Origin]


class Decoded(Struct):
    """A capture, with what it means."""

    capture: Capture
    observations: list[Observation] = []
    origin: Origin = field(default_factory=Origin)

    @property
    def at(self) -> int:
        return self.capture.at

    @property
    def position(self) -> int:
        return self.capture.position or 0

    @property
    def attribution(self) -> Attribution:
        return self.capture.attribution

    @property
    def run(self) -> RunInfo:
        """Return the capture's run. A response, a close and a gap do not say which run they came through."""
        capture = self.capture
        return capture.gateway if isinstance(capture, HookCapture | LogCapture | RequestCapture) else NO_RUN

    @property
    def client(self) -> bytes:
        """Return the key of the client, which only a request that has not been to disk has."""
        return self.capture.client if isinstance(self.capture, RequestCapture) else b""

    @property
    def decisions(self) -> list[Decision]:
        capture = self.capture
        return list(map(Decision.read, capture.decisions)) if isinstance(capture, HookCapture | RequestCapture) else []

    @property
    def is_hook(self) -> bool:
        return isinstance(self.capture, HookCapture)

    @property
    def is_log(self) -> bool:
        return isinstance(self.capture, LogCapture)

    @property
    def is_beside_log(self) -> bool:
        return isinstance(self.capture, HookCapture) and self.capture.is_beside_log

    def as_of(self, at: int) -> "Decoded":
        """Return a copy at an earlier time, for the start of something that one capture tells of from start to end."""
        return replace(self, capture=replace(self.capture, at=at))

    def without_payload(self) -> "Decoded":
        """Return a copy for keeping, since a hook's payload is dead weight once it has been read."""
        if not isinstance(self.capture, HookCapture):
            return self
        return replace(self, capture=replace(self.capture, payload={}))
