"""Defines the options that choose sessions."""

import re
import sys
import time
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from relay.spec.agent import PROGRAM
from relay.wrapper.commands.options import F, agent_commands, with_options
from relay.wrapper.render import terminal

if TYPE_CHECKING:
    from relay.query.reader import Reader
    from relay.store.sessions import Filter

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class Moment(click.ParamType[int]):
    name = "when"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if age := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", str(value).strip().lower()):
            return max(0, int((time.time() - float(age[1]) * _UNITS[age[2]]) * 1e6))
        try:
            return int(datetime.fromisoformat(value).timestamp() * 1e6)
        except ValueError:
            self.fail(
                f'"{value}" is neither an age such as 90m, 12h, 30d or 2w, nor a date such as 2026-01-31.', param, ctx
            )


def filter_options(command: F) -> F:
    options = [
        click.option(
            "--agent", metavar="AGENT", help=f'Only this agent: {agent_commands()}, or "program" for any other.'
        ),
        click.option("--project", metavar="FOLDER", help="Only this project: a path, or a folder's name."),
        click.option(
            "--run", metavar="RUN", help='Only this launch of relay: an id, a unique prefix of one, or "last".'
        ),
        click.option("--since", type=Moment(), help="Only activity since WHEN: an age such as 7d, or a date."),
        click.option("--until", type=Moment(), help="Only activity before WHEN."),
        click.option("--tag", metavar="TAG", help="Only sessions with this tag."),
        click.option("--failed", is_flag=True, help="Only sessions in which a model call or a tool call failed."),
    ]
    return with_options(command, options)


def is_any_given(chosen: dict[str, Any]) -> bool:
    return any(value is not None and value is not False for value in chosen.values())


def filter_of(store: "Reader", chosen: dict[str, Any]) -> "Filter":
    from relay.store.sessions import Filter

    found = store.resolve_filter(Filter(**chosen))
    if chosen["run"] == "last" and sys.stderr.isatty():
        terminal.say(f"the last run that recorded anything is {found.run}.")
    return found


def no_match(store: "Reader", chosen: dict[str, Any]) -> str:
    agent = chosen["agent"]
    if agent and agent != PROGRAM and agent not in store.registry.agents_by_name:
        return f'no session matches, and --agent takes {agent_commands()}, or "{PROGRAM}".'
    return "no session matches. List them with: relay sessions"
