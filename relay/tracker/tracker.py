"""The session tracker.

It owns one session's trace, and opens and closes its spans. It must not know an agent's or a provider's name, read a
clock, or do I/O: the same captures always give the same record. Which session a capture belongs to, and which hook
and request are one call, attribution has already decided.

Each observation goes to one conversation:

    conversation  its task      starts at                          ends at
    root          Turn          a turn hook, or a typed message    a turn hook, or a reply that asks for no tool
    subagent      Subagent      its first mention, once placed     its stop hook, or a reply that asks for no tool
    side          SideTask      a side turn, or a side call        the end of that turn or call

Any observation may be missing, repeated or late. A span may outlive its parent, and `RecordingStopped` ends them all.

`prune` cuts a tracker down to what its next captures are likely to need. That bounds an import's memory, and is what a
checkpoint saves. A span is then whole or gone, and looking for one that is gone raises `ForgottenError`.
"""

from typing import Any

from relay.model import observations as seen
from relay.model.captures import RunInfo
from relay.model.decisions import Decision
from relay.model.messages import digest, text_message
from relay.model.observations import Decoded
from relay.model.spans import INTERRUPTED, DecisionMark, Owner, Turn
from relay.model.trace import Trace
from relay.spec.adapter import Adapters
from relay.spec.agent import PROGRAM
from relay.tracker.calls import Calls
from relay.tracker.conversations import Conversations
from relay.tracker.spans import Conversation, Ids, Pricer, Prunable, SpanKey, Spans
from relay.tracker.subagents import Subagents
from relay.tracker.tools import Tools
from relay.tracker.totals import AgentTotals
from relay.util.jsonio import label
from relay.util.structs import to_json

_WORK = (seen.TurnStarted, seen.CallAnnounced, seen.CallBegan, seen.CallLogged, seen.ToolStarted)
_LONGEST_UNSEEN_WORK = 10_000_000
_LAST_CHANCE = (seen.TurnEnded, seen.SessionEnded, seen.RecordingStopped)


