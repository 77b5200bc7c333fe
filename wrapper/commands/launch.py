"""Defines the commands that launch something under the recorder."""

import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import click

from relay.net.outbound import OFF, PROXY, ROUTES
from relay.spec.agent import AgentSpec
from relay.spec.rules import HOST
from relay.util.errors import RelayError
from relay.wrapper.commands.options import (
    AGENT,
    F,
    agent_commands,
    given_flags,
    policy_options,
    report_warnings,
    settings_for,
    upstream_options,
    with_options,
)
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal

_PASS_THROUGH = {"ignore_unknown_options": True, "allow_interspersed_args": False}
_ROUTE_HELP = (
    "How model calls reach relay: by a changed base URL, by HTTPS_PROXY with a temporary CA, or not at all. "
    "[default: base-url]"
)


def _launch_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        policy_options,
        upstream_options,
        click.option("--bind", metavar="HOST:PORT", help="Listen here, instead of on a free port."),
        click.option("--route", type=click.Choice(ROUTES), help=_ROUTE_HELP),
        click.option("--hooks-only", is_flag=True, help="The same as --route off."),
        click.option(
            "--record-host",
            "record_hosts",
            metavar="HOST",
            multiple=True,
            help="With --route proxy: also record this host.",
        ),
        click.option("--session-metadata", metavar="JSON", help="A JSON object to record with each session."),
        click.option(
            "--print",
            "show_plan",
            is_flag=True,
            help="Show the plan first: the command, environment, hooks and exporters.",
        ),
        click.option("--dry-run", is_flag=True, help="Show the plan, and start and write nothing."),
        click.argument("arguments", nargs=-1, type=click.UNPROCESSED),
    ]
    return with_options(command, options)


def _hook_style_option(agents: Sequence[AgentSpec]) -> Callable[[F], F]:
    styles = list(dict.fromkeys(style for agent in agents for style in agent.hook_styles))
    if not styles:
        return lambda command: command
    text = " ".join(agent.hook_styles_help for agent in agents if agent.hook_styles)
    return click.option("--hooks", "hook_style", type=click.Choice(styles), help=text)


def _launch(
    agent: AgentSpec | None, command: list[str], arguments: list[str], *, may_set_up: bool, **options: Any
) -> None:
    from relay.config.load import first_run_mark
    from relay.util.jsonio import parse_object
    from relay.wrapper.run.child import exit_like
    from relay.wrapper.run.launch import Launch

    flags = given_flags(**options)
    if (metadata := parse_object(flags.get("session_metadata", "{}"))) is None:
        raise RelayError("""--session-metadata must be a JSON object, such as '{"team": "search"}'.""")
    route = _flagged_route(flags)
    settings = settings_for(quiet=True, **options)
    is_first = may_set_up and not (settings.files or first_run_mark().exists())
    if not flags["dry_run"] and terminal.can_ask() and (settings.untrusted or is_first):
        from relay.wrapper.setup import wizard

        if settings.untrusted:
            wizard.ask_for_trust()
        elif agent:
            Launch(settings, agent, command, arguments).require_executable()
            wizard.before_first_launch(agent)
        settings = settings_for(quiet=True, **options)
    elif may_set_up and not (settings.files or flags["dry_run"]):
        terminal.say("there is no config yet, so sessions go to the store only. To add exporters, run: relay config")
    report_warnings(settings)
    launch = Launch(
        settings,
        agent,
        command,
        arguments,
        frozenset(flags),
        flags.get("bind"),
        route,
        flags.get("hook_style"),
        metadata,
        flags["record_hosts"],
    ).fitted_to_outer_run()
    if flags["record_hosts"] and launch.route != PROXY:
        raise RelayError("--record-host is for the proxy route. Add --route proxy.")
    if flags["dry_run"]:
        launch.dry_run()
    else:
        exit_like(launch.run(show_plan=flags["show_plan"]))


def _flagged_route(flags: dict[str, Any]) -> str | None:
    if flags["hooks_only"] and flags.get("route", OFF) != OFF:
        raise RelayError(f"--hooks-only means --route off. Give that or --route {flags['route']}, not both.")
    for host in flags["record_hosts"]:
        if not HOST.accepts(host):
            raise RelayError(f'--record-host must be {HOST.wanted}, not "{host}".')
    return OFF if flags["hooks_only"] else flags.get("route")


def shortcut(agent: AgentSpec) -> click.Command:
    example = f"relay {agent.command} -- {agent.example}"
    article = "an" if agent.title[0] in "AEIOU" else "a"
    text = f"Record {article} {agent.title} session.\n\nThe agent's own arguments go after --, as in: {example}"

    @click.command(agent.command, help=text, context_settings=_PASS_THROUGH)
    @_hook_style_option([agent])
    @_launch_options
    def launch(arguments: tuple[str, ...], **options: Any) -> None:
        _launch(agent, [], list(arguments), may_set_up=True, **options)

    return launch


_RUN_HELP = f"""Record any program's model calls.

A supported agent is recorded as by its own command, but relay asks no set-up questions. Any other program is pointed
at relay by these variables, where they apply: {", ".join(provider.client_variable for provider in REGISTRY.providers)}.

\b
  relay run -- python app.py
  relay run --agent hermes
  relay run --dry-run --print -- hermes
"""


@click.command(help=_RUN_HELP, context_settings={"allow_interspersed_args": False})
@click.option(
    "--agent",
    "name",
    type=AGENT,
    metavar="AGENT",
    help=f"The agent to record: {agent_commands()}. [default: inferred from the command]",
)
@_hook_style_option(REGISTRY.agents)
@_launch_options
def run(name: str | None, arguments: tuple[str, ...], **options: Any) -> None:
    if not (name or arguments):
        raise RelayError("say what to run: relay run -- COMMAND, or relay run --agent hermes.")
    _launch(*split_command(name, list(arguments)), may_set_up=False, **options)


def split_command(name: str | None, words: list[str]) -> tuple[AgentSpec | None, list[str], list[str]]:
    """Return the agent, the command that starts it, and its arguments."""
    agent = REGISTRY.agents_by_name[name] if name else _inferred(words[0])
    is_whole_command = not name or (bool(words) and _is_program(words[0]))
    length = _command_length(words, agent) if is_whole_command else 0
    return agent, words[:length], words[length:]


def _inferred(executable: str) -> AgentSpec | None:
    return REGISTRY.agents_by_name.get(os.path.basename(executable))


def _is_program(word: str) -> bool:
    """Tell a whole command from an agent's own argument, such as "chat". Either may follow --agent."""
    if any(word in agent.subcommands for agent in REGISTRY.agents):
        return False
    return bool(_inferred(word) or shutil.which(word))


def _command_length(words: list[str], agent: AgentSpec | None) -> int:
    """Count the words that start the agent, which may come after a launcher of its own, as in "npx codex"."""
    for number, word in enumerate(words[:3], 1):
        if agent and agent.command in os.path.basename(word):
            return number
    return 1


@click.command()
def demo() -> None:
    """Record Hermes against a scripted model; needs no API key."""
    from relay.wrapper.setup.demo.tour import run_demo

    run_demo()
