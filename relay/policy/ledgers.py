"""Counts what one run, session or day has used and reserved. Runs share these figures in files, as the store lags."""

import contextlib
import logging
import os
import sqlite3
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from relay.indexer.reindex import reindex
from relay.indexer.stale import stale_sessions
from relay.model.messages import Reply, Request, digest
from relay.model.money import Charge
from relay.model.usage import Usage
from relay.policy.traffic import call_of
from relay.prices.pricing import Prices
from relay.spec.policy import CALLS, COST, DAEMON, DAY, RUN, SESSION, TOKENS, Limit
from relay.spec.registry import Registry
from relay.store import charges, sessions
from relay.store.database import Database
from relay.store.location import inode_of, is_corruption
from relay.store.repair import repair
from relay.store.sessions import Filter
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.files import make_folder
from relay.util.jsonio import Json, dumps, label, obj, parse_object, string
from relay.util.structs import Struct, field, replace
from relay.util.text import inflected

Amount = Counter[str]
LONGEST_CALL = 600_000_000  # The providers' SDKs give up after ten minutes.
UNKNOWN_COST = 10**15  # It is reserved for a call with no price: a million dollars leave no room for another.
_PARTS_OF_A_DOLLAR = 10**9  # whole numbers, so that ten dimes reach a limit of one dollar

_SUBJECTS = {RUN: "this run has", DAEMON: "this daemon has", SESSION: "this session has", DAY: "today's runs have"}
_USES = {COST: "cost {}", TOKENS: "used {} token", CALLS: "made {} model call"}
_WAYS_ON = {
    RUN: "resume the session in a new run, whose budget --max-{0.measure} sets",
    DAEMON: "restart the daemon, whose budget --max-{0.measure} sets",
    SESSION: "start a new session, or raise {0.key} in config.toml and resume",
    DAY: "wait for tomorrow, or raise {0.key} in config.toml and resume",
}


def one_call() -> Amount:
    return Amount({CALLS: 1})


def amount_of(charges: Iterable[Charge]) -> Amount:
    amount = Amount()
    for charge in charges:
        amount[COST] += round((charge.dollars or 0) * _PARTS_OF_A_DOLLAR)
        amount[TOKENS] += (charge.usage.prompt or 0) + (charge.usage.completion or 0)
        amount[CALLS] += charge.calls
    return amount


def used(amount: Amount, measure: str) -> float:
    return amount[measure] / _PARTS_OF_A_DOLLAR if measure == COST else amount[measure]


class Standing(NamedTuple):
    """How much of one limit is used."""

    limit: Limit
    used: float
    period: str  # the session or the day

    @property
    def left(self) -> float:
        return self.limit.most - self.used

    def before_a_counted_call(self) -> "Standing":
        """Leave out the call that is being judged, which another relay has counted for its day and its session."""
        is_shared = self.limit.measure == CALLS and self.limit.scope in (DAY, SESSION)
        return self._replace(used=self.used - 1) if is_shared and self.used else self

    def as_json(self) -> Json:
        return {"scope": self.limit.scope, "measure": self.limit.measure, "limit": self.limit.most, "used": self.used}

    def __str__(self) -> str:
        limit = self.limit
        use = _USES[limit.measure].format(limit.spelled(self.used))
        use = use if limit.measure == COST else inflected(self.used, use)
        subject = "the calls that name no session have" if self._is_of_unnamed_calls else _SUBJECTS[limit.scope]
        return f"{subject} {use}, and the limit is {limit.spelled(limit.most)}."

    @property
    def way_on(self) -> str:
        if not self._is_of_unnamed_calls:
            return _WAYS_ON[self.limit.scope].format(self.limit)
        return f"send a session's name in the header x-nemo-relay-session-id, or raise {self.limit.key} in config.toml"

    @property
    def _is_of_unnamed_calls(self) -> bool:
        return self.limit.scope == SESSION and not self.period


class Uncounted(NamedTuple):
    """A kind of call that could not be counted."""

    cause: str  # and what the user can do about it
    requested_model: str = ""
    usage_option: str = ""  # see `Request.usage_option`
    unpriced_model: str = ""  # It is empty if the tokens are missing, and not the price.
    is_self_hosted: bool = False

    @classmethod
    def read(cls, row: Json) -> "Uncounted":
        requested, option, model = map(label, map(row.get, ("requested_model", "usage_option", "unpriced_model")))
        return cls(string(row.get("cause")), requested, option, model, row.get("is_self_hosted") is True)

    @classmethod
    def of_unpriced(cls, charge: Charge) -> "Uncounted":
        (gap,) = charge.gaps
        cause = f"{gap.model}: {gap.cause}. {gap.mend}"
        return cls(cause, charge.requested_model, "", charge.model, charge.basis == "self-hosted")


