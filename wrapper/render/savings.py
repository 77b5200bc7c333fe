"""The savings over many sessions, as lines for a terminal."""

from collections.abc import Iterator

from relay.query.savings import Savings
from relay.wrapper.render.costs import caveats, total_cost
from relay.wrapper.render.terminal import dollars, faint, one_line, paint, plural, tokens

_LISTED = 10


def savings_lines(found: Savings) -> Iterator[str]:
    total = found.total
    counts = f"{plural(found.sessions, 'session')}, {plural(total.model_calls, 'model call')}"
    yield paint(" · ".join(filter(None, (counts, total_cost(total)))), bold=True)
    yield from map(faint, caveats([total]))
    if not found.savings:
        yield "\nNothing stands out: no unused schemas, large results, recurring cache misses or loops."
        return
    yield faint("These are estimates, and they overlap: the same tokens may count in several.")
    most = max(each.cost_usd or 0 for each in found.savings)
    for saving in found.savings[:_LISTED]:
        amount = "unpriced" if saving.cost_usd is None else dollars(saving.cost_usd, beside=most)
        extent = faint(f"{tokens(saving.tokens)} tokens", plural(saving.sessions, "session"))
        yield f"\n{paint(f'{amount:>9}', bold=True, fg='green')}  {one_line(saving.summary, 160)}  {extent}"
        yield from (
            f"{'':11}{faint(one_line(each.session, 40))} {one_line(each.summary, 160)}" for each in saving.evidence
        )
        yield f"{'':11}{paint('To do:', fg='yellow')} {saving.advice}"
    if rest := found.savings[_LISTED:]:
        yield "\n" + faint(f"and {len(rest)} more; --json lists all")
