"""Shows a session's tree in the terminal, whole or as it grows."""

import contextlib
import time
from collections.abc import Iterator

import click

from relay.model.decisions import DENY, STOP
from relay.model.facts import Node, SpanRow
from relay.model.money import Sums
from relay.model.trace import FORKED_AT, REPLAY_OF
from relay.query.outline import Header, rows_and_nodes
from relay.query.reader import Reader
from relay.query.totals import state_of
from relay.util.jsonio import Json, as_text
from relay.wrapper.render import terminal
from relay.wrapper.render.costs import caveats, cost_text, loss_lines, total_cost
from relay.wrapper.render.terminal import duration, faint, inert, local_time, one_line, paint, plural, tokens


def _waited_within(node: Node) -> float:
    return sum(child.details.get("waited_seconds", 0) + _waited_within(child) for child in node.children or ())


def _time_of(node: Node) -> str:
    waited = 0 if node.kind == "call" else min(_waited_within(node), node.seconds or 0)
    return duration(node.seconds) + (f", with {duration(waited)} of waiting for a person" if waited >= 1 else "")


def _tool_times(node: Node) -> tuple[str, str]:
    if node.awaits_person:
        return "waiting for a person", ""
    waited = node.details.get("waited_seconds")
    if waited and node.untimed:
        return f"waited for a person, then ended, after {duration(waited)}", ""
    ran = "its end was not seen" if node.untimed else _time_of(node)
    return ran, f"waited {duration(waited)} for a person" if waited else ""


def _usage(counts: Sums | Node) -> str:
    if counts.prompt_tokens is None:
        return ""
    cached = f" ({tokens(counts.cached_tokens)} cached)" if counts.cached_tokens else ""
    return f"{tokens(counts.prompt_tokens)} in{cached}, {tokens(counts.completion_tokens)} out"


def header_lines(header: Header) -> Iterator[str]:
    agent = f"{header.agent} {header.version}".strip()
    about = faint(agent, local_time(header.started_at), header.project, _git(header.git))
    yield f"{paint(inert(header.id), bold=True)}  {about}"
    nouns = {
        "turn": header.turns,
        "model call": header.model_calls,
        "tool call": header.tool_calls,
        "subagent": header.subagents,
    }
    counts = ", ".join(plural(number, noun) for noun, number in nouns.items() if number or noun == "model call")
    yield " · ".join(filter(None, [counts, _usage(header), total_cost(header)]))
    failures = {"model call": header.failed_calls, "tool call": header.failed_tool_calls}
    if failed := " and ".join(plural(number, noun) for noun, number in failures.items() if number):
        yield paint(f"{failed} failed", fg="red")
    if source := header.metadata.get(REPLAY_OF):
        fork = f", live from call {header.metadata[FORKED_AT]}" if FORKED_AT in header.metadata else ""
        yield faint(one_line(f"a replay of {source}{fork}", 200))
    if header.files:
        yield faint(f"changed {plural(len(header.files), 'file')}: {one_line(', '.join(header.files), 300)}")
    yield from map(faint, caveats([header]))
    if header.masked_values:
        yield faint(f"{plural(header.masked_values, 'value')} masked")
    yield from loss_lines(header.lost_captures)


def _git(git: Json) -> str:
    words = as_text(git.get("branch", "")), as_text(git.get("commit", ""))[:8], "(dirty)" if git.get("dirty") else ""
    return " ".join(filter(None, words))


def _node_lines(node: Node, width: int) -> Iterator[str]:
    """Yield a line that names the node, and then what was said in it."""
    yield _title(node, width)
    for label, text in (*_said(node), ("error", node.error)):
        if text.strip():
            lines = 3 if label in ("user", "answer") else 1
            shown = one_line(text, max(20, width - len(label) - 2) * lines)
            yield paint(f"error: {shown}", fg="red") if label == "error" else f"{faint(label + ':')} {shown}"


