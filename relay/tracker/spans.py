"""Span bookkeeping: the only code that adds events to a trace."""

from collections import Counter, UserDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from relay.model.captures import Attribution, Capture
from relay.model.messages import MASK, Message, digest
from relay.model.money import Pricing
from relay.model.observations import CapturesLost, Decoded, ToolEnded, ToolStarted
from relay.model.parts import kept_of
from relay.model.spans import (
    INTERRUPTED,
    Compaction,
    Loss,
    Mark,
    ModelCall,
    S,
    Segment,
    SideTask,
    Span,
    Task,
    ToolCall,
    Turn,
)
from relay.model.trace import Event, ForgottenError, Revision, Trace
from relay.spec.adapter import Adapter, Adapters
from relay.tracker.history import History
from relay.util.jsonio import Json, as_text
from relay.util.structs import Struct, field, to_json

Pricer = Callable[[ModelCall], Pricing]
V = TypeVar("V")


class SpanKey(NamedTuple):
    kind: str
    at: int  # of the capture that first told of the span
    own: str = ""  # its own id or name, if it has one


class Ids:
    """Gives each of a session's spans an id that stays the same when the tracker changes.

    An id comes from the span's key, so no other span has a say in it. Ids are exported, so a kind is never renamed.
    """

    def __init__(self, session: str) -> None:
        self._session = session
        self._uses = Counter[bytes]()  # by a digest of the key, which keeps a checkpoint small
        self._kept: dict[str, str] = {}

    def keep_from(self, capture: Capture) -> None:
        """Note the ids that an earlier release gave to spans, which replace ours when those spans start."""
        self._kept |= capture.attribution.kept_ids or {}

    def new(self, key: SpanKey) -> str:
        first = digest(self._session, *key, 0)
        repeat = self._uses[first]
        self._uses[first] += 1
        ours = uuid7(key.at, digest(self._session, *key, repeat) if repeat else first)
        return self._kept.pop(ours, ours)


def uuid7(at: int, seed: bytes) -> str:
    """Return a UUID of version 7, with `seed` for its random bits."""
    noise, milliseconds = int.from_bytes(seed), at // 1000 % (1 << 48)
    bits = milliseconds << 80 | 0x7 << 76 | (noise >> 116) << 64 | 2 << 62 | noise % (1 << 62)
    digits = f"{bits:032x}"
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def _texts(event: Event) -> Iterator[str]:
    match event.span:
        case Task() as task if event.is_end:
            yield task.answer
        case Task(prompt=prompt) if prompt:
            yield from prompt.texts
        case ModelCall(input=new, reply=reply) if event.is_end:
            yield from (text for each in (*new.system, *new.earlier) for text in each.texts)
            yield from (text for each in new.messages if each.role != "tool" for text in each.texts)
            yield from (*reply.message.texts, reply.message.reasoning)
        case ToolCall(request=request, result=result) if event.is_end:
            yield as_text(request.arguments)
            yield from result.texts if result else ()


class Prunable(UserDict[str, V]):
    """A dictionary that can forget values. It keeps their keys, and raises `ForgottenError` if one is looked up."""

    def __init__(self) -> None:
        super().__init__()
        self._forgotten: set[str] = set()

    def __contains__(self, key: object) -> bool:
        return key in self.data or key in self._forgotten

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self.data or key in self._forgotten else default

    def __missing__(self, key: str) -> V:
        raise ForgottenError(key) if key in self._forgotten else KeyError(key)

    def keep_only(self, is_needed: Callable[[V], bool]) -> None:
        kept = {key: value for key, value in self.data.items() if is_needed(value)}
        self._forgotten |= self.data.keys() - kept.keys()
        self.data = kept


