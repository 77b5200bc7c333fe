"""Makes a trace into an ATIF v1.7 trajectory, and keeps each session's file up to date."""

import base64
import hashlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from relay.exporters.shared import chat_message, token_counts, token_details
from relay.model import spans
from relay.model.destination import Destination
from relay.model.messages import Media, Message, ToolSchema, merged
from relay.model.spans import AgentTotal, ModelCall, SideTask, Span, Subagent, Task, ToolCall
from relay.model.trace import Totals, Trace
from relay.spec.exporter import Exporter, Feed
from relay.spec.output import Export
from relay.util.clock import timestamp
from relay.util.files import keep_aside, make_folder, safe_name, write_atomically
from relay.util.jsonio import Json, as_text, dumps, obj, objects, parse_object, present, without
from relay.util.structs import replace, to_json
from relay.util.text import inflected

_IMAGE_SUFFIXES = {"image/jpeg": "jpg", "image/png": "png", "image/gif": "gif", "image/webp": "webp"}
_HAVE_OWN_FIELDS = ("prompt_tokens", "completion_tokens", "cached_tokens", "cost_usd")
_COMPACTED = {"context_management": {"type": "compaction", "boundary": "replace"}}
_NOTES = "final_metrics counts subagents, side calls and failed attempts; extra.own counts this trajectory's steps."
DEFAULT_TEMPLATE = "nemo-relay-atif-{session_id}.json"
_FREE_SECONDS = 0.002  # a rewrite this quick needs no rest after it
_SHORTEST_REST_SECONDS = 3
_REST_FACTOR = 30  # rewriting a long session takes at most a thirtieth of the time


class Document:
    """A session's trajectory. `images` holds the files that it refers to, by their path relative to it."""

    def __init__(self, trace: Trace, options: Json) -> None:
        self.trace, self.options = trace, options
        self.images: dict[str, str] = {}
        root = _Trajectory(self, trace.id, options.get("agent_name") or trace.agent)
        for segment in trace.segments:
            root.add_children(segment)
        extra = {
            "started_at": timestamp(trace.segments[0].started),
            "project": trace.project,
            "metadata": trace.metadata,
            "lost_captures": trace.lost_captures or None,
            "masked_values": trace.masked_values or None,
        }
        self.trajectory = root.finish(trace.segments[0].started, present(extra) | options.get("extra", {}))
        agent = self.trajectory["agent"]
        agent |= present({"model_name": agent.get("model_name") or trace.model or options.get("model_name")})
        agent |= present({"tool_definitions": options.get("tool_definitions")})

    def chunks(self) -> Iterator[bytes]:
        """Yield the JSON a step at a time, so that a long session never holds the interpreter for long."""
        lists = {key: self.trajectory[key] for key in ("steps", "subagent_trajectories") if key in self.trajectory}
        yield dumps(without(self.trajectory, *lists), indent=True)[:-2]
        for key, items in lists.items():
            yield b',\n  "%s": [' % key.encode()
            for index, item in enumerate(items):
                opening = b",\n" if index else b"\n"
                yield (opening + dumps(item, indent=True)).replace(b"\n", b"\n    ")
            yield b"\n  ]"
        yield b"\n}\n"

    def write_images(self, folder: Path) -> None:
        for name, data in self.images.items():
            if (path := folder / name).exists():
                continue
            try:
                image = base64.b64decode(data + "==")
            except ValueError:
                image = data.encode(errors="replace")
            make_folder(path.parent)
            write_atomically(path, [image])

    def content(self, message: Message) -> str | list[Json]:
        parts = [self._part(item) for item in message.media]
        if not any(part["type"] == "image" for part in parts):
            return message.captioned
        return [{"type": "text", "text": message.text}, *parts] if message.text else parts

    def _part(self, media: Media) -> Json:
        media_type, path = media.media_type, media.url
        if path.startswith(("http://", "https://")):
            suffix = path.partition("?")[0].rpartition(".")[2].lower().replace("jpeg", "jpg")
            media_type = next((kind for kind, each in _IMAGE_SUFFIXES.items() if each == suffix), media_type)
        elif media.data and media_type in _IMAGE_SUFFIXES:
            name = hashlib.sha256(media.data.encode(errors="replace")).hexdigest()[:24]
            self.images[path := f"images/{name}.{_IMAGE_SUFFIXES[media_type]}"] = media.data
        else:
            media_type = ""
        if media_type not in _IMAGE_SUFFIXES:
            return {"type": "text", "text": media.caption}
        return {"type": "image", "source": {"media_type": media_type, "path": path}}