class Spent(Struct):
    """What the store has of other runs."""

    by_run: defaultdict[str, Amount] = field(default_factory=lambda: defaultdict(Amount))
    unpriced: list[Uncounted] = []


UNREAD = Spent()  # stands in until the store has been read


class StoredSpend(Struct, eq=False):
    """Reads from the store what other runs have spent. Two threads may use it, and the store's errors pass on."""

    _path: Path
    _run: str
    _prices: Prices
    _registry: Registry
    _database: Database | None = None
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def of_day(self, day: date) -> Spent:
        midnight = int(datetime.combine(day, time()).timestamp() * 1e6)
        return self._read(Filter(since=midnight))

    def of_session(self, session: str) -> Spent:
        return self._read(Filter(session=session))

    def has_a_price_now(self, calls: Uncounted) -> bool:
        model, requested = calls.unpriced_model, calls.requested_model
        charge = Charge(model, "self-hosted" if calls.is_self_hosted else "unpriced", Usage(1, 1), None, 1, requested)
        return bool(model) and not self._priced(charge, self._prices).is_unpriced

    def _priced(self, listed: Charge, prices: Prices) -> Charge:
        """Return a charge at today's prices. The lists may have gained its model since it was stored."""
        if (charge := prices.overlaid(listed)).basis != "unpriced":
            return charge
        call = call_of(Request(model=listed.requested_model), Reply(model=listed.model, usage=listed.usage), now(), "")
        return replace(prices.of_call(call).charges[0], calls=listed.calls)

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
            self._database = None

    def _read(self, chosen: Filter) -> Spent:
        """Read the spend, and repair a damaged store first, since a limit cannot hold without the answer."""
        with self._lock:
            try:
                return self._spent(chosen)
            except sqlite3.Error as error:
                if not is_corruption(error):
                    raise
            if outcome := repair(self._path, self._database.inode if self._database else inode_of(self._path)):
                logging.getLogger("relay").warning("%s", outcome)
            self.close()
            return self._spent(chosen)

    def _spent(self, chosen: Filter) -> Spent:
        database = self._database = self._database or Database(self._path, patience=2)
        database.check_current()
        if chosen.session and (known_as := sessions.find_by_key(database, digest("session", chosen.session))):
            chosen = Filter(session=known_as[0])
        spent = Spent()
        # After an upgrade or a kill some calls have no rows yet, and a limit must not take that for no spend.
        list(reindex(database, self._registry, [each for each in stale_sessions(database, chosen) if each.needs_rows]))
        for row in charges.of_sessions(database, chosen, only_spent=True):
            if row.run != self._run:
                charge = self._priced(row.charge, self._prices.in_folder(row.folder))
                spent.by_run[row.run].update(amount_of([charge]))
                # A row with no counts may be of a call that failed. Only the enforcer that saw it can tell.
                if charge.is_unpriced and charge.basis != "uncounted" and charge.weight > 0:
                    spent.unpriced.append(Uncounted.of_unpriced(charge))
        return spent


class Doubts(dict[str, str]):
    """Holds the errors that may have left spend uncounted. Each is cleared when the step that failed succeeds."""

    @contextlib.contextmanager
    def noting(self, fault: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, RelayError) as error:
            self[fault] = f"{fault}: {error}"
        else:
            self.pop(fault, None)

    def first(self) -> str:
        return next(iter(self.copy().values()), "")  # Another thread may be changing them.


class Journal:
    """Owns one process's place in a shared file of JSON lines. It raises OSError."""

    def __init__(self, path: Path, run: str) -> None:
        self._path = path
        self._run = run
        self._descriptor: int | None = None
        self._offset = self._own_unread = 0

    def append(self, row: Json) -> None:
        line = b"\n" + dumps({"run": self._run} | row) + b"\n"  # The first newline ends any torn line.
        self._own_unread += os.write(self._open(), line)

    def new_rows(self) -> list[Json]:
        """Return what other runs have appended since the last call."""
        size = os.fstat(descriptor := self._open()).st_size
        if size < self._offset:  # The file was removed while it was closed, and has begun anew.
            self._offset = 0
        unread = size - self._offset
        own, self._own_unread = self._own_unread, 0
        if unread == own:
            self._offset += own
            return []
        whole, newline, _ = os.pread(descriptor, unread, self._offset).rpartition(b"\n")
        self._offset += len(whole + newline)
        rows = filter(None, map(parse_object, filter(None, whole.splitlines())))
        return [row for row in rows if row.get("run") != self._run]

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def _open(self) -> int:
        if self._descriptor is None:
            make_folder(self._path.parent)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        return self._descriptor


