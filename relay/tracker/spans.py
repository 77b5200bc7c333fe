"""Scope bookkeeping: the only code that adds events to a record."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from relay.model.captures import Capture
from relay.model.messages import Message
from relay.model.observations import CapturesLost, Decoded, Observation, ToolEnded, ToolStarted
from relay.model.spans import Loss, Mark, ModelCall, Scope, Segment, Task, ToolCall, Turn
from relay.model.trace import Event, Record, S
from relay.spec.adapter import Adapter
from relay.tracker.history import History
from relay.tracker.ids import Ids, ScopeKey
from relay.tracker.masks import Masks
from relay.tracker.shedding import shed
from relay.util.jsonio import Json

Pending = list[tuple[Decoded, Observation]]
AdapterOf = Callable[[Decoded], Adapter]


@dataclass(eq=False, slots=True)
class Lane:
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
    stopped: str = ""  # why the gate ended its work. What the agent then reports as an answer is relay's own.
    compacting: bool = False
    hooks_report_compaction: bool = False
    summary: str | None = None  # from a compaction call, until the compaction shows

    @property
    def is_open(self) -> bool:
        return self.task is not None and self.task.ended is None


class Scopes:
    """Owns the record's events."""

    def __init__(self, session: str) -> None:
        self.record = Record(session)
        self.weight = 0
        self._masks = Masks()
        self._ids = Ids(self.record)
        self._position = 0
        self._messages: dict[bytes, Message] = {}

    def turn_to(self, capture: Capture) -> None:
        """The events that follow are this capture's doing."""
        self._position = capture.position or 0
        self._ids.is_format_1 = capture.version == 1

    def start(self, scope: S, key: ScopeKey) -> S:
        scope.id = self._ids.starting(scope, key)
        if scope.parent:
            scope.parent.children.append(scope)
        self.record.events.append(Event(scope, False, self._position))
        self.record.open_scopes += 1
        self.record.masked_values += self._masks.new_in(self.record.events[-1])
        self.weight += 1500
        return scope

    def end(self, scope: Scope, at: int, error: str = "") -> None:
        if scope.ended is None:
            scope.ended, scope.error = max(at, scope.started + 1), error
            self._ids.ending(scope)
            self.record.events.append(Event(scope, True, self._position))
            self.record.open_scopes -= 1
            self.record.masked_values += self._masks.new_in(self.record.events[-1])

    def mark(self, lane: Lane, key: ScopeKey, data: Json) -> None:
        self.add_mark(lane, Mark(name=key.own or key.kind, started=key.at, data=data), key)

    def add_mark(self, lane: Lane, mark: Mark, key: ScopeKey) -> None:
        mark.parent, mark.ended = self.place_in(lane, key.at), key.at
        self.start(mark, key)
        self.record.open_scopes -= 1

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
        self.start(loss, ScopeKey("loss", at))
        self.record.open_scopes -= 1
        self.record.lost_captures += lost.number

    def segment(self, at: int, *, reopen: bool) -> Segment:
        """Without `reopen`, a segment that has ended will do: side calls may come after the end."""
        record = self.record
        if not record.segments or (reopen and record.segments[-1].ended is not None):
            segment = Segment(name=record.agent, started=at, version=record.version, metadata=dict(record.metadata))
            record.segments.append(self.start(segment, ScopeKey("segment", at)))
        return record.segments[-1]

    def start_turn(self, at: int, prompt: Message | None) -> Turn:
        number, segment = len(self.record.turns) + 1, self.segment(at, reopen=True)
        turn = Turn(name=f"turn {number}", started=at, parent=segment, prompt=prompt, number=number)
        self.record.turns.append(self.start(turn, ScopeKey("turn", at)))
        return turn

    def place_in(self, lane: Lane, at: int) -> Scope:
        """Where something belongs that needs no task of its own."""
        return lane.task or self.segment(at, reopen=False)

    def task_of(self, lane: Lane, at: int) -> Task:
        if lane.task is None or (isinstance(lane.task, Turn) and not lane.is_open and not lane.hooked):
            lane.task = self.start_turn(at, None)
        return lane.task

    def turn_at(self, at: int) -> Turn | None:
        """The latest that had begun by then."""
        return next((turn for turn in reversed(self.record.turns) if turn.started <= at), None)

    def shed_content(self) -> None:
        """Once the derived rows have it. The record can then give no report or export."""
        record = self.record
        for event in record.events[record.events_before(record.shed_captures) :]:
            if event.is_end:
                shed(event.scope)
        record.shed_captures = record.captures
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
