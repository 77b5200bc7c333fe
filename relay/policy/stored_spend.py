"""What the store says that other runs have spent."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time
from pathlib import Path

from relay.model.messages import Reply, Request, digest
from relay.model.money import Charge
from relay.policy.ledgers import Amount, Uncounted, amount_of
from relay.policy.traffic import call_of
from relay.prices.pricing import Prices
from relay.store import keys, spend
from relay.store.database import Database
from relay.store.sessions import Filter
from relay.util.clock import now


@dataclass
class Spent:
    by_run: defaultdict[str, Amount] = field(default_factory=lambda: defaultdict(Amount))
    unpriced: list[Uncounted] = field(default_factory=list)


class StoredSpend:
    """Owns a connection, which two threads may use. It raises what the store does."""

    def __init__(self, path: Path, run: str, prices: Prices) -> None:
        self._path = path
        self._run = run
        self._prices = prices
        self._database: Database | None = None
        self._lock = threading.Lock()

    def of_day(self, day: date) -> Spent:
        midnight = int(datetime.combine(day, time()).timestamp() * 1e6)
        with self._lock:
            return self._spent(Filter(since=midnight), midnight)

    def of_session(self, session: str) -> Spent:
        with self._lock:
            known_as = keys.find(self._open(), digest("session", session))
            return self._spent(Filter(session=known_as[0] if known_as else session), 0)

    def priced(self, listed: Charge) -> Charge:
        """Return a charge at today's prices. The lists may have gained its model since it was stored."""
        if (charge := self._prices.overlaid(listed)).basis != "unpriced":
            return charge
        call = call_of(Request(model=listed.requested_model), Reply(model=listed.model, usage=listed.usage), now(), "")
        return replace(self._prices.of_call(call).charges[0], calls=listed.calls)

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
            self._database = None

    def _spent(self, chosen: Filter, since: int) -> Spent:
        spent = Spent()
        for row in spend.of_sessions(self._open(), chosen):
            if row.was_spent and row.at >= since and row.run != self._run:
                spent.by_run[row.run].update(amount_of([charge := self.priced(row.charge)]))
                # A row with no counts may be of a call that failed. Only the enforcer that saw it can tell.
                if charge.is_unpriced and charge.basis != "uncounted" and charge.weight > 0:
                    spent.unpriced.append(Uncounted.of_unpriced(charge))
        return spent

    def _open(self) -> Database:
        self._database = self._database or Database(self._path, patience=2)
        return self._database
