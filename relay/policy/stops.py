"""Decides whether a session's next model call must be stopped, and why."""

from relay.model.decisions import STOP, WARN, Decision
from relay.model.messages import Request
from relay.model.money import Charge
from relay.model.spans import ModelCall
from relay.policy.budgets import Budgets, Standing
from relay.policy.ledgers import Uncounted
from relay.spec.policy import COST, DAEMON, DAY, SESSION, TOKENS, Policy
from relay.util.lru import Lru

LOOP, CANNOT_HOLD = "policy.max_repeats", "policy"
_RESTART = " The daemon takes a change only when it is restarted."
_EARLIER = {DAY: "An earlier call today", SESSION: "An earlier call of this session"}


class Stops:
    """Owns the stops that no count would bring back. They hold for a whole wrapped run, or for a daemon's session."""

    def __init__(self, policy: Policy, budgets: Budgets, *, is_daemon: bool) -> None:
        self._policy = policy
        self._budgets = budgets
        self._is_daemon = is_daemon
        self._of_run: Decision | None = None
        self._held: Lru[str, Decision] = Lru(10_000)
        self._barred: dict[tuple[str, str], Decision] = {}
        self._warned: Lru[tuple[str, str], bool] = Lru(10_000)

    def standings(self, session: str) -> list[Standing]:
        return self._budgets.standings(session)

    def against(self, session: str, standings: list[Standing]) -> Decision | None:
        if held := self.held(session):
            return held
        for standing in standings:
            if standing.is_reached:
                needs_restart = self._is_daemon and standing.limit.scope != DAEMON
                reason = f"{standing} To go on, {standing.way_on}.{_RESTART if needs_restart else ''}"
                return self.stop(standing.limit.key, reason)
        for scope, calls in () if self._is_daemon else self._budgets.uncounted(session):
            if calls.unpriced_model:  # Its price, which the user can give, lifts the stop.
                return self._after_uncounted(scope, calls)
        return None

    def bars_models(self, session: str) -> bool:
        return bool(self._barred or self._budgets.uncounted(session))

    def against_model(self, request: Request, session: str) -> Decision | None:
        """Return the stop for a call of a kind that could not be counted before."""
        kinds = (request.model, request.usage_option), (request.model, "")
        for scope, calls in self._budgets.uncounted(session):
            if (calls.requested_model, calls.usage_option) in kinds:
                return self._after_uncounted(scope, calls)
        return next(filter(None, map(self._barred.get, kinds)), None)

    def held(self, session: str) -> Decision | None:
        return self._of_run or self._held.get(self._holder(session))

    def new_warnings(self, standings: list[Standing]) -> list[Decision]:
        near = [each for each in standings if each.is_near]
        new = [each for each in near if not self._warned.get((each.limit.key, each.period))]
        for each in new:
            self._warned.put((each.limit.key, each.period), True)
        return [Decision(WARN, each.limit.key, str(each)) for each in new]

    def stop(self, rule: str, reason: str) -> Decision:
        return Decision(STOP, rule, reason, self._policy.only_observes)

    def stop_run(self, cause: str) -> None:
        self._of_run = self.stop(CANNOT_HOLD, f"the policy cannot hold. {cause}")

    def note_loop(self, session: str, tool: str, *, is_hooked: bool) -> Decision:
        way_on = "send another prompt" if self._is_daemon else "resume the session with other instructions"
        repeats = f"{tool[:80]} was called {self._policy.max_repeats} times in a row with the same arguments and result"
        stop = self.stop(LOOP, f"{repeats}. To go on, {way_on}, or raise --max-repeats.")
        # With no hooks, nothing would lift a daemon's stop. Each request's history shows whether the loop goes on.
        if not self._is_daemon or (session and is_hooked):
            self._hold(session, stop)
        return stop

    def note_prompt(self, session: str) -> None:
        if self._is_daemon and (held := self.held(session)) and held.rule == LOOP:
            self._held.pop(session)

    def note_call(self, session: str, call: ModelCall) -> None:
        """Bar a kind of call that could not be counted. A call that failed may have no counts, and is seldom billed."""
        measures = (COST, TOKENS) if call.reply.usage.prompt is None else (COST,)
        if call.reply.error or not self._policy.has_limit_on(*measures):
            return
        if charge := next((each for each in call.pricing.charges if each.is_unpriced), None):
            self._note_unpriced(session, call, charge)
        elif (gaps := call.pricing.gaps) and not any(each.basis == "configured" for each in call.pricing.charges):
            mend = "Run relay prices update, or give the model a price under [prices] in config.toml that covers it."
            self._bar(session, Uncounted(f"{gaps[0].model}: {gaps[0].cause}. {mend}", call.request.model))

    def _note_unpriced(self, session: str, call: ModelCall, charge: Charge) -> None:
        if charge.basis == "uncounted":
            (gap,), option = charge.gaps, call.request.usage_option
            mend = f"Have the client set {option} to true." if option else gap.mend
            calls = Uncounted(f"{gap.model}: {gap.cause}. {mend}", call.request.model, option)
        else:
            calls = Uncounted.of_unpriced(charge)._replace(requested_model=call.request.model)
        self._budgets.note_uncounted(session, calls)
        self._bar(session, calls)

    def _bar(self, session: str, calls: Uncounted) -> None:
        cause = f"{calls.cause} Or set --max-calls instead."
        if self._is_daemon:  # other clients go on with other models
            stop = self.stop(CANNOT_HOLD, f"the policy cannot hold. {cause}{_RESTART}")
            self._barred[calls.requested_model, calls.usage_option] = stop
        else:
            self.note_blindness(session, cause)

    def note_blindness(self, session: str, cause: str) -> Decision:
        return self._hold(session, self.stop(CANNOT_HOLD, f"the policy cannot hold. {cause}"))

    def note_helplessness(self, session: str, cause: str) -> Decision:
        """Stop a run that made a call which relay could not refuse. A daemon cannot end its agent, so it only warns."""
        if self._is_daemon:
            return Decision(WARN, CANNOT_HOLD, f"the policy cannot hold. {cause}")
        return self.note_blindness(session, cause)

    def _hold(self, session: str, stop: Decision) -> Decision:
        return self.held(session) or self._held.put(self._holder(session), stop)

    def _holder(self, session: str) -> str:
        return session if self._is_daemon else ""

    def _after_uncounted(self, scope: str, calls: Uncounted) -> Decision:
        cause = f"{_EARLIER[scope]} could not be counted. {calls.cause} Or limit only max_calls in [policy.{scope}]."
        return self.stop(CANNOT_HOLD, f"the policy cannot hold. {cause}{_RESTART if self._is_daemon else ''}")
