"""Shows a cost in the terminal, and what it leaves out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from relay.model.money import Gap, Sums
from relay.spec.policy import COST, Limit
from relay.util.text import inflected
from relay.wrapper.render.terminal import dollars, first_few, one_line, paint, plural


def cost_text(amount: float | None, *, unpriced: int = 0, is_floor: bool = False, beside: float = 0) -> str:
    """Return a cost as text, or "" if there is nothing to price."""
    if amount is None:
        return "unpriced" if unpriced else ""
    known = dollars(amount, beside=beside)
    if unpriced:
        return f"{known} + {unpriced} unpriced"
    return f"at least {known}" if is_floor else known


def total_cost(sums: Sums, *, beside: float = 0) -> str:
    return cost_text(sums.cost_usd, unpriced=sums.unpriced_calls, is_floor=sums.cost_is_floor, beside=beside)


def limit_text(limit: Limit) -> str:
    """Return a limit's amount with its unit, such as "$5.00" or "1 call"."""
    amount = limit.spelled(limit.most)
    return amount if limit.measure == COST else f"{amount} {inflected(limit.most, limit.measure.removesuffix('s'))}"


def caveats(rows: Sequence[Sums]) -> Iterator[str]:
    """Yield what these sums leave out, and what they take on the agent's word."""
    yield from gap_lines(gap for row in rows for gap in row.cost_gaps)
    if by_agent := sum(row.cost_by_agent_usd or 0 for row in rows):
        yield f"{dollars(by_agent)} of the cost is the agent's own figure, since no list price is known."
    if unseen := dict.fromkeys(one_line(kind, 40) for row in rows for kind in row.unseen_calls):
        yield f"not counted, since only routed traffic shows them: {', '.join(unseen)}."


def gap_lines(gaps: Iterable[Gap]) -> Iterator[str]:
    """Yield a line for each cause, with its models and the next step."""
    models: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for gap in dict.fromkeys(gaps):
        models[gap.cause, gap.mend].append(one_line(gap.model, 80))
    for (cause, mend), names in models.items():
        yield f"{first_few(names)}: {cause}. {mend}"


def loss_lines(lost: int) -> Iterator[str]:
    if lost:
        yield paint(f"This record is incomplete: {plural(lost, 'capture')} lost.", fg="red")
