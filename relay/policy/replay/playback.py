"""Answers requests and hooks from a recording, and notes where the agent departs from it."""

import asyncio
import logging
import math
import os
import secrets
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from relay.apis.replies import ReplyParts, can_render, whole_reply, written_reply
from relay.model import observations as seen
from relay.model.captures import LogCapture, ResponseCapture
from relay.model.decisions import OWN_WORDS, REPLAY, REPLAY_SIDE_CALL, STOP, Decision
from relay.model.entries import Call
from relay.model.messages import Request, ToolRequest
from relay.model.raw import RawHook, RawRequest, lowered
from relay.model.spans import Compaction, DecisionMark, ToolCall
from relay.policy.replay.fork import Fork
from relay.policy.replay.matcher import Cue, Difference, Matcher, is_same
from relay.policy.replay.pacer import Pacer
from relay.policy.replay.places import Places
from relay.policy.replay.recording import RecordedCall, Recording
from relay.policy.traffic import request_in
from relay.spec.adapter import Answers, LocalResponse
from relay.spec.agent import AgentSpec
from relay.spec.api import Provider
from relay.spec.codec import Codec
from relay.spec.launch import Replay
from relay.spec.registry import Registry
from relay.tracker.conversations import Chains
from relay.util.jsonio import Json, as_text, dumps, parse_object
from relay.util.structs import replace

log = logging.getLogger("relay")
_GRACE_SECONDS = 5  # after a miss, for an agent to end by itself
_MOST_REFUSALS = 100  # for a program, which may have work to save


def answer_of(
    stored: RecordedCall, request: Request, target: str, codec: Codec, places: Places
) -> LocalResponse | None:
    """Return a recorded reply, in its own bytes if nothing must change, or None if it cannot be put in this API."""
    source = stored.source
    if isinstance(source, ResponseCapture) and stored.is_refusal:
        body = _bytes(source.text or source.stream or "") if source.body is None else dumps(source.body)
        return LocalResponse(source.status or 200, body, "text/plain" if source.body is None else "application/json")
    if (recorded := _body_of(stored, codec)) is None:
        return None
    moved = places.moved_json(recorded)
    if not request.streamed:
        return LocalResponse(200, dumps(moved))
    stream, content_type = codec.stream_of(moved, target)
    if isinstance(source, ResponseCapture) and source.stream and source.api == codec.api and moved == recorded:
        is_framed_alike = stream.startswith(b"[") == source.stream.lstrip().startswith("[")
        stream = _bytes(source.stream) if is_framed_alike else stream
    return LocalResponse(200, stream, content_type)


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _body_of(stored: RecordedCall, codec: Codec) -> Json | None:
    match stored.source:
        case ResponseCapture() as source if source.api == codec.api:
            return assembly.body if (assembly := codec.assembled(source)) else None
        case LogCapture(entry=Call() as logged) if logged.api == codec.api:
            return logged.reply | {"id": logged.reply.get("id") or f"replay_{stored.call.number}"}
    return _said_again(stored, codec.api) if can_render(codec.api) else None


def _said_again(stored: RecordedCall, api: str) -> Json:
    """Render a reply that only hooks saw, or that came in another API. Its unsigned reasoning is left out."""
    said, usage = stored.call.reply.message, stored.call.reply.own_usage
    tools = [tool for tool in said.tool_requests if not tool.run_by_provider]
    words = ReplyParts(
        said.text,
        tools=[(tool.name, tool.arguments) for tool in tools],
        tool_ids=[tool.id for tool in tools],
        prompt_tokens=usage.prompt or 0,
        cached_tokens=usage.cache_read or 0,
        completion_tokens=usage.completion or 0,
    )
    return whole_reply(api, words, stored.call.model, f"replay{stored.call.number}")


