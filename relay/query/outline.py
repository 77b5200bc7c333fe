"""A trace as plain nodes, for `relay show` and the page."""

import posixpath
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Literal

from relay.model.spans import (
    AgentTotal,
    Compaction,
    DecisionMark,
    Loss,
    Mark,
    ModelCall,
    Segment,
    SideTask,
    Span,
    Subagent,
    Task,
    ToolCall,
    Turn,
)
from relay.model.times import timestamp
from relay.model.trace import Totals, Trace
from relay.util.jsonio import Json, present

_KINDS = {
    Turn: "turn",
    Subagent: "subagent",
    SideTask: "side",
    ModelCall: "call",
    ToolCall: "tool",
    Compaction: "compaction",
    Mark: "mark",
    Loss: "loss",
    AgentTotal: "total",
    DecisionMark: "decision",
}


@dataclass
class Header:
    id: str
    agent: str
    version: str
    model: str
    project: str
    run: str
    runs: list[str]
    title: str
    started_at: str
    updated_at: str
    ended: str | None
    turns: int
    tool_calls: int
    failed_tool_calls: int
    subagents: int
    lost_captures: int
    masked_values: int
    git: Json
    files: list[str]
    totals: Totals
    metadata: Json

    def as_json(self) -> Json:
        own = vars(self).copy()
        totals, metadata = own.pop("totals"), own.pop("metadata")
        return own | asdict(totals) | {"metadata": metadata}


@dataclass(kw_only=True)
class Node:
    """One step. Each kind fills the fields that it has, and its JSON leaves out the rest."""

    id: str
    parent: str | None
    kind: str
    name: str
    started_at: str
    seconds: float | None
    error: str
    details: Json = field(default_factory=dict)  # what the exporters give as metadata
    call: int | None = None
    incomplete: str = ""
    text: str = ""
    reasoning: str = ""
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    cost_usd: float | None = None
    unpriced: Literal[True] | None = None
    tool_id: str = ""
    arguments: Json = field(default_factory=dict)
    subject: str = ""
    edits: list[Json] = field(default_factory=list)
    failed: Literal[True] | None = None
    untimed: Literal[True] | None = None  # how long it ran is not known
    awaits_person: Literal[True] | None = None
    result: str = ""
    role: str = ""
    prompt: str = ""
    injected: Literal[True] | None = None
    answer: str = ""
    subagent_id: str = ""
    summary: str = ""
    data: Json = field(default_factory=dict)
    children: "list[Node] | None" = None  # only in a tree

    def as_json(self) -> Json:
        own = present(vars(self))
        details: Json = own.pop("details", {})
        children = {} if self.children is None else {"children": [child.as_json() for child in self.children]}
        own.pop("children", None)
        return own | details | children


def header(trace: Trace) -> Header:
    return Header(
        id=trace.id,
        agent=trace.agent,
        version=trace.version,
        model=trace.model,
        project=trace.project,
        run=trace.run,
        runs=trace.runs,
        title=trace.title,
        started_at=timestamp(trace.segments[0].started),
        updated_at=timestamp(trace.updated),
        ended=trace.end_reason,
        turns=len(trace.turns),
        tool_calls=trace.tool_calls,
        failed_tool_calls=trace.failed_tool_calls,
        git=trace.git,
        files=changed_files(trace),
        subagents=trace.subagents,
        lost_captures=trace.lost_captures,
        masked_values=trace.masked_values,
        totals=trace.totals,
        metadata=trace.metadata,
    )


def changed_files(trace: Trace) -> list[str]:
    """By edit tools that succeeded. Those within the project are named from its root."""
    edits = (edit for tool in trace.spans(ToolCall) if tool.result and not tool.error for edit in tool.edits)
    named = (path for edit in edits for path in (edit.path, edit.moved_to) if path)
    paths = (posixpath.normpath(posixpath.join(trace.folder, path)) for path in named)
    return sorted({path.removeprefix(f"{trace.project}/") if trace.project else path for path in paths})


def task_title(subagent: Subagent) -> str:
    task = subagent.title or (subagent.prompt.captioned if subagent.prompt else "")
    return task.strip().partition("\n")[0][:120] or subagent.name


def nodes(trace: Trace, after: int = 0) -> list[Node]:
    """Every span that has started or ended since the trace had `after` events. Parents come before children."""
    spans = dict.fromkeys(event.span for event in trace.events[after:] if not isinstance(event.span, Segment))
    if after:  # a question to a person changes a tool that is already shown
        spans |= dict.fromkeys(tool for tool in trace.spans(ToolCall) if spans and tool.person_asked_at)
    return [node(span) for span in spans]


def tree(trace: Trace) -> list[Node]:
    children: defaultdict[str | None, list[Node]] = defaultdict(list)
    for each in nodes(trace):
        each.children = children[each.id]
        children[each.parent].append(each)
    return children[None]


def node(span: Span) -> Node:
    """A tool call is shown beneath the model call that asked for it."""
    asker = span.asked_by if isinstance(span, ToolCall) else None
    parent = asker if asker and asker.started <= span.started else span.parent
    shown = Node(
        id=span.id,
        parent=parent.id if parent and not isinstance(parent, Segment) else None,
        kind=_KINDS[type(span)],
        name=span.name,
        started_at=timestamp(span.started),
        seconds=None if span.ended is None else round((span.ended - span.started) / 1e6, 6),
        error=span.error,
    )
    match span:
        case ModelCall():
            _describe_call(shown, span)
        case ToolCall():
            _describe_tool(shown, span)
        case Task():
            if span.prompt:
                shown.prompt, shown.injected = span.prompt.captioned, span.prompt.injected or None
            shown.answer = span.answer
            if isinstance(span, Subagent):
                shown.subagent_id, shown.role, shown.name = span.agent_id, span.name, task_title(span)
        case Compaction():
            shown.summary = span.summary
        case Mark():
            shown.data = span.data
    return shown


def _describe_tool(shown: Node, tool: ToolCall) -> None:
    shown.details = tool.metadata if tool.ended else {}
    shown.tool_id, shown.arguments, shown.subject = tool.request.id, tool.request.arguments, tool.subject
    shown.edits = [{key: value for key, value in edit._asdict().items() if value} for edit in tool.edits]
    shown.result = tool.result.captioned if tool.result else ""
    shown.failed, shown.untimed = tool.has_failed or None, tool.is_run_untimed or None
    shown.awaits_person = True if tool.person_asked_at is not None else None
    if shown.seconds is not None:
        shown.seconds = max(0, round(shown.seconds - tool.waited / 1e6, 6))


def _describe_call(shown: Node, call: ModelCall) -> None:
    usage = call.reply.usage
    shown.name, shown.call, shown.details = call.model, call.number, call.metadata
    shown.incomplete, shown.failed = call.incomplete, bool(call.error) or None
    shown.prompt = call.typed_within_its_task
    shown.text, shown.reasoning = call.reply.message.captioned, call.reasoning
    shown.prompt_tokens, shown.completion_tokens = usage.prompt, usage.completion
    shown.cached_tokens, shown.cache_write_tokens = usage.cache_read, usage.cache_write
    shown.cost_usd = call.cost.total if call.cost else None
    if call.cost is None and call.agent_cost is not None:
        shown.cost_usd, shown.details["cost_basis"] = call.agent_cost, "agent"
    elif call.cost is None and call.pricing.gaps:
        shown.unpriced = True
