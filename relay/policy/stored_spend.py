"""Reads from the store what other runs have spent."""

import logging
import sqlite3
import threading
from dataclasses import replace
from datetime import date, datetime, time
from pathlib import Path

from relay.indexer.reindex import reindex, stale_sessions
from relay.model.messages import Reply, Request, digest
from relay.model.money import Charge
from relay.policy.ledgers import Spent, Uncounted, amount_of
from relay.policy.traffic import call_of
from relay.prices.pricing import Prices
from relay.spec.registry import Registry
from relay.store import charges, sessions
from relay.store.database import Database
from relay.store.location import inode_of, is_corruption
from relay.store.repair import repair
from relay.store.sessions import Filter
from relay.util.clock import now


class StoredSpend:
    """Owns a connection, which two threads may use. It passes the store's errors on."""

    def __init__(self, path: Path, run: str, prices: Prices, registry: Registry) -> None:
        self._registry = registry
        self._path = path
        self._run = run
        self._prices = prices
        self._database: Database | None = None
        self._lock = threading.RLock()

    def of_day(self, day: date) -> Spent:
        midnight = int(datetime.combine(day, time()).timestamp() * 1e6)
        return self._read(Filter(since=midnight))

    def of_session(self, session: str) -> Spent:
        return self._read(Filter(session=session))

    def has_a_price_now(self, calls: Uncounted) -> bool:
        return bool(calls.unpriced_model) and not self._priced(calls.as_charge(), self._prices).is_unpriced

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
