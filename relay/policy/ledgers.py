"""A journal for each day and session, in which every run with a limit on it notes what it has spent and reserved."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import date
from pathlib import Path

from relay.model.messages import digest
from relay.policy.amounts import Amount
from relay.policy.journal import Journal
from relay.util.jsonio import label, obj
from relay.util.lru import Lru

LONGEST_CALL = 600_000_000  # The providers' SDKs give up after ten minutes.
_SECONDS_KEPT = 30 * 86_400  # After that, an idle session's spend is what the store has of it.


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
        """A run that was killed or suspended will not release its own."""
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
        """It looks once a day."""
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
    """Times and costs are larger than any count of tokens may be."""
    return value if isinstance(value, int) and value > 0 else 0
