"""Opens and closes the span of a model call, whichever source tells of it, and applies the call to its conversation.

A request may bring a new turn, a side task, a compaction or tools' results. A reply may bring tool calls, or an answer.
"""

from relay.model.captures import LogCapture
from relay.model.messages import Message, Reply, Request, after_last_reply, merged
from relay.model.observations import COMPACTION, CallAnnounced, CallLogged, Decoded
from relay.model.spans import NO_INPUT, Compaction, Input, ModelCall, SideTask, Span, Task, ToolCall, Turn
from relay.tracker.history import as_injected, by_author
from relay.tracker.spans import Conversation, Prunable, SpanKey, Spans
from relay.tracker.tools import Tools
from relay.tracker.totals import AgentTotals
from relay.util.structs import Struct, replace


class Chains:
    """Owns the replies that a later request may continue, each with the whole request that it answered."""

    def __init__(self) -> None:
        self._links: Prunable[tuple[Request, Message]] = Prunable()

    def prune(self, latest: list[Reply]) -> None:
        """Forget all replies but these."""
        self._links.keep_only(lambda link: any(link[1] is reply.message for reply in latest))

    def note(self, request: Request, reply: Reply) -> bool:
        """Keep a reply if it can be continued, and tell whether it can."""
        if can_be_continued := bool(reply.id) and (reply.can_be_continued or request.is_threaded):
            self._links[reply.id] = request, reply.message
        return can_be_continued

    def whole(self, request: Request) -> Request:
        """Return the request as the model saw it. It stays partial if the start of its chain was not seen."""
        if request.previous_response not in self._links:
            return request
        earlier, said = self._links[request.previous_response]
        system, opening = _split_system(request)
        earlier_system, earlier_opening = _split_system(earlier)
        if request.is_threaded:  # the thread also holds what the request leaves out of these
            system += earlier_system[len(system) :]
            request = replace(
                request,
                system=(*system, *opening),
                system_blocks=len(system),
                tools=request.tools or earlier.tools,
                cache_seconds=request.cache_seconds or earlier.cache_seconds,
            )
        if earlier.is_partial or earlier.incomplete:
            return request
        return replace(
            request,
            system=(*system, *earlier_opening),
            history=(*earlier.history, said, *opening, *request.history),
            previous_response="",
        )


def _split_system(request: Request) -> tuple[tuple[Message, ...], tuple[Message, ...]]:
    """Return the system prompt proper, and the system messages that open the history."""
    return request.system[: request.system_blocks], request.system[request.system_blocks :]


class PendingCall(Struct, eq=False):
    """A call that has begun."""

    conversation: Conversation
    call: ModelCall
    reported: Reply | None = None  # by a hook that came before the wire's end


