"""What has been used, in the measures that limits are set in."""

from collections import Counter
from collections.abc import Iterable

from relay.model.money import Charge
from relay.spec.policy import CALLS, COST, TOKENS

Amount = Counter[str]
_PARTS_OF_A_DOLLAR = 10**9  # whole numbers, so that ten dimes reach a limit of one dollar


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
