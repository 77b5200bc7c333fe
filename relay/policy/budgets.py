"""Counts how much of each limit is used or reserved, and decides whether a session's next call must be stopped."""

import contextlib
import sqlite3
from collections import defaultdict
from collections.abc import Hashable, Iterator
from datetime import date
from typing import NamedTuple

from relay.model.decisions import STOP, WARN, Decision
from relay.model.messages import Request
from relay.model.money import Charge
from relay.model.spans import ModelCall
from relay.policy.ledgers import Amount, Ledger, Ledgers, Uncounted, UncountedCalls, used
from relay.policy.stored_spend import Spent, StoredSpend
from relay.policy.traffic import Caller
from relay.spec.policy import CALLS, COST, DAEMON, DAY, RUN, SESSION, TOKENS, Limit, Policy
from relay.util.clock import Clock
from relay.util.errors import RelayError
from relay.util.jsonio import Json
from relay.util.lru import Lru

_NEARLY = 0.8
_NEGLIGIBLE = 0.01
_UNNAMED = "the calls that name no session have"
_SUBJECTS = {RUN: "this run has", DAEMON: "this daemon has", SESSION: "this session has", DAY: "today's runs have"}
_USES = {COST: "cost {}", TOKENS: "used {} tokens", CALLS: "made {} model calls"}

LOOP, CANNOT_HOLD = "policy.max_repeats", "policy"
_RESTART = " The daemon takes a change only when it is restarted."
_EARLIER = {DAY: "An earlier call today", SESSION: "An earlier call of this session"}


class Standing(NamedTuple):
    limit: Limit
    used: float
    period: str  # the session or the day

    @property
    def is_reached(self) -> bool:
        return self.used >= self.limit.most

    @property
    def left(self) -> float:
        return self.limit.most - self.used

    @property
    def is_near(self) -> bool:
        return self.used >= _NEARLY * self.limit.most and not self.is_reached

    def before_a_counted_call(self) -> "Standing":
        """Leave out the call that is being judged, which another relay has counted for its day and its session."""
        is_shared = self.limit.measure == CALLS and self.limit.scope in (DAY, SESSION)
        return self._replace(used=self.used - 1) if is_shared and self.used else self

    def as_json(self) -> Json:
        limit = self.limit
        return {"scope": limit.scope, "measure": limit.measure, "limit": limit.most, "used": self.used}

    def __str__(self) -> str:
        limit = self.limit
        use = _USES[limit.measure].format(limit.spelled(self.used)).replace("made 1 model calls", "made 1 model call")
        subject = _UNNAMED if self._is_of_unnamed_calls else _SUBJECTS[limit.scope]
        return f"{subject} {use}, and the limit is {limit.spelled(limit.most)}."

    @property
    def way_on(self) -> str:
        key, flag = self.limit.key, f"--max-{self.limit.measure}"
        if self._is_of_unnamed_calls:
            return f"send a session's name in the header x-nemo-relay-session-id, or raise {key} in config.toml"
        return {
            RUN: f"resume the session in a new run, whose budget {flag} sets",
            DAEMON: f"restart the daemon, whose budget {flag} sets",
            SESSION: f"start a new session, or raise {key} in config.toml and resume",
            DAY: f"wait for tomorrow, or raise {key} in config.toml and resume",
        }[self.limit.scope]

    @property
    def _is_of_unnamed_calls(self) -> bool:
        return self.limit.scope == SESSION and not self.period