class _Trajectory:
    """Gathers the steps of one agent: the root, a subagent or a side call."""

    def __init__(self, document: Document, trajectory_id: str, name: str) -> None:
        self._document = document
        self._id, self._name = trajectory_id, name
        self._steps: list[Json] = []
        self._children: dict[str, tuple[_Trajectory, Task]] = {}
        self._tools: dict[str, ToolSchema] = {}
        self._calls: list[ModelCall] = []
        self._agent_totals: list[AgentTotal] = []

    def finish(self, started: int, extra: Json) -> Json:
        if not self._steps:
            self._step("system", started, "Nothing was recorded between the start and the end.")
        options, trace = self._document.options, self._document.trace
        agent = {
            "name": self._name,
            "version": options.get("agent_version") or trace.version or "unknown",
            "model_name": next((call.model for call in self._calls if call.model != "unknown"), None),
            "tool_definitions": [tool.as_function() for tool in self._tools.values()],
        }
        totals, own = _sum(self._all_billed()), _sum(self._calls)
        final_metrics = {
            "total_prompt_tokens": totals.prompt_tokens,
            "total_completion_tokens": totals.completion_tokens,
            "total_cached_tokens": totals.cached_tokens,
            "total_cost_usd": totals.cost_usd,
            "total_steps": len(self._steps),
            "extra": without(_figures(totals), *_HAVE_OWN_FIELDS) | {"own": _figures(own)},
        }
        children = [child.finish(task.started, _task_extra(task)) for child, task in self._children.values()]
        trajectory = {
            "schema_version": "ATIF-v1.7",
            "session_id": trace.id,
            "trajectory_id": self._id,
            "agent": present(agent),
            "notes": _NOTES,
            "final_metrics": present(final_metrics),
            "extra": extra,
            "steps": self._steps,
            "subagent_trajectories": children,
        }
        return present(trajectory)

    def _all_billed(self) -> Iterator[ModelCall | AgentTotal]:
        yield from self._calls
        yield from self._agent_totals
        for child, _ in self._children.values():
            yield from child._all_billed()

    def _step(self, source: str, at: int, message: str | list[Json], **fields: object) -> None:
        head = {"step_id": len(self._steps) + 1, "timestamp": timestamp(at), "source": source, "message": message}
        self._steps.append(head | present(fields))

    def _say(self, message: Message, span: Span) -> None:
        is_typed = message.role == "user" and not message.injected and not span.side
        extra = message.extras.metadata
        if message.role == "user" and not is_typed:
            extra["injected"] = True
        elif message.role == "assistant":
            extra["written_by_client"] = True
        if content := self._document.content(message):
            self._step("user" if is_typed else "system", span.started, content, extra=extra)

    def add_children(self, span: Span, opening: ModelCall | None = None) -> None:
        for child in span.children:
            if isinstance(child, Subagent | SideTask):
                extra = {"side_call": child.name} if isinstance(child, SideTask) else {}
                message = f"Side call: {child.name}" if extra else f"Subagent: {child.name}"
                results = [{"subagent_trajectory_ref": [self._embed(child)]}]
                self._step("system", child.started, message, observation={"results": results}, extra=extra)
            elif isinstance(child, Task):
                self._add_task(child)
            elif isinstance(child, ModelCall):
                if child is not opening:
                    self._add_input(child, None)
                self._add_call(child)
            elif isinstance(child, ToolCall) and not child.asked_by:
                self._step("agent", child.started, "", llm_call_count=0, **self._tool_fields([child]))
            elif isinstance(child, spans.Compaction):
                summary = {"results": [{"content": child.summary}]}
                self._step("system", child.started, "The context was compacted.", observation=summary, extra=_COMPACTED)
            elif isinstance(child, spans.DecisionMark):
                self._step("system", child.started, f"{child.name}: {child.reason}", extra={"decision": child.data})
            elif isinstance(child, spans.Mark):
                self._agent_totals += [child] if isinstance(child, AgentTotal) else []
                self._step("system", child.started, child.error or child.name, extra={"mark": child.data})

    def _embed(self, task: Subagent | SideTask) -> Json:
        key = task.agent_id if isinstance(task, Subagent) else task.id
        if key not in self._children:
            self._children[key] = _Trajectory(self._document, key, task.name), task
        self._children[key][0]._add_task(task)
        return {"trajectory_id": key}

    def _add_task(self, task: Task) -> None:
        calls = [child for child in task.children if isinstance(child, ModelCall)]
        if calls:
            self._add_input(calls[0], task)
        elif task.prompt:
            self._say(task.prompt, task)
        self.add_children(task, calls[0] if calls else None)
        if task.answer and not any(call.reply.message.text for call in calls):
            extra = {"incomplete": "hooks gave this answer without its model call"}
            self._step("agent", task.ended or task.started, task.answer, extra=extra)

    def _add_input(self, call: ModelCall, opens: Task | None) -> None:
        """Add what a call's request added.

        The system prompt goes first, though it is learned after the user's prompt.
        """
        new, prompt = call.input, opens.prompt if opens else None
        messages = [each for each in new.messages if each.role != "tool"]
        self._tools.update((tool.name, tool) for tool in new.tools or ())
        if new.system:
            self._say(merged("system", new.system), opens or call)
        if new.earlier:
            results = [{"content": f"{each.role}: {text}"} for each in new.earlier if (text := _with_tools(each))]
            message = f"{len(new.earlier)} {inflected(len(new.earlier), 'message')} came before the recording began."
            observation = {"results": results} if results else None
            self._step("system", (opens or call).started, message, observation=observation, is_copied_context=True)
        if opens and prompt:
            copies = [each for each in messages if each.role == "user" and not each.injected]
            copies = copies or [each for each in messages if each.text.strip() == prompt.text.strip()]
            messages = [each for each in messages if each not in copies]
            sent = merged("user", copies)
            self._say(replace(prompt, media=prompt.media or sent.media, extras=sent.extras), opens)
        for each in messages:
            self._say(each, call)

    def _add_call(self, call: ModelCall) -> None:
        if call.ended is None:
            return
        self._calls.append(call)
        usage = call.reply.usage
        metrics = token_counts(usage) | {"cost_usd": call.cost and call.cost.total, "extra": token_details(usage)}
        self._step(
            "agent",
            call.ended,
            self._document.content(call.reply.message),
            model_name=call.model,
            reasoning_content=call.reasoning,
            llm_call_count=1,
            **self._tool_fields(call.tools),
            metrics=present(metrics) or (None if call.error else {"extra": {"usage": "not reported"}}),
            extra=call.metadata | {"duration_ms": _milliseconds(call)} | self._full_request(call),
        )

    def _full_request(self, call: ModelCall) -> Json:
        if not self._document.options.get("full_payloads"):
            return {}
        messages = [chat_message(each, each.role) for each in (*call.request.system, *call.request.history)]
        return {"request": {"messages": messages, "tools": [tool.as_function() for tool in call.request.tools]}}

    def _tool_fields(self, tools: list[ToolCall]) -> Json:
        results = [result for tool in tools if len(result := self._result(tool)) > 1]
        return {"tool_calls": [_tool_call(tool) for tool in tools], "observation": present({"results": results})}

    def _result(self, tool: ToolCall) -> Json:
        result: Json = {"source_call_id": tool.request.id}
        if tool.result:
            result["content"] = self._document.content(tool.result)
        references = {each["trajectory_id"]: each for each in map(self._embed, _spawned_by(tool))}
        return result | present({"subagent_trajectory_ref": list(references.values())})


