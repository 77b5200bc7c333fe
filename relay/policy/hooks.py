"""Applies a policy to hooks: tool rules, repeats, and the model calls that an agent asks about."""

from collections.abc import Callable
from typing import NamedTuple

from relay.model import observations as seen
from relay.model.decisions import DENY, OWN_WORDS, Decision
from relay.model.messages import Reply, ToolRequest
from relay.model.raw import RawHook
from relay.policy.budgets import Stops
from relay.policy.loops import Loops
from relay.policy.meter import Meter
from relay.policy.tool_rules import rule_against
from relay.policy.traffic import Caller, Callers
from relay.spec.adapter import Adapter, Answers
from relay.spec.policy import Policy
from relay.util.jsonio import Json
from relay.util.lru import Lru
from relay.util.structs import Struct, field

_UNASKED = (
    "A model call was made that relay could not have stopped. Install the agent's plugin (relay install), "
    "or launch it under relay with --route proxy."
)
_HANDED_OVER = (
    "This turn would go to another program, whose calls and tools relay cannot stop. "
    "Switch the agent back to its own runtime."
)
_SIDE_CALLS_UNSEEN = "This version of the agent hides its side calls from relay. Launch it with --route proxy."


class HookContext(Struct):
    """One hook, with the decisions and the reply that come of it."""

    raw: RawHook
    origin: seen.Origin
    session: str
    answers: Answers
    adapter: Adapter
    decisions: list[Decision] = []
    reply: Json = {}

    @property
    def conversation(self) -> tuple[str, str]:
        return self.origin.session, self.origin.subagent

    @property
    def turn(self) -> tuple[str, str]:
        return self.session, self.origin.turn

    @property
    def caller(self) -> Caller:
        return Caller(self.raw.agent, self.session)

    def stop(self, decision: Decision) -> None:
        self.decisions.append(decision)
        if decision.stops:
            self.reply = self.answers.stop(OWN_WORDS + decision.reason) or {}

    def deny(self, rule: str, tool: ToolRequest, reason: str, *, observed: bool) -> None:
        if reply := self.answers.denial(f"Denied by relay: {reason}"):
            self.decisions.append(Decision(DENY, rule, f"{tool.name[:80]}: {reason}", observed))
            self.reply = {} if observed else reply


class _Unrouted(NamedTuple):
    call: seen.CallAnnounced
    was_asked_about: bool

    @property
    def counts_at_once(self) -> bool:
        """Tell whether to count the call now. One that makes other calls may yet turn out to be routed."""
        return self.was_asked_about and not self.call.makes_other_calls


