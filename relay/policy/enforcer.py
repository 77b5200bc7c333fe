"""Answers the gateway's two questions: may this model call go ahead, and what is the reply to this hook?"""

import asyncio
import contextlib
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TYPE_CHECKING

from relay.apis import urls
from relay.model import observations as seen
from relay.model.captures import RunInfo
from relay.model.decisions import OWN_WORDS, REWRITE, Decision
from relay.model.messages import Request
from relay.model.raw import RawHook, RawRequest, RawResponse, lowered
from relay.model.spans import ModelCall
from relay.policy.budgets import CANNOT_HOLD, Budgets, Stops
from relay.policy.hooks import HookContext, HookJudge
from relay.policy.ledgers import Standing
from relay.policy.loops import Loops
from relay.policy.meter import Meter, warm_up
from relay.policy.traffic import Caller, Callers, request_in
from relay.prices.pricing import Prices
from relay.spec.adapter import Answers, LocalResponse
from relay.spec.api import Provider
from relay.spec.codec import Codec
from relay.spec.policy import Policy
from relay.spec.registry import Registry
from relay.util.health import Health
from relay.util.jsonio import Json, dumps_exact
from relay.util.lru import Lru
from relay.util.structs import Struct, field
from relay.util.text import plural

if TYPE_CHECKING:
    from relay.policy.replay.playback import Playback

log = logging.getLogger("relay")
_SIGNED = "AWS4-"
_MOST_REFUSALS = 100  # by then something makes the agent go on, whatever it is told
_FAIL_CLOSED = "policy.fail_closed"
_UNDECIDED = "policy not applied"
_NO_HOOKS = (
    "tool rules do not hold, since the agent has run none of relay's hooks. "
    "Have its hooks switched on, or set fail_closed = false under [policy]."
)
_REFRESH_SECONDS = 0.5
_SENDING_SECONDS = 0.01  # By then a call is on its way, and making its estimate does not delay it.
_WAIT_SECONDS = 0.05  # A waiting call must poll, since no event tells of room that another process makes.


def _add_markers(raw: RawRequest, codec: Codec, *, only_observes: bool) -> list[Decision]:
    """Add cache markers to a request that has none. One that is signed or compressed is left as it is."""
    headers = lowered(raw.headers)
    if "content-encoding" in headers or headers.get("authorization", "").startswith(_SIGNED):
        return []
    if (marked := codec.with_cache_markers(raw.body, raw.upstream)) is None:
        return []
    body, number = marked
    if not only_observes:
        raw.body = dumps_exact(body)
    return [Decision(REWRITE, "adaptive.acg", f"added {plural(number, 'cache marker')}.", only_observes)]


