"""The session tracker.

It owns one session's record, and opens and closes its scopes. It must not know an agent's or a provider's name, read a
clock, or do I/O: the same captures always give the same record. Which session a capture belongs to, and which hook
and request are one call, attribution has already decided.

Each observation goes to a lane, which is one conversation:

    lane          its task      starts at                          ends at
    root          Turn          a turn hook, or a typed message    a turn hook, or a reply that asks for no tool
    subagent      Subagent      its first mention, once placed     its stop hook, or a reply that asks for no tool
    side          SideTask      a side turn, or a side call        the end of that turn or call

Any observation may be missing, repeated or late. A scope may outlive its parent, and `RecordingStopped` ends them all.
"""

from relay.model import observations as seen
from relay.model.captures import RunInfo
from relay.model.decisions import Decision
from relay.model.messages import text_message
from relay.model.observations import Decoded
from relay.model.spans import Ruling, Turn
from relay.model.trace import Record
from relay.spec.adapter import Adapter, Adapters
from relay.spec.agent import PROGRAM
from relay.tracker.calls import Calls
from relay.tracker.conversations import Conversations
from relay.tracker.ids import ScopeKey
from relay.tracker.logged import LoggedCalls
from relay.tracker.pending_calls import Flights, Pricer
from relay.tracker.spans import Lane, Scopes
from relay.tracker.subagents import Subagents
from relay.tracker.tools import Tools
from relay.tracker.totals import AgentTotals
from relay.util.jsonio import label

_WORK = (seen.TurnStarted, seen.CallAnnounced, seen.CallBegan, seen.CallLogged, seen.ToolStarted)
_LONGEST_UNSEEN_WORK = 10_000_000
_LAST_CHANCE = (seen.TurnEnded, seen.SessionEnded, seen.RecordingStopped)


