"""Defines `relay prices`."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from relay.util.errors import RelayError
from relay.wrapper.commands.options import json_option, reader, settings_for
from relay.wrapper.render import terminal
from relay.wrapper.render.costs import gap_lines
from relay.wrapper.render.terminal import one_line, plural

if TYPE_CHECKING:
    from relay.prices.quotes import Quote

_MEND = "Run relay prices update, or add it under [prices] in config.toml."
_COLUMNS = ("input", "cache_read", "cache_write", "output")


@click.command()
@click.argument("model", required=False, metavar="[MODEL | update]")
@click.option(
    "--from",
    "origin",
    metavar="URL|FILE",
    help="With update: where to get the prices. [default: the genai-prices project]",
)
@json_option
def prices(model: str | None, origin: str | None, as_json: bool) -> None:
    """Show models' prices, or fetch newer ones.

    With no MODEL, shows the prices of the models that have been recorded. "relay prices update" fetches newer prices
    in the genai-prices format, and applies them to the stored sessions. relay fetches prices at no other time.
    """
    if model == "update":
        _update(origin)
    elif origin:
        raise click.UsageError("--from is only for: relay prices update")
    elif model:
        _show_one(model, as_json=as_json)
    else:
        _show_recorded(as_json=as_json)


def _update(origin: str | None) -> None:
    from relay.prices.update import update_prices
    from relay.query.totals import OwnSpend
    from relay.store.sessions import Filter
    from relay.wrapper.store import open_reader

    settings = settings_for(quiet=True)
    terminal.say(f"saved the prices of {plural(update_prices(origin), 'model')}.")
    store = open_reader(settings, needs_totals=True)
    total = OwnSpend(store, Filter()).total
    terminal.say(f"repriced {plural(total.sessions, 'session')}. A running relay may use the old prices until it ends.")
    terminal.say(*gap_lines(total.cost_gaps))


def _show_one(model: str, *, as_json: bool) -> None:
    from relay.prices.pricing import Prices
    from relay.prices.quotes import quote

    found = quote(Prices(settings_for(quiet=True).prices), model, datetime.now(UTC))
    if found.source is None:
        raise RelayError(f"no price is known for {one_line(model, 80)}. {_MEND}")
    if as_json:
        terminal.print_json(found)
        return
    about = terminal.faint(found.listed_as or "", _origin(found))
    click.echo(f"{terminal.paint(one_line(model, 80), bold=True)}  {about}")
    columns = {"standard": found.rates, **found.variants}
    names = dict.fromkeys(name for rates in columns.values() for name in rates)
    rows = [[_rate_name(name), *(_rate(rates.get(name)) for rates in columns.values())] for name in names]
    terminal.print_table(["$ A MILLION TOKENS", *(f">{when.upper()}" for when in columns)], rows)


def _show_recorded(*, as_json: bool) -> None:
    from relay.prices.quotes import Quote, quote, sources
    from relay.query.totals import OwnSpend
    from relay.store.sessions import Filter

    store, today = reader(needs_totals=True), datetime.now(UTC)
    spend = OwnSpend(store, Filter())
    used, total = spend.grouped("model"), spend.total
    quotes = [Quote(row.group) if row.cost_usd is None else quote(store.prices, row.group, today) for row in used]
    lists = sources(store.prices, today)
    if as_json:
        terminal.print_json({"sources": lists, "models": quotes})
        return
    terminal.print_table(("SOURCE", "DATE", ">MODELS"), [[each.name, each.date, f"{each.models:,}"] for each in lists])
    if quotes:
        click.echo()
        rows = [
            [one_line(each.model, 60), *(_rate(each.rates.get(name)) for name in _COLUMNS), _origin(each)]
            for each in quotes
        ]
        headings = [f">{_rate_name(name).upper()}" for name in _COLUMNS]
        terminal.print_table(("$ A MILLION TOKENS", *headings, "SOURCE"), rows)
    terminal.say(*gap_lines(total.cost_gaps))


def _origin(found: "Quote") -> str:
    return ", ".join(filter(None, (found.source, found.date))) or "unpriced"


def _rate_name(name: str) -> str:
    return name.replace("_kcount", ", a thousand").replace("_", " ")


def _rate(rate: float | None) -> str:
    return "" if rate is None else f"{rate:g}"
