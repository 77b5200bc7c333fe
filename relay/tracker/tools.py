"""Tool calls: one span each, whether a reply, a hook or the next request tells of it."""

from collections.abc import Iterable

from relay.model.messages import Message, Reply, Request, ToolRequest, text_message
from relay.model.observations import Decoded, PersonAsked, ToolEnded, ToolStarted
from relay.model.spans import INTERRUPTED, ModelCall, Span, ToolCall
from relay.model.trace import ForgottenError
from relay.tracker.spans import Conversation, Spans
from relay.tracker.subagents import Subagents
from relay.util.structs import replace

_UNSEEN = "tool call that was not seen"


class Tools:
    """Owns each conversation's tool calls, and the results that a better one may yet replace."""

    def __init__(self, spans: Spans, subagents: Subagents) -> None:
        self._spans = spans
        self._subagents = subagents
        self._ids: set[str] = set()  # of all conversations, and also as clients have renamed them
        self._provisional: dict[ToolCall, tuple[int, ToolEnded]] = {}
        self._causes: dict[str, str] = {}  # of failures that are known before the end, by the tool call's id

    def asked(self, decoded: Decoded, conversation: Conversation, call: ModelCall) -> None:
        self._take_late_results(decoded, conversation, call.reply.message)
        for number, request in enumerate(call.reply.message.tool_requests):
            if not request.id or any(request.id == tool.request.id for tool in call.tools):
                request = replace(request, id=f"{request.id or 'call'}_{call.number}_{number}")
            tool = conversation.tools.get(request.id)
            if tool is None and conversation.pruned_tools.get(request.id) is False:
                raise ForgottenError(request.id)
            if tool is None or tool.asked_by:  # some providers use the same ids in every reply
                tool = self._add(decoded, conversation, request, call.parent)
            tool.asked_by = call
            self._spans.revise(tool)
            call.tools.append(tool)
            if request.run_by_provider and not _is_still_running(request, call.reply):
                self._end_with(conversation, tool, decoded.at, request.provider_result)

    def _take_late_results(self, decoded: Decoded, conversation: Conversation, message: Message) -> None:
        """End the provider's tools that the last reply left running. Their results are in this reply or nowhere."""
        results = dict(message.extras.late_results)
        for tool in [each for each in conversation.waiting if each.request.run_by_provider]:
            self._end_with(conversation, tool, decoded.at, results.pop(tool.request.id, None))
        for tool_id, result in results.items():
            request = ToolRequest(tool_id, "", {}, run_by_provider=True, kind=_UNSEEN)
            tool = self._add(decoded, conversation, request, conversation.task)
            self._end_with(conversation, tool, decoded.at, result)

    def _end_with(self, conversation: Conversation, tool: ToolCall, at: int, text: str | None, error: str = "") -> None:
        self._end(conversation, tool, at, None if text is None else text_message("tool", text), error)

    def observe(
        self, decoded: Decoded, conversation: Conversation, seen: ToolStarted | ToolEnded, *, may_wait: bool = True
    ) -> None:
        if not self._spans.adapter_of(decoded).hooks_identify_tools and _has_traffic_in_its_turn(conversation):
            return
        tool = self._find(conversation, seen)
        if may_wait and conversation.calls and (tool is None or tool.ended is not None):
            conversation.early_tools.append((decoded, seen))  # the reply that asks for it is still on its way
            return
        if tool is None and seen.request.id and seen.request.id in conversation.pruned_tools:
            return
        if tool is None:
            tool = self._add_unasked(decoded, conversation, seen.request)
        if tool.ended is not None:
            return
        duration = seen.duration if isinstance(seen, ToolEnded) else 0
        if isinstance(seen, ToolEnded) and tool.person_asked_at is not None:
            _end_the_wait(tool, decoded.at - (duration or 0))
            tool.is_run_untimed = duration is None
        if not tool.id and duration is not None:
            tool.started = max(decoded.at - duration, tool.started if tool.asked_by else 0)
        self._spans.start_tool(tool)
        if isinstance(seen, ToolEnded):
            if seen.child:
                self._subagents.note_tool(decoded, conversation, tool, seen.child)
            if seen.provisional:
                self._provisional[tool] = decoded.at, seen
            else:
                error = seen.error or ("" if tool in self._provisional else seen.error_if_unreported)
                self._answer(decoded, conversation, tool, text_message("tool", seen.result), error)

    def note_question(self, decoded: Decoded, conversation: Conversation, asked: PersonAsked) -> None:
        request = asked.request
        named = [each for each in reversed(conversation.waiting) if each.id and request.name in ("", each.name)]
        alike = [each for each in named if each.request.id == request.id or each.request.arguments == request.arguments]
        if (tool := next(iter(alike or named), None)) and asked.has_answered:
            _end_the_wait(tool, decoded.at)
        elif tool:
            tool.person_asked_at = decoded.at

    def deny(self, decoded: Decoded, conversation: Conversation, request: ToolRequest, cause: str) -> None:
        """Note that a policy denied a tool. The agent may then report what the model was told, or nothing at all."""
        self._causes[request.id] = cause
        self.observe(decoded, conversation, ToolEnded(request, "", cause, provisional=True))

    def flush_early(self, conversation: Conversation, *, may_wait: bool = True) -> None:
        early, conversation.early_tools = conversation.early_tools, []
        for decoded, seen in early:
            self.observe(decoded, conversation, seen, may_wait=may_wait)

    def take_results(
        self, decoded: Decoded, conversation: Conversation, request: Request, new: Iterable[Message]
    ) -> list[Message]:
        """End the tool calls that these messages answer. Return the results that answer none of this session's."""
        unclaimed = []
        for result in new:
            if result.role != "tool":
                continue
            tool = conversation.tools.get(result.tool_id) if result.tool_id else None
            if tool is None and not (result.tool_id and result.tool_id in self._ids):
                tool = _answered_by(result, conversation, request)
                if tool is None and (result.tool_id or not (conversation.tools or conversation.pruned_tools)):
                    unclaimed.append(result)
                self._ids.add(result.tool_id)
            if tool and tool.ended is None:
                self._answer(decoded, conversation, tool, result, "")
        return unclaimed

    def keep_unclaimed(
        self, decoded: Decoded, conversation: Conversation, request: Request, results: list[Message]
    ) -> None:
        """Record results whose calls came before the recording began, or were written by the client itself."""
        for number, result in enumerate(results):
            asked = _request_of(result, request) or ToolRequest("", result.tool_name, {})
            asked = replace(asked, id=result.tool_id or f"earlier_{decoded.position}_{number}", kind=_UNSEEN)
            tool = self._new(decoded, conversation, asked, conversation.task)
            self._answer(decoded, conversation, tool, result, "")

    def abandon(self, conversation: Conversation, at: int, tools: Iterable[ToolCall] | None = None) -> None:
        """End the tools that will get no better result."""
        for tool in list(reversed(conversation.waiting) if tools is None else tools):
            if held := self._provisional.pop(tool, None):
                self._end_with(conversation, tool, held[0], held[1].result, held[1].error)
            elif tool.ended is None:
                self._end(conversation, tool, at if tool.id else tool.started, None, INTERRUPTED if tool.id else "")

    def _find(self, conversation: Conversation, seen: ToolStarted | ToolEnded) -> ToolCall | None:
        request = seen.request
        if request.id:
            return conversation.tools.get(request.id)
        named = [each for each in conversation.waiting if each.name == request.name]
        named = [each for each in named if isinstance(seen, ToolEnded) or not each.id]
        same = [each for each in named if each.request.arguments == request.arguments]
        return next(iter(same or named), None)

    def _new(self, decoded: Decoded, conversation: Conversation, request: ToolRequest, parent: Span | None) -> ToolCall:
        at = decoded.at
        tool = ToolCall(name=request.name or "unnamed", started=at, first_seen=at, parent=parent, request=request)
        tool.subject = self._spans.adapter_of(decoded).subject(request)
        conversation.tools[request.id] = tool
        conversation.waiting.append(tool)
        return tool

    def _add(self, decoded: Decoded, conversation: Conversation, request: ToolRequest, parent: Span | None) -> ToolCall:
        """Add a tool call of this recording, whose edits count, and which may start a subagent."""
        tool = self._new(decoded, conversation, request, parent)
        tool.edits = self._spans.adapter_of(decoded).edits(request)
        self._ids.add(request.id)
        self._subagents.note_tool(decoded, conversation, tool, "")
        return tool

    def _add_unasked(self, decoded: Decoded, conversation: Conversation, request: ToolRequest) -> ToolCall:
        request = replace(request, id=request.id or f"hook_{decoded.position}")
        outer = [
            each for each in conversation.waiting if self._spans.adapter_of(decoded).runs_other_tools(each.request)
        ]
        parent = self._spans.start_tool(outer[0]) if outer else self._spans.task_of(conversation, decoded.at)
        return self._add(decoded, conversation, request, parent)

    def _answer(
        self, decoded: Decoded, conversation: Conversation, tool: ToolCall, result: Message, error: str
    ) -> None:
        adapter = self._spans.adapter_of(decoded)
        inner_failures = adapter.inner_failures(result) if tool.children else {}
        for inner in tool.children:
            if isinstance(inner, ToolCall) and (held := self._provisional.pop(inner, None)):
                at, report = held
                self._end_with(conversation, inner, at, report.result, inner_failures.get(report.result, report.error))
        at, first_report = self._provisional.pop(tool, (decoded.at, None))
        error = error or (first_report.error if first_report else "") or adapter.failure(tool.request, result)
        for inner in tool.children if error else ():
            if isinstance(inner, ToolCall) and inner.ended is None:  # no hook will tell of its end
                self._causes.setdefault(inner.request.id, error)
        self._end(conversation, tool, at, result, error)

    def _end(self, conversation: Conversation, tool: ToolCall, at: int, result: Message | None, error: str) -> None:
        if tool.ended is None:
            self._spans.start_tool(tool).result = result
            self._spans.weight += result.size if result else 0
            tool.is_run_untimed |= tool.person_asked_at is not None
            _end_the_wait(tool, at)
            if not error and tool.request.id in self._spans.attribution.failed_tools:
                error = "the tool failed"
            failures_before = _failures_around(tool)
            self._spans.end(tool, at, self._causes.pop(tool.request.id, error))
            self._spans.trace.failed_tool_calls += _failures_around(tool) - failures_before
            conversation.waiting.remove(tool)


