"""The steps that a session is made of.

Exporters may read an event long after it happened, and must write the same thing then. So what a span says at its
start never changes, nor what it says at its end; the few fields that are learned later say so.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from relay.model.messages import Edit, Message, Reply, Request, ToolRequest, ToolSchema
from relay.model.money import Cost, Pricing
from relay.model.observations import HOOK
from relay.model.usage import Bill
from relay.util.jsonio import Json, present
from relay.util.structs import Struct, field

S = TypeVar("S", bound="Span")
INTERRUPTED = "interrupted"


class Owner(NamedTuple):
    """Says whose work a span is."""

    user: str = ""
    host: str = ""
    is_own: bool = True  # it is the spend of this store's user


UNKNOWN_OWNER = Owner()


class Span(Struct, eq=False, kw_only=True):
    name: str
    started: int
    parent: "Span | None" = None
    id: str = ""  # empty until the span has started
    index: int = -1  # its place among the session's spans, in the order of their starts
    ended: int | None = None
    error: str = ""
    owner: Owner = UNKNOWN_OWNER
    children: list["Span"] = []
    last_sign_within: int = 0  # the latest start or end of the work beneath it

    def __repr__(self) -> str:
        """Leave out the other fields, which lead to the whole trace."""
        return f"{type(self).__name__}({self.name!r}, {self.id!r})"

    def lineage(self) -> Iterator["Span"]:
        span: Span | None = self
        while span:
            yield span
            span = span.parent

    def nearest(self, kind: type[S]) -> S | None:
        span: Span | None = self
        while span:
            if isinstance(span, kind):
                return span
            span = span.parent
        return None

    @property
    def speaker(self) -> "Subagent | SideTask | None":
        """Whose conversation this span is part of; None for the root agent's."""
        return self if isinstance(self, (Subagent, SideTask)) else self.parent.speaker if self.parent else None

    @property
    def conversation(self) -> str:
        """The name of its conversation, which is empty for the root agent's."""
        speaker = self.speaker
        return speaker.agent_id if isinstance(speaker, Subagent) else speaker.id if speaker else ""

    @property
    def last_sign(self) -> int:
        """When its own work was last seen to go on."""
        return max(self.ended or self.started, self.last_sign_within)

    @property
    def side(self) -> str:
        task = self.nearest(SideTask)
        return task.name if task else ""


class Segment(Span, kw_only=True):
    """A session from a start or a resume to the next end."""

    version: str
    metadata: Json
    reason: str = ""


class Task(Span, kw_only=True):
    """Something that an agent is asked, and works on."""

    prompt: Message | None = None
    answer: str = ""


class Turn(Task, kw_only=True):
    number: int


class Subagent(Task, kw_only=True):
    """One stretch of a subagent's work. One that is woken again gets another, with the same `agent_id`."""

    agent_id: str
    found_by: str
    title: str = ""  # of its task, as its parent gave it


class SideTask(Task, kw_only=True):
    """Work that is no part of the conversation, named by its purpose."""


class Input(Struct, frozen=True):
    """What a request added to its conversation."""

    system: tuple[Message, ...] = ()
    tools: tuple[ToolSchema, ...] | None = None  # None when unchanged
    earlier: tuple[Message, ...] = ()  # conversation from before the recording began
    messages: tuple[Message, ...] = ()


NO_INPUT = Input()