class Tracker:
    """Takes one session's decoded captures, in order."""

    def __init__(self, session: str, adapters: Adapters, price: Pricer) -> None:
        self._adapters = adapters
        self._scopes = Scopes(session)
        self._root = Lane()
        self._subagents = Subagents(self._scopes, self._root, self._adapter_of)
        self._tools = Tools(self._scopes, self._adapter_of, self._subagents.note_tool)
        self._conversations = Conversations(self._scopes, self._tools, self._adapter_of)
        self._totals = AgentTotals(self._scopes, price)
        self._flights = Flights(self._scopes, self._conversations, price, self._totals.note_call)
        self._calls = Calls(self._scopes, self._flights)
        self._logged = LoggedCalls(self._calls, self._flights)
        self._side_lanes: dict[str, Lane] = {}
        self._prompts: dict[str, set[str]] = {}  # of each turn that hooks have named
        self._turn_key = ""

    @property
    def record(self) -> Record:
        return self._scopes.record

    @property
    def weight(self) -> int:
        """Roughly the bytes of memory that the record holds."""
        return self._scopes.weight

    @property
    def is_open(self) -> bool:
        return bool(self.record.open_scopes) or self.has_unended_work

    @property
    def has_unended_work(self) -> bool:
        """Besides its segment, whose end tells little."""
        is_waiting = self._subagents.any_unplaced or self._logged.any_waiting
        return self.record.open_scopes > 1 or is_waiting or any(map(self._is_busy, self._lanes()))

    @property
    def has_call_in_flight(self) -> bool:
        return bool(self._calls.in_flight)

    @property
    def may_end_when_idle(self) -> bool:
        """No hook will come to end this session, and no tool's or call's result is awaited."""
        if self._calls.in_background:
            return False
        return self.record.segments[-1].ended is not None or not (
            self._prompts or self._root.hooked or self._root.waiting
        )

    def feed(self, decoded: Decoded) -> None:
        self._scopes.turn_to(decoded.capture)
        self._describe(decoded)
        self._tools.known_to_fail = decoded.placement.failed_tools
        self._subagents.known_spawners = decoded.placement.spawners or {}
        for observation in decoded.observations:
            if isinstance(observation, _LAST_CHANCE) and not decoded.placement.subagent:
                self._place_subagents(force=True)
            self._dispatch(decoded, observation)
        for decision in decoded.decisions:
            self._dispatch(decoded, seen.Decided(decision))
        self._place_subagents(force=False)
        for lane in self._subagents.take_returned():
            self._end_task(decoded, lane, self._conversations.unfinished(lane, "interrupted"))

    def shed_content(self) -> None:
        self._scopes.shed_content()

    def _adapter_of(self, decoded: Decoded) -> Adapter:
        return self._adapters[decoded.placement.agent or self.record.agent]

    def _describe(self, decoded: Decoded) -> None:
        record, origin = self.record, decoded.origin
        if record.agent in ("", PROGRAM):
            record.agent = decoded.placement.agent or PROGRAM
        record.version = origin.version or record.version
        record.model = record.model or origin.model
        record.folder = record.folder or origin.project
        record.project = record.project or _project_of(record.folder, decoded.run)
        if not record.git and len(decoded.run.git) > 1 and decoded.run.git.get("root") == record.project:
            record.git = {key: value for key, value in decoded.run.git.items() if key != "root"}
        if (run := decoded.run.run) not in ("", record.run):
            record.runs = [*(each for each in record.runs if each != run), run]
        record.metadata |= origin.metadata
        record.updated = max(record.updated, decoded.at)
        self._scopes.segment(decoded.at, reopen=False)

    def _place_subagents(self, *, force: bool) -> None:
        while (backlog := self._subagents.place_next(self._tools, force=force)) is not None:
            for decoded, observation in backlog:
                self._dispatch(decoded, observation)

    def _dispatch(self, decoded: Decoded, observation: seen.Observation) -> None:
        if isinstance(observation, seen.SubagentSeen):
            self._subagents.note(decoded, observation)
            return
        agent_id = observation.id if isinstance(observation, seen.SubagentEnded) else decoded.placement.subagent
        if (lane := self._subagents.lanes.get(agent_id)) is None:
            # A compaction that fails does so under an id of its own. Format 1's ids count it as a subagent.
            is_stray_end = isinstance(observation, seen.TurnEnded) and not self._subagents.is_expected(agent_id)
            if not is_stray_end or decoded.capture.version == 1:
                self._subagents.postpone(agent_id, decoded, observation)
            return
        if agent_id:
            lane.hooked |= decoded.is_hook
            if isinstance(observation, _WORK) and self._is_news(decoded, lane, observation):
                self._subagents.wake(lane, decoded.at)
        self._apply(decoded, self._side_lanes.get(decoded.origin.turn, lane), observation)

    def _is_news(self, decoded: Decoded, lane: Lane, observation: seen.Observation) -> bool:
        if isinstance(observation, seen.ToolStarted):
            return observation.request.id not in lane.tools
        if isinstance(observation, seen.CallLogged):  # a log may trail the hook that ended the work
            return observation.started > (lane.task.ended or 0 if lane.task else 0) and not decoded.placement.side
        return not decoded.is_hook or decoded.origin.turn not in self._prompts

    def _apply(self, decoded: Decoded, lane: Lane, observation: seen.Observation) -> None:
        is_aside = decoded.placement.side or (isinstance(observation, seen.TurnStarted) and observation.side)
        if isinstance(observation, _WORK) and not is_aside:
            lane.stopped = ""
        match observation:
            case seen.CallReported() | seen.TurnAnswered() if lane.stopped:
                pass
            case seen.CallBegan(is_withheld=True):
                if not decoded.placement.side:
                    self._conversations.withheld(decoded, lane, observation.request)
            case seen.Decided():
                self._note_decision(decoded, lane, observation.decision)
            case seen.SessionStarted() if not lane.agent_id:
                self._scopes.segment(decoded.at, reopen=True)
            case seen.SessionEnded() if not lane.agent_id:
                self._end_session(decoded, observation.reason, everything=False)
            case seen.RecordingStopped():
                self._calls.cut_off(decoded, f"recording stopped: {observation.reason}")
                self._end_session(decoded, observation.reason, everything=True)
            case seen.CapturesLost():
                self._scopes.note_loss(decoded.at, observation)
            case seen.TurnStarted():
                self._start_turn(decoded, lane, observation)
            case seen.TurnAnswered() if lane.task and lane.is_open:
                lane.task.answer = observation.answer or lane.task.answer
            case seen.TurnEnded():
                self._end_turn(decoded, lane, observation.error)
                if decoded.is_hook and lane is self._root:
                    self.record.events_at_turn_end = len(self.record.events)
            case seen.SubagentEnded() if lane.task and lane.is_open and lane.agent_id:
                lane.task.answer = ("" if lane.stopped else observation.answer) or lane.task.answer
                self._end_task(decoded, lane, observation.error)
            case seen.CallAnnounced():
                self._calls.announced(decoded, lane, observation)
            case seen.CallReported() if _is_left_to_the_log(decoded, observation):
                self._logged.reported(decoded, lane, observation.reply)
            case seen.CallLogged():
                self._logged.logged(decoded, lane, observation)
            case seen.TotalLogged():
                self._totals.take(decoded, lane, observation.total)
            case seen.CallReported():
                self._calls.reported(decoded, lane, observation)
            case seen.ReplyQuoted():
                self._calls.quoted(lane, observation.message)
            case seen.CallBegan():
                self._calls.began(decoded, lane, observation)
            case seen.CallEnded():
                self._calls.ended(decoded, observation)
            case seen.ReplyFetched():
                self._calls.fetched(decoded, lane, observation.reply)
            case seen.ToolStarted() | seen.ToolEnded():
                self._tools.observe(decoded, lane, observation)
            case seen.PersonAsked():
                self._tools.note_question(decoded, lane, observation)
            case seen.CompactionStarted():
                lane.compacting = lane.hooks_report_compaction = True
            case seen.CompactionEnded():
                self._conversations.compacted(lane, decoded.at, observation.summary)
            case seen.Noted():
                self._scopes.mark(lane, ScopeKey("hook", decoded.at, observation.name), observation.data)

    def _note_decision(self, decoded: Decoded, lane: Lane, decision: Decision) -> None:
        ruling = Ruling(name=decision.name, started=decoded.at, data=decision.storable(), reason=decision.reason)
        self._scopes.add_mark(lane, ruling, ScopeKey("decision", decoded.at, decision.rule))
        for asked in decoded.observations:
            if decision.denies and isinstance(asked, seen.ToolStarted):
                ruling.refused = asked.request
                self._tools.deny(decoded, lane, asked.request, decision.name)
            elif decision.stops and isinstance(asked, seen.CallBegan | seen.CallAnnounced):
                ruling.refused = self._flights.whole(asked.request)
        if decision.stops and not decoded.placement.side:
            lane.stopped = decision.name
            self._calls.call_off(decoded, lane, decision.name)
            if not (lane.hooked or lane.calls):
                self._end_task(decoded, lane, decision.name)
        elif decision.stops and decoded.placement.side == seen.COMPACTION and lane.is_open:
            lane.stopped = decision.name  # an agent whose context is full may give up without another call

    def _start_turn(self, decoded: Decoded, lane: Lane, started: seen.TurnStarted) -> None:
        key, text = decoded.origin.turn, started.prompt
        if key in self._prompts and (started.restated or text in self._prompts[key]):
            return
        if started.restated and not key and lane.is_open:
            return
        if key:
            self._prompts.setdefault(key, set()).add(text)
        prompt = text_message("user", text, injected=started.injected or bool(started.side)) if text else None
        if started.side:
            self._side_lanes[key] = self._conversations.open_side_lane(lane, decoded.at, started.side, prompt)
            self._side_lanes[key].hooked = True
        elif not lane.agent_id and lane is self._root:
            from_traffic = lane.task.prompt if lane.task and lane.is_open and not lane.hooked else None
            if not (from_traffic and from_traffic.text.strip() == text.strip()):
                if lane.task and (started.injected or (key and key == self._turn_key)):
                    self._scopes.end(lane.task, decoded.at)  # it came while the agent worked, and the work goes on
                else:
                    self._end_unannounced(decoded, lane, self._conversations.unfinished(lane, "interrupted"))
                    self._subagents.withdraw_offers(lane)
                lane.task = self._scopes.start_turn(decoded.at, prompt)
            self._turn_key, lane.hooked = key, True
            lane.unsent_prompt = "" if started.injected else text.strip() or None

    def _end_turn(self, decoded: Decoded, lane: Lane, error: str) -> None:
        key = decoded.origin.turn
        if isinstance(lane.task, Turn) and key != self._turn_key and key in self._prompts:
            return  # the end of an earlier turn, come late
        if lane.agent_id and not error and lane not in self._side_lanes.values():
            self._calls.give_up(decoded, lane, "")
            lane.finished_at = decoded.at  # its parent has yet to say how it went
        else:
            self._end_task(decoded, lane, error)

    def _end_task(self, decoded: Decoded, lane: Lane, error: str) -> None:
        self._calls.give_up(decoded, lane, error)
        self._conversations.end_task(lane, lane.finished_at or decoded.at, lane.stopped or error)

    def _end_unannounced(self, decoded: Decoded, lane: Lane, error: str) -> None:
        """Some agents fire no hook at an interruption. The time since the work's last sign may be a person's."""
        is_a_wait = any(tool.person_asked_at is not None for tool in lane.waiting)
        if lane.task and lane.is_open and not is_a_wait and decoded.at - lane.task.last_sign > _LONGEST_UNSEEN_WORK:
            decoded = decoded.as_of(lane.task.last_sign)
            for tool in lane.waiting:
                tool.is_run_untimed = True
        self._end_task(decoded, lane, error)

    def _lanes(self) -> list[Lane]:
        """The root comes last, as it encloses the rest."""
        return [*self._side_lanes.values(), *reversed(self._subagents.lanes.values())]

    def _is_busy(self, lane: Lane) -> bool:
        return bool(lane.calls or lane.waiting) or self._calls.expects(lane)

    def _end_session(self, decoded: Decoded, reason: str, *, everything: bool) -> None:
        self._logged.give_up()
        for lane in self._lanes():
            goes_on = lane is not self._root and (self._is_busy(lane) or not lane.agent_id)
            if everything or not goes_on:
                error = "" if lane.finished_at else self._conversations.unfinished(lane, "interrupted")
                self._end_unannounced(decoded, lane, error or ("interrupted" if self._calls.expects(lane) else ""))
        segment = self._scopes.segment(decoded.at, reopen=False)
        if segment.ended is None:
            segment.reason = reason
            self._scopes.end(segment, decoded.at)


def _project_of(folder: str, run: RunInfo) -> str:
    root = label(run.git.get("root"))
    return root if root and f"{folder}/".startswith(f"{root}/") else folder


def _is_left_to_the_log(decoded: Decoded, report: seen.CallReported) -> bool:
    """A log has no failed attempt."""
    return decoded.is_beside_log and report.only_without_wire and bool(report.reply.id) and not report.reply.error
