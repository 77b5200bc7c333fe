"""Writes a trace's events as ATOF 0.1, to a file that grows by whole lines or to an HTTP endpoint.

Their shape and order are those that NVIDIA's converter turns into the right trajectory. It sorts by time, and files a
tool's result under the agent's latest model reply. So times rise within each agent (`metadata.occurred_at` has the true
time where that moved it), and whatever would come between a reply and its tools' results either waits or gets a
`function` scope.
"""

import hashlib
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from relay.exporters.shared import chat_message, role_of, sent, token_counts, token_details
from relay.exporters.transport.failures import BrokenError, BusyError
from relay.exporters.transport.remote import Remote, RemoteFeed
from relay.model.destination import Destination
from relay.model.messages import Message
from relay.model.spans import Compaction, Mark, ModelCall, Segment, SideTask, Span, Subagent, Task, ToolCall
from relay.model.trace import Event, ForgottenError, Trace
from relay.spec.exporter import Exporter, Feed
from relay.spec.output import Export
from relay.util.clock import timestamp
from relay.util.files import make_folder, safe_name
from relay.util.health import Health
from relay.util.jsonio import Json, dumps, parse_object, present
from relay.util.locks import lock
from relay.util.structs import Struct

_CHAT = {"name": "openai/chat-completions", "version": "1"}
_NOTICEABLE = 1000  # microseconds by which a line's time may move before its true time is noted
DEFAULT_FILENAME = "nemo-relay-events-{session_id}.jsonl"
_EVENTS_A_WRITE = 200
_SLICE_SECONDS = 0.1  # so that catching up with a long session holds up no other
_TAIL_BYTES = 4096


class _Agent(Struct):
    clock: int = 0
    awaited: set[ToolCall] = set()  # asked for, and not yet ended
    current: set[ToolCall] = set()  # those of them that the latest reply asked for
    postponed: list[tuple[Json, int]] = []


class Stream:
    """Renders a trace's events as lines. It must be given every event, in order."""

    def __init__(self, trace: Trace, options: Json) -> None:
        self._trace = trace
        self._full = options.get("full_payloads", False)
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
        return [dumps(line) + b"\n" for line in self.render(event)]

    def render(self, event: Event) -> list[Json]:
        span = event.span
        agent = self._agents[_converted_with(span.parent)]
        at = (span.ended or 0) if event.is_end else span.started
        if isinstance(span, Mark):
            return [self._stamp(agent, _envelope("mark", span, span.data), at)]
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
            data = {"summary": span.summary} if is_end else None
            outer, inner = _span(span, is_end, "context", {}, {"type": "compaction", "boundary": "replace"}, data), None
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
        call_id = {"tool_call_id": tool.request.id}
        profile, metadata = ({}, call_id) if is_inner else (call_id, {})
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
        request, _ = call.opening
        metadata, data = _reply_of(call) if is_end else _request_of(call, full=self._full)
        line = _span(call, is_end, "llm", present(metadata), {"model_name": request.model or "unknown"}, data)
        return line | {"attributes": ["streaming"] if request.streamed else [], "data_schema": _CHAT if data else None}


def _request_of(call: ModelCall, *, full: bool) -> tuple[Json, Json | None]:
    """Return the metadata and the data of a call's start."""
    request, new = call.opening
    messages, tools = sent(request, new, full=full)
    metadata: Json = {"call": call.number, "api": request.api, "side_call": call.side, "owner_found_by": call.found_by}
    metadata["parameters"] = request.parameters
    functions = present({"tools": [tool.as_function() for tool in tools]})
    if not messages:
        return metadata | functions, None
    chat = [chat_message(each, role_of(each, is_side=bool(call.side))) for each in messages]
    return metadata, {"model": request.model, "messages": chat} | functions


def _reply_of(call: ModelCall) -> tuple[Json, Json | None]:
    """Return the metadata and the data of a call's end."""
    said, usage = call.reply.message, token_counts(call.reply.usage) | token_details(call.reply.usage)
    metadata = call.metadata | {"model": call.model, "usage": usage, "cost_usd": call.cost and call.cost.total}
    message = Message("assistant", said.texts, said.reasoning, tuple(tool.request for tool in call.tools), said.media)
    if call.error or not (message.captioned or call.tools):
        return metadata | {"partial_text": said.text, "reasoning": said.reasoning}, None
    choice = {"message": chat_message(message, "assistant"), "finish_reason": call.reply.finish_reason}
    return metadata, {"choices": [choice], "model": call.model}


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


def _identity(line: Json) -> tuple[str, str]:
    return str(line.get("uuid")), str(line.get("scope_category"))


class AtofFiles(Exporter):
    takes_pruned_traces = True

    def __init__(self, destination: Destination, health: Health) -> None:
        super().__init__(destination, health)
        options = destination.options
        self._filename: str = options.get("filename") or DEFAULT_FILENAME
        is_shared = "{session_id}" not in self._filename
        self._must_empty = is_shared and options.get("mode") == "overwrite" and not options.get("inherited")

    def feed_for(self, trace: Trace, delivered: int) -> Feed:
        path = Path(self.destination.where) / self._filename.replace("{session_id}", safe_name(trace.id))
        return _Appender(self, trace, delivered, path)

    def open(self, path: Path) -> BinaryIO:
        """Open and lock the file, which several processes may share, and remove any line that a crash tore."""
        make_folder(Path(self.destination.where), ignored_by_git=True)
        make_folder(path.parent, ignored_by_git=True)
        file = open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "r+b", buffering=0)  # noqa: SIM115
        try:
            lock(file.fileno())
            size = file.seek(0, os.SEEK_END)
            if (whole := 0 if self._must_empty else _end_of_last_line(file, size)) != size:
                file.truncate(whole)
        except OSError:
            file.close()
            raise
        self._must_empty = False
        return file


