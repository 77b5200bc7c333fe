"""What a model call means for its conversation: a new turn, a side task, a compaction, tool results, an answer."""

from dataclasses import replace

from relay.model.captures import LogCapture
from relay.model.messages import Message, Request, after_last_reply, merged
from relay.model.observations import COMPACTION, Decoded
from relay.model.spans import Compaction, Input, ModelCall, Scope, SideTask, Task, ToolCall, Turn
from relay.tracker.history import as_injected, by_author
from relay.tracker.ids import ScopeKey
from relay.tracker.spans import AdapterOf, Lane, Scopes
from relay.tracker.tools import Tools


class Conversations:
    """Owns each lane's history, and the lanes of lone side calls."""

    def __init__(self, scopes: Scopes, tools: Tools, adapter_of: AdapterOf) -> None:
        self._adapter_of = adapter_of
        self._scopes = scopes
        self._tools = tools
        self._asides: dict[Lane, Lane] = {}  # the lane of a lone side call, and the lane that it is beside

    def open_side_lane(self, lane: Lane, at: int, label: str, prompt: Message | None = None) -> Lane:
        task = SideTask(name=label, started=at, parent=self._scopes.place_in(lane, at), prompt=prompt)
        self._scopes.start(task, ScopeKey("side task", at, label))
        return Lane(lane.agent_id, task, lane.history.branch(), unsent_prompt="")

    def enter(self, decoded: Decoded, lane: Lane, request: Request) -> tuple[Lane, Scope, Input]:
        """The lane that a call belongs to, the scope to put it in, and what it adds."""
        if label := self._side_label(decoded, lane, request):
            beside, lane = lane, self.open_side_lane(lane, decoded.at, label)
            self._asides[lane] = beside
        length_before = lane.history.length
        new, tail = lane.history.advance(request)
        unclaimed = self._tools.take_results(decoded, lane, request, (*new.messages, *tail))
        self._tools.abandon(lane, decoded.at, self._passed_over(decoded, lane, request))
        self._note_compaction(decoded, lane, (*new.messages, *tail), shrank=len(request.history) <= length_before)
        is_hooked_turn = lane.is_open and lane.hooked
        if late_turn := self._turn_that_it_trails(decoded, lane):
            typed = late_turn.prompt.text.strip() if late_turn.prompt and not late_turn.prompt.injected else ""
            return (
                lane,
                late_turn,
                replace(new, messages=(*map(as_injected, new.messages), *by_author(tail, typed, ()))),
            )
        prompt = lane.unsent_prompt if is_hooked_turn or not isinstance(lane.task, Turn) else None
        adapter = self._adapter_of(decoded)
        tail = by_author(tail, prompt, adapter.injected_prefixes + adapter.compaction_prefixes)
        if lane.unsent_prompt and request.history:
            lane.unsent_prompt = ""
        if not (lane.agent_id or is_hooked_turn or isinstance(lane.task, SideTask)):
            self._turn_from_traffic(decoded, lane, tail)
        task = self._scopes.task_of(lane, decoded.at)
        if not (decoded.is_hook or isinstance(task, SideTask)):
            self._tools.keep_unclaimed(decoded, lane, request, unclaimed)
        return lane, task, replace(new, messages=(*map(as_injected, new.messages), *tail))

    def withheld(self, decoded: Decoded, lane: Lane, request: Request) -> None:
        """A request that was never sent still has the last tools' results, or a new prompt."""
        tail = list(request.history[after_last_reply(request.history) :])
        self._tools.take_results(decoded, lane, request, tail)
        if not (lane.agent_id or lane.is_open or lane.hooked):
            self._turn_from_traffic(decoded, lane, by_author(tail, None, self._adapter_of(decoded).injected_prefixes))

    def _turn_that_it_trails(self, decoded: Decoded, lane: Lane) -> Turn | None:
        """A log may be read after hooks have ended the turn of its call."""
        if not (decoded.is_log or decoded.is_beside_log) or not (lane.hooked and isinstance(lane.task, Turn)):
            return None
        ended = decoded.capture.entry.at if isinstance(decoded.capture, LogCapture) else decoded.at
        turn = self._scopes.turn_at(ended) or lane.task
        return None if turn is lane.task and lane.is_open else turn

    def replied(self, decoded: Decoded, lane: Lane, call: ModelCall) -> None:
        message = call.reply.message
        lane.history.note_reply(message, succeeded=not call.error)
        if not call.error:
            self._tools.asked(decoded, lane, call)
            if lane.task and lane.is_open and lane.task is call.parent:
                lane.task.answer = message.text or lane.task.answer
        self._tools.flush_early(lane)
        self._take_final_answer(decoded, lane, call)
        beside = self._asides.pop(lane, None)
        if beside:
            self.end_task(lane, decoded.at, call.error)
        if message.extras.compaction is not None and not call.error:
            self._compacted_by_provider(beside or lane, decoded.at, message.extras.compaction)
        if beside:
            is_told_apart = decoded.is_log and not beside.compacting  # by an entry, or a hook that has come
            if call.side == COMPACTION and not (call.error or is_told_apart) and message.extras.compaction is None:
                beside.summary, beside.compacting = message.text, False
            elif call.side == COMPACTION and call.reply.status in range(400, 429):  # no retry will follow
                beside.compacting = False
        elif not (call.error or lane.hooked or lane.calls or call.reply.is_paused):
            awaits_tools = any(tool.nearest(Task) is lane.task for tool in lane.waiting)
            if lane.task and not awaits_tools:
                self._scopes.end(lane.task, decoded.at)

    def _take_final_answer(self, decoded: Decoded, lane: Lane, call: ModelCall) -> None:
        for tool in call.tools if lane.agent_id else ():
            answer = self._adapter_of(decoded).final_answer(tool.request)
            if answer is not None and lane.task and lane.is_open:
                lane.task.answer = answer or lane.task.answer
                self.end_task(lane, decoded.at)

    def end_task(self, lane: Lane, at: int, error: str = "") -> None:
        self._tools.flush_early(lane, may_wait=False)
        self._tools.abandon(lane, at)
        lane.compacting = False
        if lane.task:
            self._scopes.end(lane.task, at, error)

    def unfinished(self, lane: Lane, reason: str) -> str:
        """The error of a task that never said it was done."""
        call = lane.last_call
        if call is None or call.parent is not lane.task:
            return reason if lane.hooked and lane.task and lane.task.prompt and not lane.task.answer else ""
        return call.error or (reason if call.ended is None or (lane.hooked and call.tools) else "")

    def _compacted_by_provider(self, lane: Lane, at: int, summary: str) -> None:
        if not lane.compacting:  # else a hook is about to report it
            self.compacted(lane, at, summary, kind="provider's compaction")

    def compacted(self, lane: Lane, at: int, summary: str, kind: str = "compaction") -> None:
        parent = self._scopes.place_in(lane, at)
        scope = Compaction(name=COMPACTION, started=at, parent=parent, summary=summary or lane.summary or "")
        self._scopes.end(self._scopes.start(scope, ScopeKey(kind, at)), at)
        lane.summary, lane.compacting = None, False

    def _side_label(self, decoded: Decoded, lane: Lane, request: Request) -> str:
        if decoded.origin.in_conversation:
            lane.compacting = False
        if decoded.placement.side or lane.compacting:
            return decoded.placement.side or COMPACTION
        if decoded.is_hook:
            return decoded.origin.side
        if request.is_standalone and lane.last_call and not lane.last_call.request.is_standalone:
            return "completion"
        return decoded.origin.side_unless_first if lane.history.tools and not request.tools else ""

    def _passed_over(self, decoded: Decoded, lane: Lane, request: Request) -> list[ToolCall]:
        """The tools that the conversation has moved on from. Unrelated calls may share a lane, and pass over none."""
        waiting = [tool for tool in reversed(lane.waiting) if not tool.request.run_by_provider]
        if not waiting or decoded.is_hook or decoded.placement.joins is not None:
            return waiting
        quoted = {tool.id for message in request.history for tool in message.tool_requests}
        may_be_asked_later = decoded.is_log  # hooks tell of a tool before the log has the reply that asks for it
        return [tool for tool in waiting if tool.request.id in quoted or not (tool.asked_by or may_be_asked_later)]

    def _note_compaction(self, decoded: Decoded, lane: Lane, new: tuple[Message, ...], *, shrank: bool) -> None:
        prefixes = self._adapter_of(decoded).compaction_prefixes
        marked = next((each for each in new if each.role != "tool" and each.text.startswith(prefixes)), None)
        if (marked and lane.last_call and not lane.hooks_report_compaction) or (lane.summary is not None and shrank):
            self.compacted(lane, decoded.at, lane.summary or (marked.text if marked else ""))
        lane.summary = None

    def _turn_from_traffic(self, decoded: Decoded, lane: Lane, tail: list[Message]) -> None:
        typed = [each for each in tail if each.role == "user" and not each.injected]
        if lane.is_open and (not typed or lane.calls):
            return
        if lane.task and lane.is_open:  # its tools stay open: an unrelated call may have come before their results
            self._scopes.end(lane.task, decoded.at, self.unfinished(lane, "interrupted"))
        elif lane.hooked and not tail:  # a straggler of the turn that hooks have just ended
            return
        prompt = merged("user", typed) if typed else next((each for each in reversed(tail) if each.injected), None)
        lane.task, lane.hooked, lane.unsent_prompt = self._scopes.start_turn(decoded.at, prompt), False, None
