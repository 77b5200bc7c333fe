"""What went wrong in a session, and what stands out."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import nlargest

from relay.model.decisions import REPLAY_SIDE_CALL, STOP
from relay.model.messages import Message
from relay.model.spans import DecisionMark, ModelCall, Span, ToolCall
from relay.model.trace import Trace
from relay.query.loops import Loop, loops_in
from relay.query.requests import conversation_of, with_predecessors
from relay.spec.adapter import Adapter
from relay.store.passages import step_name

_SMALLEST_JUMP, _SMALLEST_JUMP_SHARE = 5000, 0.2
_SLOW_SECONDS = 10
_LISTED = 3  # of the jumps, and of the slow steps


@dataclass
class Finding:
    kind: str
    summary: str
    scope: str  # the id of the step to look at
    step: str
    count: int = 1
    tokens: int | None = None
    cost_usd: float | None = None
    seconds: float | None = None


def findings_of(trace: Trace, adapter: Adapter) -> list[Finding]:
    """The worst kinds first."""
    loops = loops_in(trace, adapter)
    looping = {tool for loop in loops for tool in loop.tools}
    failed = [tool for tool in trace.spans(ToolCall) if tool.has_failed and tool not in looping]
    return [
        *_stops(trace),
        *map(_loop, loops),
        *_failed_tools(failed),
        *_retries(trace),
        *nlargest(_LISTED, _jumps(trace), key=lambda each: each.tokens or 0),
        *nlargest(_LISTED, _slow_steps(trace), key=lambda each: each.seconds or 0),
    ]


def _finding(kind: str, summary: str, scope: Span, count: int = 1) -> Finding:
    return Finding(kind, summary, scope.id, step_name(scope), count)


def _brief(text: str, length: int = 80) -> str:
    line = " ".join(text[: 4 * length].split())
    return line if len(line) <= length else f"{line[: length - 1]}…"


def described(tool: ToolCall) -> str:
    return f"{tool.name} ({_brief(tool.subject)})" if tool.subject else tool.name


def _times(number: int) -> str:
    return "once" if number == 1 else f"{number:,} times"


def _stops(trace: Trace) -> Iterator[Finding]:
    stops = [each for each in trace.spans(DecisionMark) if each.data.get("action") == STOP]
    stops = [each for each in stops if each.data.get("rule") != REPLAY_SIDE_CALL]
    for first in stops[:1]:
        yield _finding("stop", f"{first.name.capitalize()}: {first.reason}", first, len(stops))


def described_loop(loop: Loop) -> str:
    return f"{', then '.join(map(described, loop.first_round))} ran {loop.rounds:,} times in a row"


def _loop(loop: Loop) -> Finding:
    calls, error = loop.repeating_calls, next((tool.error for tool in loop.first_round if tool.error), "")
    outcome = f"and failed each time: {_brief(error)}" if error else "with the same result"
    finding = _finding("loop", f"{described_loop(loop)}, {outcome}", loop.tools[0], loop.rounds)
    finding.tokens = sum(map(tokens_of, calls))
    finding.cost_usd = sum(map(dollars_of, calls)) or None
    return finding


def tokens_of(call: ModelCall) -> int:
    return (call.reply.usage.prompt or 0) + (call.reply.usage.completion or 0)


def dollars_of(call: ModelCall) -> float:
    return call.cost.total if call.cost else call.agent_cost or 0


def _failed_tools(failed: list[ToolCall]) -> Iterator[Finding]:
    alike: defaultdict[tuple[str, str], list[ToolCall]] = defaultdict(list)
    for tool in failed:
        alike[described(tool), _brief(tool.error, 160)].append(tool)
    for (what, error), tools in sorted(alike.items(), key=lambda item: -len(item[1])):
        yield _finding("failed tool", f"{what} failed {_times(len(tools))}: {error}", tools[0], len(tools))


def _retries(trace: Trace) -> Iterator[Finding]:
    alike: defaultdict[object, list[ModelCall]] = defaultdict(list)
    for call in trace.calls:
        if call.error:
            alike[call.reply.status if call.is_refused else _brief(call.error)].append(call)
    last = {conversation_of(call): call for call in trace.calls}
    for calls in sorted(alike.values(), key=len, reverse=True):
        retried = sum(call is not last[conversation_of(call)] for call in calls)
        kind = "retry" if retried else "failed call"
        summary = f"A model call failed {_times(len(calls))}: {_brief(calls[0].error, 120)}"
        yield _finding(kind, summary, calls[0], len(calls))


def _jumps(trace: Trace) -> Iterator[Finding]:
    tools = {tool.request.id: tool for tool in trace.spans(ToolCall)}
    for before, call in with_predecessors(trace):
        earlier, later = before and before.reply.own_usage.prompt, call.reply.own_usage.prompt
        if earlier and later and later - earlier >= max(_SMALLEST_JUMP, _SMALLEST_JUMP_SHARE * earlier):
            cause, scope = _cause_of_growth(call, later - earlier, tools)
            finding = _finding("context jump", f"The context grew from {earlier:,} to {later:,} tokens{cause}", scope)
            finding.tokens = later - earlier
            yield finding


def _cause_of_growth(call: ModelCall, tokens: int, tools: dict[str, ToolCall]) -> tuple[str, Span]:
    """Nothing is blamed that has fewer bytes than the growth has tokens."""
    causes = [(each.weight, *_source_of(each, call, tools)) for each in (*call.input.system, *call.input.messages)]
    causes.append((sum(each.size for each in call.input.tools or ()), "new tool schemas", call))
    weight, cause, scope = max(causes, key=lambda each: each[0])
    return (f", most of all by {cause}", scope) if weight >= tokens else ("", call)


def _source_of(message: Message, call: ModelCall, tools: dict[str, ToolCall]) -> tuple[str, Span]:
    if tool := tools.get(message.tool_id) if message.role == "tool" else None:
        return f"the result of {described(tool)}", tool
    if message.injected:
        return "text from the harness", call
    sources = {"system": "the system prompt", "user": "the prompt", "assistant": "a reply", "tool": "a tool's result"}
    return sources[message.role], call


def _slow_steps(trace: Trace) -> Iterator[Finding]:
    """A step that holds others is as slow as they are."""
    tools = [tool for tool in trace.spans(ToolCall) if not (tool.is_run_untimed or tool.children)]
    steps: list[tuple[Span, str, int]] = [(tool, described(tool), tool.waited) for tool in tools]
    steps += [(call, f"Call {call.number} to {call.model}", 0) for call in trace.calls]
    for scope, name, waited in steps:
        if scope.ended and (seconds := (scope.ended - scope.started - waited) / 1e6) >= _SLOW_SECONDS:
            took = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
            finding = _finding("slow step", f"{name} took {took}", scope)
            finding.seconds = seconds
            yield finding
