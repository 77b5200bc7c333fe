"""The calls that a day's or a session's limit could not count, kept for the runs that come after."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from relay.model.messages import digest
from relay.model.money import Charge
from relay.model.usage import Usage
from relay.policy.journal import Journal
from relay.util.jsonio import label, string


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
