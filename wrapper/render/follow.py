"""`relay show --follow`."""

import contextlib
import time

import click

from relay.model.spans import Mark, Segment, Span, Task
from relay.model.trace import Event
from relay.query import outline
from relay.query.listing import session_rows
from relay.query.reader import Reader
from relay.store.sessions import Filter
from relay.util.jsonio import as_text
from relay.wrapper.render import terminal
from relay.wrapper.render.tree import node_lines


def follow_session(reader: Reader, session: str, width: int, *, as_json: bool) -> None:
    shown = 0
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            rows = session_rows(reader.database, reader.prices, Filter(session=session))
            events = reader.trace(session).events
            for event in filter(_is_shown, events[shown:]):
                _show(event.span, width, as_json=as_json)
            shown = len(events)
            if not any(row.status == "live" for row in rows):
                terminal.say("the session has ended.")
                return
            time.sleep(0.25)


def _is_shown(event: Event) -> bool:
    """A task is shown as it starts, and again if it fails. Anything else is shown once its outcome is known."""
    if isinstance(event.span, Segment):
        return False
    if isinstance(event.span, Task | Mark):
        return not event.is_end or bool(event.span.error)
    return event.is_end


def _show(span: Span, width: int, *, as_json: bool) -> None:
    node = outline.node(span)
    if as_json:
        click.echo(terminal.inert_json(as_text(node.as_json())))
        return
    indent = "  " * (len(list(span.lineage())) - 2)
    click.echo(indent + f"\n{indent}  ".join(node_lines(node, width - len(indent) - 2)))
