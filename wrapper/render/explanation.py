"""Shows the explanation of one session, and the savings over many, as lines for a terminal."""

from collections.abc import Iterator, Sequence

from relay.query.explanation import CacheMiss, Explanation, Finding, ToolShare
from relay.query.savings import Savings
from relay.wrapper.render.costs import caveats, loss_lines, total_cost
from relay.wrapper.render.terminal import dollars, faint, inert, one_line, paint, plural, tokens

_BAR = 24
_LISTED_TOOLS = 10
_LISTED_FINDINGS = 15
_LISTED_SAVINGS = 10


def explanation_lines(explanation: Explanation) -> Iterator[str]:
    shares = explanation.tokens
    yield from loss_lines(explanation.lost_captures)
    yield from _finding_lines(explanation.findings)
    yield "\n" + paint(f"Where the {plural(shares.total_tokens, 'token')} went", bold=True)
    yield faint(shares.note)
    for share in shares.shares:
        bar = paint("█" * round(share.share * _BAR), fg="blue")
        yield f"  {share.name:<14}{tokens(share.tokens):>12}  {share.share:>4.0%}  {bar}"
    unused = paint("never called", fg="yellow")
    yield from _tool_lines("Tool schemas", shares.tool_schemas, unused)
    yield from _tool_lines("MCP servers", shares.mcp_servers, unused)
    yield from _tool_lines("Tool results", shares.tool_results, "")
    yield f"\n{paint('Why the cache missed', bold=True)}"
    misses = {miss.call: miss for miss in explanation.cache_misses}
    for cause in explanation.cache_miss_causes:
        if len(cause.calls) > 1:
            loss = _loss(cause.tokens_lost, cause.cost_lost_usd)
            yield f"  {paint(f'{len(cause.calls):,} misses of one cause', bold=True)}: {loss}. The first:"
        yield from _miss_lines(misses[cause.calls[0]])
    if not explanation.cache_misses:
        yield "  No miss was found."
    if silent := explanation.calls_without_cache_counts:
        yield f"  For {plural(silent, 'call')} it is unknown: the provider gave no cache counts."


def _finding_lines(findings: list[Finding]) -> Iterator[str]:
    yield paint("Findings", bold=True)
    for each in findings[:_LISTED_FINDINGS]:
        colour = "yellow" if each.kind in ("context jump", "slow step") else "red"
        yield f"  {paint(f'{each.kind:<14}', fg=colour)}{one_line(each.summary, 300)}"
        cost = f"the repeats cost {dollars(each.cost_usd)}" if each.cost_usd else ""
        yield f"  {'':14}{faint(one_line(each.step, 120), cost)}"
    if not findings:
        yield "  No loop, failure, jump in context or slow step."
    if rest := findings[_LISTED_FINDINGS:]:
        yield faint(f"  and {len(rest)} more; --json lists all")


def _tool_lines(title: str, rows: Sequence[ToolShare], if_unused: str) -> Iterator[str]:
    if rows:
        yield f"\n{paint(title, bold=True)}"
    for row in rows[:_LISTED_TOOLS]:
        use = plural(row.calls, "call") if row.calls else if_unused
        yield f"  {one_line(row.name, 40):<40}{tokens(row.tokens):>12}  {use}"
    if rest := rows[_LISTED_TOOLS:]:
        unused, total = [row for row in rest if not row.calls], sum(row.tokens for row in rest)
        yield faint(f"  and {len(rest)} more ({len(unused)} never called), {plural(total, 'token')}; --json lists all")


def _loss(number: int, cost: float | None) -> str:
    return f"{plural(number, 'token')} lost, {'unpriced' if cost is None else dollars(cost)}"


def _miss_lines(miss: CacheMiss) -> Iterator[str]:
    loss = _loss(miss.tokens_lost, miss.cost_lost_usd)
    yield f"  call {miss.call}, after call {miss.previous_call}: {inert(miss.where)}  {faint(loss)}"
    if miss.provider_says and miss.cause != "provider":
        yield f"    the provider says: {inert(miss.provider_says)}"
    for label, text, colour in (("before:", miss.before, "red"), ("after: ", miss.after, "green")):
        if text:
            yield f"    {paint(label, fg=colour)} {one_line(text, 100)}"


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
    for saving in found.savings[:_LISTED_SAVINGS]:
        amount = "unpriced" if saving.cost_usd is None else dollars(saving.cost_usd, beside=most)
        extent = faint(plural(saving.tokens, "token"), plural(saving.sessions, "session"))
        yield f"\n{paint(f'{amount:>9}', bold=True, fg='green')}  {one_line(saving.summary, 160)}  {extent}"
        for each in saving.evidence:
            yield f"{'':11}{faint(one_line(each.session, 40))} {one_line(each.summary, 160)}"
        yield f"{'':11}{paint('To do:', fg='yellow')} {saving.advice}"
    if rest := found.savings[_LISTED_SAVINGS:]:
        yield "\n" + faint(f"and {len(rest)} more; --json lists all")