class Ledger:
    """Owns the figures of one run, session or day. With a `journal`, it shares them with the other runs."""

    def __init__(self, scope: str, period: str, limits: list[Limit], journal: Journal | None, doubts: Doubts) -> None:
        self.scope = scope
        self.period = period
        self.journal = journal
        self.limits_spend = any(limit.measure != CALLS for limit in limits)
        self.stored = UNREAD
        self.reserved = Amount()
        self._limits = limits
        self._doubts = doubts
        self._spent = Amount()
        self._spent_by_others: defaultdict[str, Amount] = defaultdict(Amount)
        self._reserved_by_others: dict[str, tuple[int, Amount]] = {}  # with the time at which each said so
        self._dead_runs = frozenset[str]()
        self._uncounted_by_others: dict[Uncounted, None] = {}

    def add(self, amount: Amount) -> None:
        self._spent.update(amount)
        if any(amount[limit.measure] for limit in self._limits):
            self._share({"used": amount})

    def change_reservation(self, former: Amount, amount: Amount) -> None:
        if self.limits_spend:
            self.reserved = self.reserved + amount - former
            self._share({"reserved": self.reserved, "at": now()})

    def note_uncounted(self, calls: Uncounted) -> None:
        if self.limits_spend:
            self._share({"uncounted": calls._asdict()})

    def uncounted(self, has_a_price_now: Callable[[Uncounted], bool]) -> list[Uncounted]:
        """Return the calls of other runs that these limits could not count. Only a limit on cost needs a price."""
        if not (self.journal and self.limits_spend):
            return []
        self._read_journal()
        found = [*self.stored.unpriced, *filterfalse(has_a_price_now, self._uncounted_by_others)]
        limits_cost = any(limit.measure == COST for limit in self._limits)
        return [each for each in found if limits_cost or not each.unpriced_model]

    def standings(self) -> list[Standing]:
        """Count each other run by the journal or the store, whichever has more: the store lags, but has every run."""
        if not self._limits:
            return []
        dead_runs = self._dead_runs  # taken before the journal is read, so that their last lines are in it
        self._read_journal()
        for run in dead_runs & self._reserved_by_others.keys():
            _, lost = self._reserved_by_others.pop(run)  # Its calls were sent, so they are billed.
            lost[COST] %= UNKNOWN_COST
            self._spent_by_others[run].update(lost)
        stored, total = self.stored.by_run, self._spent
        for run in stored.keys() | self._spent_by_others.keys():
            total = total + (self._spent_by_others[run] | stored.get(run, Amount()))
        return [Standing(limit, used(total, limit.measure), self.period) for limit in self._limits]

    def standings_on_spend(self) -> list[Standing]:
        return [each for each in self.standings() if each.limit.measure != CALLS] if self.limits_spend else []

    def has_room(self, besides: Amount) -> bool:
        """Tell whether the calls in flight leave some of each limit. A spent limit stops a call, with no wait."""
        standings = self.standings_on_spend()  # This reads the others' reservations too, so the two figures agree.
        # A suspended run may never release an old reservation.
        recent = (amount for at, amount in self._reserved_by_others.values() if now() - at <= LONGEST_CALL)
        reserved = sum(recent, self.reserved - besides)
        return not any(0 < each.left <= used(reserved, each.limit.measure) for each in standings)

    def find_dead_runs(self, is_alive: Callable[[str], bool]) -> None:
        """Find the runs that died with calls in flight, whose reservations become spend. Any thread may call it."""
        self._dead_runs = frozenset(filterfalse(is_alive, self._reserved_by_others.copy()))

    def close(self) -> None:
        """Close its file, which the next use opens again."""
        if self.journal:
            self.journal.close()

    def _share(self, row: Json) -> None:
        if self.journal:
            with self._doubts.noting(f"the {self.scope}'s ledger cannot be written"):
                self.journal.append(row)

    def _read_journal(self) -> None:
        if not self.journal:
            return
        with self._doubts.noting(f"the {self.scope}'s ledger cannot be read"):
            for row in self.journal.new_rows():
                run = label(row.get("run"))
                self._spent_by_others[run].update(_amount(row.get("used")))
                if reserved := +_amount(row.get("reserved")):
                    self._reserved_by_others[run] = _whole(row.get("at")), reserved
                elif "reserved" in row:
                    self._reserved_by_others.pop(run, None)
                if "uncounted" in row:
                    self._uncounted_by_others[Uncounted.read(obj(row["uncounted"]))] = None


def _amount(figures: object) -> Amount:
    return Amount({measure: _whole(value) for measure, value in obj(figures).items()})


def _whole(value: object) -> int:
    """Read a whole number with no upper bound, since times and costs exceed any count of tokens."""
    return value if isinstance(value, int) and value > 0 else 0
