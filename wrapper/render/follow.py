"""`relay show --follow`."""

import contextlib
import time
from collections.abc import Iterator

import click

from relay.model.facts import Node, SpanRow
from relay.query import outline
from relay.query.reader import Reader
from relay.query.totals import state_of
from relay.util.jsonio import as_text
from relay.wrapper.render import terminal
from relay.wrapper.render.tree import node_lines


def follow_session(reader: Reader, session: str, width: int, *, as_json: bool) -> None:
    revision = 0
    shown: set[tuple[int, bool]] = set()
    indents: dict[int | None, str] = {None: ""}  # of each span's children
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            stored = reader.session(session)
            is_live = state_of(reader.database, stored) == "live"
            changed, revision = outline.rows_and_nodes(reader, stored, after=revision), stored.summary.indexed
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
        click.echo(indent + f"\n{indent}  ".join(node_lines(node, width - len(indent) - 2)))