class Conversation(Struct, eq=False):
    """One conversation: the root agent's, a subagent's, or a side task's."""

    agent_id: str = ""
    task: Task | None = None  # its latest turn, stretch of work or side task
    history: History = field(default_factory=History)
    hooked: bool = False  # hooks will say when the task ends
    unsent_prompt: str | None = None  # see `by_author`
    finished_at: int | None = None  # when a subagent last ran out of things to do
    calls: list[ModelCall] = []  # in flight
    last_call: ModelCall | None = None
    tools: dict[str, ToolCall] = {}
    pruned_tools: dict[str, bool] = {}  # by id, whether a reply had asked for it
    waiting: list[ToolCall] = []  # asked for or running
    early_tools: list[tuple[Decoded, ToolStarted | ToolEnded]] = []
    stopped: str = ""  # why the enforcer ended its work. What the agent then reports as an answer is relay's own.
    compacting: bool = False
    hooks_report_compaction: bool = False
    summary: str | None = None  # from a compaction call, until the compaction shows
    beside: "Conversation | None" = None  # the one that a lone side call is made for, until that call ends

    @property
    def open_task(self) -> Task | None:
        return self.task if self.task and self.task.ended is None else None

    def note_answer(self, answer: str) -> None:
        if answer and (task := self.open_task):
            task.answer = answer

    def error_if_unended(self) -> str:
        """Return the error for a task that never said it was done."""
        call, task = self.last_call, self.task
        if call is None or call.parent is not task:
            return INTERRUPTED if self.hooked and task and task.prompt and not task.answer else ""
        return call.error or (INTERRUPTED if call.ended is None or (self.hooked and call.tools) else "")

    def prune(self) -> None:
        """Forget the tool calls that have ended."""
        self.pruned_tools |= {key: bool(tool.asked_by) for key, tool in self.tools.items() if tool.ended is not None}
        self.tools = {key: tool for key, tool in self.tools.items() if tool.ended is None}