class Conversations:
    """Begins and ends calls. It holds no open call: its caller keeps each `PendingCall` until the end."""

    def __init__(self, spans: Spans, tools: Tools, totals: AgentTotals) -> None:
        self._spans = spans
        self._tools = tools
        self._totals = totals
        self.chains = Chains()

    def begin(
        self,
        decoded: Decoded,
        conversation: Conversation,
        request: Request,
        seen_by: tuple[str, ...],
        described: CallAnnounced | CallLogged | None,
    ) -> PendingCall:
        request = self.whole(request)
        if label := self._side_label(decoded, conversation, request):
            beside, conversation = conversation, self.open_side_conversation(conversation, decoded.at, label)
            conversation.beside = beside
        parent, new = self._take_request(decoded, conversation, request)
        call = ModelCall(
            name=request.model or "model call",
            started=decoded.at,
            parent=parent,
            number=self._spans.trace.call_count + 1,
            request=request,
            input=new,
            opening=(request, new),
            found_by=decoded.attribution.found_by,
            seen_by=seen_by,
            run=decoded.run.run or ("" if decoded.is_log else self._spans.trace.run),
            identifiers=decoded.origin.identifiers,
            request_capture=decoded.position,
        )
        if described:
            call.provider, call.upstream, call.vendor = described.provider, described.upstream, described.vendor
            call.unseen = described.unseen
        conversation.last_call = call
        self._spans.trace.calls.append(self._spans.start(call, SpanKey("model call", call.started)))
        conversation.calls.append(call)
        return PendingCall(conversation, call)

    def complete(self, decoded: Decoded, earlier: PendingCall) -> PendingCall:
        """Begin again a background call that an earlier run left. Its prompt has been exported already."""
        call = replace(earlier.call, ended=None, opening=(earlier.call.request, NO_INPUT), children=[], tools=[])
        self._spans.supersede(earlier.call, call, SpanKey("model call", decoded.at))
        earlier.conversation.calls.append(call)
        return PendingCall(earlier.conversation, call)

    def whole(self, request: Request) -> Request:
        """Return the request with the history that its provider holds. It shares its parts with earlier calls."""
        request, intern = self.chains.whole(request), self._spans.intern
        last = next((call.request for call in self._spans.trace.calls[-1:]), request)
        system, history = intern(request.system, ()), intern(request.history, () if last is request else last.history)
        tools = last.tools if last.tools == request.tools else request.tools
        return replace(request, system=system, history=history, tools=tools)

    def prefer(self, decoded: Decoded, pending: PendingCall, request: Request, source: str) -> None:
        """Replace the request of a call that has begun with a better source's copy."""
        call, request = pending.call, self.whole(request)
        new, tail = pending.conversation.history.advance(request)
        messages = call.input.messages if call.request.history else (*new.messages, *tail)
        call.input = Input(new.system or call.input.system, new.tools or call.input.tools, call.input.earlier, messages)
        call.request, call.seen_by, call.request_capture = request, (*call.seen_by, source), decoded.position

    def end(self, decoded: Decoded, pending: PendingCall, reply: Reply) -> None:
        call, trace = pending.call, self._spans.trace
        call.reply, call.reply_capture = reply, decoded.position
        if not decoded.is_log:  # a log's requests name no reply, and an import must be free to drop them
            self.chains.note(call.request, reply)
        call.pricing = self._spans.price(call)
        self._spans.end(call, decoded.at, reply.error)
        self._spans.weight += reply.message.size
        trace.totals.add(call)
        if not call.speaker and call.model != "unknown":
            trace.model = call.model
        if not call.speaker and reply.own_usage.prompt is not None:
            trace.context_tokens = reply.own_usage.prompt + (reply.own_usage.completion or 0)
        pending.conversation.calls.remove(call)
        self._totals.note_call(pending.conversation, call)
        self._take_reply(decoded, pending.conversation, call)

    def open_side_conversation(
        self, conversation: Conversation, at: int, label: str, prompt: Message | None = None
    ) -> Conversation:
        task = SideTask(name=label, started=at, parent=self._spans.place_in(conversation, at), prompt=prompt)
        self._spans.start(task, SpanKey("side task", at, label))
        return Conversation(conversation.agent_id, task, conversation.history.branch(), unsent_prompt="")

    def _take_request(self, decoded: Decoded, conversation: Conversation, request: Request) -> tuple[Span, Input]:
        """Return the span to put a call in, and what its request adds to the conversation."""
        length_before = conversation.history.length
        new, tail = conversation.history.advance(request)
        unclaimed = self._tools.take_results(decoded, conversation, request, (*new.messages, *tail))
        self._tools.abandon(conversation, decoded.at, self._passed_over(decoded, conversation, request))
        has_shrunk = len(request.history) <= length_before
        self._note_compaction(decoded, conversation, (*new.messages, *tail), has_shrunk=has_shrunk)
        head = map(as_injected, new.messages)
        if late_turn := self._turn_that_it_trails(decoded, conversation):
            typed = late_turn.prompt.text.strip() if late_turn.prompt and not late_turn.prompt.injected else ""
            return late_turn, replace(new, messages=(*head, *by_author(tail, typed, ())))
        is_hooked_turn = conversation.open_task and conversation.hooked
        prompt = conversation.unsent_prompt if is_hooked_turn or not isinstance(conversation.task, Turn) else None
        adapter = self._spans.adapter_of(decoded)
        tail = by_author(tail, prompt, adapter.injected_prefixes + adapter.compaction_prefixes)
        if conversation.unsent_prompt and request.history:
            conversation.unsent_prompt = ""
        if not (conversation.agent_id or is_hooked_turn or isinstance(conversation.task, SideTask)):
            self._turn_from_traffic(decoded, conversation, tail)
        task = self._spans.task_of(conversation, decoded.at)
        if not (decoded.is_hook or isinstance(task, SideTask)):
            self._tools.keep_unclaimed(decoded, conversation, request, unclaimed)
        return task, replace(new, messages=(*head, *tail))

    def withheld(self, decoded: Decoded, conversation: Conversation, request: Request) -> None:
        """Take the last tools' results, or a new prompt, from a request that was never sent."""
        tail = list(request.history[after_last_reply(request.history) :])
        self._tools.take_results(decoded, conversation, request, tail)
        if not (conversation.agent_id or conversation.open_task or conversation.hooked):
            prefixes = self._spans.adapter_of(decoded).injected_prefixes
            self._turn_from_traffic(decoded, conversation, by_author(tail, None, prefixes))

    def _turn_that_it_trails(self, decoded: Decoded, conversation: Conversation) -> Turn | None:
        """Return the turn of a logged call, if hooks had ended that turn before the log was read."""
        has_log = decoded.is_log or decoded.is_beside_log
        if not (has_log and conversation.hooked and isinstance(conversation.task, Turn)):
            return None
        ended = decoded.capture.entry.at if isinstance(decoded.capture, LogCapture) else decoded.at
        turn = self._spans.turn_at(ended) or conversation.task
        return None if turn is conversation.open_task else turn

    def _take_reply(self, decoded: Decoded, conversation: Conversation, call: ModelCall) -> None:
        message = call.reply.message
        conversation.history.note_reply(message, succeeded=not call.error)
        if not call.error:
            self._tools.asked(decoded, conversation, call)
            if conversation.task is call.parent:
                conversation.note_answer(message.text)
        self._tools.flush_early(conversation)
        self._take_final_answer(decoded, conversation, call)
        beside, conversation.beside = conversation.beside, None
        if beside:
            self.end_task(conversation, decoded.at, call.error)
        compacted, summary = beside or conversation, message.extras.compaction
        if summary is not None and not (call.error or compacted.compacting):  # else a hook is about to report it
            self.compacted(compacted, decoded.at, summary, kind="provider's compaction")
        if beside and call.side == COMPACTION:
            is_told_apart = decoded.is_log and not beside.compacting  # by an entry, or a hook that has come
            if not (call.error or is_told_apart) and summary is None:
                beside.summary, beside.compacting = message.text, False
            elif call.reply.status in range(400, 429):  # no retry will follow
                beside.compacting = False
        elif not (beside or call.error or conversation.hooked or conversation.calls or call.reply.is_paused):
            awaits_tools = any(tool.nearest(Task) is conversation.task for tool in conversation.waiting)
            if conversation.task and not awaits_tools:
                self._spans.end(conversation.task, decoded.at)

    def _take_final_answer(self, decoded: Decoded, conversation: Conversation, call: ModelCall) -> None:
        for tool in call.tools if conversation.agent_id else ():
            answer = self._spans.adapter_of(decoded).final_answer(tool.request)
            if answer is not None and conversation.open_task:
                conversation.note_answer(answer)
                self.end_task(conversation, decoded.at)

    def end_task(self, conversation: Conversation, at: int, error: str = "") -> None:
        self._tools.flush_early(conversation, may_wait=False)
        self._tools.abandon(conversation, at)
        conversation.compacting = False
        if conversation.task:
            self._spans.end(conversation.task, at, error)

    def compacted(self, conversation: Conversation, at: int, summary: str, kind: str = "compaction") -> None:
        parent = self._spans.place_in(conversation, at)
        span = Compaction(name=COMPACTION, started=at, parent=parent, summary=summary or conversation.summary or "")
        self._spans.end(self._spans.start(span, SpanKey(kind, at)), at)
        conversation.summary, conversation.compacting = None, False

    def _side_label(self, decoded: Decoded, conversation: Conversation, request: Request) -> str:
        if decoded.origin.in_conversation:
            conversation.compacting = False
        if decoded.attribution.side or conversation.compacting:
            return decoded.attribution.side or COMPACTION
        if decoded.is_hook:
            return decoded.origin.side
        if request.is_standalone and conversation.last_call and not conversation.last_call.request.is_standalone:
            return "completion"
        return decoded.origin.side_unless_first if conversation.history.tools and not request.tools else ""

    def _passed_over(self, decoded: Decoded, conversation: Conversation, request: Request) -> list[ToolCall]:
        """Return the tools that the conversation has moved on from. An unrelated call passes over none."""
        waiting = [tool for tool in reversed(conversation.waiting) if not tool.request.run_by_provider]
        if not waiting or decoded.is_hook or decoded.attribution.joins is not None:
            return waiting
        quoted = {tool.id for message in request.history for tool in message.tool_requests}
        may_be_asked_later = decoded.is_log  # hooks tell of a tool before the log has the reply that asks for it
        return [tool for tool in waiting if tool.request.id in quoted or not (tool.asked_by or may_be_asked_later)]

    def _note_compaction(
        self, decoded: Decoded, conversation: Conversation, new: tuple[Message, ...], *, has_shrunk: bool
    ) -> None:
        prefixes = self._spans.adapter_of(decoded).compaction_prefixes
        marked = next((each for each in new if each.role != "tool" and each.text.startswith(prefixes)), None)
        is_unreported = marked and conversation.last_call and not conversation.hooks_report_compaction
        if is_unreported or (conversation.summary is not None and has_shrunk):
            self.compacted(conversation, decoded.at, conversation.summary or (marked.text if marked else ""))
        conversation.summary = None

    def _turn_from_traffic(self, decoded: Decoded, conversation: Conversation, tail: list[Message]) -> None:
        typed = [each for each in tail if each.role == "user" and not each.injected]
        if task := conversation.open_task:
            if not typed or conversation.calls:
                return
            # Its tools stay open: an unrelated call may have come before their results.
            self._spans.end(task, decoded.at, conversation.error_if_unended())
        elif conversation.hooked and not tail:  # a straggler of the turn that hooks have just ended
            return
        prompt = merged("user", typed) if typed else next((each for each in reversed(tail) if each.injected), None)
        conversation.task = self._spans.start_turn(decoded.at, prompt)
        conversation.hooked, conversation.unsent_prompt = False, None
