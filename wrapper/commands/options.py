"""Holds the options and steps that several commands share."""

import logging
import re
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from relay.spec.agent import PROGRAM
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal

if TYPE_CHECKING:
    from relay.config.settings import Settings
    from relay.query.reader import Reader
    from relay.store.sessions import Filter

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
F = TypeVar("F", bound=Callable[..., Any])
AGENT = click.Choice(list(REGISTRY.agents_by_name), case_sensitive=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")


def combined(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Return a decorator that adds all these options, so that help lists them in the order given."""

    def add(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def agent_commands() -> str:
    """List the agents, as in "hermes, claude or codex"."""
    *others, last = (agent.command for agent in REGISTRY.agents)
    return f"{', '.join(others)} or {last}"


gateway_options = combined(
    click.option("--max-cost", metavar="USD", help="Stop once the run has cost this much."),
    click.option("--max-tokens", metavar="N", help="Stop after N tokens, input and output."),
    click.option("--max-calls", metavar="N", help="Stop after N model calls."),
    click.option(
        "--max-repeats", metavar="N", help="Stop when the same tool call gives the same result N times in a row."
    ),
    *(click.option(each.flag, metavar="URL", help=f"Forward {each.calls} here.") for each in REGISTRY.providers),
    click.option(
        "--config", type=click.Path(path_type=Path), help="Read only this config file, and a plugins.toml beside it."
    ),
)


def given_flags() -> dict[str, Any]:
    """Return the current command's flags, laid over those given before its name."""
    context = click.get_current_context()
    flags = [*context.find_root().params.items(), *context.params.items()]
    return {name: value for name, value in flags if value is not None}


def settings_for(*, quiet: bool = False) -> "Settings":
    from relay.config.load import load

    flags = given_flags()
    settings = load(REGISTRY, flags.get("config"), flags)
    if not quiet:
        report_warnings(settings)
    return settings


def following_logs(settings: "Settings") -> AbstractContextManager[None]:
    """Have the followed logs imported as they grow, for as long as the context lasts."""
    from relay.wrapper.run import follower

    return follower.following_logs(settings, given_flags().get("config"))


def report_warnings(settings: "Settings") -> None:
    log = logging.getLogger("relay")
    for warning in settings.warnings:
        log.warning("%s", warning)
    for risk in settings.untrusted:
        log.warning("this project is not trusted, so %s is ignored. To allow it, run: relay trust", risk)


def reader(*named: str, needs_totals: bool = False, needs_search: bool = False, is_report: bool = True) -> "Reader":
    """Open the store for a command. A report's last line says which logged sessions it lacks."""
    from relay.wrapper.following import say_what_lacks
    from relay.wrapper.store import open_reader

    settings = settings_for(quiet=True)
    store = open_reader(settings, needs_totals=needs_totals, needs_search=needs_search, named=named)
    if is_report:
        click.get_current_context().call_on_close(lambda: say_what_lacks(store.database, settings))
    return store


class Moment(click.ParamType[int]):
    name = "when"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if age := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", str(value).strip().lower()):
            return max(0, int((time.time() - float(age[1]) * _UNITS[age[2]]) * 1e6))
        try:
            return int(datetime.fromisoformat(value).timestamp() * 1e6)
        except ValueError:
            self.fail(f'"{value}" is neither an age such as 90m, 12h, 30d or 2w, nor a date such as 2026-01-31.')


filter_options = combined(
    click.option("--agent", metavar="AGENT", help=f'Only this agent: {agent_commands()}, or "program" for any other.'),
    click.option("--project", metavar="FOLDER", help="Only this project: a path, or a folder's name."),
    click.option("--run", metavar="RUN", help='Only this launch of relay: an id, a unique prefix of one, or "last".'),
    click.option("--since", type=Moment(), help="Only activity since WHEN: an age such as 7d, or a date."),
    click.option("--until", type=Moment(), help="Only activity before WHEN."),
    click.option("--tag", metavar="TAG", help="Only sessions with this tag."),
    click.option("--failed", is_flag=True, help="Only sessions in which a model call or a tool call failed."),
)


def is_any_given(chosen: dict[str, Any]) -> bool:
    return any(value is not None and value is not False for value in chosen.values())


def filter_of(store: "Reader", chosen: dict[str, Any]) -> "Filter":
    from relay.store.sessions import Filter

    found = store.resolve_filter(Filter(**chosen))
    if chosen["run"] == "last" and sys.stderr.isatty():
        terminal.say(f"the last run that recorded anything is {found.run}.")
    return found


def no_match(chosen: dict[str, Any]) -> str:
    agent = chosen["agent"]
    if agent and agent != PROGRAM and agent not in REGISTRY.agents_by_name:
        return f'no session matches, and --agent takes {agent_commands()}, or "{PROGRAM}".'
    return "no session matches. List them with: relay sessions"
