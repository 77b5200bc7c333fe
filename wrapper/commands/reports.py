"""Defines the commands that answer from the store."""

import contextlib
import os
import shutil
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from relay.model.money import Sums
from relay.net.addresses import listen, loopback_port
from relay.spec.policy import Limit
from relay.util.errors import RelayError
from relay.util.structs import to_json
from relay.util.text import inflected
from relay.wrapper.commands import options
from relay.wrapper.commands.options import filter_of, filter_options, is_any_given, json_option, reader
from relay.wrapper.render import terminal
from relay.wrapper.render.costs import caveats, limit_text, total_cost
from relay.wrapper.render.terminal import local_time, one_line, plural, tokens

if TYPE_CHECKING:
    from relay.query.totals import SessionRow

_USAGE_HEADINGS = (">CALLS", ">TOKENS IN", ">CACHED", ">OUT", ">COST")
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
_limit_option = partial(click.option, "-n", "--limit", type=click.IntRange(1), metavar="N")


def _choice_option(flag: str, choices: list[str], text: str) -> Callable[[options.F], options.F]:
    """Return an option whose default is its first choice."""
    return click.option(flag, type=click.Choice(choices), default=choices[0], show_default=True, help=text)


def _usage_cells(row: Sums, costliest: float) -> list[str]:
    counts = row.model_calls, row.prompt_tokens, row.cached_tokens, row.completion_tokens
    return [*map(tokens, counts), total_cost(row, beside=costliest) or "-"]


def _no_call(chosen: dict[str, Any]) -> str:
    return "no model call matches." if is_any_given(chosen) else "no model call of yours has been recorded yet."


def _these_are(number: int) -> str:
    return inflected(number, "this is", "these are")


def _labels(row: "SessionRow") -> str:
    status = "" if row.status == "ended" else f"[{row.status}] "
    counts = {"lost": row.lost_captures, "failed": row.failed_calls + row.failed_tool_calls}
    counted = "".join(f"[{number} {word}] " for word, number in counts.items() if number)
    return status + counted + "".join(f"#{tag} " for tag in row.tags)


def _width() -> int:
    return shutil.get_terminal_size((120, 24)).columns


@click.command()
@filter_options
@_limit_option(help="List at most N. [default: 20; all with --json]")
@_choice_option("--sort", ["time", "cost"], "Put the latest or the costliest first.")
@json_option
def sessions(limit: int | None, sort: str, as_json: bool, **chosen: Any) -> None:
    """List sessions, the most recently active first."""
    from relay.query import totals
    from relay.query.reader import NOTHING_RECORDED
    from relay.store.sessions import total as total_of

    store = reader(needs_totals=True)
    wanted = filter_of(store, chosen)
    rows_of = totals.costliest_rows if sort == "cost" else totals.session_rows
    rows = rows_of(store, wanted, limit or (None if as_json else 20))
    if as_json:
        terminal.print_json(rows)
    elif not rows:
        terminal.say(options.no_match(chosen) if is_any_given(chosen) else NOTHING_RECORDED)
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
                _labels(row) + one_line(row.name or row.title, room),
            ]
            for row in rows
        ]
        terminal.print_table(("SESSION", "AGENT", "PROJECT", "STARTED", *_USAGE_HEADINGS, "TITLE"), table)
        terminal.say(*caveats(rows))
        if (total := total_of(store.database, wanted)) > len(rows):
            first = "costliest" if sort == "cost" else "newest"
            terminal.say(f"{_these_are(len(rows))} the {first} {len(rows)} of {total:,}; --limit shows more.")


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

    store = reader(session)
    stored = store.named(session)
    for fault in stored.summary.faults:
        terminal.warn(f"left out {fault}")
    if number is not None:
        from relay.query import requests

        span = requests.call_numbered(store, stored, number).span
        [(_, node)] = outline.rows_and_nodes(store, stored, range(span, span + 1))
        terminal.print_json(node.as_json() | requests.as_sent(store, stored, number))
    elif follow:
        with options.following_logs(options.settings_for(quiet=True)):
            tree.follow(store, stored.id, _width(), as_json=as_json)
    elif as_json:
        nodes = [node.as_json() for node in outline.tree(store, stored)]
        terminal.print_json(to_json(outline.header(store, stored)) | {"tree": nodes})
    else:
        header = tree.header_lines(outline.header(store, stored))
        click.echo("\n".join([*header, *tree.tree_lines(outline.tree(store, stored), _width())]))


@click.command()
@click.argument("text", nargs=-1, required=True)
@_limit_option(default=20, show_default=True, help="List at most N.")
@json_option
def search(text: tuple[str, ...], limit: int, as_json: bool) -> None:
    """Search prompts, answers and tools, in every session.

    Finds the passages that contain every word, ignoring case. Words match from their start: "fail" finds "failed".
    """
    from relay.query.search import search as find

    store = reader(needs_totals=True, needs_search=True)
    hits = find(store.database, " ".join(text), limit + 1)
    if as_json:
        terminal.print_json(hits[:limit])
    for hit in [] if as_json else hits[:limit]:
        about = terminal.faint(one_line(hit.title, 60), one_line(os.path.basename(hit.project), 30), local_time(hit.at))
        click.echo(f"{terminal.paint(one_line(hit.session, 80), bold=True)}  {about}")
        click.echo(f"  {terminal.faint(one_line(hit.step, 200), hit.kind)}\n  {terminal.inert(hit.snippet)}")
    if len(hits) > limit:
        terminal.say(f"{_these_are(limit)} the newest {limit}; --limit shows more.")
    elif not (hits or as_json):
        terminal.say("nothing matches.")


