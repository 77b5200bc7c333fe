"""What a model call means for its conversation: a new turn, a side task, a compaction, tool results, an answer."""

from dataclasses import replace

from relay.model.captures import LogCapture
from relay.model.messages import Message, Request, after_last_reply, merged
from relay.model.observations import COMPACTION, Decoded
from relay.model.spans import Compaction, Input, ModelCall, SideTask, Span, Task, ToolCall, Turn
from relay.tracker.history import as_injected, by_author
from relay.tracker.spans import AdapterOf, Conversation, SpanKey, Spans
from relay.tracker.tools import Tools


class Conversations:
    """Owns each conversation's history, and the conversations of lone side calls."""

    def __init__(self, spans: Spans, tools: Tools, adapter_of: AdapterOf) -> None:
        self._adapter_of = adapter_of
        self._spans = spans
        self._tools = tools
        self._asides: dict[
            Conversation, Conversation
        ] = {}  # the conversation of a lone side call, and the conversation that it is beside

    def open_side_conversation(
        self, conversation: Conversation, at: int, label: str, prompt: Message | None = None
    ) -> Conversation:
        task = SideTask(name=label, started=at, parent=self._spans.place_in(conversation, at), prompt=prompt)
        self._spans.start(task, SpanKey("side task", at, label))
        return Conversation(conversation.agent_id, task, conversation.history.branch(), unsent_prompt="")

    def enter(self, decoded: Decoded, conversation: Conversation, request: Request) -> tuple[Conversation, Span, Input]:
        """Return the conversation that a call belongs to, the span to put it in, and what it adds."""
        if label := self._side_label(decoded, conversation, request):
            beside, conversation = conversation, self.open_side_conversation(conversation, decoded.at, label)
            self._asides[conversation] = beside
        length_before = conversation.history.length
        new, tail = conversation.history.advance(request)
        unclaimed = self._tools.take_results(decoded, conversation, request, (*new.messages, *tail))
        self._tools.abandon(conversation, decoded.at, self._passed_over(decoded, conversation, request))
        self._note_compaction(
            decoded, conversation, (*new.messages, *tail), shrank=len(request.history) <= length_before
        )
        is_hooked_turn = conversation.is_open and conversation.hooked
        if late_turn := self._turn_that_it_trails(decoded, conversation):
            typed = late_turn.prompt.text.strip() if late_turn.prompt and not late_turn.prompt.injected else ""
            return (
                conversation,
                late_turn,
                replace(new, messages=(*map(as_injected, new.messages), *by_author(tail, typed, ()))),
            )
        prompt = conversation.unsent_prompt if is_hooked_turn or not isinstance(conversation.task, Turn) else None
        adapter = self._adapter_of(decoded)
        tail = by_author(tail, prompt, adapter.injected_prefixes + adapter.compaction_prefixes)
        if conversation.unsent_prompt and request.history:
            conversation.unsent_prompt = ""
        if not (conversation.agent_id or is_hooked_turn or isinstance(conversation.task, SideTask)):
            self._turn_from_traffic(decoded, conversation, tail)
        task = self._spans.task_of(conversation, decoded.at)
        if not (decoded.is_hook or isinstance(task, SideTask)):
            self._tools.keep_unclaimed(decoded, conversation, request, unclaimed)
        return conversation, task, replace(new, messages=(*map(as_injected, new.messages), *tail))

    def withheld(self, decoded: Decoded, conversation: Conversation, request: Request) -> None:
        """Take the last tools' results, or a new prompt, from a request that was never sent."""
        tail = list(request.history[after_last_reply(request.history) :])
        self._tools.take_results(decoded, conversation, request, tail)
        if not (conversation.agent_id or conversation.is_open or conversation.hooked):
            self._turn_from_traffic(
                decoded, conversation, by_author(tail, None, self._adapter_of(decoded).injected_prefixes)
            )

    def _turn_that_it_trails(self, decoded: Decoded, conversation: Conversation) -> Turn | None:
        """Return the turn of a logged call, if hooks had ended that turn before the log was read."""
        if not (decoded.is_log or decoded.is_beside_log) or not (
            conversation.hooked and isinstance(conversation.task, Turn)
        ):
            return None
        ended = decoded.capture.entry.at if isinstance(decoded.capture, LogCapture) else decoded.at
        turn = self._spans.turn_at(ended) or conversation.task
        return None if turn is conversation.task and conversation.is_open else turn

    def replied(self, decoded: Decoded, conversation: Conversation, call: ModelCall) -> None:
        message = call.reply.message
        conversation.history.note_reply(message, succeeded=not call.error)
        if not call.error:
            self._tools.asked(decoded, conversation, call)
            if conversation.task and conversation.is_open and conversation.task is call.parent:
                conversation.task.answer = message.text or conversation.task.answer
        self._tools.flush_early(conversation)
        self._take_final_answer(decoded, conversation, call)
        beside = self._asides.pop(conversation, None)
        if beside:
            self.end_task(conversation, decoded.at, call.error)
        if message.extras.compaction is not None and not call.error:
            self._compacted_by_provider(beside or conversation, decoded.at, message.extras.compaction)
        if beside:
            is_told_apart = decoded.is_log and not beside.compacting  # by an entry, or a hook that has come
            if call.side == COMPACTION and not (call.error or is_told_apart) and message.extras.compaction is None:
                beside.summary, beside.compacting = message.text, False
            elif call.side == COMPACTION and call.reply.status in range(400, 429):  # no retry will follow
                beside.compacting = False
        elif not (call.error or conversation.hooked or conversation.calls or call.reply.is_paused):
            awaits_tools = any(tool.nearest(Task) is conversation.task for tool in conversation.waiting)
            if conversation.task and not awaits_tools:
                self._spans.end(conversation.task, decoded.at)

    def _take_final_answer(self, decoded: Decoded, conversation: Conversation, call: ModelCall) -> None:
        for tool in call.tools if conversation.agent_id else ():
            answer = self._adapter_of(decoded).final_answer(tool.request)
            if answer is not None and conversation.task and conversation.is_open:
                conversation.task.answer = answer or conversation.task.answer
                self.end_task(conversation, decoded.at)

    def end_task(self, conversation: Conversation, at: int, error: str = "") -> None:
        self._tools.flush_early(conversation, may_wait=False)
        self._tools.abandon(conversation, at)
        conversation.compacting = False
        if conversation.task:
            self._spans.end(conversation.task, at, error)

    def unfinished(self, conversation: Conversation, reason: str) -> str:
        """Return the error for a task that never said it was done."""
        call = conversation.last_call
        if call is None or call.parent is not conversation.task:
            return (
                reason
                if conversation.hooked
                and conversation.task
                and conversation.task.prompt
                and not conversation.task.answer
                else ""
            )
        return call.error or (reason if call.ended is None or (conversation.hooked and call.tools) else "")

    def _compacted_by_provider(self, conversation: Conversation, at: int, summary: str) -> None:
        if not conversation.compacting:  # else a hook is about to report it
            self.compacted(conversation, at, summary, kind="provider's compaction")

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
        self, decoded: Decoded, conversation: Conversation, new: tuple[Message, ...], *, shrank: bool
    ) -> None:
        prefixes = self._adapter_of(decoded).compaction_prefixes
        marked = next((each for each in new if each.role != "tool" and each.text.startswith(prefixes)), None)
        if (marked and conversation.last_call and not conversation.hooks_report_compaction) or (
            conversation.summary is not None and shrank
        ):
            self.compacted(conversation, decoded.at, conversation.summary or (marked.text if marked else ""))
        conversation.summary = None

    def _turn_from_traffic(self, decoded: Decoded, conversation: Conversation, tail: list[Message]) -> None:
        typed = [each for each in tail if each.role == "user" and not each.injected]
        if conversation.is_open and (not typed or conversation.calls):
            return
        if (
            conversation.task and conversation.is_open
        ):  # its tools stay open: an unrelated call may have come before their results
            self._spans.end(conversation.task, decoded.at, self.unfinished(conversation, "interrupted"))
        elif conversation.hooked and not tail:  # a straggler of the turn that hooks have just ended
            return
        prompt = merged("user", typed) if typed else next((each for each in reversed(tail) if each.injected), None)
        conversation.task, conversation.hooked, conversation.unsent_prompt = (
            self._spans.start_turn(decoded.at, prompt),
            False,
            None,
        )
