"""The command for an agent's status line."""

import contextlib
import os
from typing import TYPE_CHECKING

import click

from relay.wrapper.commands.options import json_option, settings_for
from relay.wrapper.render import terminal
from relay.wrapper.render.costs import total_cost

if TYPE_CHECKING:
    from relay.query.totals import Status
    from relay.util.jsonio import Json

_OF_A_SESSION = (
    "agent",
    "status",
    "model",
    "model_calls",
    "context_tokens",
    "cost_usd",
    "unpriced_calls",
    "cost_is_floor",
)


@click.command()
@click.argument("session", required=False)
@json_option
def status(session: str | None, as_json: bool) -> None:
    """Show a live session's cost, context and budget in one line.

    SESSION is an id, a unique prefix of one, or "last". When an agent that relay launched runs this, as for its
    status line, the default is that agent's session.
    """
    from relay.net.addresses import loopback_port
    from relay.query.totals import status_of
    from relay.store.ownership import in_use
    from relay.wrapper.store import await_live_runs, catch_up_with, open_store, reader_of

    with contextlib.closing(open_store(to_write=False)) as database:  # a status line cannot wait for recovery
        if session:
            catch_up_with(database, session)
        else:
            await_live_runs(database, in_use(database))
        reader = reader_of(database, settings_for(quiet=True))
        found = status_of(reader, session, loopback_port(os.environ.get("NEMO_RELAY_GATEWAY_URL", "")))
    if as_json:
        figures = {name: getattr(found.session, name, None) for name in _OF_A_SESSION}
        terminal.print_json({"session": found.session and found.session.id, **figures, "budgets": found.budgets})
    else:
        click.echo(_line(found))


def _line(found: "Status") -> str:
    parts = ["no live session"]
    if row := found.session:
        context = "" if row.context_tokens is None else f"{terminal.tokens(row.context_tokens)} in context"
        parts = [total_cost(row), context, terminal.plural(row.model_calls, "call")]
    if tightest := max(found.budgets, key=_share, default=None):
        parts.append(_budget(tightest))
    return " · ".join(filter(None, parts))


def _share(budget: "Json") -> float:
    return float(budget["used"] / budget["limit"])


def _budget(budget: "Json") -> str:
    from relay.spec.policy import COST, Limit

    limit = Limit(budget["scope"], budget["measure"], budget["limit"])
    noun = "" if limit.measure == COST else f" {limit.measure}"
    used, most = limit.spelled(budget["used"]), limit.spelled(limit.most)
    return f"{limit.scope} budget {used} of {most}{noun} ({_share(budget):.0%})"
