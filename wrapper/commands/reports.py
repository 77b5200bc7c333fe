"""Commands that answer from the store."""

import os
import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from relay.model.money import Sums
from relay.util.errors import RelayError
from relay.wrapper.commands.filters import filter_of, filter_options, is_any_given, no_match
from relay.wrapper.commands.options import json_option, settings_for
from relay.wrapper.render import terminal
from relay.wrapper.render.costs import caveats, total_cost
from relay.wrapper.render.terminal import one_line, tokens

if TYPE_CHECKING:
    from relay.query.reader import Reader
    from relay.query.totals import SessionRow
    from relay.store.sessions import StoredSession

_USAGE_HEADINGS = (">CALLS", ">TOKENS IN", ">CACHED", ">OUT", ">COST")


def reader(*named: str, needs_totals: bool = False, needs_search: bool = False) -> "Reader":
    from relay.wrapper.store import open_reader

    return open_reader(settings_for(quiet=True), needs_totals=needs_totals, needs_search=needs_search, named=named)


def _usage_cells(row: Sums, costliest: float) -> list[str]:
    counts = row.model_calls, row.prompt_tokens, row.cached_tokens, row.completion_tokens
    return [*map(tokens, counts), total_cost(row, beside=costliest) or "-"]


def _say_gaps(rows: Sequence[Sums]) -> None:
    for line in caveats(rows):
        terminal.say(line)


def _no_call(chosen: dict[str, Any]) -> str:
    return "no model call matches." if is_any_given(chosen) else "no model call has been recorded yet."


def _offer_import(store: "Reader") -> None:
    if offer := store.import_offer():
        terminal.say(offer)


def _labels(row: "SessionRow") -> str:
    status = "" if row.status == "ended" else f"[{row.status}] "
    counts = {"lost": row.lost_captures, "failed": row.failed_calls + row.failed_tool_calls}
    counted = "".join(f"[{number} {word}] " for word, number in counts.items() if number)
    return status + counted + "".join(f"#{tag} " for tag in row.tags)


def _say_losses(sessions: "list[StoredSession]") -> None:
    if sessions:
        lost = terminal.plural(sum(each.summary.lost_captures for each in sessions), "capture")
        where = terminal.plural(len(sessions), "session")
        terminal.warn(
            f"these totals are incomplete: {lost} lost in {where}. To see where, run: relay show {sessions[0].id}"
        )


def _width() -> int:
    return shutil.get_terminal_size((120, 24)).columns


@click.command()
@filter_options
@click.option(
    "-n", "--limit", type=click.IntRange(1), metavar="N", help="List at most N. [default: 20; all with --json]"
)
@click.option(
    "--sort",
    type=click.Choice(["time", "cost"]),
    default="time",
    show_default=True,
    help="Put the latest or the costliest first.",
)
@json_option
def sessions(limit: int | None, sort: str, as_json: bool, **chosen: Any) -> None:
    """List sessions, the most recently active first."""
    from relay.query import totals
    from relay.query.reader import NOTHING_RECORDED
    from relay.store.sessions import total as total_of
    from relay.wrapper.render.tree import local_time

    store = reader(needs_totals=True)
    wanted = filter_of(store, chosen)
    rows_of = totals.costliest_rows if sort == "cost" else totals.session_rows
    rows = rows_of(store, wanted, limit or (None if as_json else 20))
    if as_json:
        terminal.print_json(rows)
    elif not rows:
        terminal.say(no_match(store, chosen) if is_any_given(chosen) else NOTHING_RECORDED)
        _offer_import(store)
    else:
        costliest = max(row.cost_usd or 0 for row in rows)
        room = max(24, _width() - 104 - max(len(row.id) for row in rows))
        table = [
            [
                one_line(row.id, 80),
                row.agent,
                one_line(os.path.basename(row.project), 20) or "-",
                local_time(row.started_at),
                *_usage_cells(row, costliest),
                _labels(row) + one_line(row.title, room),
            ]
            for row in rows
        ]
        terminal.print_table(("SESSION", "AGENT", "PROJECT", "STARTED", *_USAGE_HEADINGS, "FIRST PROMPT"), table)
        _say_gaps(rows)
        if (total := total_of(store.database, wanted)) > len(rows):
            first = "costliest" if sort == "cost" else "newest"
            terminal.say(f"these are the {first} {len(rows)} of {total:,}; --limit shows more.")


@click.command()
@click.argument("session", default="last")
@click.option("--call", "number", type=int, metavar="N", help="Print the whole request and response of model call N.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the session ends.")
@json_option
def show(session: str, number: int | None, follow: bool, as_json: bool) -> None:
    """Show a session's turns, calls, tools and subagents.

    SESSION is an id, a unique prefix of one, or "last", which is the default.
    """
    from relay.query import outline
    from relay.wrapper.render import tree
    from relay.wrapper.render.follow import follow_session

    store = reader(session)
    stored = store.named(session)
    for fault in stored.summary.faults:
        terminal.warn(f"left out {fault}")
    if number is not None:
        from relay.query import requests

        call = requests.call_numbered(store, stored, number)
        (node,) = outline.nodes(store, stored, range(call.span, call.span + 1))
        terminal.print_json(node.as_json() | vars(requests.as_sent(store, stored.id, call)))
    elif follow:
        follow_session(store, stored.id, _width(), as_json=as_json)
    elif as_json:
        nodes = [node.as_json() for node in outline.tree(store, stored)]
        terminal.print_json(outline.header(store, stored).as_json() | {"tree": nodes})
    else:
        lines = [
            *tree.header_lines(outline.header(store, stored)),
            *tree.tree_lines(outline.tree(store, stored), _width()),
        ]
        click.echo("\n".join(lines))