@click.command()
@_choice_option("--by", ["day", "model", "agent", "project", "run"], "How to group the calls.")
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
    else:
        table = [
            [one_line(row.group, 80) or "(none)", str(row.sessions), *_usage_cells(row, total.cost_usd or 0)]
            for row in [*rows, total]
        ]
        terminal.print_table((by.upper(), ">SESSIONS", *_USAGE_HEADINGS), table)
        terminal.say(*caveats(rows))
    if others := calls_of_others(store.database, wanted):
        terminal.say(f"left out {plural(others, 'model call')} that you did not pay for, from bundles or the demo.")
    if lossy := [each for each in spend.sessions.values() if each.summary.lost_captures]:  # some may be in no sum
        lost = plural(sum(each.summary.lost_captures for each in lossy), "capture")
        incomplete = f"these totals are incomplete: {lost} lost in {plural(len(lossy), 'session')}."
        terminal.warn(f"{incomplete} To see where, run: relay show {lossy[0].id}")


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
    from relay.query.savings import savings_of
    from relay.wrapper.render.explanation import explanation_lines, savings_lines

    if not is_any_given(chosen):
        store = reader(name := session or "last")
        terminal.print_result(explanation_of(store, store.named(name)), explanation_lines, as_json=as_json)
        return
    if session:
        raise RelayError("give either a session or filters, not both.")
    store = reader(needs_totals=True)
    savings = savings_of(store, filter_of(store, chosen))
    if savings.sessions or as_json:
        terminal.print_result(savings, savings_lines, as_json=as_json)
    else:
        terminal.say(_no_call(chosen))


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
    import webbrowser

    from relay.viewer.server import Viewer
    from relay.wrapper.following import lacking_line, say_what_lacks
    from relay.wrapper.store import reopen_after

    store, settings = reader(needs_totals=True, needs_search=True, is_report=False), options.settings_for(quiet=True)
    say_what_lacks(store.database, settings)
    fragment = f"#/{quote(store.resolve(session), safe='')}" if session else ""
    viewer = Viewer(store, listen(f"127.0.0.1:{port}"), reopen_after, partial(lacking_line, settings=settings))
    click.echo(viewer.url + fragment)
    terminal.say("serving the page at that address; Ctrl-C stops it.")
    if open_browser and terminal.can_ask():
        threading.Thread(target=webbrowser.open, args=(viewer.url + fragment,), daemon=True).start()
    with options.following_logs(settings):
        viewer.serve()


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@json_option
def diff(first: str, second: str, as_json: bool) -> None:
    """Compare two sessions, step by step.

    A and B are each an id, a unique prefix of one, or "last".
    """
    from relay.query.diff import diff_of
    from relay.wrapper.render.diff import diff_lines

    store = reader(first, second)
    found = diff_of(store, store.named(first), store.named(second))
    terminal.print_result(found, diff_lines, as_json=as_json)


@click.command()
@click.argument("session", required=False)
@json_option
def status(session: str | None, as_json: bool) -> None:
    """Show a live session's cost, context and budget in one line.

    SESSION is an id, a unique prefix of one, or "last". When an agent that relay launched runs this, as for its
    status line, the default is that agent's session.
    """
    from relay.query.totals import status_of
    from relay.store.ownership import in_use
    from relay.wrapper.following import OF_A_STATUS_LINE, keep_up
    from relay.wrapper.store import await_live_runs, catch_up_with, open_store, reader_of

    settings = options.settings_for(quiet=True)
    with contextlib.closing(open_store(to_write=False)) as database:  # a status line cannot wait for recovery
        keep_up(database, settings, OF_A_STATUS_LINE)
        if session:
            catch_up_with(database, session)
        else:
            await_live_runs(database, in_use(database))
        reader = reader_of(database, settings)
        row, budgets = status_of(reader, session, loopback_port(os.environ.get("NEMO_RELAY_GATEWAY_URL", "")))
    if as_json:
        figures = {name: getattr(row, name, None) for name in _OF_A_SESSION}
        terminal.print_json({"session": row and row.id, **figures, "budgets": budgets})
        return
    parts = ["no live session"]
    if row:
        context = "" if row.context_tokens is None else f"{tokens(row.context_tokens)} in context"
        parts = [total_cost(row), context, plural(row.model_calls, "call")]
    if budgets:
        parts.append(_tightest(budgets))
    click.echo(" · ".join(filter(None, parts)))


def _tightest(budgets: list[dict[str, Any]]) -> str:
    budget = max(budgets, key=lambda each: each["used"] / each["limit"])
    limit, used = Limit(budget["scope"], budget["measure"], budget["limit"]), budget["used"]
    return f"{limit.scope} budget {limit.spelled(used)} of {limit_text(limit)} ({used / limit.most:.0%})"
