"""Counts how much of each limit is used or reserved, and decides whether a session's next call must be stopped."""

import contextlib
import time
from collections.abc import Callable, Hashable
from datetime import date
from functools import cache, partial
from pathlib import Path

from relay.model.decisions import STOP, WARN, Decision
from relay.model.messages import Request, digest
from relay.model.spans import ModelCall
from relay.policy.ledgers import UNREAD, Amount, Doubts, Journal, Ledger, Standing, StoredSpend, Uncounted, used
from relay.policy.traffic import Caller
from relay.prices.pricing import Prices
from relay.spec.policy import COST, DAEMON, DAY, RUN, SESSION, TOKENS, Policy
from relay.spec.registry import Registry
from relay.store.liveness import is_alive
from relay.util.lru import Lru

_NEARLY = 0.8
_NEGLIGIBLE = 0.01
_SECONDS_KEPT = 30 * 86_400  # After that, an idle session's spend is what the store has of it.

LOOP, CANNOT_HOLD = "policy.max_repeats", "policy"
_RESTART = " The daemon takes a change only when it is restarted."
_EARLIER = {DAY: "An earlier call today", SESSION: "An earlier call of this session"}


class Budgets:
    """Owns the ledgers of this run, its sessions and the day, and what each call in flight has reserved in them.

    The files outlast a session's removal, so each is named by a digest of the session's name.
    """

    def __init__(self, policy: Policy, store: Path, run: str, prices: Prices, registry: Registry) -> None:
        self.doubts = Doubts()
        self.limits_spend = policy.has_limit_on(COST, TOKENS)
        self._policy = policy
        self._run = run
        self._folder = store.with_name("days")
        self._is_alive = partial(is_alive, store)
        self._stored = StoredSpend(store, run, prices, registry)
        own_limits = [each for each in policy.limits if each.scope in (RUN, DAEMON)]
        self._of_run = Ledger(RUN, "", own_limits, None, self.doubts)
        self._of_day = self._new_ledger(DAY, str(date.today()))
        self._of_sessions: Lru[str, Ledger] = Lru(10_000)
        self._of_latest_session = self._of_sessions.put("", self._new_ledger(SESSION, ""))
        self._reservations: dict[Hashable, tuple[Caller, Amount]] = {}
        self._tidied_on: date | None = None
        self._has_a_price_now = cache(self._stored.has_a_price_now)

    def add(self, caller: Caller, amount: Amount) -> None:
        for ledger in self._ledgers_of(caller):
            ledger.add(amount)

    def standings(self, session: str | None) -> list[Standing]:
        """Return how each limit stands. The calls that name no session count as one; None leaves sessions out."""
        of_session = [] if session is None else self._of_session(session).standings()
        return [*self._of_run.standings(), *of_session, *self._of_today().standings()]

    def has_room(self, caller: Caller, besides: Hashable = None) -> bool:
        """Tell whether the calls in flight leave some of each limit, so that one more would still be let go."""
        for ledger in () if self._policy.only_observes else self._ledgers_of(caller):
            if ledger.limits_spend and not ledger.has_room(self.reservation(besides)):
                ledger.find_dead_runs(self._is_alive)
                return False
        return True

    def is_negligible(self, caller: Caller, amount: Amount) -> bool:
        """Tell whether so much is left of each limit that an error in `amount` does not matter."""
        standings = (each for ledger in self._ledgers_of(caller) for each in ledger.standings_on_spend())
        return all(used(amount, each.limit.measure) < _NEGLIGIBLE * each.left for each in standings)

    def reserve(self, key: Hashable, caller: Caller, amount: Amount) -> bool:
        """Try to reserve. It writes before it reads, so of two processes that reserve at once, one sees the other."""
        self.set_reservation(key, caller, amount)
        if any(ledger.journal for ledger in self._ledgers_of(caller)) and not self.has_room(caller, besides=key):
            self.release(key)
        return key in self._reservations

    def reservation(self, key: Hashable) -> Amount:
        return self._reservations[key][1] if key in self._reservations else Amount()

    def set_reservation(self, key: Hashable, caller: Caller, amount: Amount) -> None:
        if amount != (former := self.reservation(key)):
            for ledger in self._ledgers_of(caller):
                ledger.change_reservation(former, amount)
        self._reservations[key] = caller, amount

    def release(self, key: Hashable) -> None:
        if key in self._reservations:
            self.set_reservation(key, self._reservations[key][0], Amount())
            del self._reservations[key]

    def note_uncounted(self, session: str, calls: Uncounted) -> None:
        for ledger in (self._of_today(), self._of_session(session)):
            ledger.note_uncounted(calls)

    def uncounted(self, session: str) -> list[tuple[str, Uncounted]]:
        """Return the calls of other runs that a limit could not count, each after that limit's scope."""
        ledgers = self._of_today(), self._of_session(session)
        return [(ledger.scope, calls) for ledger in ledgers for calls in ledger.uncounted(self._has_a_price_now)]

    def refresh(self) -> None:
        """Read the spend of runs that died or keep no ledger. Another thread may call it, so that no call waits."""
        if self._tidied_on != date.today():
            self._tidied_on = date.today()
            _remove_old_ledgers(self._folder)
        for ledger in (self._of_day, self._of_latest_session):
            ledger.find_dead_runs(self._is_alive)
        if (day := self._of_day).journal:
            with self.doubts.noting("the day's spend cannot be read"):
                day.stored = self._stored.of_day(date.fromisoformat(day.period))

    def close(self) -> None:
        for each in (self._stored, self._of_day, self._of_latest_session):
            each.close()

    def _ledgers_of(self, caller: Caller) -> list[Ledger]:
        if caller.is_recorded_elsewhere:
            return [self._of_run]
        return [self._of_run, self._of_session(caller.session), self._of_today()]

    def _of_today(self) -> Ledger:
        if self._of_day.journal and (today := str(date.today())) != self._of_day.period:
            former, self._of_day = self._of_day, self._new_ledger(DAY, today)
            self._of_day.reserved = former.reserved  # A call counts for the day on which it ends.
            former.close()
        return self._of_day

    def _of_session(self, session: str) -> Ledger:
        ledger = self._of_sessions.get(session) or self._of_sessions.put(session, self._new_ledger(SESSION, session))
        if ledger is not self._of_latest_session:  # A daemon has too many sessions to keep all their files open.
            self._of_latest_session.close()
            self._of_latest_session = ledger
        if ledger.journal and ledger.stored is UNREAD:
            with self.doubts.noting("the session's earlier spend cannot be read"):
                ledger.stored = self._stored.of_session(session)
        return ledger

    def _new_ledger(self, scope: str, period: str) -> Ledger:
        limits = [each for each in self._policy.limits if each.scope == scope]
        name = period if scope == DAY else f"sessions/{digest(period).hex()}"
        journal = Journal(self._folder / f"{name}.jsonl", self._run) if limits and period else None
        return Ledger(scope, period, limits, journal, self.doubts)


