"""Commands that launch something under the recorder."""

from typing import Any

import click

from relay.errors import RelayError
from relay.hooks.registry import BY_NAME, Agent, inferred
from relay.wrapper import terminal
from relay.wrapper.commands.options import AGENT, F, given_flags, report_warnings, settings_for, upstream_options

_SUBCOMMANDS = ("chat", "login", "install", "apply", "mcp", "resume")  # of agents, and also names of system programs
_PASS_THROUGH = {"ignore_unknown_options": True, "allow_interspersed_args": False}


def _launch_options(command: F) -> F:
    options = (
        click.argument("arguments", nargs=-1, type=click.UNPROCESSED),
        click.option(
            "--print", "show_plan", is_flag=True, help="Show the command, environment, hooks and destinations."
        ),
        click.option("--dry-run", is_flag=True, help="Show them, and start and write nothing."),
        click.option("--session-metadata", metavar="JSON", help="An object to record with each session."),
        click.option("--hooks-only", is_flag=True, help="Leave the agent's traffic alone."),
        click.option("--bind", metavar="HOST:PORT", help="A fixed address for the gateway, instead of a free port."),
        upstream_options,
    )
    for option in options:
        command = option(command)
    return command


_hook_style = click.option(
    "--hooks",
    "hook_style",
    type=click.Choice(["shell", "plugin"]),
    help="For Hermes. [default: shell; plugin under --tui, or once installed]",
)


def _launch(agent: Agent | None, command: list[str], arguments: list[str], *, may_set_up: bool, **options: Any) -> None:
    from relay.jsonio import parse_object
    from relay.wrapper.child import exit_like
    from relay.wrapper.launch import Launch

    flags = given_flags(**options)
    if (metadata := parse_object(flags.get("session_metadata", "{}"))) is None:
        raise RelayError("""--session-metadata must be a JSON object, such as '{"team": "search"}'.""")
    settings = settings_for(quiet=True, **options)
    if not flags["dry_run"] and terminal.can_ask() and (settings.untrusted or (may_set_up and not settings.files)):
        from relay.wrapper import wizard

        if settings.untrusted:
            wizard.ask_for_trust()
        elif agent:
            Launch(settings, agent, command, arguments).require_executable()
            wizard.before_first_launch(agent)
        settings = settings_for(quiet=True, **options)
    elif may_set_up and not (settings.files or flags["dry_run"]):
        terminal.say("no config found, so recording to the store only. To add exports, run: relay config")
    report_warnings(settings)
    launch = Launch(
        settings,
        agent,
        command,
        arguments,
        frozenset(flags),
        flags.get("bind"),
        flags["hooks_only"],
        flags.get("hook_style"),
        metadata,
    )
    if flags["dry_run"]:
        launch.dry_run()
    else:
        exit_like(launch.run(show_plan=flags["show_plan"]))


def _shortcut(name: str, example: str) -> click.Command:
    agent = BY_NAME[name]

    @_launch_options
    def launch(arguments: tuple[str, ...], **options: Any) -> None:
        _launch(agent, [], list(arguments), may_set_up=True, **options)

    text = f"Record a {agent.title} session.\n\nIts own arguments go after --, as in: relay {name} -- {example}"
    return click.command(name, help=text, context_settings=_PASS_THROUGH)(
        _hook_style(launch) if name == "hermes" else launch
    )


hermes = _shortcut("hermes", "chat")
claude = _shortcut("claude", "--continue")
codex = _shortcut("codex", "exec 'fix the build'")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--agent", "name", type=AGENT, help="[default: inferred from the command]")
@_hook_style
@_launch_options
def run(name: str | None, arguments: tuple[str, ...], **options: Any) -> None:
    """Record any command.

    An agent that relay knows gets its hooks. Any other program gets OPENAI_BASE_URL and ANTHROPIC_BASE_URL.

    \b
      relay run -- python app.py
      relay run --agent hermes
      relay run --dry-run --print -- hermes
    """
    import shutil

    if not (name or arguments):
        raise RelayError("say what to run: relay run -- COMMAND, or relay run --agent hermes.")
    agent = BY_NAME[name] if name else inferred(arguments[0])
    # With --agent, what follows may be a whole command or only the agent's arguments, such as "chat".
    is_program = bool(arguments) and arguments[0] not in _SUBCOMMANDS and shutil.which(arguments[0])
    is_command = bool(arguments) and (not name or inferred(arguments[0]) or is_program)
    words = list(arguments)
    split = next(
        (index + 1 for index, word in enumerate(words[:3]) if agent and agent.command in word.rpartition("/")[2]), 1
    )
    command = words[:split] if is_command else []
    _launch(agent, command, words[len(command) :], may_set_up=False, **options)


@click.command()
def demo() -> None:
    """Run real Hermes against a scripted model; needs no key."""
    from relay.wrapper.demo.tour import run_demo

    run_demo()