@click.command()
@click.argument("text", nargs=-1, required=True)
@click.option(
    "-n", "--limit", type=click.IntRange(1), metavar="N", default=20, show_default=True, help="List at most N."
)
@json_option
def search(text: tuple[str, ...], limit: int, as_json: bool) -> None:
    """Search prompts, answers and tools, in every session.

    Finds the passages that contain every word, ignoring case. Words match from their start: "fail" finds "failed".
    """
    from relay.query.search import search as find
    from relay.wrapper.render.tree import local_time

    store = reader(needs_totals=True, needs_search=True)
    hits = find(store.database, " ".join(text), limit + 1)
    if as_json:
        terminal.print_json(hits[:limit])
    for hit in [] if as_json else hits[:limit]:
        about = terminal.faint(one_line(hit.title, 60), one_line(os.path.basename(hit.project), 30), local_time(hit.at))
        click.echo(f"{terminal.paint(one_line(hit.session, 80), bold=True)}  {about}")
        click.echo(f"  {terminal.faint(one_line(hit.step, 200), hit.kind)}\n  {terminal.inert(hit.snippet)}")
    if len(hits) > limit:
        terminal.say(f"these are the newest {limit}; --limit shows more.")
    elif not (hits or as_json):
        terminal.say("nothing matches.")
        _offer_import(store)


@click.command()
@click.option(
    "--by",
    type=click.Choice(["day", "model", "agent", "project", "run"]),
    default="day",
    show_default=True,
    help="How to group the calls.",
)
@filter_options
@json_option
def usage(by: str, as_json: bool, **chosen: Any) -> None:
    """Sum tokens and cost by day, model, agent, project or run."""
    from relay.query import totals
    from relay.store.charges import calls_of_others

    store = reader(needs_totals=True)
    wanted = filter_of(store, chosen)
    spend = totals.OwnSpend(store, wanted, by_time=by == "day")
    rows, total = spend.grouped(by), spend.total
    if as_json:
        terminal.print_json([row.as_json(by) for row in rows])
    elif not rows:
        terminal.say(_no_call(chosen))
        _offer_import(store)
    else:
        table = [
            [one_line(row.group, 80) or "(none)", str(row.sessions), *_usage_cells(row, total.cost_usd or 0)]
            for row in [*rows, total]
        ]
        terminal.print_table((by.upper(), ">SESSIONS", *_USAGE_HEADINGS), table)
        _say_gaps(rows)
    if others := calls_of_others(store.database, wanted):
        terminal.say(
            f"left out {terminal.plural(others, 'model call')} that you did not pay for, from bundles or the demo."
        )
    _say_losses(spend.with_losses())


@click.command()
@click.argument("session", required=False)
@filter_options
@json_option
def explain(session: str | None, as_json: bool, **chosen: Any) -> None:
    """Explain failures and token use, and suggest savings.

    For one session, shows what went wrong, where the tokens went and why the prompt cache missed. With a filter such
    as --since 7d instead, ranks what would save money over all the sessions that match.

    SESSION is an id, a unique prefix of one, or "last", which is the default.
    """
    from relay.query.explanation import explanation_of
    from relay.wrapper.render.explanation import explanation_lines

    if is_any_given(chosen):
        if session:
            raise RelayError("give either a session or filters, not both.")
        _explain_many(chosen, as_json=as_json)
        return
    store = reader(name := session or "last")
    explanation = explanation_of(store, store.named(name))
    if as_json:
        terminal.print_json(explanation)
    else:
        click.echo("\n".join(explanation_lines(explanation)))


def _explain_many(chosen: dict[str, Any], *, as_json: bool) -> None:
    from relay.query.savings import savings_of
    from relay.wrapper.render.explanation import savings_lines

    store = reader(needs_totals=True)
    savings = savings_of(store, filter_of(store, chosen))
    if as_json:
        terminal.print_json(savings)
    elif savings.sessions:
        click.echo("\n".join(savings_lines(savings)))
    else:
        terminal.say(_no_call(chosen))
        _offer_import(store)


@click.command()
@click.argument("session", required=False)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    default=0,
    help="Listen on this port. [default: a free one]",
)
@click.option("--open/--no-open", "open_browser", default=True, help="Open the page in a browser. [default: open]")
def ui(session: str | None, port: int, open_browser: bool) -> None:
    """Browse sessions in a local web page.

    SESSION is an id, a unique prefix of one, or "last". If given, the page opens at that session.
    """
    import threading
    import webbrowser
    from urllib.parse import quote

    from relay.net.addresses import listen
    from relay.viewer.server import Viewer
    from relay.wrapper.store import reopen_after

    store = reader(needs_totals=True, needs_search=True)
    fragment = f"#/{quote(store.resolve(session), safe='')}" if session else ""
    viewer = Viewer(store, listen(f"127.0.0.1:{port}"), reopen_after)
    click.echo(viewer.url + fragment)
    terminal.say("serving the page at that address; Ctrl-C stops it.")
    if open_browser and terminal.can_ask():
        threading.Thread(target=webbrowser.open, args=(viewer.url + fragment,), daemon=True).start()
    viewer.serve()
