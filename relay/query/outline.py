"""A record as plain nodes, for `relay show` and the page."""

import posixpath
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Literal

from relay.model.spans import (
    AgentTotal,
    Compaction,
    Loss,
    Mark,
    ModelCall,
    Ruling,
    Scope,
    Segment,
    SideTask,
    Subagent,
    Task,
    ToolCall,
    Turn,
)
from relay.model.times import timestamp
from relay.model.trace import Record, Totals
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
    Ruling: "decision",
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


def header(record: Record) -> Header:
    return Header(
        id=record.id,
        agent=record.agent,
        version=record.version,
        model=record.model,
        project=record.project,
        run=record.run,
        runs=record.runs,
        title=record.title,
        started_at=timestamp(record.segments[0].started),
        updated_at=timestamp(record.updated),
        ended=record.end_reason,
        turns=len(record.turns),
        tool_calls=record.tool_calls,
        failed_tool_calls=record.failed_tool_calls,
        git=record.git,
        files=changed_files(record),
        subagents=record.subagents,
        lost_captures=record.lost_captures,
        masked_values=record.masked_values,
        totals=record.totals,
        metadata=record.metadata,
    )


def changed_files(record: Record) -> list[str]:
    """By edit tools that succeeded. Those within the project are named from its root."""
    edits = (edit for tool in record.scopes(ToolCall) if tool.result and not tool.error for edit in tool.edits)
    named = (path for edit in edits for path in (edit.path, edit.moved_to) if path)
    paths = (posixpath.normpath(posixpath.join(record.folder, path)) for path in named)
    return sorted({path.removeprefix(f"{record.project}/") if record.project else path for path in paths})


def task_title(subagent: Subagent) -> str:
    task = subagent.title or (subagent.prompt.captioned if subagent.prompt else "")
    return task.strip().partition("\n")[0][:120] or subagent.name


def nodes(record: Record, after: int = 0) -> list[Node]:
    """Every scope that has started or ended since the record had `after` events. Parents come before children."""
    scopes = dict.fromkeys(event.scope for event in record.events[after:] if not isinstance(event.scope, Segment))
    if after:  # a question to a person changes a tool that is already shown
        scopes |= dict.fromkeys(tool for tool in record.scopes(ToolCall) if scopes and tool.person_asked_at)
    return [node(scope) for scope in scopes]


def tree(record: Record) -> list[Node]:
    children: defaultdict[str | None, list[Node]] = defaultdict(list)
    for each in nodes(record):
        each.children = children[each.id]
        children[each.parent].append(each)
    return children[None]


def node(scope: Scope) -> Node:
    """A tool call is shown beneath the model call that asked for it."""
    asker = scope.asked_by if isinstance(scope, ToolCall) else None
    parent = asker if asker and asker.started <= scope.started else scope.parent
    shown = Node(
        id=scope.id,
        parent=parent.id if parent and not isinstance(parent, Segment) else None,
        kind=_KINDS[type(scope)],
        name=scope.name,
        started_at=timestamp(scope.started),
        seconds=None if scope.ended is None else round((scope.ended - scope.started) / 1e6, 6),
        error=scope.error,
    )
    match scope:
        case ModelCall():
            _describe_call(shown, scope)
        case ToolCall():
            _describe_tool(shown, scope)
        case Task():
            if scope.prompt:
                shown.prompt, shown.injected = scope.prompt.captioned, scope.prompt.injected or None
            shown.answer = scope.answer
            if isinstance(scope, Subagent):
                shown.subagent_id, shown.role, shown.name = scope.agent_id, scope.name, task_title(scope)
        case Compaction():
            shown.summary = scope.summary
        case Mark():
            shown.data = scope.data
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
