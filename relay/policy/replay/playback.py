"""Answers the enforcer from a recording, and keeps what came of it."""

import asyncio
import logging
import os
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial

from relay.apis.replies import can_say
from relay.model import observations as seen
from relay.model.decisions import OWN_WORDS, REPLAY, REPLAY_SIDE_CALL, STOP, Decision
from relay.model.messages import Request, ToolRequest
from relay.model.raw import RawHook, RawRequest
from relay.model.spans import Compaction, DecisionMark, ToolCall
from relay.policy.replay.drift import drift_of_results
from relay.policy.replay.forking import Fork, PlayedHistories, change_model
from relay.policy.replay.matching import Cue, Difference, Matcher
from relay.policy.replay.pacing import Pacer
from relay.policy.replay.places import Places
from relay.policy.replay.recording import Recording, Take
from relay.policy.replay.refusals import Refusals
from relay.policy.replay.replies import answer_of, answer_saying, body_in
from relay.policy.traffic import lowered, request_in
from relay.spec.agent import AgentSpec
from relay.spec.answers import Answer, Answers
from relay.spec.api import Provider
from relay.spec.launch import Replay
from relay.spec.registry import Registry
from relay.tracker.chains import Chains
from relay.util.jsonio import Json

log = logging.getLogger("relay")
_GRACE_SECONDS = 5  # after a miss, for an agent to end by itself
_MOST_REFUSALS = 100  # for a program, which may have work to save