def _has_traffic_in_its_turn(conversation: Conversation) -> bool:
    last = conversation.last_call
    return bool(conversation.calls) or (last is not None and last.parent is conversation.task)


def _failures_around(tool: ToolCall) -> int:
    return tool.has_failed + (isinstance(tool.parent, ToolCall) and tool.parent.has_failed)


def _end_the_wait(tool: ToolCall, at: int) -> None:
    if tool.person_asked_at is not None:
        tool.waited += max(0, at - tool.person_asked_at)
        tool.person_asked_at = None


def _is_still_running(request: ToolRequest, reply: Reply) -> bool:
    will_go_on = reply.is_paused or not all(tool.run_by_provider for tool in reply.message.tool_requests)
    return request.provider_result is None and will_go_on and not reply.is_final


def _request_of(result: Message, request: Request) -> ToolRequest | None:
    """Return the call that a result answers, as the history quotes it."""
    quoted = (tool for message in reversed(request.history) for tool in message.tool_requests)
    return next((tool for tool in quoted if tool.id == result.tool_id and result.tool_name in ("", tool.name)), None)


def _answered_by(result: Message, conversation: Conversation, request: Request) -> ToolCall | None:
    """Find the call for a result whose id is missing or made up. Such results come in the order of their calls."""
    own = (tool for tool in conversation.waiting if not tool.request.run_by_provider)
    waiting = [tool for tool in own if result.tool_name in ("", tool.name)]
    if result.tool_id and waiting:
        quoted = _request_of(result, request)
        waiting = [tool for tool in waiting if quoted and tool.request.signature == quoted.signature]
    return waiting[0] if waiting else None
