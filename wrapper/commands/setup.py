"""Defines the commands that set relay up, and check how it is set up."""

from collections.abc import Callable, Iterator
from typing import Any

import click

from relay.net.outbound import ROUTES
from relay.util.errors import RelayError
from relay.wrapper.commands.options import (
    AGENT,
    agent_commands,
    combined,
    given_flags,
    json_option,
    settings_for,
    yes_option,
)
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}
_dry_run = click.option("--dry-run", is_flag=True, help="Show what would be written, and write nothing.")


def _format_options() -> Iterator[Callable[[Any], Any]]:
    for name, spec in REGISTRY.formats.items():
        if offer := spec.offer:
            where = f"Where --{name} output goes. [default: {offer.default}]"
            yield click.option(f"--{name}/--no-{name}", default=None, help=f"{offer.question}.")
            yield click.option(f"--{offer.flag.replace('_', '-')}", metavar=offer.metavar, help=where)


_output_options = combined(
    click.option("--project", "scope", flag_value="project", help="Use this project's config, in .nemo-relay."),
    click.option("--user", "scope", flag_value="user", help="Use your own config, in ~/.config/nemo-relay."),
    *_format_options(),
    click.option("-y", "--yes", is_flag=True, help="Do not ask; use the default wherever no flag gives the answer."),
    _dry_run,
)


def _asks(*, is_told: bool) -> bool:
    if not (is_told or terminal.can_ask()):
        raise RelayError(
            "there is no terminal to ask in. Pass --yes for the defaults; --help lists a flag for each question."
        )
    return not is_told


_CONFIG_HELP = f"""Set up agents and exporters by answering a few questions.

AGENT is {agent_commands()}; with none, those on PATH are suggested.
{" ".join(agent.set_up_help for agent in REGISTRY.agents if agent.set_up_help)}
"""


@click.command(help=_CONFIG_HELP)
@click.argument("names", metavar="[AGENT]...", nargs=-1, type=AGENT)
@click.option("--agent", "more_names", multiple=True, type=AGENT, hidden=True)
@click.option("--reset", is_flag=True, help="Undo what relay config wrote.")
@click.option("--route", type=click.Choice(ROUTES), help="How model calls reach relay.")
@click.option(
    "--hooks",
    "hook_style",
    type=click.Choice([style for agent in REGISTRY.agents for style in agent.hook_styles]),
    help="The kind of hooks, for an agent that has several.",
)
@click.option(
    "--lasting-hooks/--no-lasting-hooks",
    default=None,
    help="Leave hooks in the agent's own config, so that a daemon can record it.",
)
@_output_options
def config(names: tuple[str, ...], more_names: tuple[str, ...], reset: bool, yes: bool, **flags: Any) -> None:
    from relay.wrapper.setup import wizard

    agents = list(dict.fromkeys(REGISTRY.agents_by_name[name] for name in (*names, *more_names)))
    is_told = yes or ((reset or flags["dry_run"]) and not terminal.can_ask())
    action = wizard.reset if reset else wizard.set_up
    action(agents, wizard.Interview(flags, _asks(is_told=is_told)))


@click.group()
def plugins() -> None:
    """Switch exporters and masking on and off."""


@plugins.command()
@click.option("--global", "scope", flag_value="global", help="Use every user's config, in /etc/nemo-relay.")
@click.option("--masking/--no-masking", default=None, help="Mask secrets in everything recorded.")
@_output_options
def edit(scope: str | None, yes: bool, dry_run: bool, **flags: Any) -> None:
    """Edit plugins.toml: the project's if there is one, else the user's.

    With any flag that answers a question, nothing is asked and the rest stays as it is.
    """
    from relay.config.load import nearest_project
    from relay.wrapper.setup import wizard

    is_told = yes or any(value is not None for value in flags.values())
    interview = wizard.Interview(flags | {"dry_run": dry_run}, _asks(is_told=is_told))
    wizard.edit_plugins(scope or ("project" if nearest_project() else "user"), interview)


@click.command()
@click.option("--revoke", is_flag=True, help="Stop trusting this project.")
@yes_option
def trust(revoke: bool, yes: bool) -> None:
    """Allow this project's config to run commands or send data.

    Until then, relay ignores the risky settings in the project's .nemo-relay folder. A setting that changes needs
    your trust again.
    """
    from relay.config.load import folder_of
    from relay.config.trust import record_trust
    from relay.wrapper.setup import wizard

    if revoke:
        record_trust(folder_of("project").parent, [])
        terminal.say("this project is no longer trusted.")
    else:
        wizard.ask_for_trust(asks=not yes)


