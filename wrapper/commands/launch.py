"""Defines the commands that launch something under the recorder, live or as a replay."""

import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import click

from relay.net.outbound import BASE_URL, OFF, PROXY, ROUTES
from relay.spec.agent import AgentSpec
from relay.spec.rules import HOST
from relay.util.errors import RelayError
from relay.util.jsonio import parse_object
from relay.wrapper.commands import options
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal

_PASS_THROUGH = {"ignore_unknown_options": True, "allow_interspersed_args": False}
_ROUTE_HELP = (
    "How model calls reach relay: by a changed base URL, by HTTPS_PROXY with a temporary CA, or not at all. "
    "[default: base-url]"
)


_launch_options = options.combined(
    options.gateway_options,
    click.option("--bind", metavar="HOST:PORT", help="Listen here, instead of on a free port."),
    click.option("--route", type=click.Choice(ROUTES), help=_ROUTE_HELP),
    click.option("--hooks-only", is_flag=True, help="The same as --route off."),
    click.option("--record-host", metavar="HOST", multiple=True, help="With --route proxy: also record this host."),
    click.option("--session-metadata", metavar="JSON", help="A JSON object to record with each session."),
    click.option("--print", is_flag=True, help="Show the plan first: the command, environment, hooks and exporters."),
    click.option("--dry-run", is_flag=True, help="Show the plan, and start and write nothing."),
    click.argument("arguments", nargs=-1, type=click.UNPROCESSED),
)


def _hook_style_option(agents: Sequence[AgentSpec]) -> Callable[[options.F], options.F]:
    styles = list(dict.fromkeys(style for agent in agents for style in agent.hook_styles))
    if not styles:
        return lambda command: command
    text = " ".join(agent.hook_styles_help for agent in agents if agent.hook_styles)
    return click.option("--hooks", "hook_style", type=click.Choice(styles), help=text)


def _launch(agent: AgentSpec | None, command: list[str], arguments: list[str], *, may_set_up: bool) -> None:
    from relay.config.load import first_run_mark
    from relay.wrapper.run.child import exit_like
    from relay.wrapper.run.launch import Launch

    flags = _checked(options.given_flags())
    settings = options.settings_for(quiet=True)
    is_first = may_set_up and not (settings.files or first_run_mark().exists())
    if not flags["dry_run"] and terminal.can_ask() and (settings.untrusted or is_first):
        from relay.wrapper.setup import wizard

        if settings.untrusted:
            wizard.ask_for_trust()
        elif agent:
            Launch(settings, agent, command, arguments).require_executable()
            wizard.before_first_launch(agent)
        settings = options.settings_for(quiet=True)
    elif may_set_up and not (settings.files or flags["dry_run"]):
        terminal.say("there is no config yet, so sessions go to the store only. To add exporters, run: relay config")
    options.report_warnings(settings)
    launch = Launch(settings, agent, command, arguments, flags).fitted_to_outer_run()
    if flags["record_host"] and launch.route != PROXY:
        raise RelayError("--record-host is for the proxy route. Add --route proxy.")
    if flags["dry_run"]:
        launch.dry_run()
    else:
        exit_like(launch.run())


def _checked(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags with the session's metadata parsed, and --hooks-only as a route."""
    if (metadata := parse_object(flags.get("session_metadata", "{}"))) is None:
        raise RelayError("""--session-metadata must be a JSON object, such as '{"team": "search"}'.""")
    if flags["hooks_only"] and flags.setdefault("route", OFF) != OFF:
        raise RelayError(f"--hooks-only means --route off. Give that or --route {flags['route']}, not both.")
    for host in flags["record_host"]:
        if not HOST.accepts(host):
            raise RelayError(f'--record-host must be {HOST.wanted}, not "{host}".')
    return flags | {"session_metadata": metadata}


def shortcut(agent: AgentSpec) -> click.Command:
    example = f"relay {agent.command} -- {agent.example}"
    article = "an" if agent.title[0] in "AEIOU" else "a"
    text = f"Record {article} {agent.title} session.\n\nThe agent's own arguments go after --, as in: {example}"

    @click.command(agent.command, help=text, context_settings=_PASS_THROUGH)
    @_hook_style_option([agent])
    @_launch_options
    def launch(arguments: tuple[str, ...], **_: Any) -> None:
        _launch(agent, [], list(arguments), may_set_up=True)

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
    type=options.AGENT,
    metavar="AGENT",
    help=f"The agent to record: {options.agent_commands()}. [default: inferred from the command]",
)
@_hook_style_option(REGISTRY.agents)
@_launch_options
def run(name: str | None, arguments: tuple[str, ...], **_: Any) -> None:
    if not (name or arguments):
        raise RelayError("say what to run: relay run -- COMMAND, or relay run --agent hermes.")
    _launch(*_split_command(name, list(arguments)), may_set_up=False)