class Refusals:
    """Repeats what a policy refused in the recording, and owns which of the stops have been repeated."""

    def __init__(self, decision_marks: list[DecisionMark], matcher: Matcher, places: Places) -> None:
        self._matcher = matcher
        self._places = places
        self._denials = [each for each in decision_marks if Decision.read(each.data).denies]
        self._stops = {each: self._cue_of(each) for each in decision_marks if Decision.read(each.data).stops}
        self._repeated: set[DecisionMark] = set()

    def _cue_of(self, stop: DecisionMark) -> Cue | None:
        request = stop.refused
        if isinstance(request, Request) and request.history and not request.incomplete:
            return self._matcher.cue_of(request)
        return None

    def stop_of(self, cue: Cue, stored: RecordedCall | None) -> DecisionMark | None:
        """Find the stop that a call met. `stored` matches the call too, if a later run made it again."""
        stops = [stop for stop in self._stops if self._is_stopped_by(stop, cue, has_match=stored is not None)]
        if stored:
            stops = [stop for stop in stops if stop not in self._repeated and stop.started < stored.call.started]
        return min(stops, key=self._repeated.__contains__, default=None)

    def _is_stopped_by(self, stop: DecisionMark, cue: Cue, *, has_match: bool) -> bool:
        if recorded := self._stops[stop]:
            return recorded.key == cue.key and is_same(recorded.prompts, cue.prompts)
        # The stop came by a hook that did not hold the request, so only its place in time tells.
        is_due = all(stored.call.started > stop.started for stored in self._matcher.unused())
        return cue.has_tools and not has_match and is_due

    def repeat(self, stop: DecisionMark) -> Decision:
        self._repeated.add(stop)
        return Decision.read(stop.data)

    def denial_of(self, tool: ToolRequest) -> Decision | None:
        """Find a tool call's recorded denial: by its id, or by its arguments if the hook has an id of its own."""
        has_models_id = tool.id in self._matcher.given_ids
        for denial in self._denials:
            denied = denial.refused
            if isinstance(denied, ToolRequest) and (
                denied.id == tool.id if has_models_id else is_same(self._text_of(denied), self._text_of(tool))
            ):
                return Decision.read(denial.data)
        return None

    def _text_of(self, tool: ToolRequest) -> str:
        return self._places.neutral(f"{tool.name}({as_text(tool.arguments)})")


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
        apis = frozenset(getattr(stored.source, "api", stored.call.request.api) for stored in recording.calls)
        self.replay = Replay(fork is None, skips_tools, recording.trace.model, apis)
        self.miss: Difference | None = None  # the first; every call after it is refused
        self.doubt: Difference | None = None  # of the first call that was refused as a side call
        self.has_forked = False
        self.session = ""  # as the agent names it
        self.places, self._registry, self._fork = places, registry, fork
        self._adapter = registry.adapters[recording.trace.agent]
        self._is_agent = self._adapter is not registry.adapters.unknown
        self._answers = next((each.answers() for each in registry.agents if each.name == self._adapter.name), Answers())
        self._wraps_an_agent = agent is not None
        self.matcher = Matcher(recording.calls, self._adapter, places, is_agent=self._is_agent)
        self._pacer = Pacer(recording.calls, is_agent=self._is_agent)
        decision_marks = [each for each in recording.refusals if not fork or each.started < fork.call.started]
        self._recorded_refusals = Refusals(decision_marks, self.matcher, places)
        self._results: defaultdict[str, deque[ToolCall]] = defaultdict(deque)
        for tool in (each for trace in (recording.trace, *recording.others) for each in trace.spans(ToolCall)):
            self._results[tool.request.id].append(tool)
        has_their_calls = any(stored.call.side == seen.COMPACTION and stored.is_playable for stored in recording.calls)
        compactions = [] if has_their_calls else recording.trace.spans(Compaction)
        self._summaries = deque(each.summary for each in compactions if each.summary)  # as a log or a hook gave them
        self._chains = Chains()
        self.begin_run(lambda: None)

    def begin_run(self, end_agent: Callable[[], None]) -> None:
        self._end_agent = end_agent
        self._refusals = 0
        self.repeated_stop: Decision | None = None  # the recorded one that has ended this run's work
        self._has_heard_middleware = False

    def abandon(self) -> None:
        """Refuse every call from now on, even in a fork. A keeper does, which cannot know how far the replay got."""
        self.replay = replace(self.replay, is_offline=True)
        self.miss = Difference("the relay command that played it has ended. To start over, run relay replay again")

    def was_stopped(self, code: int) -> bool:
        """Tell whether a policy stopped the run. It can stop only live calls."""
        return self.has_forked and code == os.EX_TEMPFAIL

    async def on_request(self, raw: RawRequest, provider: Provider) -> LocalResponse | None:
        """Answer a request from the recording. Return None to let it go live, which only a fork does."""
        try:
            found = await self._answer(raw)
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

    async def _answer(self, raw: RawRequest, *, may_wait: bool = True) -> LocalResponse | Decision | None:
        if self.miss:
            return self._missed(self.miss)
        codec = self._registry.codecs[raw.api]
        request = self._chains.whole(request_in(raw, codec, with_history=True))
        cue, purpose = self.matcher.cue_of(request), self._purpose_of(raw, request)
        stored = None if purpose else self.matcher.match_main(cue)
        if may_wait and not (stored or purpose) and (wait := self._wait_for(cue)):
            await wait
            return await self._answer(raw, may_wait=False)
        may_be_side = self._is_agent and bool(purpose or not request.tools)
        if stored is None and may_be_side:
            stored = self.matcher.match_side(cue, purpose)
        if stop := self._recorded_refusals.stop_of(cue, stored):
            return self._stopped_again(stop, request, is_side=may_be_side)
        if stored and not stored.is_past_the_fork:
            return self._played(stored, raw, request, cue)
        if self._fork and self._may_go_live(cue, is_side=may_be_side and stored is None):
            self.has_forked = True
            self._fork.make_live(raw, request.model, codec)
            return None
        if not may_be_side:
            return self._missed(self.matcher.difference(cue))
        if purpose == seen.COMPACTION and self._summaries and can_render(raw.api):
            reply = raw.api, ReplyParts(self._summaries.popleft()), request.model, f"replay{secrets.token_hex(8)}"
            body, content_type = written_reply(*reply, is_streamed=request.streamed)
            return LocalResponse(200, body, content_type, turn=partial(asyncio.sleep, 0))
        self.doubt = self.doubt or (None if purpose or cue.trail else self.matcher.difference(cue))
        return Decision(STOP, REPLAY_SIDE_CALL, "the recording has no such side call.")

    def _wait_for(self, cue: Cue) -> Awaitable[None] | None:
        """Return the wait that may yet show that a request which matches nothing is no miss."""
        if stop := self._recorded_refusals.stop_of(cue, None):  # the agent may end at once, so parallel work goes first
            return self._pacer.all_begun_before(stop.started)
        if self._is_agent and not self._fork and self.matcher.was_cut_off(cue):  # it is about to be given up again
            return self._pacer.quiet()
        if any(stored.is_past_the_fork and not stored.call.side for stored in self.matcher.rivals(cue)):
            return self._pacer.all_begun_before(math.inf)  # its new prompt may be the fork's, or a parallel call's
        return None

    def _stopped_again(self, stop: DecisionMark, request: Request, *, is_side: bool) -> Decision:
        decision = self._recorded_refusals.repeat(stop)
        if request.tools or not is_side:  # as the enforcer judges whether a stop has ended the agent's work
            self.repeated_stop = decision
        if isinstance(stop.refused, Request) and stop.refused.history and not is_side:
            self.matcher.compare_results("the stop", stop.refused, request)  # no recorded call holds these results
        self._count_refusal()
        return decision

    def _purpose_of(self, raw: RawRequest, request: Request) -> str:
        if not self._is_agent:
            return ""
        reading = self._adapter.read_traffic(lowered(raw.headers), request)
        told = (reading[1].side if reading else "") or request.side
        return told or ("other" if self._answers.is_side_call(request) else "")

    def _may_go_live(self, cue: Cue, *, is_side: bool) -> bool:
        """Tell whether a call is past the fork. The first may have a new prompt, and parallel work may lag behind."""
        if not self.matcher.unused():
            return True
        if is_side:
            return self.has_forked
        may_be_earlier = any(stored.is_required for stored in self.matcher.rivals(cue))
        return self.matcher.match_main(cue) is not None or (self.has_forked and not may_be_earlier)

    def _played(self, stored: RecordedCall, raw: RawRequest, request: Request, cue: Cue) -> LocalResponse | Decision:
        if self.replay.skips_tools and stored.call.tools and not self._has_heard_middleware:
            return self._missed(Difference("the agent has not loaded relay's plugin, so its tools would really run"))
        if not (stored.call.side and self._is_agent):
            self.matcher.compare_results(stored.name, stored.call.request, request)
        self.matcher.drifts |= dict.fromkeys(self.matcher.setup_drift(stored, cue))
        codec = self._registry.codecs[raw.api]
        if (answer := answer_of(stored, request, raw.target, codec, self.places)) is None:
            what = f"{stored.name} cannot be put in this call's API"
            return self._missed(Difference(what, stored.call.request.api, raw.api))
        self.matcher.used.add(stored)
        # The reply is remembered, since the next request may name it in place of its history.
        body = codec.assemble(answer.body).body if codec.is_stream(answer.body) else parse_object(answer.body) or {}
        if (reply := codec.read_reply(body)) and self._chains.note(request, reply) and self._fork:
            self._fork.note_played(raw, reply.id, body)
        return answer._replace(turn=partial(self._pacer.turn_of, stored))

    def _result_of(self, tool: ToolRequest) -> str | None:
        """Return a tool's recorded result, or None to run one that starts subagents, whose calls are recorded."""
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