class Playback:
    """Owns one replay, over all of its runs."""

    def __init__(
        self,
        recording: Recording,
        places: Places,
        registry: Registry,
        agent: AgentSpec | None,
        fork: Fork | None,
        *,
        skips_tools: bool,
    ) -> None:
        self.id = secrets.token_hex(4)
        apis = frozenset(getattr(take.source, "api", take.call.request.api) for take in recording.takes)
        self.replay = Replay(fork is None, skips_tools, recording.trace.model, apis)
        self.miss: Difference | None = None  # the first; every call after it is refused
        self.doubt: Difference | None = None  # of the first call that was refused as a side call
        self.drifts: dict[Difference, None] = {}
        self.has_forked = False
        self.session = ""  # as the agent names it
        self.places, self._registry, self._fork = places, registry, fork
        self._adapter = registry.adapters[recording.trace.agent]
        self._is_agent = self._adapter is not registry.adapters.unknown
        self._answers = next((each.answers() for each in registry.agents if each.name == self._adapter.name), Answers())
        self._wraps_an_agent = agent is not None
        self.matcher = Matcher(recording.takes, self._adapter, places, is_agent=self._is_agent)
        self._pacer = Pacer(recording.takes, is_agent=self._is_agent)
        decision_marks = [each for each in recording.refusals if not fork or each.started < fork.started]
        self._recorded_refusals = Refusals(decision_marks, self.matcher, places)
        self._results: defaultdict[str, deque[ToolCall]] = defaultdict(deque)
        for tool in (each for trace in (recording.trace, *recording.others) for each in trace.spans(ToolCall)):
            self._results[tool.request.id].append(tool)
        has_their_calls = any(take.call.side == seen.COMPACTION and take.is_playable for take in recording.takes)
        compactions = [] if has_their_calls else recording.trace.spans(Compaction)
        self._summaries = deque(each.summary for each in compactions if each.summary)  # as a log or a hook gave them
        self._chains, self._histories = Chains(), PlayedHistories()
        self._latest: tuple[RawRequest, Request, Cue] | None = None
        self.begin_run(lambda: None)

    def begin_run(self, end_agent: Callable[[], None]) -> None:
        self._end_agent = end_agent
        self._refusals = 0
        self.repeated_stop: Decision | None = None  # the recorded one that has ended this run's work
        self._has_heard_middleware = False

    def was_stopped(self, code: int) -> bool:
        """By a policy, which holds only live calls."""
        return self.has_forked and code == os.EX_TEMPFAIL

    async def before_request(self, raw: RawRequest) -> None:
        """Holds a request that matches nothing, where time may yet show that it is no miss."""
        if self.miss:
            return
        request, cue = self._read(raw)
        if self.matcher.main_take(cue) or self._purpose_of(raw, request):
            return
        if stop := self._recorded_refusals.stop_of(cue, None):  # the agent may end at once, so parallel work goes first
            await self._pacer.all_begun_before(stop.started)
        elif not (self._fork or self._is_agent):
            return
        elif not self._fork and self.matcher.was_cut_off(cue):  # the agent, or its user, is about to give it up again
            await self._pacer.quiet()
        elif any(take.is_past_the_fork and not take.call.side for take in self.matcher.rivals(cue)):
            await self._pacer.all_answered()  # its new prompt may be the fork's, or an earlier parallel call's

    def _read(self, raw: RawRequest) -> tuple[Request, Cue]:
        if not (self._latest and self._latest[0] is raw):
            request = self._chains.whole(request_in(raw, self._registry.codecs[raw.api], with_history=True))
            self._latest = raw, request, self.matcher.cue_of(request)
        return self._latest[1:]

    def on_request(self, raw: RawRequest, provider: Provider) -> Answer | None:
        """None lets it go live, which only a fork does."""
        try:
            found = self._answer(raw)
        except Exception as error:
            log.debug("the replay stumbled", exc_info=True)
            found = self._missed(Difference(f"a fault in relay: {error!r}"))
        if not isinstance(found, Decision):
            return found
        raw.decisions = [found]
        return self._answers.refusal(raw, provider, OWN_WORDS + found.reason)

    def on_hook(self, raw: RawHook, observations: Sequence[seen.Observation], origin: seen.Origin) -> Json | None:
        self.session = self.session or origin.session
        if tool := self._answers.tool_to_run(raw.payload):
            return self._answers.tool_outcome(self._result_of(tool))
        for asked in observations:
            if isinstance(asked, seen.ToolStarted) and (denial := self._recorded_refusals.denial_of(asked.request)):
                raw.decisions = [denial]
                return self._answers.denial("Denied by relay: " + denial.reason.partition(": ")[2])
            if isinstance(asked, seen.CallAnnounced) and asked.source == seen.MIDDLEWARE:
                self._has_heard_middleware = True
                if not asked.routed:
                    raw.decisions = [stop := self._missed(Difference(f"a call to {asked.upstream} would bypass relay"))]
                    return self._answers.stop(OWN_WORDS + stop.reason)
        return None

    def _answer(self, raw: RawRequest) -> Answer | Decision | None:
        if self.miss:
            return self._missed(self.miss)
        request, cue = self._read(raw)
        purpose = self._purpose_of(raw, request)
        may_be_side = self._is_agent and bool(purpose or not request.tools)
        take = None if purpose else self.matcher.main_take(cue)
        if take is None and may_be_side:
            take = self.matcher.side_take(cue, purpose)
        if stop := self._recorded_refusals.stop_of(cue, take):
            return self._stopped_again(stop, request, is_side=may_be_side)
        if take and not take.is_past_the_fork:
            return self._played(take, raw, request, cue)
        if self._fork and self._may_go_live(cue, is_side=may_be_side and take is None):
            self.has_forked = True
            self._histories.fill_in(raw, self._registry.codecs[raw.api])
            if self._fork.model and request.model == self._fork.recorded_model:
                change_model(raw, self._fork.model)
            return None
        if not may_be_side:
            return self._missed(self.matcher.difference(cue))
        if purpose == seen.COMPACTION and self._summaries and can_say(raw.api):
            answer = answer_saying(self._summaries.popleft(), request, self._registry.codecs[raw.api])
            return answer._replace(turn=partial(asyncio.sleep, 0))
        self.doubt = self.doubt or (None if purpose or cue.trail else self.matcher.difference(cue))
        return Decision(STOP, REPLAY_SIDE_CALL, "the recording has no such side call.")

    def _stopped_again(self, stop: DecisionMark, request: Request, *, is_side: bool) -> Decision:
        decision = self._recorded_refusals.repeat(stop)
        if request.tools or not is_side:  # as the enforcer judges whether a stop has ended the agent's work
            self.repeated_stop = decision
        if isinstance(stop.refused, Request) and not is_side:  # no take holds the last tools' results
            drifts = drift_of_results("the stop", stop.refused, request, self._adapter, self.places)
            self.drifts |= dict.fromkeys(drifts if stop.refused.history else ())
        self._count_refusal()
        return decision

    def _purpose_of(self, raw: RawRequest, request: Request) -> str:
        if not self._is_agent:
            return ""
        reading = self._adapter.read_traffic(lowered(raw.headers), request)
        told = (reading[1].side if reading else "") or request.side
        return told or ("other" if self._answers.is_side_call(request) else "")

    def _may_go_live(self, cue: Cue, *, is_side: bool) -> bool:
        """The first live call may have another prompt. Parallel work may still be short of the fork."""
        if not self.matcher.unused():
            return True
        if is_side:
            return self.has_forked
        may_be_earlier = any(take.is_required for take in self.matcher.rivals(cue))
        return self.matcher.main_take(cue) is not None or (self.has_forked and not may_be_earlier)

    def _played(self, take: Take, raw: RawRequest, request: Request, cue: Cue) -> Answer | Decision:
        if self.replay.skips_tools and take.call.tools and not self._has_heard_middleware:
            return self._missed(Difference("the agent has not loaded relay's plugin, so its tools would really run"))
        if not (take.call.side and self._is_agent):
            self.drifts |= dict.fromkeys(
                drift_of_results(take.name, take.call.request, request, self._adapter, self.places)
            )
        self.drifts |= dict.fromkeys(self.matcher.setup_drift(take, cue))
        if (answer := answer_of(take, request, raw.target, self._registry.codecs[raw.api], self.places)) is None:
            return self._missed(
                Difference(f"{take.name} cannot be put in this call's API", take.call.request.api, raw.api)
            )
        self.matcher.used.add(take)
        self._note_answer(raw, request, answer)
        return answer._replace(turn=partial(self._pacer.turn_of, take))

    def _note_answer(self, raw: RawRequest, request: Request, answer: Answer) -> None:
        """The next request may name this reply in place of its history."""
        codec = self._registry.codecs[raw.api]
        body = body_in(answer, codec)
        if (reply := codec.read_reply(body)) and self._chains.note(request, reply) and self._fork:
            self._histories.note(raw, reply.id, body)

    def _result_of(self, tool: ToolRequest) -> str | None:
        """None lets it run. A tool that only starts subagents does, since their calls are in the recording."""
        if self._adapter.spawn(tool) and not self.miss:
            return None
        recorded = self._results[tool.id].popleft() if self._results[tool.id] else None
        if recorded and recorded.result:
            return self.places.moved(recorded.result.captioned)
        return OWN_WORDS + self._missed(Difference(f"the recording has no result of {tool.name} ({tool.id})")).reason

    def _missed(self, difference: Difference) -> Decision:
        if not self.miss and self._wraps_an_agent:
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._end_agent)
        self.miss = self.miss or difference
        self._pacer.give_up()
        self._count_refusal()
        return Decision(STOP, REPLAY, f"the replay has left its recording: {self.miss.what}.")

    def _count_refusal(self) -> None:
        self._refusals += 1
        if self._refusals == _MOST_REFUSALS:
            self._end_agent()
