"""A trace as an ATIF v1.7 trajectory."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace

from relay.exporters.shared import chat_message, token_details
from relay.model.messages import Media, Message, ToolSchema, merged
from relay.model.spans import (
    AgentTotal,
    Compaction,
    DecisionMark,
    Mark,
    ModelCall,
    SideTask,
    Span,
    Subagent,
    Task,
    ToolCall,
)
from relay.model.times import timestamp
from relay.model.trace import Totals, Trace
from relay.util.jsonio import Json, as_text, dumps, present
from relay.util.text import inflected

_IMAGE_SUFFIXES = {"image/jpeg": "jpg", "image/png": "png", "image/gif": "gif", "image/webp": "webp"}
_HAVE_OWN_FIELDS = ("prompt_tokens", "completion_tokens", "cached_tokens", "cost_usd")
_NOTES = "final_metrics counts subagents, side calls and failed attempts; extra.own counts this trajectory's steps."


class Document:
    """`images` holds the files that the trajectory refers to, by their path relative to it."""

    def __init__(self, trace: Trace, options: Json) -> None:
        self.trace, self.options = trace, options
        self.images: dict[str, str] = {}
        root = _Trajectory(self, trace.id, options.get("agent_name") or trace.agent)
        for segment in trace.segments:
            root.add_children(segment)
        extra = present(
            {
                "started_at": timestamp(trace.segments[0].started),
                "project": trace.project,
                "metadata": trace.metadata,
                "lost_captures": trace.lost_captures or None,
                "masked_values": trace.masked_values or None,
            }
        ) | options.get("extra", {})
        self.trajectory = root.finish(trace.segments[0].started, extra)
        agent = self.trajectory["agent"]
        agent |= present({"model_name": agent.get("model_name") or trace.model or options.get("model_name")})
        agent |= present({"tool_definitions": options.get("tool_definitions")})

    def chunks(self) -> Iterator[bytes]:
        """Yield the JSON a step at a time, so that a long session never holds the interpreter for long."""
        lists = {key: self.trajectory[key] for key in ("steps", "subagent_trajectories") if key in self.trajectory}
        yield dumps({key: value for key, value in self.trajectory.items() if key not in lists}, indent=True)[:-2]
        for key, items in lists.items():
            yield b',\n  "%s": [' % key.encode()
            for index, item in enumerate(items):
                opening = b",\n" if index else b"\n"
                yield (opening + dumps(item, indent=True)).replace(b"\n", b"\n    ")
            yield b"\n  ]"
        yield b"\n}\n"

    def image_files(self) -> Iterator[tuple[str, bytes]]:
        for path, data in self.images.items():
            try:
                yield path, base64.b64decode(data + "==")
            except ValueError:
                yield path, data.encode(errors="replace")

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
            "extra": {key: value for key, value in _figures(totals).items() if key not in _HAVE_OWN_FIELDS}
            | {"own": _figures(own)},
        }
        return present(
            {
                "schema_version": "ATIF-v1.7",
                "session_id": trace.id,
                "trajectory_id": self._id,
                "agent": present(agent),
                "notes": _NOTES,
                "final_metrics": present(final_metrics),
                "extra": extra,
                "steps": self._steps,
                "subagent_trajectories": [
                    child.finish(task.started, _task_extra(task)) for child, task in self._children.values()
                ],
            }
        )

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
            elif isinstance(child, Compaction):
                extra_fields = {"context_management": {"type": "compaction", "boundary": "replace"}}
                summary = {"results": [{"content": child.summary}]}
                self._step(
                    "system", child.started, "The context was compacted.", observation=summary, extra=extra_fields
                )
            elif isinstance(child, DecisionMark):
                self._step("system", child.started, f"{child.name}: {child.reason}", extra={"decision": child.data})
            elif isinstance(child, Mark):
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
        metrics = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "cached_tokens": usage.cache_read,
            "cost_usd": call.cost and call.cost.total,
            "extra": token_details(usage),
        }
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
    return present(asdict(totals) | {"cost_is_floor": totals.cost_is_floor or None})