def _with_tools(message: Message) -> str:
    asked = (f"{tool.name}({as_text(tool.arguments)})" for tool in message.tool_requests)
    return "\n".join(filter(None, [message.extras.compaction, message.captioned, *asked]))


def _spawned_by(tool: Span) -> Iterator[Subagent]:
    for child in tool.children:
        yield from [child] if isinstance(child, Subagent) else _spawned_by(child)


def _tool_call(tool: ToolCall) -> Json:
    inner = [
        _tool_call(child) | present({"result": child.result and child.result.captioned})
        for child in tool.children
        if isinstance(child, ToolCall)
    ]
    extra = tool.metadata | present({"duration_ms": _milliseconds(tool), "inner_calls": inner})
    call = {"tool_call_id": tool.request.id, "function_name": tool.name, "arguments": tool.request.arguments}
    return call | present({"extra": extra})


def _task_extra(task: Task) -> Json:
    spawned = task.found_by if isinstance(task, Subagent) else None
    return present({"side_call": task.side, "outcome": task.error, "spawner_found_by": spawned})


def _milliseconds(span: Span) -> float | None:
    return None if span.ended is None else round((span.ended - span.started) / 1000, 1)


def _sum(billed: Iterable[ModelCall | AgentTotal]) -> Totals:
    totals = Totals()
    for each in billed:
        if isinstance(each, AgentTotal):
            totals.add_total(each)
        else:
            totals.add(each)
    return totals


