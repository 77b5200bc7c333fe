"""Holds the options and steps that several commands share."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from relay.wrapper.registry import REGISTRY

if TYPE_CHECKING:
    from relay.config.settings import Settings

F = TypeVar("F", bound=Callable[..., Any])
AGENT = click.Choice(list(REGISTRY.agents_by_name), case_sensitive=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")


def with_options(command: F, options: Sequence[Callable[[F], F]]) -> F:
    """Add options to a command, so that help lists them in the order given."""
    for option in reversed(options):
        command = option(command)
    return command


def upstream_options(command: F) -> F:
    options = [
        click.option(flag_of(provider.key), metavar="URL", help=f"Forward {provider.calls} here.")
        for provider in REGISTRY.providers
    ]
    explicit = click.option(
        "--config", type=click.Path(path_type=Path), help="Read only this config file, and a plugins.toml beside it."
    )
    return with_options(command, [*options, explicit])


def policy_options(command: F) -> F:
    options = [
        click.option("--max-cost", metavar="USD", help="Stop once the run has cost this much."),
        click.option("--max-tokens", metavar="N", help="Stop after N tokens, input and output."),
        click.option("--max-calls", metavar="N", help="Stop after N model calls."),
        click.option(
            "--max-repeats", metavar="N", help="Stop when the same tool call gives the same result N times in a row."
        ),
    ]
    return with_options(command, options)


def flag_of(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def agent_commands() -> str:
    """List the agents, as in "hermes, claude or codex"."""
    *others, last = (agent.command for agent in REGISTRY.agents)
    return f"{', '.join(others)} or {last}"


def given_flags(**own: Any) -> dict[str, Any]:
    """Return a command's own flags, laid over those given before its name."""
    inherited: dict[str, Any] = click.get_current_context().find_root().obj or {}
    return inherited | {name: value for name, value in own.items() if value is not None}


def settings_for(*, quiet: bool = False, **own: Any) -> "Settings":
    from relay.config.load import load

    flags = given_flags(**own)
    settings = load(REGISTRY, flags.get("config"), flags)
    if not quiet:
        report_warnings(settings)
    return settings


def report_warnings(settings: "Settings") -> None:
    log = logging.getLogger("relay")
    for warning in settings.warnings:
        log.warning("%s", warning)
    for risk in settings.untrusted:
        log.warning("this project is not trusted, so %s is ignored. To allow it, run: relay trust", risk)