def _title(node: Node, width: int) -> str:
    name, took = one_line(node.name, 60), _time_of(node)
    match node.kind:
        case "call":
            cost = cost_text(node.cost_usd, unpriced=int(bool(node.unpriced)), is_floor="cost_is_floor" in node.details)
            cost += " (the agent's figure)" if node.details.get("cost_basis") == "agent" else ""
            usage = ("replayed",) if "replayed" in node.details else (_usage(node), cost)
            return f"{paint(f'call {node.call}', fg='blue')} {name}  {faint(*usage, took)}"
        case "tool":
            subject = one_line(node.subject, max(20, width - len(name) - 16))
            return f"{paint(name, fg='yellow')} {subject}  {faint(*_tool_times(node))}"
        case "turn":
            label = paint(name, bold=True)
        case "subagent":
            label = f"{paint(f'subagent {one_line(node.subagent_id, 40)}', bold=True, fg='magenta')} {name}"
        case "side":
            label = f"side call: {name}"
        case "decision":
            colour = "red" if node.data["action"] in (STOP, DENY) else "yellow"
            return f"{paint(f'{name}:', fg=colour)} {one_line(node.data['reason'], 400)}"
        case _:
            return faint(name, *_total(node.data) if node.kind == "total" else ())
    return f"{label}  {faint(local_time(node.started_at, '%H:%M:%S'), took)}"


def _total(data: Json) -> tuple[str, ...]:
    counts = Sums(prompt_tokens=data.get("prompt_tokens"), completion_tokens=data.get("completion_tokens"))
    return one_line(data.get("model", ""), 60), _usage(counts), cost_text(data.get("cost_usd"))


def _said(node: Node) -> Iterator[tuple[str, str]]:
    asker = "user" if node.kind == "turn" else "task"
    yield "harness" if node.injected else asker, node.prompt
    yield "answer", node.text
    if node.children is not None and not any(child.text for child in node.children):  # else a call shows it
        yield "answer", node.answer
    citations = node.details.get("citations", ())
    yield "sources", ", ".join(each.get("source") or each.get("title", "") for each in citations)
    yield "also holds", ", ".join(each["kind"] for each in node.details.get("other_blocks", ()))
    yield "incomplete", node.incomplete
    yield "result", node.result
    yield "summary", node.summary


def tree_lines(nodes: list[Node], width: int, indent: str | None = None) -> Iterator[str]:
    for node in nodes:
        if indent is None:
            branch, below = "", ""
            yield ""
        elif node is nodes[-1]:
            branch, below = f"{indent}└─ ", f"{indent}   "
        else:
            branch, below = f"{indent}├─ ", f"{indent}│  "
        title, *said = _node_lines(node, width - len(below) - 3)
        yield paint(branch, dim=True) + title
        yield from (paint(below + ("│  " if node.children else "   "), dim=True) + line for line in said)
        yield from tree_lines(node.children or [], width, below)


def follow(reader: Reader, session: str, width: int, *, as_json: bool) -> None:
    """Print a session's spans as they come, until it ends."""
    revision = 0
    shown: set[tuple[int, bool]] = set()
    indents: dict[int | None, str] = {None: ""}  # of each span's children
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            stored = reader.session(session)
            is_live = state_of(reader.database, stored) == "live"
            changed, revision = rows_and_nodes(reader, stored, after=revision), stored.summary.indexed
            for row, _ in changed:
                indents[row.span] = indents.get(row.parent, "") + "  " * (row.kind != "call")
            due = [(at, row.span, is_end, row, node) for row, node in changed for at, is_end in _moments(row, node)]
            for _, span, is_end, row, node in sorted(due):
                if (span, is_end) not in shown:
                    shown.add((span, is_end))
                    _show(node, indents.get(row.parent, ""), width, as_json=as_json)
            if not is_live:
                cut_short = "its relay has stopped, and the latest steps may be missing. To see them, run: relay show"
                terminal.say("the session has ended." if stored.summary.ended else f"{cut_short} {session}")
                return
            time.sleep(0.25)


def _moments(row: SpanRow, node: Node) -> Iterator[tuple[int, bool]]:
    """Yield when a span is shown: a task as it starts and again if it fails, and any other once it has ended."""
    is_task = row.kind in ("turn", "subagent", "side")
    if is_task:
        yield row.started, False
    if row.ended is not None and (node.error or not is_task):
        yield row.ended, True


def _show(node: Node, indent: str, width: int, *, as_json: bool) -> None:
    if as_json:
        click.echo(terminal.inert_json(as_text(node.as_json())))
    else:
        click.echo(indent + f"\n{indent}  ".join(_node_lines(node, width - len(indent) - 2)))