def _split_command(name: str | None, words: list[str]) -> tuple[AgentSpec | None, list[str], list[str]]:
    """Return the agent, the command that starts it, and its arguments."""
    agent = REGISTRY.agents_by_name.get(name or os.path.basename(words[0]))
    if name and not (words and _is_program(words[0])):
        return agent, [], words
    for length, word in enumerate(words[:3], 1):  # The agent may come after a launcher of its own, as in "npx codex".
        if agent and agent.command in os.path.basename(word):
            return agent, words[:length], words[length:]
    return agent, words[:1], words[1:]


def _is_program(word: str) -> bool:
    """Tell a whole command from an agent's own argument, such as "chat". Either may follow --agent."""
    if any(word in agent.subcommands for agent in REGISTRY.agents):
        return False
    return os.path.basename(word) in REGISTRY.agents_by_name or bool(shutil.which(word))


@click.command()
def demo() -> None:
    """Record Hermes against a scripted model; needs no API key."""
    from relay.wrapper.setup.demo.tour import run_demo

    run_demo()


@click.command()
@click.argument("source", metavar="SESSION|BUNDLE")
@click.argument("words", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
@options.yes_option
@click.option("--scratch", is_flag=True, help="Run in a temporary clone of the recorded commit.")
@click.option("--no-backup", is_flag=True, help="Do not back up uncommitted files before tools run.")
@click.option(
    "--tools",
    type=click.Choice(["recorded", "run"]),
    help="Give tools their recorded results, or run them. [default: recorded, if the agent supports it]",
)
@click.option("--strict", is_flag=True, help="Also fail on a lesser difference, such as in a tool's result.")
@click.option("--force", is_flag=True, help="Go on despite a masked tool argument, or a gap in the backup.")
@click.option(
    "--fork-at",
    type=click.IntRange(1),
    metavar="N",
    help="Send call N and later ones to the real provider, which bills them.",
)
@click.option("--model", metavar="MODEL", help="With --fork-at: use another model of the same vendor.")
@click.option(
    "--route", type=click.Choice([BASE_URL, PROXY]), help="How model calls reach relay. [default: as recorded]"
)
@options.gateway_options
def replay(source: str, words: tuple[str, ...], **_: Any) -> None:
    """Run a session again, with the recorded model replies.

    A replay needs no API key and reaches no provider, but tools really run, in the current folder. Uncommitted
    files are backed up first. With no COMMAND, the recorded command runs. Exits 76 if the agent departs from the
    recording.

    SESSION is an id, a unique prefix of one, or "last". BUNDLE is a .relay file from relay export.
    """
    from relay.wrapper.run import replayer
    from relay.wrapper.run.child import exit_like

    flags = options.given_flags()
    if "model" in flags and "fork_at" not in flags:
        raise RelayError("--model is for the live calls of a fork. Add --fork-at N.")
    settings = options.settings_for()
    recording, given = replayer.read_recording(source, settings), None
    if words:
        recorded = REGISTRY.agents_by_name.get(recording.trace.agent)
        is_its_own = recorded and (words[0].startswith("-") or replayer.agent_in(words[:3], recorded))
        given = replayer.AgentCommand(*_split_command(recorded.name if recorded and is_its_own else None, list(words)))
    exit_like(replayer.replay(recording, given, settings, flags))