def _remove_old_ledgers(folder: Path) -> None:
    for path in sorted(folder.glob("*-*.jsonl"))[:-3]:  # Another process may be in another time zone.
        with contextlib.suppress(OSError):
            path.unlink()
    for path in folder.glob("sessions/*.jsonl"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _SECONDS_KEPT:
                path.unlink()


class Stops:
    """Decides on stops, and keeps those that no ledger shows, such as a loop's: for a run, or a daemon's session."""

    def __init__(self, policy: Policy, budgets: Budgets, *, is_daemon: bool) -> None:
        self._policy = policy
        self._budgets = budgets
        self._is_daemon = is_daemon
        self._restart = _RESTART if is_daemon else ""
        self._held: Lru[str, Decision] = Lru(10_000)
        self._barred: dict[tuple[str, str], Decision] = {}
        self._warned: Lru[tuple[str, str], bool] = Lru(10_000)

    def against(self, session: str, standings: list[Standing] | None = None) -> Decision | None:
        """Return the stop that a session's next call meets, by these standings or else by the present ones."""
        if held := self.held(session):
            return held
        for standing in self._budgets.standings(session) if standings is None else standings:
            if standing.left <= 0:
                restart = "" if standing.limit.scope == DAEMON else self._restart
                return self.stop(standing.limit.key, f"{standing} To go on, {standing.way_on}.{restart}")
        for scope, calls in () if self._is_daemon else self._budgets.uncounted(session):
            if calls.unpriced_model:  # Its price, which the user can give, lifts the stop.
                return self._after_uncounted(scope, calls)
        return None

    def against_model(self, session: str, read_request: Callable[[], Request]) -> Decision | None:
        """Return the stop for a call of a kind that could not be counted before. Few requests need be read for it."""
        if not (uncounted := self._budgets.uncounted(session)) and not self._barred:
            return None
        request = read_request()
        kinds = (request.model, request.usage_option), (request.model, "")
        for scope, calls in uncounted:
            if (calls.requested_model, calls.usage_option) in kinds:
                return self._after_uncounted(scope, calls)
        return next(filter(None, map(self._barred.get, kinds)), None)

    def held(self, session: str) -> Decision | None:
        return self._held.get(session if self._is_daemon else "")

    def new_warnings(self, standings: list[Standing]) -> list[Decision]:
        warnings = []
        for each in standings:
            key = each.limit.key, each.period
            if _NEARLY * each.limit.most <= each.used < each.limit.most and not self._warned.get(key):
                self._warned.put(key, True)
                warnings.append(Decision(WARN, each.limit.key, str(each)))
        return warnings

    def stop(self, rule: str, reason: str) -> Decision:
        return Decision(STOP, rule, reason, self._policy.only_observes)

    def cannot_hold(self, cause: str) -> Decision:
        return self.stop(CANNOT_HOLD, f"the policy cannot hold. {cause}")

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
        model, option, charges = call.request.model, call.request.usage_option, call.pricing.charges
        if charge := next((each for each in charges if each.is_unpriced), None):
            if charge.basis == "uncounted":
                (gap,) = charge.gaps
                mend = f"Have the client set {option} to true." if option else gap.mend
                calls = Uncounted(f"{gap.model}: {gap.cause}. {mend}", model, option)
            else:
                calls = Uncounted.of_unpriced(charge)._replace(requested_model=model)
            self._budgets.note_uncounted(session, calls)
            self._bar(session, calls)
        elif (gaps := call.pricing.gaps) and not any(each.basis == "configured" for each in charges):
            mend = "Run relay prices update, or give the model a price under [prices] in config.toml that covers it."
            self._bar(session, Uncounted(f"{gaps[0].model}: {gaps[0].cause}. {mend}", model))

    def note_unenforceable(self, session: str, cause: str) -> Decision:
        """Stop a run in which the policy cannot hold. A daemon cannot end its agent, so it only warns."""
        stop = self.cannot_hold(cause)
        return Decision(WARN, stop.rule, stop.reason) if self._is_daemon else self._hold(session, stop)

    def _bar(self, session: str, calls: Uncounted) -> None:
        stop = self.cannot_hold(f"{calls.cause} Or set --max-calls instead.{self._restart}")
        if self._is_daemon:  # other clients go on with other models
            self._barred[calls.requested_model, calls.usage_option] = stop
        else:
            self._hold(session, stop)

    def _hold(self, session: str, stop: Decision) -> Decision:
        return self.held(session) or self._held.put(session if self._is_daemon else "", stop)

    def _after_uncounted(self, scope: str, calls: Uncounted) -> Decision:
        cause = f"{_EARLIER[scope]} could not be counted. {calls.cause} Or limit only max_calls in [policy.{scope}]."
        return self.cannot_hold(cause + self._restart)