_SYNC = "sync"
_WITH_PLUGINS = {agent.command: agent for agent in REGISTRY.agents if agent.has_plugin}
_PLUGIN_HOSTS = " or ".join(agent.title for agent in _WITH_PLUGINS.values())
_install_options = combined(
    click.argument("what", type=click.Choice([_SYNC, *_WITH_PLUGINS])),
    click.option("-p", "--profile", metavar="NAME", help="The agent's profile to change. [default: the active one]"),
    _dry_run,
)
_INSTALL_HELP = f"""Install an hourly import, or relay's plugin in {_PLUGIN_HOSTS}.

"sync" imports the followed logs each hour, so that none is deleted unread. It is a systemd user timer or a launchd
agent. Where there is neither, this prints a line for your crontab. If no logs are followed yet, all are from now on.
"""


@click.command(help=_INSTALL_HELP)
@_install_options
def install(what: str, profile: str | None, dry_run: bool) -> None:
    if _is_sync(what, profile):
        from relay.wrapper.setup import sync

        sync.install(settings_for(quiet=True), given_flags().get("config"), dry_run=dry_run)
    else:
        _change_plugin(what, profile, dry_run=dry_run, is_wanted=True)


@click.command(help=f"Remove the hourly import, or relay's plugin from {_PLUGIN_HOSTS}.")
@_install_options
def uninstall(what: str, profile: str | None, dry_run: bool) -> None:
    if _is_sync(what, profile):
        from relay.wrapper.setup import sync

        sync.uninstall(dry_run=dry_run)
    else:
        _change_plugin(what, profile, dry_run=dry_run, is_wanted=False)


def _is_sync(what: str, profile: str | None) -> bool:
    if what == _SYNC and profile is not None:
        raise click.UsageError("--profile is for a plugin. The sync reads the logs of every profile.")
    return what == _SYNC


def _change_plugin(name: str, profile: str | None, *, dry_run: bool, is_wanted: bool) -> None:
    from relay.wrapper.setup.wizard import Interview, daemon_advice

    change = _WITH_PLUGINS[name].plugin_change(profile, is_wanted=is_wanted)
    if_written = f"installed. {daemon_advice(_WITH_PLUGINS[name])}" if is_wanted else "removed."
    Interview({"dry_run": dry_run}, asks=False).carry_out([], [change], if_written)


@click.command()
@click.argument("name", metavar="[AGENT]", required=False, type=AGENT)
@json_option
def doctor(name: str | None, as_json: bool) -> None:
    """Check the set-up, and say how to fix each problem.

    Run this when nothing is recorded. AGENT limits the checks of agents to that one. Exits 1 if a check fails.
    """
    from relay.config.settings import Settings
    from relay.wrapper.setup.doctor import checks

    try:
        settings, fault = settings_for(quiet=True), ""
    except RelayError as error:
        settings, fault = Settings(), str(error)
    findings = list(checks(settings, fault, name))
    is_well = all(finding.status != "fail" for finding in findings)
    if as_json:
        sources = {"files": list(map(str, settings.files)), "settings": settings.origins}
        terminal.print_json({"ok": is_well, "checks": [each._asdict() for each in findings]} | sources)
    else:
        for finding in findings:
            status = terminal.paint(finding.status.ljust(4), fg=_COLOURS[finding.status])
            click.echo(f"{status}  {finding.name:<21} {terminal.inert(finding.detail)}")
            if finding.mend:
                click.echo(f"{'':<28}→ {finding.mend}")
        if settings.origins:
            click.echo()
            terminal.print_table(("SETTING", "FROM"), list(settings.origins.items()))
    click.get_current_context().exit(int(not is_well))


@click.command("agents")
@json_option
def list_agents(as_json: bool) -> None:
    """List the supported agents and their installed versions."""
    from relay.wrapper.setup.doctor import describe

    settings = settings_for()
    rows = [describe(agent, settings) for agent in REGISTRY.agents]
    if as_json:
        terminal.print_json(rows)
        return
    table = [
        [row["name"], row["version"] or "-", row["path"] or f"not found; {agent.install}"]
        for agent, row in zip(REGISTRY.agents, rows, strict=True)
    ]
    terminal.print_table(("AGENT", "VERSION", "PATH"), table)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completions(shell: str) -> None:
    """Print a shell's completion script.

    \b
      eval "$(relay completions bash)"    in ~/.bashrc; zsh likewise
      relay completions fish | source     in config.fish
    """
    from click.shell_completion import get_completion_class

    completion = get_completion_class(shell)
    assert completion
    click.echo(completion(click.get_current_context().find_root().command, {}, "relay", "_RELAY_COMPLETE").source())


@click.command("hook-forward", context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def hook_forward(arguments: tuple[str, ...]) -> None:
    """Send a hook from stdin to relay; agents run this."""
    from relay.hooks.forward import main

    click.get_current_context().exit(main(list(arguments)))