class Tracker:
    """Takes one session's decoded captures, in order."""

    def __init__(self, session: str, adapters: Adapters, price: Pricer, ids: Ids | None = None) -> None:
        self._spans = Spans(session, ids or Ids(session), adapters, price)
        self.trace = self._spans.trace
        self._root = Conversation()
        self._subagents = Subagents(self._spans, self._root)
        self._tools = Tools(self._spans, self._subagents)
        self._totals = AgentTotals(self._spans)
        self._conversations = Conversations(self._spans, self._tools, self._totals)
        self._calls = Calls(self._spans, self._conversations)
        self._side_conversations: Prunable[Conversation] = Prunable()
        self._prompts: dict[str, set[bytes]] = {}  # the digests of the prompts of each turn that hooks have named
        self._turn_key = ""
        self._prompt_logged_at = 0  # if the latest turn was imported

    @property
    def weight(self) -> int:
        """Roughly the bytes of memory that the trace holds."""
        return self._spans.weight

    @property
    def is_open(self) -> bool:
        return bool(self.trace.open_spans) or self.has_unended_work

    @property
    def has_unended_work(self) -> bool:
        """Whether anything is open besides the segment, whose end tells little."""
        is_waiting = self._subagents.any_unplaced or bool(self._calls.awaiting_log)
        return self.trace.open_spans > 1 or is_waiting or any(map(self._is_busy, self._all_conversations()))

    @property
    def has_call_in_flight(self) -> bool:
        return bool(self._calls.in_flight)

    @property
    def may_end_when_idle(self) -> bool:
        """Whether no hook will come to end this session, and no tool's or call's result is awaited."""
        may_go_on = self.trace.segments[-1].ended is None and (self._prompts or self._root.hooked or self._root.waiting)
        return not (self._calls.in_background or may_go_on)

    def feed(self, decoded: Decoded) -> None:
        self._spans.turn_to(decoded.capture)
        self._describe(decoded)
        for observation in decoded.observations:
            if isinstance(observation, _LAST_CHANCE) and not decoded.attribution.subagent:
                self._place_subagents(force=True)
            self._dispatch(decoded, observation)
        for decision in decoded.decisions:
            self._dispatch(decoded, seen.Decided(decision))
        self._place_subagents(force=False)
        for conversation in self._subagents.take_returned():
            self._end_task(decoded, conversation, conversation.error_if_unended())

    def prune(self) -> None:
        """Forget the events and the finished work. A later capture has the same effect, or raises `ForgottenError`."""
        in_use = {self._root, *self._calls.prune()}

        def is_needed(each: Conversation) -> bool:
            return each in in_use or bool(each.open_task or self._is_busy(each) or self._calls.awaiting_log)

        self._side_conversations.keep_only(is_needed)
        self._subagents.conversations.keep_only(is_needed)
        kept = self._all_conversations()
        for conversation in kept:
            conversation.prune()
        self._conversations.chains.prune([each.last_call.reply for each in kept if each.last_call])
        self._totals.prune()
        self._spans.prune()

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint saves."""
        return vars(self)

    def restore(self, state: dict[str, Any]) -> None:
        adapters, price = self._spans.adapters, self._spans.price
        vars(self).update(state)
        self._spans.adapters, self._spans.price = adapters, price

    def _describe(self, decoded: Decoded) -> None:
        trace, origin = self.trace, decoded.origin
        if trace.agent in ("", PROGRAM):
            trace.agent = decoded.attribution.agent or PROGRAM
        trace.version = origin.version or trace.version
        trace.model = trace.model or origin.model
        trace.folder = trace.folder or origin.project
        trace.project = trace.project or _project_of(trace.folder, decoded.run)
        if not trace.git and len(decoded.run.git) > 1 and decoded.run.git.get("root") == trace.project:
            trace.git = {key: value for key, value in decoded.run.git.items() if key != "root"}
        _identify(trace, decoded)
        if (run := decoded.run.run) not in ("", trace.run):
            trace.runs = [*(each for each in trace.runs if each != run), run]
        if decoded.observations:
            trace.is_imported = decoded.is_log and not decoded.run.run
        trace.metadata |= origin.metadata
        trace.updated = max(trace.updated, decoded.at)
        self._spans.segment(decoded.at, reopen=False)

    def _place_subagents(self, *, force: bool) -> None:
        while (backlog := self._subagents.place_next(force=force)) is not None:
            for decoded, observation in backlog:
                self._dispatch(decoded, observation)

    def _dispatch(self, decoded: Decoded, observation: seen.Observation) -> None:
        if isinstance(observation, seen.SubagentSeen):
            self._subagents.note(decoded, observation)
            return
        agent_id = observation.id if isinstance(observation, seen.SubagentEnded) else decoded.attribution.subagent
        if (conversation := self._subagents.conversations.get(agent_id)) is None:
            # A compaction that fails does so under an id of its own.
            is_stray_end = isinstance(observation, seen.TurnEnded) and not self._subagents.is_expected(agent_id)
            if not is_stray_end:
                self._subagents.postpone(agent_id, decoded, observation)
            return
        if agent_id:
            conversation.hooked |= decoded.is_hook
            if isinstance(observation, _WORK) and self._is_news(decoded, conversation, observation):
                self._subagents.wake(conversation, decoded.at)
        self._apply(decoded, self._side_conversations.get(decoded.origin.turn, conversation), observation)

    def _is_news(self, decoded: Decoded, conversation: Conversation, observation: seen.Observation) -> bool:
        if isinstance(observation, seen.ToolStarted):
            return observation.request.id not in conversation.tools
        if isinstance(observation, seen.CallLogged):  # a log may trail the hook that ended the work
            ended = conversation.task.ended if conversation.task else None
            return observation.started > (ended or 0) and not decoded.attribution.side
        return not decoded.is_hook or decoded.origin.turn not in self._prompts

    def _apply(self, decoded: Decoded, conversation: Conversation, observation: seen.Observation) -> None:
        is_aside = decoded.attribution.side or (isinstance(observation, seen.TurnStarted) and observation.side)
        if isinstance(observation, _WORK) and not is_aside:
            conversation.stopped = ""
        match observation:
            case seen.CallReported() | seen.TurnAnswered() if conversation.stopped:
                pass
            case seen.CallBegan(is_withheld=True):
                if not decoded.attribution.side:
                    self._conversations.withheld(decoded, conversation, observation.request)
            case seen.Decided():
                self._note_decision(decoded, conversation, observation.decision)
            case seen.SessionStarted() if not conversation.agent_id:
                self._spans.segment(decoded.at, reopen=True)
            case seen.SessionEnded() if not conversation.agent_id:
                self._end_session(decoded, observation.reason, everything=False)
            case seen.RecordingStopped():
                self._calls.cut_off(decoded, f"recording stopped: {observation.reason}")
                self._end_session(decoded, observation.reason, everything=True)
            case seen.CapturesLost():
                self._spans.note_loss(decoded.at, observation)
            case seen.TurnStarted():
                self._start_turn(decoded, conversation, observation)
            case seen.TurnAnswered():
                conversation.note_answer(observation.answer)
            case seen.TurnEnded():
                self._end_turn(decoded, conversation, observation.error)
                if decoded.is_hook and conversation is self._root:
                    self.trace.events_at_turn_end = len(self.trace.events)
            case seen.SubagentEnded() if conversation.open_task and conversation.agent_id:
                conversation.note_answer("" if conversation.stopped else observation.answer)
                self._end_task(decoded, conversation, observation.error)
            case seen.CallAnnounced():
                self._calls.announced(decoded, conversation, observation)
            case seen.CallLogged():
                self._calls.logged(decoded, conversation, observation)
            case seen.TotalLogged():
                self._totals.take(decoded, conversation, observation.total)
            case seen.CallReported():
                self._calls.reported(decoded, conversation, observation)
            case seen.ReplyQuoted():
                self._calls.quoted(conversation, observation.message)
            case seen.CallBegan():
                self._calls.began(decoded, conversation, observation)
                if self._prompt_logged_at and conversation is self._root and not is_aside:
                    conversation.hooked = False  # The turn was imported, so no hook may come to end it.
            case seen.CallEnded():
                self._calls.ended(decoded, observation)
            case seen.ReplyFetched():
                self._calls.fetched(decoded, conversation, observation.reply)
            case seen.ToolStarted() | seen.ToolEnded():
                self._tools.observe(decoded, conversation, observation)
            case seen.PersonAsked():
                self._tools.note_question(decoded, conversation, observation)
            case seen.CompactionStarted():
                conversation.compacting = conversation.hooks_report_compaction = True
            case seen.CompactionEnded():
                self._conversations.compacted(conversation, decoded.at, observation.summary)
            case seen.Noted():
                self._spans.mark(conversation, SpanKey("hook", decoded.at, observation.name), observation.data)

    def _note_decision(self, decoded: Decoded, conversation: Conversation, decision: Decision) -> None:
        mark = DecisionMark(name=decision.name, started=decoded.at, data=to_json(decision), reason=decision.reason)
        self._spans.add_mark(conversation, mark, SpanKey("decision", decoded.at, decision.rule))
        for asked in decoded.observations:
            if decision.denies and isinstance(asked, seen.ToolStarted):
                mark.refused = asked.request
                self._tools.deny(decoded, conversation, asked.request, decision.name)
            elif decision.stops and isinstance(asked, seen.CallBegan | seen.CallAnnounced):
                mark.refused = self._conversations.whole(asked.request)
        if decision.stops and not decoded.attribution.side:
            conversation.stopped = decision.name
            self._calls.call_off(decoded, conversation, decision.name)
            if not (conversation.hooked or conversation.calls):
                self._end_task(decoded, conversation, decision.name)
        elif decision.stops and decoded.attribution.side == seen.COMPACTION and conversation.open_task:
            conversation.stopped = decision.name  # an agent whose context is full may give up without another call

    def _start_turn(self, decoded: Decoded, conversation: Conversation, started: seen.TurnStarted) -> None:
        key, text = decoded.origin.turn, started.prompt
        if key in self._prompts and (started.restated or digest(text) in self._prompts[key]):
            if decoded.is_hook and self._prompt_logged_at and key == self._turn_key:  # Hooks take over from the import.
                self._prompt_logged_at, self._root.hooked = 0, True
            return
        if started.restated and not key and conversation.open_task:
            return
        if key:
            self._prompts.setdefault(key, set()).add(digest(text))
        prompt = text_message("user", text, injected=started.injected or bool(started.side)) if text else None
        if started.side:
            side = self._conversations.open_side_conversation(conversation, decoded.at, started.side, prompt)
            side.hooked = True
            self._side_conversations[key] = side
        elif conversation is self._root:
            from_traffic = task.prompt if (task := conversation.open_task) and not conversation.hooked else None
            is_same_turn = from_traffic and from_traffic.text.strip() == text.strip()
            if not (is_same_turn or self._was_just_imported(decoded, text)):
                if conversation.task and (started.injected or started.is_mid_turn or (key and key == self._turn_key)):
                    self._spans.end(conversation.task, decoded.at)  # the agent was at work, and its work goes on
                else:
                    self._end_unannounced(decoded, conversation, conversation.error_if_unended())
                    self._subagents.withdraw_offers(conversation)
                conversation.task = self._spans.start_turn(decoded.at, prompt)
            self._turn_key, conversation.hooked = key, True
            self._prompt_logged_at = decoded.at if decoded.is_log else 0
            conversation.unsent_prompt = "" if started.injected else text.strip() or None

    def _was_just_imported(self, decoded: Decoded, prompt: str) -> bool:
        """Tell whether a hook's prompt is the open turn's. A followed log may have it before its run has stored it."""
        is_recent = decoded.is_hook and abs(decoded.at - self._prompt_logged_at) <= _LONGEST_UNSEEN_WORK
        return bool(is_recent and self._root.open_task and self._root.unsent_prompt == prompt.strip())

    def _end_turn(self, decoded: Decoded, conversation: Conversation, error: str) -> None:
        key = decoded.origin.turn
        if isinstance(conversation.task, Turn) and key != self._turn_key and key in self._prompts:
            return  # the end of an earlier turn, come late
        if conversation.agent_id and not error and conversation not in self._side_conversations.values():
            self._calls.give_up(decoded, conversation, "")
            conversation.finished_at = decoded.at  # its parent has yet to say how it went
        else:
            self._end_task(decoded, conversation, error)

    def _end_task(self, decoded: Decoded, conversation: Conversation, error: str) -> None:
        self._calls.give_up(decoded, conversation, error)
        at = conversation.finished_at or decoded.at
        self._conversations.end_task(conversation, at, conversation.stopped or error)

    def _end_unannounced(self, decoded: Decoded, conversation: Conversation, error: str) -> None:
        """End a task that no hook ended. After a long silence it ends at its last sign, since a person was away."""
        is_a_wait = any(tool.person_asked_at is not None for tool in conversation.waiting)
        if (task := conversation.open_task) and not is_a_wait and decoded.at - task.last_sign > _LONGEST_UNSEEN_WORK:
            decoded = decoded.as_of(task.last_sign)
            for tool in conversation.waiting:
                tool.is_run_untimed = True
        self._end_task(decoded, conversation, error)

    def _all_conversations(self) -> list[Conversation]:
        """Return the conversations with the root last, as it encloses the rest."""
        return [*self._side_conversations.data.values(), *reversed(self._subagents.conversations.data.values())]

    def _is_busy(self, conversation: Conversation) -> bool:
        return bool(conversation.calls or conversation.waiting) or self._calls.expects(conversation)

    def _end_session(self, decoded: Decoded, reason: str, *, everything: bool) -> None:
        self._calls.give_up_on_the_log()
        for conversation in self._all_conversations():
            goes_on = conversation is not self._root and (self._is_busy(conversation) or not conversation.agent_id)
            if everything or not goes_on:
                error = "" if conversation.finished_at else conversation.error_if_unended()
                error = error or (INTERRUPTED if self._calls.expects(conversation) else "")
                self._end_unannounced(decoded, conversation, error)
        segment = self._spans.segment(decoded.at, reopen=False)
        if segment.ended is None:
            segment.reason = reason
            self._spans.end(segment, decoded.at)


def _identify(trace: Trace, decoded: Decoded) -> None:
    """Note whose session this is, and what it works on. One that a colleague began stays theirs when it is resumed."""
    if (run := decoded.run) is seen.NO_RUN:
        return
    if not (trace.user or trace.host) and all(segment.owner.is_own for segment in trace.segments[:1]):
        trace.user, trace.host = run.user, run.host
    trace.owner = Owner(run.user, run.host, run.is_own)
    trace.name = run.name or trace.name
    trace.repository = trace.repository or run.repository
    if run.repository != trace.repository:  # the agent has stepped into another repository
        return
    if decoded.is_hook or decoded.is_log or run.run != trace.run:
        trace.branch = run.branch or trace.branch
    else:  # a request knows only the branch of the launch
        trace.branch = trace.branch or run.branch


def _project_of(folder: str, run: RunInfo) -> str:
    root = label(run.git.get("root"))
    return root if root and f"{folder}/".startswith(f"{root}/") else folder