class HookJudge(Struct):
    """Owns the calls that hooks have announced, and that the gateway will not see."""

    _policy: Policy
    _callers: Callers
    _stops: Stops
    _meter: Meter
    _loops: Loops
    _end_agent: Callable[[], None]
    _unrouted: Lru[tuple[str, str], _Unrouted] = field(default_factory=lambda: Lru(256))
    _under_way: Lru[tuple[str, str], str] = field(default_factory=lambda: Lru(256))  # each turn's latest call, by key
    _side_tasks: Lru[str, bool] = field(default_factory=lambda: Lru(256))

    def judge(self, context: HookContext, observation: seen.Observation) -> None:
        match observation:
            case seen.ToolStarted():
                self._tool_started(context, observation.request, observation.folder or context.origin.project)
            case seen.Noted(name=seen.HANDED_OVER) if self._policy.failure_mode:
                context.stop(self._stops.cannot_hold(_HANDED_OVER))
            case _ if not self._policy.may_stop:
                pass
            case seen.TurnStarted() if observation.side:
                self._side_tasks.put(context.origin.turn, True)
            case seen.TurnStarted(restated=False):
                if not (observation.injected or self._callers.is_subagent(context.origin)):
                    self._loops.note_prompt(context.conversation)
                    self._stops.note_prompt(context.session)
            case seen.TurnEnded():
                self._give_up_on_turn(context)
            case seen.ToolEnded():
                tool = observation.request
                if self._loops.closes_a_loop(context.conversation, tool, observation.result, context.adapter):
                    self._stops.note_loop(context.session, tool.name, is_hooked=True)
            case seen.CallAnnounced(only_without_wire=False):
                self._announced(context, observation)
            case seen.CallReported():
                self._reported(context, observation)
            case seen.Noted(name=seen.NOT_ROUTED):
                self._unstoppable(context)
            case seen.Noted(name=seen.LAST_CALL):
                if stop := self._stops.against(context.session):
                    context.stop(stop)
            case seen.Noted(name=seen.SIDE_CALLS_UNSEEN) if self._policy.limits:
                context.decisions.append(self._stops.note_unenforceable(context.session, _SIDE_CALLS_UNSEEN))

    def _tool_started(self, context: HookContext, tool: ToolRequest, folder: str) -> None:
        self._loops.note_start(context.conversation, tool)
        if rule := rule_against(tool, self._policy.tool_rules, context.adapter, folder):
            reason = rule.reason or "the user has a rule against this tool call."
            context.deny("policy.deny", tool, reason, observed=self._policy.only_observes)

    def _announced(self, context: HookContext, call: seen.CallAnnounced) -> None:
        key, is_asking = (context.session, call.key), call.source == seen.MIDDLEWARE
        if is_asking:
            self._give_up_on_turn(context)
            if not self._may_go(context, call):
                self._unrouted.pop(key)
                self._callers.stop_expecting(call.key)
                return
        if call.routed:
            self._unrouted.pop(key)
            self._callers.expect(call.key, context.raw.at, context.caller)
        elif is_asking or not self._unrouted.get(key):
            self._unrouted.put(key, unrouted := _Unrouted(call, is_asking))
            if unrouted.counts_at_once:
                self._meter.began(context.caller)
                self._under_way.put(context.turn, call.key)

    def _may_go(self, context: HookContext, call: seen.CallAnnounced) -> bool:
        """Judge a call that the agent asks about. If it may not go, the reply says to stop or to wait."""
        key, session = (context.session, call.key), context.session
        # The gateway reserves for a routed call. One that makes other calls would have them wait for itself.
        needs_room = not (call.routed or call.makes_other_calls)
        has_room = not needs_room or self._meter.reserve(key, context.caller, call)
        stop = self._stops.against(session) or self._stops.against_model(session, lambda: call.request)
        if stop and (stop.stops or not call.routed):
            context.stop(stop)
        if stop and stop.stops:
            self._meter.release(key)
            return False
        if call.can_wait and not has_room:
            context.reply = {"wait": True}
            return False
        return True

    def _give_up_on_turn(self, context: HookContext) -> None:
        """Count a turn's unfinished call. No hook reports one that a person interrupts, but it is billed."""
        if context.origin.turn and (key := self._under_way.pop(context.turn)) is not None:
            self._reported(context, seen.CallReported(key, Reply()), is_abandoned=True)

    def _reported(self, context: HookContext, report: seen.CallReported, *, is_abandoned: bool = False) -> None:
        key = context.session, report.key
        self._callers.stop_expecting(report.key)
        if (unrouted := self._unrouted.pop(key)) is None:
            return
        if not unrouted.counts_at_once:
            self._meter.began(context.caller)
        # The hook after a streamed side call comes before its counts.
        is_side_call = bool(self._side_tasks.get(context.origin.turn))
        estimates = is_side_call or is_abandoned
        self._meter.reported(context.caller, unrouted.call, report.reply, context.raw.at, estimates=estimates)
        self._meter.release(key)
        if not (unrouted.was_asked_about or is_side_call):
            self._unstoppable(context)

    def _unstoppable(self, context: HookContext) -> None:
        context.decisions.append(self._stops.note_unenforceable(context.session, _UNASKED))
        self._end_agent()
