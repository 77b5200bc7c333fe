"""A session's trace: a tree of spans, and the order in which they started and ended."""

from bisect import bisect_left
from typing import NamedTuple

from relay.model.money import Sums
from relay.model.spans import UNKNOWN_OWNER, AgentTotal, ModelCall, Owner, S, Segment, Span, Turn
from relay.util.jsonio import Json, label
from relay.util.structs import Struct, field

IMPORTED = "imported"  # the reason for the end of a session whose log has nothing more
STILL_RUNNING = 3_600_000_000  # A log that was written so lately may be in mid-turn.
REPLAY_OF, FORKED_AT = "replay_of", "forked_at"  # in a session's metadata


class ForgottenError(Exception):
    """Something needs what a pruned trace no longer has. The remedy is one rebuild from the first capture."""


class Event(NamedTuple):
    span: Span
    is_end: bool
    capture: int  # the position of the capture that brought it about

    @property
    def key(self) -> str:
        return f"{self.span.id} {'end' if self.is_end else 'start'}"


class Revision(NamedTuple):
    """A change to a span after its end."""

    span: Span
    capture: int  # the position of the capture that brought it about


class Totals(Sums, kw_only=True):
    failed_calls: int = 0
    side_calls: int = 0

    def add(self, call: ModelCall) -> None:
        self.failed_calls += bool(call.error)
        self.side_calls += bool(call.side)
        self.note_unseen(call.unseen)
        for charge in call.pricing.charges:
            self.add_charge(charge)

    def take_back(self, call: ModelCall) -> None:
        self.failed_calls -= bool(call.error)
        self.side_calls -= bool(call.side)
        for charge in call.pricing.charges:
            self.add_charge(charge.taken_back())

    def add_total(self, total: AgentTotal) -> None:
        self.side_calls += total.side_calls
        for correction in total.corrections:
            for charge in correction.pricing.charges:
                self.add_charge(charge)


class Trace(Struct, eq=False):
    id: str
    agent: str = ""
    version: str = ""
    model: str = ""
    project: str = ""  # its repository's root, or else `folder`
    folder: str = ""
    git: Json = {}  # as its first launch found it
    owner: Owner = UNKNOWN_OWNER  # of the latest capture, and so of the spans that start now
    user: str = ""  # who began it, and where
    host: str = ""
    repository: str = ""  # the same for all clones and worktrees
    branch: str = ""  # the latest that is known
    name: str = ""
    title: str = ""  # from the first prompt that a person typed
    metadata: Json = {}
    runs: list[str] = []  # the one that it was last active in comes last
    segments: list[Segment] = []
    turns: list[Turn] = []
    calls: list[ModelCall] = []
    events: list[Event] = []
    revised: list[Revision] = []
    started_spans: int = 0
    totals: Totals = field(default_factory=Totals)
    tool_calls: int = 0
    failed_tool_calls: int = 0
    subagents: int = 0
    lost_captures: int = 0
    faults: list[str] = []  # of the first few captures that could not be interpreted
    context_tokens: int | None = None  # of the root agent's latest call
    masked_values: int = 0
    open_spans: int = 0
    updated: int = 0
    captures: int = 0  # how many it has been built from
    events_at_turn_end: int = 0  # how many it had when the agent last said that a turn was over
    pruned_captures: int = 0  # the events of these first ones are gone, with all turns and calls but the last
    is_imported: bool = False  # its latest work came from a log that no run was watching
    is_cut_short: bool = False  # such work was ended only since the log is idle, and may yet go on
    read_back: int = 0  # how many of its captures were read back from the store

    def events_before(self, capture: int) -> int:
        """Return how many events the captures before this position brought about."""
        return bisect_left(self.events, capture, key=lambda event: event.capture)

    def spans(self, kind: type[S]) -> list[S]:
        """Return the spans of one kind, in the order of their starts."""
        return [event.span for event in self.events if isinstance(event.span, kind) and not event.is_end]

    @property
    def replay_of(self) -> str:
        return label(self.metadata.get(REPLAY_OF))

    @property
    def run(self) -> str:
        return self.runs[-1] if self.runs else ""

    @property
    def end_reason(self) -> str | None:
        """Why the session ended, or None while it goes on."""
        if not self.segments or self.segments[-1].ended is None:
            return None
        return self.segments[-1].reason

    @property
    def turn_count(self) -> int:
        return self.turns[-1].number if self.turns else 0

    @property
    def call_count(self) -> int:
        return self.calls[-1].number if self.calls else 0


class Cursor(NamedTuple):
    """How far a destination has got with a session, in terms that outlast a change to the tracker."""

    captures: int = 0  # the events of all captures before this position have arrived
    last_event: str = ""  # and so have those of the next capture, up to this one

    @staticmethod
    def after(trace: Trace, delivered: int) -> "Cursor":
        """Return the cursor of a destination that has had that many of the trace's events."""
        events = trace.events
        capture = events[delivered].capture if delivered < len(events) else trace.captures
        is_partway = delivered > 0 and events[delivered - 1].capture == capture
        return Cursor(capture, events[delivered - 1].key if is_partway else "")

    def delivered_of(self, trace: Trace) -> int:
        """Return how many of the trace's events have arrived."""
        delivered = trace.events_before(self.captures)
        next_keys = [event.key for event in trace.events[delivered : trace.events_before(self.captures + 1)]]
        if self.last_event in next_keys:
            delivered += next_keys.index(self.last_event) + 1
        return delivered