def _figures(totals: Totals) -> Json:
    return present(to_json(totals) | {"cost_is_floor": totals.cost_is_floor or None})


def holds_all_of(new: Json, old_file: bytes) -> bool:
    """Tell whether a trajectory holds every step of an old file.

    Times and ids are compared, since wording may change.
    """
    old = parse_object(old_file)
    return old is not None and set(_facts(old)) <= set(_facts(new))


def _facts(trajectory: Json) -> Iterator[str]:
    yield f"started {obj(trajectory.get('extra')).get('started_at')}"
    for step in objects(trajectory.get("steps")):
        if step.get("source") == "user" or step.get("llm_call_count"):
            yield f"{step.get('source')} {step.get('timestamp')}"
        for result in objects(obj(step.get("observation")).get("results")):
            if "source_call_id" in result:
                yield f"result {result['source_call_id']}"
    for child in objects(trajectory.get("subagent_trajectories")):
        yield from _facts(child)


class AtifFiles(Exporter):
    def feed_for(self, trace: Trace, delivered: int) -> Feed:
        return _Snapshots(self, trace, delivered)


class _Snapshots(Feed):
    """Rewrites a session's file when some work has ended, and rests between rewrites that are slow."""

    def __init__(self, files: AtifFiles, trace: Trace, delivered: int) -> None:
        super().__init__(trace, delivered)
        self._files = files
        self._looked_at = self.delivered
        self._is_due = self._is_urgent = self._has_written = False
        self._rest_until = 0.0

    @property
    def wants_more_time(self) -> bool:
        return self._is_due

    def advance(self, *, final: bool) -> None:
        events = self.trace.events
        ended = [event.span for event in events[self._looked_at :] if event.is_end]
        self._looked_at = len(events)
        if final or any(isinstance(span, spans.Segment) for span in ended):
            self._is_urgent = True
        has_ended_work = self.trace.events_at_turn_end > self.delivered or any(map(_ends_some_work, ended))
        is_worth_writing = self._is_due or self._is_urgent or has_ended_work
        self._is_due = self.pending > 0 and is_worth_writing
        if self._is_due and (self._is_urgent or time.monotonic() >= self._rest_until):
            self._write()
            self.delivered = len(events)
            self._is_due = self._is_urgent = False

    def _write(self) -> None:
        began, files = time.thread_time(), self._files
        options, folder = files.destination.options, Path(files.destination.where)
        template = options.get("filename_template", DEFAULT_TEMPLATE)
        path = folder / template.replace("{session_id}", safe_name(self.trace.id))
        make_folder(folder, ignored_by_git=True)
        make_folder(path.parent, ignored_by_git=True)
        document = Document(self.trace, options)
        if not self._has_written and path.exists() and not holds_all_of(document.trajectory, path.read_bytes()):
            cause = f"{keep_aside(path)} holds steps that the store lacks, so it was not written over"
            files.health.count("exports kept", cause)
        document.write_images(path.parent)
        write_atomically(path, document.chunks())
        files.note_output(path)
        self._has_written = True
        if (cost := time.thread_time() - began) > _FREE_SECONDS:
            self._rest_until = time.monotonic() + max(_SHORTEST_REST_SECONDS, _REST_FACTOR * cost)


def _ends_some_work(span: Span) -> bool:
    has_outlived_its_parent = span.parent is not None and span.parent.ended is not None
    return isinstance(span, Task) or has_outlived_its_parent


def render(export: Export) -> Iterator[bytes]:
    document = Document(export.trace, export.options)
    if export.path:
        document.write_images(export.path.parent)
    elif document.images:
        export.warn("this session has images, which only --output writes.")
    return document.chunks()


def send(trace: Trace, destination: Destination) -> str:
    from relay.exporters.transport.http import Poster  # a run that only writes files never needs it

    body = b"".join(Document(trace, destination.options).chunks())
    Poster(destination).post(body, {"Content-Type": "application/json"})
    return "the trajectory"
