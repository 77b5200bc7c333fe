"""Two sessions, with their steps aligned."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from relay.model.spans import ModelCall, Span, Subagent, Task, ToolCall, Turn
from relay.model.trace import Trace
from relay.query import outline
from relay.spec.adapter import Adapter, Adapters
from relay.store.passages import step_name
from relay.util.jsonio import as_text


@dataclass
class Step:
    kind: str  # "prompt", "task", "call" or "tool"
    scope: str
    step: str
    depth: int  # in subagents
    name: str = ""
    text: str = ""  # the prompt, the answer, or a tool's arguments
    subject: str = ""
    result: str = ""
    error: str = ""
    tokens: int | None = None
    cost_usd: float | None = None
    seconds: float | None = None


@dataclass
class Pair:
    change: str  # "same", "changed", "removed" or "added"
    a: Step | None
    b: Step | None
    differs_in: list[str] = field(default_factory=list)


@dataclass
class Side:
    id: str
    title: str
    model: str
    turns: int
    model_calls: int
    tool_calls: int
    failures: int
    prompt_tokens: int | None
    completion_tokens: int | None
    cost_usd: float | None
    cost_is_floor: bool
    seconds: float
    files: list[str]


@dataclass
class Diff:
    a: Side
    b: Side
    first_difference: int | None  # among the steps
    steps: list[Pair]


_Gist = tuple[str, str, str, str, str]  # a step's kind, name, text, result and error, without what always differs
_FIELDS = ("kind", "name", "text", "result", "error")


def diff_of(a: Trace, b: Trace, adapters: Adapters) -> Diff:
    old, new = (list(_steps_in(list(each.turns), 0)) for each in (a, b))
    old_gists, new_gists = _gists(a, old, adapters[a.agent]), _gists(b, new, adapters[b.agent])
    pairs = []
    for i, j in _aligned(old_gists, new_gists, range(len(old)), range(len(new)), 3):
        if i is None or j is None:
            pairs.append(Pair("added", None, new[j]) if j is not None else Pair("removed", old[i or 0], None))
            continue
        differs = [name for name, x, y in zip(_FIELDS, old_gists[i], new_gists[j], strict=True) if x != y]
        pairs.append(Pair("changed" if differs else "same", old[i], new[j], differs))
    first = next((index for index, pair in enumerate(pairs) if pair.change != "same"), None)
    return Diff(_side(a), _side(b), first, pairs)


def _aligned(
    old: list[_Gist], new: list[_Gist], xs: range, ys: range, fields: int
) -> Iterator[tuple[int | None, int | None]]:
    """By so many of their first fields. What lies between those that agree is aligned by one fewer."""
    keys = [old[x][:fields] for x in xs], [new[y][:fields] for y in ys]
    opcodes = SequenceMatcher(None, *keys).get_opcodes() if keys[0] != keys[1] else [("equal", 0, len(xs), 0, len(ys))]
    for change, i, j, k, m in opcodes:
        if change == "equal":
            yield from zip(xs[i:j], ys[k:m], strict=True)
        elif change == "replace" and fields > 1:
            yield from _aligned(old, new, xs[i:j], ys[k:m], fields - 1)
        else:
            yield from [*((x, None) for x in xs[i:j]), *((None, y) for y in ys[k:m])]


def _steps_in(spans: list[Span], depth: int) -> Iterator[Step]:
    """Side calls are left out. A subagent's steps follow the tool that started it, whenever they ran."""
    subagents = sorted((each for each in spans if isinstance(each, Subagent)), key=outline.task_title)
    among = set(spans)
    for scope in [*(each for each in spans if isinstance(each, Turn | ModelCall | ToolCall)), *subagents]:
        if isinstance(scope, ToolCall) and scope.asked_by in among:
            continue
        inner = depth + isinstance(scope, Subagent)
        yield _step(scope, inner)
        children = [tool for tool in scope.tools if tool.id] if isinstance(scope, ModelCall) else scope.children
        yield from _steps_in(list(children), inner)


def _step(scope: Span, depth: int) -> Step:
    node = outline.node(scope)
    step = Step(
        "", scope.id, step_name(scope), depth, error=scope.error, seconds=None if node.untimed else node.seconds
    )
    if isinstance(scope, Task):
        step.kind, step.text = "task" if isinstance(scope, Subagent) else "prompt", node.prompt
        step.name = "harness" if node.injected else node.name if isinstance(scope, Subagent) else ""
    elif isinstance(scope, ModelCall):
        step.kind, step.text = "call", node.text
        step.tokens = None if node.prompt_tokens is None else node.prompt_tokens + (node.completion_tokens or 0)
        step.cost_usd = node.cost_usd
    else:
        step.kind, step.name, step.text = "tool", scope.name, as_text(node.arguments)
        step.subject, step.result = node.subject, node.result
    return step


def _gists(trace: Trace, steps: list[Step], adapter: Adapter) -> list[_Gist]:
    """Each session's own folder, and the ids that its agent made, are no difference."""
    volatile = adapter.volatile_patterns()
    made = {each for step in steps for pattern in volatile.ids for each in re.findall(pattern, step.result)}
    own = sorted({trace.folder, trace.project, *made} - {"", "/"}, key=len, reverse=True)
    own_words = re.compile("|".join(map(re.escape, own)) or "(?!)")

    def gist(step: Step) -> _Gist:
        text = "" if step.name == "harness" else own_words.sub("", step.text)
        result = adapter.lasting_part(step.result)
        return step.kind, step.name, text, own_words.sub("", result), own_words.sub("", step.error)

    return list(map(gist, steps))


def _side(trace: Trace) -> Side:
    totals = trace.totals
    return Side(
        id=trace.id,
        title=trace.title,
        model=trace.model,
        turns=len(trace.turns),
        model_calls=totals.model_calls,
        tool_calls=trace.tool_calls,
        failures=totals.failed_calls + trace.failed_tool_calls,
        prompt_tokens=totals.prompt_tokens,
        completion_tokens=totals.completion_tokens,
        cost_usd=totals.cost_usd,
        cost_is_floor=totals.cost_is_floor,
        seconds=sum((turn.ended or trace.updated) - turn.started for turn in trace.turns) / 1e6,
        files=outline.changed_files(trace),
    )
