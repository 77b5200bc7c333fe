"""Shows two sessions' differences, as lines for a terminal."""

from collections.abc import Iterator
from itertools import groupby

from relay.model.parts import excerpts
from relay.query.diff import Diff, Pair, Side, Step
from relay.util.text import inflected
from relay.wrapper.render.terminal import dollars, duration, faint, one_line, paint, plural, tokens

_CONTEXT = 2  # like steps that are shown beside a difference


def diff_lines(diff: Diff) -> Iterator[str]:
    for name, side in (("A", diff.a), ("B", diff.b)):
        yield f"{paint(name, bold=True)} {one_line(side.id, 60)}  {faint(one_line(side.title, 70))}"
    if diff.first_difference is None:
        are = inflected(len(diff.steps), "is", "are")
        yield paint(f"\nTheir {plural(len(diff.steps), 'step')} {are} the same.", bold=True)
    else:
        first = diff.steps[diff.first_difference]
        step = first.a or first.b
        yield paint(f"\nThey first differ at {one_line(step.step if step else '', 120)}.", bold=True)
    beside = max(diff.a.cost_usd or 0, diff.b.cost_usd or 0)
    a, b = _figures(diff.a, beside), _figures(diff.b, beside)
    yield f"\n{'':14}{'A':>26}{'B':>26}"
    yield from (f"  {name:<12}{a[name]:>26}{b[name]:>26}" for name in a)
    yield from _file_lines(diff.a.files, diff.b.files)
    yield ""
    for is_same, run in groupby(diff.steps, lambda pair: pair.change == "same"):
        pairs = list(run)
        if is_same and len(pairs) > 2 * _CONTEXT + 1:
            yield from (line for pair in pairs[:_CONTEXT] for line in _pair_lines(pair))
            yield faint(f"  … {len(pairs) - 2 * _CONTEXT:,} more steps are the same")
            pairs = pairs[-_CONTEXT:]
        yield from (line for pair in pairs for line in _pair_lines(pair))


def _figures(side: Side, beside: float) -> dict[str, str]:
    cost = "-" if side.cost_usd is None else dollars(side.cost_usd, beside=beside)
    return {
        "model": one_line(side.model, 24),
        "turns": f"{side.turns:,}",
        "model calls": f"{side.model_calls:,}",
        "tool calls": f"{side.tool_calls:,}",
        "failures": f"{side.failures:,}",
        "tokens in": tokens(side.prompt_tokens),
        "tokens out": tokens(side.completion_tokens),
        "cost": f"≥{cost}" if side.cost_is_floor else cost,
        "time": duration(side.seconds),
    }


def _file_lines(a: list[str], b: list[str]) -> Iterator[str]:
    for who, files in (("both", {*a} & {*b}), ("only A", {*a} - {*b}), ("only B", {*b} - {*a})):
        if files:
            yield f"  changed by {who}: {one_line(', '.join(sorted(files)), 300)}"


def _pair_lines(pair: Pair) -> Iterator[str]:
    if pair.a and pair.b:
        indent = "  " * pair.a.depth
        yield f"{paint('~', fg='yellow') if pair.differs_in else ' '} {indent}{_brief(pair.a)}"
        for name in pair.differs_in:
            label = "arguments" if (name, pair.a.kind) == ("text", "tool") else name
            old, new = excerpts(getattr(pair.a, name), getattr(pair.b, name))
            yield f"    {indent}{paint(f'A {label}:', fg='red')} {one_line(old, 120) or '(none)'}"
            yield f"    {indent}{paint(f'B {label}:', fg='green')} {one_line(new, 120) or '(none)'}"
    elif step := pair.a or pair.b:
        yield f"{paint('A', fg='red') if pair.a else paint('B', fg='green')} {'  ' * step.depth}{_brief(step)}"


def _brief(step: Step) -> str:
    name = step.step.rpartition(", ")[2] if step.kind == "call" else step.name or step.kind
    error = paint(f"  {one_line(step.error, 60)}", fg="red") if step.error else ""
    return f"{paint(one_line(name, 50), bold=True)} {one_line(step.subject or step.text, 80)}{error}"