def _end_of_last_line(file: BinaryIO, end: int) -> int:
    step = 1
    while end:
        start = max(0, end - step)
        if (found := os.pread(file.fileno(), end - start, start).rfind(b"\n")) >= 0:
            return start + found + 1
        end, step = start, 1 << 16
    return 0


class _Place(NamedTuple):
    offset: int
    tail: bytes  # a digest of what comes just before it, which tells whether the file is still the same


def _place_in(file: BinaryIO, offset: int) -> _Place:
    start = max(0, offset - _TAIL_BYTES)
    return _Place(offset, hashlib.sha256(os.pread(file.fileno(), offset - start, start)).digest())


class _Appender(Feed):
    """Appends a session's lines. The file says what was delivered, so no crash or resume can repeat or skip one."""

    def __init__(self, files: AtofFiles, trace: Trace, delivered: int, path: Path) -> None:
        super().__init__(trace, 0)
        self._cursor = delivered
        self._files, self._path = files, path
        self._stream = Stream(trace, files.destination.options)
        self._rendered = 0
        self._unwritten = b""
        self._present: set[tuple[str, str]] = set()
        self._read_back = 0
        self._in_file = 0  # how many events it is known to hold, whatever their ids are now
        self._start: _Place | None = None  # at the checkpoint, where it has been restored from one
        self._end: _Place | None = None  # after the latest write

    def state(self) -> Any:
        return self._end and (tuple(self._end), self._stream.state())

    def restore(self, state: Any) -> None:
        self._stream.restore(state and state[1])
        self._start = self._end = _Place(*state[0])
        self._read_back = -1

    def advance(self, *, final: bool) -> None:
        if not self.pending:
            return
        deadline = time.monotonic() + _SLICE_SECONDS
        with self._files.open(self._path) as file:
            if self._read_back != self.trace.read_back:  # another run may have written those events
                self._look_in_file(file)
                self._read_back = self.trace.read_back
            while self.pending:
                if self._rendered == self.delivered:
                    self._unwritten = self._render_more()
                _append(file, self._unwritten)
                self.delivered, self._unwritten = self._rendered, b""
                if not final and time.monotonic() > deadline:
                    break
            self._end = _place_in(file, file.seek(0, os.SEEK_END))
        self._files.note_output(self._path)

    def _look_in_file(self, file: BinaryIO) -> None:
        if self._start and self._start != _place_in(file, self._start.offset):
            raise ForgottenError(f"what {self._path} has lost")
        with self._path.open("rb") as lines:
            lines.seek(self._start.offset if self._start else 0)
            self._present = {_identity(parse_object(line) or {}) for line in lines}
        # The file may have been cut short or removed since the cursor was saved.
        covered = enumerate(self.trace.events[: self._cursor], 1)
        self._in_file = max((number for number, event in covered if self._holds(event)), default=0)

    def _holds(self, event: Event) -> bool:
        return (event.span.id, "end" if event.is_end else "start") in self._present

    def _render_more(self) -> bytes:
        lines = []
        for event in self.trace.events[self._rendered : self._rendered + _EVENTS_A_WRITE]:
            rendered = self._stream.render(event)
            self._rendered += 1
            if self._rendered > self._in_file:
                lines += [line for line in rendered if _identity(line) not in self._present]
        return b"".join(dumps(line) + b"\n" for line in lines)


def _append(file: BinaryIO, data: bytes) -> None:
    size, rest = file.seek(0, os.SEEK_END), memoryview(data)
    try:
        while rest:
            rest = rest[file.write(rest) :]
    except OSError:
        file.truncate(size)
        raise


class AtofEndpoint(Remote[bytes]):
    """Makes one POST for each event, as NeMo Relay's `http_post` transport does."""

    batch_bytes = 0
    takes_pruned_traces = True

    def feed_for(self, trace: Trace, delivered: int) -> RemoteFeed[bytes]:
        return _Posts(self, trace, delivered)

    def size(self, item: bytes) -> int:
        return len(item)

    def send(self, items: Sequence[bytes]) -> None:
        try:
            for item in items:
                self.poster.post(item, {"Content-Type": "application/x-ndjson"})
        except BrokenError as error:  # OTLP's ban on retrying it does not bind ATOF, whose readers need the order
            raise BusyError(str(error)) from None


class _Posts(RemoteFeed[bytes]):
    def __init__(self, endpoint: AtofEndpoint, trace: Trace, delivered: int) -> None:
        self._stream = Stream(trace, endpoint.destination.options)
        super().__init__(endpoint, trace, delivered, self._stream.encode)
        self._rendered = 0  # the stream must also see the events that an earlier run sent

    def state(self) -> Any:
        return self._stream.state() if self._rendered == len(self.trace.events) else None

    def restore(self, state: Any) -> None:
        self._stream.restore(state)


def exporter_for(destination: Destination, health: Health) -> Exporter:
    return AtofFiles(destination, health) if destination.kind == "atof" else AtofEndpoint(destination, health)


def render(export: Export) -> Iterator[bytes]:
    stream = Stream(export.trace, export.options)
    return (line for event in export.trace.events for line in stream.encode(event))


def send(trace: Trace, destination: Destination) -> str:
    return AtofEndpoint(destination, Health()).send_whole(trace)
