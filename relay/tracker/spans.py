"""Span bookkeeping: the only code that adds events to a trace."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from relay.model.captures import Capture
from relay.model.messages import Message
from relay.model.observations import CapturesLost, Decoded, Observation, ToolEnded, ToolStarted
from relay.model.spans import Loss, Mark, ModelCall, Segment, Span, Task, ToolCall, Turn
from relay.model.trace import Event, Revision, S, Trace
from relay.spec.adapter import Adapter
from relay.tracker.history import History
from relay.tracker.ids import Ids, SpanKey
from relay.tracker.masks import Masks
from relay.tracker.shedding import shed
from relay.util.jsonio import Json

Pending = list[tuple[Decoded, Observation]]
AdapterOf = Callable[[Decoded], Adapter]


@dataclass(eq=False, slots=True)
class Conversation:
    """One conversation: the root agent's, a subagent's, or a side task's."""

    agent_id: str = ""
    task: Task | None = None  # its latest turn, stretch of work or side task
    history: History = field(default_factory=History)
    hooked: bool = False  # hooks will say when the task ends
    unsent_prompt: str | None = None  # see `by_author`
    finished_at: int | None = None  # when a subagent last ran out of things to do
    calls: list[ModelCall] = field(default_factory=list)  # in flight
    last_call: ModelCall | None = None
    tools: dict[str, ToolCall] = field(default_factory=dict)
    waiting: list[ToolCall] = field(default_factory=list)  # asked for or running
    early_tools: list[tuple[Decoded, ToolStarted | ToolEnded]] = field(default_factory=list)
    stopped: str = ""  # why the enforcer ended its work. What the agent then reports as an answer is relay's own.
    compacting: bool = False
    hooks_report_compaction: bool = False
    summary: str | None = None  # from a compaction call, until the compaction shows

    @property
    def is_open(self) -> bool:
        return self.task is not None and self.task.ended is None


class Spans:
    """Owns the trace's events."""

    def __init__(self, session: str, ids: Ids) -> None:
        self.trace = Trace(session)
        self.weight = 0
        self._masks = Masks()
        self._ids = ids
        self._position = 0
        self._messages: dict[bytes, Message] = {}

    def turn_to(self, capture: Capture) -> None:
        """The events that follow are this capture's doing."""
        self._position = capture.position or 0
        self._ids.keep_from(capture)

    def start(self, span: S, key: SpanKey) -> S:
        span.id = self._ids.new(key)
        span.owner = self.trace.owner
        span.index = self.trace.started_spans
        self.trace.started_spans += 1
        if span.parent:
            span.parent.children.append(span)
        self.trace.events.append(Event(span, False, self._position))
        self.trace.open_spans += 1
        self.trace.masked_values += self._masks.new_in(self.trace.events[-1])
        self.weight += 1500
        return span

    def end(self, span: Span, at: int, error: str = "") -> None:
        if span.ended is None:
            span.ended, span.error = max(at, span.started + 1), error
            self.trace.events.append(Event(span, True, self._position))
            self.trace.open_spans -= 1
            self.trace.masked_values += self._masks.new_in(self.trace.events[-1])

    def revise(self, span: Span) -> None:
        """Note a change to a span that may have ended, so that its rows are written again."""
        if span.ended is not None:
            self.trace.revised.append(Revision(span, self._position))

    def mark(self, conversation: Conversation, key: SpanKey, data: Json) -> None:
        self.add_mark(conversation, Mark(name=key.own or key.kind, started=key.at, data=data), key)

    def add_mark(self, conversation: Conversation, mark: Mark, key: SpanKey) -> None:
        mark.parent, mark.ended = self.place_in(conversation, key.at), key.at
        self.start(mark, key)
        self.trace.open_spans -= 1

    def note_loss(self, at: int, lost: CapturesLost) -> None:
        counted = f"{lost.number} {lost.what}" + ("" if lost.number == 1 else "s")
        loss = Loss(
            name="captures lost",
            started=at,
            ended=at,
            parent=self.segment(at, reopen=False),
            error=f"{counted} lost: {lost.cause}",
            data=asdict(lost),
        )
        self.start(loss, SpanKey("loss", at))
        self.trace.open_spans -= 1
        self.trace.lost_captures += lost.number

    def segment(self, at: int, *, reopen: bool) -> Segment:
        """Without `reopen`, a segment that has ended will do: side calls may come after the end."""
        trace = self.trace
        if not trace.segments or (reopen and trace.segments[-1].ended is not None):
            segment = Segment(name=trace.agent, started=at, version=trace.version, metadata=dict(trace.metadata))
            trace.segments.append(self.start(segment, SpanKey("segment", at)))
        return trace.segments[-1]

    def start_turn(self, at: int, prompt: Message | None) -> Turn:
        number, segment = len(self.trace.turns) + 1, self.segment(at, reopen=True)
        turn = Turn(name=f"turn {number}", started=at, parent=segment, prompt=prompt, number=number)
        self.trace.turns.append(self.start(turn, SpanKey("turn", at)))
        return turn

    def place_in(self, conversation: Conversation, at: int) -> Span:
        """Where something belongs that needs no task of its own."""
        return conversation.task or self.segment(at, reopen=False)

    def task_of(self, conversation: Conversation, at: int) -> Task:
        if conversation.task is None or (
            isinstance(conversation.task, Turn) and not conversation.is_open and not conversation.hooked
        ):
            conversation.task = self.start_turn(at, None)
        return conversation.task

    def turn_at(self, at: int) -> Turn | None:
        """The latest that had begun by then."""
        return next((turn for turn in reversed(self.trace.turns) if turn.started <= at), None)

    def shed_content(self) -> None:
        """Once the derived rows have it. The trace can then give no report or export."""
        trace = self.trace
        for event in trace.events[trace.events_before(trace.shed_captures) :]:
            if event.is_end:
                shed(event.span)
        trace.shed_captures = trace.captures
        self._messages.clear()

    def intern(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """One copy of each message, however many requests hold it."""
        known = self._messages
        for message in messages:
            if message.key not in known:
                known[message.key] = message
                self.weight += message.size + 500
        self.weight += 8 * len(messages)
        return tuple([known[message.key] for message in messages])
