"""A trace's events as ATOF 0.1, in the shape and order that NVIDIA's converter turns into the right trajectory.

The converter sorts by time, and files a tool's result under the agent's latest model reply. So times rise within each
agent (`metadata.occurred_at` has the true time where that moved it), and whatever would come between a reply and its
tools' results either waits or gets a `function` scope.
"""

import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from relay.exporters.shared import chat_message, role_of, sent, token_details
from relay.model.messages import Message
from relay.model.spans import Compaction, Mark, ModelCall, Segment, SideTask, Span, Subagent, Task, ToolCall
from relay.model.times import timestamp
from relay.model.trace import Event, ForgottenError, Trace
from relay.util.jsonio import Json, dumps, present

_CHAT = {"name": "openai/chat-completions", "version": "1"}
_NOTICEABLE = 1000


@dataclass(slots=True)
class _Agent:
    clock: int = 0
    awaited: set[ToolCall] = field(default_factory=set)  # asked for, and not yet ended
    current: set[ToolCall] = field(default_factory=set)  # those of them that the latest reply asked for
    postponed: list[tuple[Json, int]] = field(default_factory=list)


class Stream:
    """Give it every event of a trace, in order."""

    def __init__(self, trace: Trace, *, full_payloads: bool = False) -> None:
        self._trace = trace
        self._full = full_payloads
        self._agents: defaultdict[str, _Agent] = defaultdict(_Agent)
        self._started: dict[str, int] = {}
        self._wrapped: set[ToolCall] = set()

    def state(self) -> Any:
        """Return what a stream needs to go on from here."""
        agents = {
            key: (each.clock, {tool for tool in each.awaited if tool.ended is None}, each.current, each.postponed)
            for key, each in self._agents.items()
        }
        return agents, self._started, self._wrapped

    def restore(self, state: Any) -> None:
        if state is None:
            raise ForgottenError("the stream's state")
        agents, self._started, self._wrapped = state
        self._agents.update((key, _Agent(*fields)) for key, fields in agents.items())

    def encode(self, event: Event) -> list[bytes]:
        return [dumps(line) for line in self.render(event)]

    def render(self, event: Event) -> list[Json]:
        span = event.span
        agent = self._agents[_converted_with(span.parent)]
        at = (span.ended or 0) if event.is_end else span.started
        if isinstance(span, Mark):
            mark = _envelope("mark", span, span.data)
            return [self._stamp(agent, mark, at)]
        if isinstance(span, SideTask | Compaction):
            lines = list(self._context(agent, event, at))
        elif isinstance(span, ToolCall):
            lines = [self._stamp(agent, line, at) for line in self._tool(agent, span, event.is_end)]
        elif isinstance(span, ModelCall):
            agent.current = set(span.tools) if event.is_end else set()
            agent.awaited |= agent.current
            lines = [self._stamp(agent, self._call(span, event.is_end), at)]
        else:
            lines = [self._stamp(self._agents[_converted_with(span)], self._agent(span, event.is_end), at)]
        if not agent.current:
            lines += [self._stamp(agent, *each) for each in agent.postponed]
            agent.postponed.clear()
        return lines

    def _stamp(self, agent: _Agent, line: Json, at: int) -> Json:
        agent.clock = stamped = max(at, agent.clock + 1, self._started.pop(line["uuid"], 0) + 1)
        if line.get("scope_category") == "start":
            self._started[line["uuid"]] = stamped
        if stamped - at > _NOTICEABLE:
            line["metadata"] = line["metadata"] | {"occurred_at": timestamp(at)}
        line["timestamp"] = timestamp(stamped)
        return line

    def _agent(self, span: Span, is_end: bool) -> Json:
        metadata: Json = {"session_id": self._trace.id}
        data: Json = {}
        if isinstance(span, Segment):
            metadata |= {"reason": span.reason} if is_end else {"version": span.version, **span.metadata}
        elif isinstance(span, Task):
            metadata |= {"error": span.error} if is_end else {"side_call": span.side}
            if isinstance(span, Subagent) and not is_end:
                metadata |= {"subagent_id": span.agent_id, "spawner_found_by": span.found_by}
            if is_end:
                data = present({"answer": span.answer})
            elif span.prompt:
                data = {"injected" if span.prompt.injected else "prompt": span.prompt.captioned}
        return _span(span, is_end, "agent", present(metadata), data=data or None)

    def _context(self, agent: _Agent, event: Event, at: int) -> Iterator[Json]:
        """Yield the lines of a side task or compaction.

        Only a `context` scope keeps it out of the converted conversation.
        """
        span, is_end = event.span, event.is_end
        if isinstance(span, Compaction):
            profile, data = (
                {"type": "compaction", "boundary": "replace"},
                {"summary": span.summary} if is_end else None,
            )
            outer, inner = _span(span, is_end, "context", {}, profile, data), None
        else:
            outer = _span(span, is_end, "context", {"side_call": span.name}, {"type": "side_call", "boundary": "none"})
            outer["uuid"] = _companion_id(span)
            inner = self._agent(span, is_end) | {"parent_uuid": outer["uuid"]}
        if is_end:
            agent.postponed.append((outer, at + 1))
        else:
            yield self._stamp(agent, outer, at)
        if inner:
            yield self._stamp(self._agents[span.id], inner, at)

    def _tool(self, agent: _Agent, tool: ToolCall, is_end: bool) -> Iterator[Json]:
        is_inner = isinstance(tool.parent, ToolCall)
        # The converter wants every id in the profile to be one that the model gave.
        profile, metadata = (
            ({}, {"tool_call_id": tool.request.id}) if is_inner else ({"tool_call_id": tool.request.id}, {})
        )
        result = tool.result and {"result": tool.result.captioned}
        data = (result or None) if is_end else tool.request.arguments
        line = _span(tool, is_end, "tool", metadata | (tool.metadata if is_end else {}), profile, data)
        if not (is_end or is_inner or tool in agent.awaited):
            self._wrapped.add(tool)
            yield _function(tool, False)
        is_wrapped = tool in self._wrapped
        is_late = is_end and not (is_inner or is_wrapped or tool in agent.current)
        if is_late:
            yield _function(tool, False)
        yield line | ({"parent_uuid": _companion_id(tool)} if is_wrapped else {})
        if is_end:
            for tools in (agent.awaited, agent.current, self._wrapped):
                tools.discard(tool)
            if is_wrapped or is_late:
                agent.current.clear()
                yield _function(tool, True)

    def _call(self, call: ModelCall, is_end: bool) -> Json:
        request, new = call.opening
        data: Json = {}
        if is_end:
            usage = call.reply.usage
            counts = {
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.completion,
                "cached_tokens": usage.cache_read,
            }
            metadata = call.metadata | {"model": call.model, "usage": present(counts) | token_details(usage)}
            metadata |= {"cost_usd": call.cost and call.cost.total}
            reply = call.reply.message
            message = Message(
                "assistant", reply.texts, reply.reasoning, tuple(t.request for t in call.tools), reply.media
            )
            if call.error or not (message.captioned or call.tools):
                metadata |= {"partial_text": reply.text, "reasoning": reply.reasoning}
            else:
                choice = {"message": chat_message(message, "assistant"), "finish_reason": call.reply.finish_reason}
                data = {"choices": [choice], "model": call.model}
        else:
            messages, tools = sent(request, new, full=self._full)
            metadata = {
                "call": call.number,
                "api": request.api,
                "side_call": call.side,
                "owner_found_by": call.found_by,
            }
            functions = present({"tools": [tool.as_function() for tool in tools]})
            if messages:
                chat = [chat_message(each, role_of(each, is_side=bool(call.side))) for each in messages]
                data = {"model": request.model, "messages": chat} | functions
            metadata |= {"parameters": request.parameters} | ({} if messages else functions)
        line = _span(call, is_end, "llm", present(metadata), {"model_name": request.model or "unknown"}, data or None)
        return line | {"attributes": ["streaming"] if request.streamed else [], "data_schema": _CHAT if data else None}


def _converted_with(span: Span | None) -> str:
    """Return the id of the scope whose trajectory the converter will put this one in. The root's is empty."""
    for each in span.lineage() if span else ():
        if isinstance(each, SideTask) or (isinstance(each, Subagent) and isinstance(each.parent, ToolCall)):
            return each.id
    return ""


def _envelope(kind: str, span: Span, metadata: Json) -> Json:
    parent = span.parent.id if span.parent else None
    head = {"kind": kind, "atof_version": "0.1", "uuid": span.id, "parent_uuid": parent, "timestamp": ""}
    return head | {"name": span.name, "data": None, "data_schema": None, "metadata": metadata}


def _span(
    span: Span, is_end: bool, category: str, metadata: Json, profile: Json | None = None, data: Json | None = None
) -> Json:
    line = _envelope("scope", span, metadata)
    fields = {"scope_category": "end" if is_end else "start", "category": category, "category_profile": profile or None}
    return line | fields | {"attributes": [], "data": data}


def _function(tool: ToolCall, is_end: bool) -> Json:
    return _span(tool, is_end, "function", {}) | {"uuid": _companion_id(tool)}


def _companion_id(span: Span) -> str:
    return str(uuid.UUID(int=uuid.UUID(span.id).int ^ 1))
