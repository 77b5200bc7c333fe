"""The counts of the exit summary and /healthz."""

from collections import Counter
from collections.abc import Iterable

from relay.model.spans import AgentTotal, ModelCall, Subagent, ToolCall, Turn
from relay.model.trace import Event, Totals, Trace
from relay.util.structs import Struct, field


class Tally(Struct):
    """What this process recorded, leaving out what resumed sessions already held."""

    sessions: int = 0
    main_session: str = ""  # the one with the most work in it
    has_several_sessions: bool = False
    turns: int = 0
    tool_calls: int = 0
    subagents: int = 0
    masked_values: int = 0
    totals: Totals = field(default_factory=Totals)
    unasked_usage: Counter[str] = field(default_factory=Counter)  # calls with no counts, by the option that they lacked
    _main_work: tuple[int, int] = (-1, -1)

    def note_session(self, trace: Trace) -> None:
        """Remember the session with the most work. The last is often trivial, such as the wording of a commit."""
        if self.main_session not in ("", trace.id):
            self.has_several_sessions = True
        totals = trace.totals
        steps = trace.turn_count + trace.tool_calls + totals.model_calls - totals.side_calls
        work = steps, totals.prompt_tokens or 0
        if work > self._main_work:
            self.main_session, self._main_work = trace.id, work

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            match event.span:
                case ModelCall() as call if event.is_end:
                    self.totals.add(call)
                    if call.request.usage_option and call.reply.usage.prompt is None and not call.error:
                        self.unasked_usage[call.request.usage_option] += 1
                case AgentTotal() as total:
                    self.totals.add_total(total)
                case Turn() if not event.is_end:
                    self.turns += 1
                case ToolCall() if not event.is_end:
                    self.tool_calls += 1
                case Subagent() if not event.is_end:
                    self.subagents += 1