class Spans:
    """Owns the trace's events. Every part of the tracker is given it."""

    def __init__(self, session: str, ids: Ids, adapters: Adapters, price: Pricer) -> None:
        self.trace = Trace(session)
        self.adapters = adapters
        self.price = price
        self.weight = 0
        self.attribution = Attribution()  # of the capture that is being fed
        self._position = 0
        self._ids = ids
        self._masked_lines: set[bytes] = set()
        self._messages: dict[bytes, Message] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leave the adapters and the prices out of a checkpoint."""
        return {name: value for name, value in vars(self).items() if name not in ("adapters", "price")}

    def turn_to(self, capture: Capture) -> None:
        """Attribute the events that follow to this capture."""
        self._position, self.attribution = capture.position or 0, capture.attribution
        self._ids.keep_from(capture)

    def adapter_of(self, decoded: Decoded) -> Adapter:
        return self.adapters[decoded.attribution.agent or self.trace.agent]

    def start(self, span: S, key: SpanKey) -> S:
        span.id = self._ids.new(key)
        span.owner = self.trace.owner
        span.index = self.trace.started_spans
        self.trace.started_spans += 1
        if span.parent:
            span.parent.children.append(span)
        self._add(Event(span, False, self._position))
        self.trace.open_spans += span.ended is None
        self.weight += 1500
        return span

    def supersede(self, earlier: ModelCall, call: ModelCall, key: SpanKey) -> None:
        """Start a copy of an ended call in its place. The copy has its own id, since a backend takes no span twice."""
        assert call.parent
        call.id = self._ids.new(key)
        for spans in (self.trace.calls, call.parent.children):
            if earlier in spans:  # unless it was pruned
                spans[spans.index(earlier)] = call
        self.trace.totals.take_back(earlier)
        self._add(Event(call, False, self._position))
        self.trace.open_spans += 1

    def start_tool(self, tool: ToolCall) -> ToolCall:
        if not tool.id:
            self.start(tool, SpanKey(tool.request.kind, tool.first_seen, tool.request.id))
            self.trace.tool_calls += 1
        return tool

    def end(self, span: Span, at: int, error: str = "") -> None:
        if span.ended is None:
            span.ended, span.error = max(at, span.started + 1), error
            self._add(Event(span, True, self._position))
            self.trace.open_spans -= 1

    def _add(self, event: Event) -> None:
        self.trace.events.append(event)
        self._count_masks(event)
        span, at = event.span, event.span.ended or event.span.started
        while span.parent and not isinstance(span, Mark | SideTask | Compaction):
            span = span.parent
            span.last_sign_within = max(span.last_sign_within, at)

    def _count_masks(self, event: Event) -> None:
        """Count each masked line once, though it comes in a hook, in a reply, and in later requests."""
        for text in _texts(event):
            for line in text.splitlines() if MASK in text else ():
                if MASK in line and (key := digest(line.strip())) not in self._masked_lines:
                    self._masked_lines.add(key)
                    self.trace.masked_values += line.count(MASK)

    def revise(self, span: Span) -> None:
        """Note a change to a span that may have ended, so that its rows are written again."""
        if span.ended is not None:
            self.trace.revised.append(Revision(span, self._position))

    def mark(self, conversation: Conversation, key: SpanKey, data: Json) -> None:
        self.add_mark(conversation, Mark(name=key.own or key.kind, started=key.at, data=data), key)

    def add_mark(self, conversation: Conversation | None, mark: Mark, key: SpanKey) -> None:
        mark.parent, mark.ended = self.place_in(conversation, key.at), key.at
        self.start(mark, key)

    def note_loss(self, at: int, lost: CapturesLost) -> None:
        counted = f"{lost.number} {lost.what}" + ("" if lost.number == 1 else "s")
        loss = Loss(name="captures lost", started=at, error=f"{counted} lost: {lost.cause}", data=to_json(lost))
        self.add_mark(None, loss, SpanKey("loss", at))
        self.trace.lost_captures += lost.number

    def segment(self, at: int, *, reopen: bool) -> Segment:
        """Return the current segment. Without `reopen` an ended one will do, as a side call may follow the end."""
        trace = self.trace
        if not trace.segments or (reopen and trace.segments[-1].ended is not None):
            segment = Segment(name=trace.agent, started=at, version=trace.version, metadata=dict(trace.metadata))
            trace.segments.append(self.start(segment, SpanKey("segment", at)))
        return trace.segments[-1]

    def start_turn(self, at: int, prompt: Message | None) -> Turn:
        number, segment = self.trace.turn_count + 1, self.segment(at, reopen=True)
        turn = Turn(name=f"turn {number}", started=at, parent=segment, prompt=prompt, number=number)
        self.trace.turns.append(self.start(turn, SpanKey("turn", at)))
        if prompt and not prompt.injected and not self.trace.title:
            words = self.adapters[self.trace.agent].own_words(prompt.captioned)
            self.trace.title = " ".join(words[:400].split())[:200]
        return turn

    def place_in(self, conversation: Conversation | None, at: int) -> Span:
        """Return the parent for a span that needs no task of its own."""
        return (conversation and conversation.task) or self.segment(at, reopen=False)

    def task_of(self, conversation: Conversation, at: int) -> Task:
        task = conversation.task
        if task is None or (isinstance(task, Turn) and task.ended is not None and not conversation.hooked):
            task = conversation.task = self.start_turn(at, None)
        return task

    def turn_at(self, at: int) -> Turn | None:
        """Return the latest turn that had begun by then."""
        turn = next((turn for turn in reversed(self.trace.turns) if turn.started <= at), None)
        if turn is None and len(self.trace.turns) < self.trace.turn_count:
            raise ForgottenError("an earlier turn")
        return turn

    def prune(self) -> None:
        """Drop the events, and the links that would keep their spans in memory."""
        trace = self.trace
        for span in {each for event in trace.events for each in (event.span, event.span.parent)}:
            if isinstance(span, Task | Segment):  # an open one is exported with its marks when it ends
                span.children = [each for each in span.children if span.ended is None and isinstance(each, Mark)]
        trace.events, trace.revised, trace.turns, trace.calls = [], [], trace.turns[-1:], trace.calls[-1:]
        trace.pruned_captures, trace.events_at_turn_end = trace.captures, 0
        self._messages.clear()
        self.weight = 0

    def intern(self, messages: tuple[Message, ...], earlier: tuple[Message, ...]) -> tuple[Message, ...]:
        """Return the one copy of each message that all requests share. They mostly begin as some `earlier` ones did."""
        known, same = self._messages, earlier[: kept_of(earlier, messages)]
        new = messages[len(same) :]
        self.weight += 8 * len(messages) + sum(each.size + 500 for each in new if each.key not in known)
        return same + tuple(known.setdefault(each.key, each) for each in new)