class PolicyOutcome(Struct):
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # by each decision's name and rule
    first: dict[tuple[str, str], Decision] = {}  # of each of those
    refusals: int = 0
    has_stopped_work: bool = False  # and not only a side call, such as one for a title
    on_first: Callable[[Decision], None] = lambda _: None
    end_agent: Callable[[], None] = lambda: None  # for when no answer will stop it

    def note(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions:
            self.counts[key := (decision.name, decision.rule)] += 1
            if key not in self.first:
                self.first[key] = decision
                self.on_first(decision)
            self.refusals += decision.stops
            if decision.stops and self.refusals == _MOST_REFUSALS:
                self.end_agent()


class Enforcer:
    """Owns one run's decisions. It writes each into the request or hook that it answers."""

    def __init__(
        self,
        policy: Policy,
        registry: Registry,
        run: RunInfo,
        agent: str,
        budgets: Budgets,
        prices: Prices,
        health: Health,
        playback: "Playback | None" = None,
    ) -> None:
        """`agent` is the one that the run wraps, if any."""
        self.policy = policy
        self.playback = playback
        self.failure_mode = "closed" if playback else policy.failure_mode
        self.outcome = PolicyOutcome()
        self._latest_session = ""
        self._registry = registry
        self._run = run
        self._agent = agent
        # An agent's hooks tell of its loops, whatever its calls travel by.
        self.refuses_unread = bool(policy.limits or (policy.max_repeats and not agent)) and not policy.only_observes
        self.awaits_first_hook = policy.guards_tools and bool(agent)  # An enforcer that takes over a run clears it.
        self._budgets = budgets
        self._health = health
        self._answers = defaultdict(Answers, {each.name: each.answers() for each in registry.agents})
        self._callers = Callers(registry, agent, run.project)
        self._stops = Stops(policy, budgets, is_daemon=not run.wraps_a_program)
        self._meter = Meter(
            registry.codecs, lambda caller: prices.in_folder(self._callers.folder_of(caller)), budgets, self._note_call
        )
        self._loops = Loops(policy.max_repeats, registry.adapters.unknown.injected_prefixes)
        self._hooks = HookJudge(policy, self._callers, self._stops, self._meter, self._loops, self._end_agent)
        self._unshown: Lru[str, list[Decision]] = Lru(256)  # each session's warnings, until a hook can show them
        self._fault = ""  # in counting, since the last decision
        budgets.refresh()
        if policy.may_stop:
            warm_up(prices)

    @contextlib.asynccontextmanager
    async def running(self, note: Callable[..., None]) -> AsyncIterator[None]:
        """Keep reading what other runs have stored, and giving `note` the budgets. At the end, count what is left."""
        with contextlib.closing(self._budgets):
            task = asyncio.create_task(self._refresh_budgets(note))
            try:
                yield
            finally:
                task.cancel()
                self.catch_up()
                self._meter.count_unfetched()

    async def _refresh_budgets(self, note: Callable[..., None]) -> None:
        while self.policy.limits:
            standings = [each.as_json() for each in self._budgets.standings(self._latest_session)]
            await asyncio.to_thread(note, budgets=standings)
            await asyncio.sleep(_REFRESH_SECONDS)
            await asyncio.to_thread(self._budgets.refresh)

    async def on_request(
        self, raw: RawRequest, response: RawResponse, provider: Provider, *, is_ours: bool
    ) -> LocalResponse | None:
        """Judge a request that may be billed. Return None to let it go, perhaps with another body and after a wait.

        `raw.api` is empty if relay cannot read the request. `response` is filled as it comes.
        """
        if raw.api and self.playback and (played := await self.playback.on_request(raw, provider)):
            return played
        caller = Caller()
        try:
            caller = self._callers.of_request(raw)._replace(is_recorded_elsewhere=not is_ours)
            decisions = await self._judge(raw, caller) if raw.api else self._judge_unread(raw, caller)
        except Exception as error:
            decisions = self._undecided(_described(error))
        if stop := next((each for each in decisions if each.stops), None):
            self._meter.release(raw.exchange)
            self.outcome.has_stopped_work |= self._ends_work(raw, caller) if raw.api else not caller.agent
        elif raw.api:
            decisions += self._admit(raw, response, caller)
        raw.decisions = [*raw.decisions, *decisions]
        self.outcome.note(decisions)
        return self._answers[caller.agent].refusal(raw, provider, OWN_WORDS + stop.reason) if stop else None

    def on_response(self, response: RawResponse) -> None:
        self._meter.ended(response)

    def on_hook(self, raw: RawHook) -> Json:
        self.awaits_first_hook = False
        context = HookContext(raw, seen.Origin(), "", self._answers[raw.agent], self._registry.adapters[raw.agent])
        observations: list[seen.Observation] = []
        try:
            observations, context.origin = context.adapter.read_hook(raw.payload, self._run)
            context.session = self._latest_session = self._callers.session_of_hook(context.origin, observations)
            self.catch_up()
            for observation in observations:
                self._hooks.judge(context, observation)
            self._warn(context)
            doubt = self._take_doubt() if any(map(_asks_about_a_call, observations)) else ""
        except Exception as error:
            doubt = _described(error)
        for stop in self._undecided(doubt):
            _fail_closed(context, observations, stop)
        raw.decisions = context.decisions
        self.outcome.has_stopped_work |= any(each.stops for each in raw.decisions)
        self.outcome.note(raw.decisions)
        return (self.playback and self.playback.on_hook(raw, observations, context.origin)) or context.reply

    def stop_run(self, cause: str) -> None:
        """Have a budget or loop guard refuse every further model call. `cause` is whole sentences, with the way on."""
        self._stops.note_unenforceable("", cause)

    def catch_up(self) -> None:
        """Count the calls that have ended, so that the next call need not wait for that."""
        try:
            self._meter.catch_up()
        except Exception as error:
            self._fault = _described(error)

    def pending_stop(self) -> Decision | None:
        """Return the stop that the next call would have met, if any."""
        self.catch_up()
        return self._stops.held(self._latest_session)

    async def _judge(self, raw: RawRequest, caller: Caller) -> list[Decision]:
        """Judge a model call. Estimates never stop it: they only make it wait until the true figures are in."""
        # An agent runs a hook for its prompt before any work, unless settings that no launcher sees forbid it.
        if self.awaits_first_hook and not _is_side_call(self._read(raw), caller):
            return [self._stops.stop(CANNOT_HOLD, _NO_HOOKS)]
        if not self.policy.may_stop:
            return []
        session = self._latest_session = caller.session
        while True:
            self.catch_up()
            has_room = self._meter.reserve(raw.exchange, caller, raw)
            standings = self._standings_of(caller)
            stop = self._stops.against(session, standings)
            stop = stop or self._stops.against_model(session, lambda: self._read(raw, with_history=False))
            if stop or has_room:
                break
            await asyncio.sleep(_WAIT_SECONDS)
        stop = stop or self._loop_in(raw, caller)
        if stop and not self._must_pass(raw, caller):
            return [stop]
        return self._new_warnings(session, standings) + self._undecided(self._take_doubt())

    def _judge_unread(self, raw: RawRequest, caller: Caller) -> list[Decision]:
        """Judge a request that no codec reads. Most of an agent's are its own bookkeeping, which always passes."""
        if not self.policy.may_stop or urls.cancels_work(raw.target):
            return []
        if caller.agent and not urls.asks_a_model(raw.target, raw.body):
            return []
        if self._agent and not caller.session:
            caller = caller._replace(session=self._latest_session)
        self.catch_up()
        stop = self._stops.against(caller.session, self._standings_of(caller)) or self._against_unread(raw, caller)
        if not (stop and stop.stops):
            self._meter.began(caller)
        return [stop] if stop else []

    def _standings_of(self, caller: Caller) -> list[Standing]:
        """Return the caller's standings. A call with no session here may have one at the relay that records it."""
        if not caller.is_recorded_elsewhere:
            return self._budgets.standings(caller.session)
        return [each.before_a_counted_call() for each in self._budgets.standings(caller.session or None)]

    def _against_unread(self, raw: RawRequest, caller: Caller) -> Decision | None:
        if self._budgets.limits_spend:
            harm = "count what it uses. To let it through, limit only --max-calls"
        elif self.policy.max_repeats and not caller.agent and urls.involves_tools(raw.body):
            harm = "see its tool calls. To let it through, set --max-calls in place of --max-repeats"
        else:
            return None
        path = urls.path_without_ids(raw.target)
        return self._stops.stop(CANNOT_HOLD, f"relay does not read the API at {path}, so it cannot {harm}.")

    def _must_pass(self, raw: RawRequest, caller: Caller) -> bool:
        candidates = [self._answers[caller.agent]] if caller.agent else self._answers.values()
        return any(each.must_pass(raw) for each in candidates)

    def _read(self, raw: RawRequest, *, with_history: bool = True) -> Request:
        return request_in(raw, self._registry.codecs[raw.api], with_history=with_history)

    def _ends_work(self, raw: RawRequest, caller: Caller) -> bool:
        """Tell whether a refusal ends the agent's work. It goes on without a title, but not without a compaction."""
        if not _is_side_call(request := self._read(raw), caller):
            return True
        reading = self._registry.adapters[caller.agent].read_traffic(lowered(raw.headers), request)
        return reading is not None and reading[1].side == seen.COMPACTION

    def _loop_in(self, raw: RawRequest, caller: Caller) -> Decision | None:
        if not self._loops.has_suspects:
            return None
        tool = self._loops.loop_in(self._read(raw), self._registry.adapters[caller.agent])
        return self._stops.note_loop(caller.session, tool, is_hooked=False) if tool else None

    def _admit(self, raw: RawRequest, response: RawResponse, caller: Caller) -> list[Decision]:
        try:
            if self.policy.may_stop:
                self._meter.began(caller, raw, response)
            if self._budgets.limits_spend:
                asyncio.get_running_loop().call_later(_SENDING_SECONDS, self.catch_up)
            if self.policy.adds_cache_markers and not caller.is_recorded_elsewhere:
                return _add_markers(raw, self._registry.codecs[raw.api], only_observes=self.policy.only_observes)
        except Exception as error:
            self._health.count(_UNDECIDED, _described(error))
        return []

    def _note_call(self, caller: Caller, call: ModelCall) -> None:
        self._stops.note_call(caller.session, call)
        self._loops.note_call(call.request, call.reply, self._registry.adapters[caller.agent])

    def _warn(self, context: HookContext) -> None:
        context.decisions += self._new_warnings(context.session, self._budgets.standings(context.session))
        if (unshown := self._unshown.get(context.session)) and not context.reply:
            text = "relay: " + " ".join(each.reason for each in unshown)
            if notice := context.answers.notice(context.raw.payload, text):
                context.reply = notice
                self._unshown.pop(context.session)

    def _new_warnings(self, session: str, standings: list[Standing]) -> list[Decision]:
        if warnings := self._stops.new_warnings(standings):
            self._unshown.put(session, [*(self._unshown.get(session) or ()), *warnings])
        return warnings

    def _take_doubt(self) -> str:
        fault, self._fault = self._fault, ""
        return fault or self._budgets.doubts.first()

    def _undecided(self, cause: str) -> list[Decision]:
        if not cause:
            return []
        self._health.count(_UNDECIDED, cause)
        reason = f"it cannot decide: {cause}. Run relay doctor, or set fail_closed = false under [policy]."
        return [self._stops.stop(_FAIL_CLOSED, reason)] if self.policy.fails_closed else []

    def _end_agent(self) -> None:
        if not self.policy.only_observes:
            self.outcome.end_agent()


def _is_side_call(request: Request, caller: Caller) -> bool:
    """Tell a side call by its lack of tools. An agent's main calls offer some, unless the provider keeps them."""
    return bool(caller.agent) and not (request.tools or request.is_partial)


def _asks_about_a_call(observation: seen.Observation) -> bool:
    return isinstance(observation, seen.CallAnnounced) and observation.source == seen.MIDDLEWARE


def _fail_closed(context: HookContext, observations: list[seen.Observation], stop: Decision) -> None:
    for each in observations:
        if isinstance(each, seen.ToolStarted):
            context.deny(stop.rule, each.request, stop.reason, observed=stop.observed)
        elif _asks_about_a_call(each):
            context.stop(stop)


def _described(error: Exception) -> str:
    log.debug("the enforcer stumbled", exc_info=error)
    return f"a fault in relay: {type(error).__name__}"