class Budgets:
    """Owns this run's spend. Another run's is the more of what the store and a ledger have of it."""

    def __init__(
        self, policy: Policy, run: str, stored: StoredSpend, ledgers: Ledgers, uncounted: UncountedCalls, clock: Clock
    ) -> None:
        self.doubts: dict[str, str] = {}  # why a figure may be short, by its source
        self.limits_spend = policy.has_limit_on(COST, TOKENS)
        self._limits = limits = policy.limits
        self._only_observes = policy.only_observes
        self._scopes = {limit.scope for limit in limits}
        self._scopes_of_spend = {limit.scope for limit in limits if limit.measure != CALLS}
        self._scopes_of_cost = {limit.scope for limit in limits if limit.measure == COST}
        self._run = run
        self._stored = stored
        self._ledgers = ledgers
        self._uncounted = uncounted
        self._clock = clock
        self._in_run = Amount()
        self._in_sessions: Lru[str, Amount] = Lru(10_000)
        self._before_run: Lru[str, Spent] = Lru(10_000)  # by session
        self._own_day: tuple[date | None, Amount] = None, Amount()
        self._stored_day: tuple[date | None, Spent] = None, Spent()
        self._reservations: dict[Hashable, tuple[Caller, Amount]] = {}
        self._reserved: defaultdict[tuple[str, str], Amount] = defaultdict(Amount)  # their sums, by `_pools_of`

    def add(self, caller: Caller, amount: Amount) -> None:
        self._in_run.update(amount)
        if caller.is_recorded_elsewhere:
            return
        session = caller.session
        (self._in_sessions.get(session) or self._in_sessions.put(session, Amount())).update(amount)
        day = self._today()
        self._own_day = day, self._own_on(day) + amount
        limited = {limit.scope for limit in self._limits if amount[limit.measure]}
        for scope, ledger in self._ledgers_of(caller, limited).items():
            with self._noting_doubt(f"the {scope}'s ledger cannot be written"):
                ledger.add(amount)

    def standings(self, session: str | None) -> list[Standing]:
        """Return how each limit stands.

        The calls that name no session count as one; with None, no session's limit applies.
        """
        periods = {RUN: ("", self._in_run), DAEMON: ("", self._in_run)}
        if DAY in self._scopes:
            periods[DAY] = str(day := self._today()), self._of_day(day)
        if SESSION in self._scopes and session is not None:
            periods[SESSION] = session, self._of_session(session)
        limits = ((limit, *periods[limit.scope]) for limit in self._limits if limit.scope in periods)
        return [Standing(limit, used(amount, limit.measure), period) for limit, period, amount in limits]

    def has_room(self, caller: Caller, besides: Hashable = None) -> bool:
        """Tell whether the calls in flight leave some of each limit, so that one more would still be let go."""
        if self._only_observes:
            return True
        own = self.reservation(besides)
        ledgers = self._ledgers_of(caller, self._scopes_of_spend)
        for standing in self._standings_on_spend(caller):
            scope = standing.limit.scope
            reserved = self._reserved.get(_pools_of(caller)[scope], Amount()) - own
            reserved += ledgers[scope].reserved() if scope in ledgers else Amount()
            if not standing.is_reached and used(reserved, standing.limit.measure) >= standing.left:
                if scope in ledgers:
                    ledgers[scope].drop_stale_reservations(self._clock())
                return False
        return True

    def is_negligible(self, caller: Caller, amount: Amount) -> bool:
        """Tell whether so much is left of each limit that an error in `amount` does not matter."""
        standings = self._standings_on_spend(caller)
        return all(used(amount, each.limit.measure) < _NEGLIGIBLE * each.left for each in standings)

    def reserve(self, key: Hashable, caller: Caller, amount: Amount) -> bool:
        """Try to reserve. It writes and then looks, so of two processes that reserve at once, one sees the other."""
        self.set_reservation(key, caller, amount)
        if self._ledgers_of(caller, self._scopes_of_spend) and not self.has_room(caller, besides=key):
            self.release(key)
        return key in self._reservations

    def reservation(self, key: Hashable) -> Amount:
        return self._reservations[key][1] if key in self._reservations else Amount()

    def set_reservation(self, key: Hashable, caller: Caller, amount: Amount) -> None:
        former, self._reservations[key] = self.reservation(key), (caller, amount)
        for pool in set(_pools_of(caller).values()):
            self._reserved[pool] = self._reserved[pool] + amount - former
            if not self._reserved[pool]:
                del self._reserved[pool]
        if amount == former:
            return
        for scope, ledger in self._ledgers_of(caller, self._scopes_of_spend).items():
            with self._noting_doubt(f"the {scope}'s ledger cannot be written"):
                ledger.note_reserved(self._reserved.get(_pools_of(caller)[scope], Amount()), self._clock())

    def release(self, key: Hashable) -> None:
        if key in self._reservations:
            self.set_reservation(key, self._reservations[key][0], Amount())
            del self._reservations[key]

    def note_uncounted(self, session: str, calls: Uncounted) -> None:
        for period in self._lasting_periods(session).values():
            with self._noting_doubt("an uncounted call cannot be noted"):
                self._uncounted.add(period, calls)

    def uncounted(self, session: str) -> list[tuple[str, Uncounted]]:
        """Return the calls of other runs that a limit could not count, each after that limit's scope."""
        found: list[tuple[str, Uncounted]] = []
        for scope, period in self._lasting_periods(session).items():
            stored = self._stored_today() if scope == DAY else self._stored_of(session)
            found += ((scope, each) for each in stored.unpriced)
            with self._noting_doubt("the uncounted calls cannot be read"):
                found += ((scope, each) for each in self._uncounted.during(period))
        return [(scope, each) for scope, each in found if scope in self._scopes_of_cost or not each.unpriced_model]

    def refresh(self) -> None:
        """Read the spend of runs that keep no ledger. Another thread may call it, so that no call waits."""
        self._ledgers.remove_old(self._today())
        if DAY in self._scopes:
            with self._noting_doubt("the day's spend cannot be read"):
                self._stored_day = (day := self._today()), self._stored.of_day(day)

    def close(self) -> None:
        self._stored.close()
        self._ledgers.close()
        self._uncounted.close()

    def _standings_on_spend(self, caller: Caller) -> list[Standing]:
        pools = _pools_of(caller)
        standings = self.standings(caller.session if SESSION in pools else None)
        return [each for each in standings if each.limit.measure != CALLS and each.limit.scope in pools]

    def _ledgers_of(self, caller: Caller, scopes: set[str]) -> dict[str, Ledger]:
        """Return the ledgers in which other processes see a caller's calls, for those of `scopes` that have one."""
        ledgers = {}
        if DAY in scopes and not caller.is_recorded_elsewhere:
            ledgers[DAY] = self._ledgers.of_day(self._today())
        if SESSION in scopes and caller.session and not caller.is_recorded_elsewhere:
            ledgers[SESSION] = self._ledgers.of_session(caller.session)
        return ledgers

    def _lasting_periods(self, session: str) -> dict[str, str]:
        """Return the day and the session, where a limit on their spend outlasts this run."""
        periods = {DAY: str(self._today()), SESSION: session}
        return {scope: f"{scope} {name}" for scope, name in periods.items() if name and scope in self._scopes_of_spend}

    def _today(self) -> date:
        return date.fromtimestamp(self._clock() / 1e6)

    def _own_on(self, day: date) -> Amount:
        return self._own_day[1] if self._own_day[0] == day else Amount()

    def _stored_today(self) -> Spent:
        day, spent = self._stored_day
        return spent if day == self._today() else Spent()

    def _of_day(self, day: date) -> Amount:
        return self._own_on(day) + self._of_other_runs(DAY, self._stored_today(), self._ledgers.of_day(day))

    def _of_session(self, session: str) -> Amount:
        own = self._in_sessions.get(session) or Amount()
        if not session:
            return own
        return own + self._of_other_runs(SESSION, self._stored_of(session), self._ledgers.of_session(session))

    def _of_other_runs(self, scope: str, stored: Spent, ledger: Ledger) -> Amount:
        """Sum other runs' spend.

        The ledger is ahead of the store and has estimates, but lacks runs with no such limit.
        """
        booked: dict[str, Amount] = {}
        with self._noting_doubt(f"the {scope}'s ledger cannot be read"):
            booked = ledger.by_run()
        total, nothing = Amount(), Amount()
        for run in (stored.by_run.keys() | booked.keys()) - {self._run}:
            for measure in (COST, TOKENS, CALLS):
                total[measure] += max(stored.by_run.get(run, nothing)[measure], booked.get(run, nothing)[measure])
        return total

    def _stored_of(self, session: str) -> Spent:
        if session and self._before_run.get(session) is None:
            with self._noting_doubt("the session's earlier spend cannot be read"):
                self._before_run.put(session, self._stored.of_session(session))
        return self._before_run.get(session) or Spent()

    @contextlib.contextmanager
    def _noting_doubt(self, fault: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, RelayError) as error:
            self.doubts = self.doubts | {fault: f"{fault}: {error}"}
        else:
            if fault in self.doubts:
                self.doubts = {key: cause for key, cause in self.doubts.items() if key != fault}


def _pools_of(caller: Caller) -> dict[str, tuple[str, str]]:
    """Return where a call's reservation counts, by scope. A relay that records the call has its own for it."""
    pools = {RUN: (RUN, ""), DAEMON: (RUN, "")}
    return pools if caller.is_recorded_elsewhere else pools | {SESSION: (SESSION, caller.session), DAY: (DAY, "")}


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