class ModelCall(Span, kw_only=True):
    number: int = 0
    request: Request = field(default_factory=Request)
    input: Input = NO_INPUT
    # As known at the start, before the wire's copy could replace a hook's.
    opening: tuple[Request, Input] = field(default_factory=lambda: (Request(), NO_INPUT))
    found_by: str = ""
    seen_by: tuple[str, ...]
    unseen: tuple[str, ...] = ()  # the kinds of call that its best source cannot see
    run: str = ""  # that it was made in
    provider: str = ""
    upstream: str = ""
    vendor: str = ""  # whose own host the upstream is. Many speak one API, so the API alone names none.
    identifiers: dict[str, str] = {}
    reply: Reply = field(default_factory=Reply)
    pricing: Pricing = field(default_factory=Pricing)
    first_token_at: int | None = None
    tools: list["ToolCall"] = []
    request_capture: int = 0  # positions among the session's captures
    reply_capture: int | None = None
    agent_cost: float | None = None  # its share of an `AgentTotal`, which is billed there
    later_reasoning: str = ""  # learned after the end, from the history that a later hook gives

    @property
    def model(self) -> str:
        return self.reply.model or self.request.model or "unknown"

    @property
    def is_own(self) -> bool:
        """Whether this user paid for it, unlike a call from a colleague's bundle or the demo."""
        return self.owner.is_own

    @property
    def cost(self) -> Cost | None:
        return self.pricing.cost

    @property
    def incomplete(self) -> str:
        return "; ".join(filter(None, (self.request.incomplete, self.reply.incomplete)))

    @property
    def has_providers_counts(self) -> bool:
        """Whether the token counts are the provider's. In a hook's summary, 0 may stand for "not said"."""
        return self.seen_by != (HOOK,)

    @property
    def is_refused(self) -> bool:
        return (self.reply.status or 0) >= 400 or self.reply.was_turned_down

    @property
    def typed_within_its_task(self) -> str:
        """What the user added, where the task has no prompt to show it."""
        if not isinstance(self.parent, Task) or self.parent.prompt:
            return ""
        return "\n\n".join(each.text for each in self.input.messages if each.role == "user" and not each.injected)

    @property
    def reasoning(self) -> str:
        return self.reply.message.reasoning or self.later_reasoning

    @property
    def metadata(self) -> Json:
        """The details that no export format has a field for."""
        waited = None if self.first_token_at is None else round((self.first_token_at - self.started) / 1000, 3)
        return present(
            {
                "call": self.number,
                "api": self.request.api,
                "seen_by": list(self.seen_by),
                "owner_found_by": self.found_by,
                "side_call": self.side,
                "error": self.error,
                "incomplete": self.incomplete,
                "http_status": self.reply.status,
                "finish_reason": self.reply.finish_reason,
                "refusal": self.reply.refused or None,
                "replayed": self.reply.is_replayed or None,
                "response_id": self.reply.id,
                "time_to_first_token_ms": waited,
                **self.pricing.metadata,
                "bills": [_bill_metadata(bill) for bill in self.reply.bills],
                **self.reply.message.extras.metadata,
                **self.identifiers,
            }
        )


def _bill_metadata(bill: Bill) -> Json:
    tokens = {"prompt_tokens": bill.usage.prompt, "completion_tokens": bill.usage.completion}
    return present({"purpose": bill.purpose, "model": bill.model} | tokens)


class ToolCall(Span, kw_only=True):
    request: ToolRequest
    first_seen: int
    result: Message | None = None
    asked_by: ModelCall | None = None  # may be learned after the end
    subject: str = ""
    edits: tuple[Edit, ...] = ()
    person_asked_at: int | None = None
    waited: int = 0  # the part of its time in which a person had yet to allow it
    is_run_untimed: bool = False  # its end was not seen, or cannot be told from the wait

    @property
    def has_failed(self) -> bool:
        """Whether the tool itself failed. A script's failure counts only for the tool within it that failed."""
        has_failed_part = any(isinstance(child, ToolCall) and child.has_failed for child in self.children)
        return self.error not in ("", INTERRUPTED) and not has_failed_part

    @property
    def metadata(self) -> Json:
        return present(
            {
                "run_by_provider": self.request.run_by_provider or None,
                "side_call": self.side,
                "error": self.error,
                "incomplete": "no result was seen" if self.result is None else None,
                "waited_seconds": self.waited / 1e6 or None,
            }
        )


class Compaction(Span, kw_only=True):
    summary: str


class Mark(Span, kw_only=True):
    """A point in time: it has a start event and no end."""

    data: Json


class Loss(Mark, kw_only=True):
    """Something happened here that the trace lacks. Its `error` says what, and why."""


class DecisionMark(Mark, kw_only=True):
    """A decision of the enforcer's."""

    reason: str
    refused: Request | ToolRequest | None = None  # what it stopped or denied, if known


class Correction(NamedTuple):
    """A change to the bill of one call."""

    call: "ModelCall"  # a copy, as it was priced anew
    pricing: Pricing


class AgentTotal(Mark, kw_only=True):
    """Tokens or dollars that the agent gives only for many calls together. They are spread over those calls."""

    corrections: list[Correction]
    side_calls: int = 0  # that the trace knows of by this alone
