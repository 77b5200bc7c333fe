"""Shares spend, reservations and uncounted calls between running relays, in files, since the store lags a moment."""

import contextlib
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import date
from pathlib import Path
from typing import NamedTuple

from relay.model.messages import digest
from relay.model.money import Charge
from relay.model.usage import Usage
from relay.spec.policy import CALLS, COST, TOKENS
from relay.util.files import make_folder
from relay.util.jsonio import Json, dumps, label, obj, parse_object, string
from relay.util.lru import Lru

Amount = Counter[str]
_PARTS_OF_A_DOLLAR = 10**9  # whole numbers, so that ten dimes reach a limit of one dollar

LONGEST_CALL = 600_000_000  # The providers' SDKs give up after ten minutes.
_SECONDS_KEPT = 30 * 86_400  # After that, an idle session's spend is what the store has of it.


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
    """Owns what it has read of the other runs, for one day or session. It raises OSError."""

    def __init__(self, journal: Journal, is_alive: Callable[[str], bool]) -> None:
        self._journal = journal
        self._is_alive = is_alive
        self._by_run: defaultdict[str, Amount] = defaultdict(Amount)
        self._reserved: dict[str, tuple[int, Amount]] = {}  # by run, with the time at which it said so

    def add(self, amount: Amount) -> None:
        self._journal.append({"used": amount})

    def note_reserved(self, total: Amount, at: int) -> None:
        self._journal.append({"reserved": total, "at": at})

    def by_run(self) -> dict[str, Amount]:
        """Return what each other run has spent."""
        for row in self._journal.new_rows():
            run = label(row.get("run"))
            self._by_run[run].update(_amount(row.get("used")))
            if reserved := +_amount(row.get("reserved")):
                self._reserved[run] = _whole(row.get("at")), reserved
            elif "reserved" in row:
                self._reserved.pop(run, None)
        return self._by_run

    def reserved(self) -> Amount:
        """Return what the other runs had reserved when `by_run` last read, so that the two figures agree."""
        return sum((amount for _, amount in self._reserved.values()), Amount())

    def drop_stale_reservations(self, at: int) -> None:
        """Drop the reservations of runs that were killed or suspended, which will not release them."""
        for run, (noted_at, _) in list(self._reserved.items()):
            if at - noted_at > LONGEST_CALL or not self._is_alive(run):
                del self._reserved[run]

    def close(self) -> None:
        """Close its file, which the next use opens again."""
        self._journal.close()


class Ledgers:
    """Owns the folder of ledgers. A daemon has many sessions, so only the latest one's file stays open."""

    def __init__(self, folder: Path, run: str, is_alive: Callable[[str], bool]) -> None:
        self._folder = folder
        self._run = run
        self._is_alive = is_alive
        self._by_path: Lru[Path, Ledger] = Lru(10_000)
        self._open: dict[str, tuple[str, Ledger]] = {}  # the latest day and session, by their subfolders
        self._tidied_on: date | None = None

    def of_day(self, day: date) -> Ledger:
        return self._turn_to("", str(day))

    def of_session(self, session: str) -> Ledger:
        """The file outlasts a session's removal, so it bears no session's name."""
        return self._turn_to("sessions", digest(session).hex())

    def remove_old(self, today: date) -> None:
        """Delete old ledgers, at most once a day."""
        if today == self._tidied_on:
            return
        self._tidied_on = today
        days = sorted(self._folder.glob("*-*.jsonl"))
        for path in days[:-3]:  # Another process may be in another time zone.
            with contextlib.suppress(OSError):
                path.unlink()
        for path in self._folder.glob("sessions/*.jsonl"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _SECONDS_KEPT:
                    path.unlink()

    def close(self) -> None:
        for _, ledger in self._open.values():
            ledger.close()

    def _turn_to(self, subfolder: str, name: str) -> Ledger:
        if subfolder in self._open:
            open_name, ledger = self._open[subfolder]
            if open_name == name:
                return ledger
            ledger.close()
        path = self._folder / subfolder / f"{name}.jsonl"
        ledger = self._by_path.get(path) or self._by_path.put(path, Ledger(Journal(path, self._run), self._is_alive))
        self._open[subfolder] = name, ledger
        return ledger


def _amount(figures: object) -> Amount:
    return Amount({measure: _whole(value) for measure, value in obj(figures).items()})


def _whole(value: object) -> int:
    """Read a whole number with no upper bound, since times and costs exceed any count of tokens."""
    return value if isinstance(value, int) and value > 0 else 0


class Uncounted(NamedTuple):
    """A kind of call that could not be counted."""

    cause: str  # with its mend
    requested_model: str = ""
    usage_option: str = ""  # see `Request.usage_option`
    unpriced_model: str = ""  # It is empty if the tokens are missing, and not the price.
    is_self_hosted: bool = False

    @classmethod
    def of_unpriced(cls, charge: Charge) -> "Uncounted":
        (gap,) = charge.gaps
        cause = f"{gap.model}: {gap.cause}. {gap.mend}"
        return cls(cause, charge.requested_model, "", charge.model, charge.basis == "self-hosted")

    def as_charge(self) -> Charge:
        model, requested = self.unpriced_model, self.requested_model
        return Charge(model, "self-hosted" if self.is_self_hosted else "unpriced", Usage(1, 1), None, 1, requested)


class UncountedCalls:
    """Owns what other runs have noted, by day or session. It raises OSError."""

    def __init__(self, path: Path, run: str, priced: Callable[[Charge], Charge]) -> None:
        """`priced` gives a charge at today's prices."""
        self._journal = Journal(path, run)
        self._priced = priced
        self._by_period: defaultdict[str, list[Uncounted]] = defaultdict(list)
        self._noted: set[tuple[str, Uncounted]] = set()
        self._is_lifted: dict[Uncounted, bool] = {}

    def add(self, period: str, calls: Uncounted) -> None:
        if (period, calls) not in self._noted:
            self._journal.append({"period": _key(period)} | calls._asdict())
            self._noted.add((period, calls))

    def during(self, period: str) -> list[Uncounted]:
        for row in self._journal.new_rows():
            names = (label(row.get(name)) for name in ("requested_model", "usage_option", "unpriced_model"))
            requested, option, model = names
            calls = Uncounted(string(row.get("cause")), requested, option, model, row.get("is_self_hosted") is True)
            self._by_period[label(row.get("period"))].append(calls)
        noted = self._by_period.get(_key(period), ()) if self._by_period else ()
        return [each for each in noted if not self._has_a_price_now(each)]

    def close(self) -> None:
        self._journal.close()

    def _has_a_price_now(self, calls: Uncounted) -> bool:
        if calls not in self._is_lifted:
            self._is_lifted[calls] = bool(calls.unpriced_model) and not self._priced(calls.as_charge()).is_unpriced
        return self._is_lifted[calls]


def _key(period: str) -> str:
    """The file outlasts a session's removal, so it holds no session's name."""
    return digest(period).hex()
