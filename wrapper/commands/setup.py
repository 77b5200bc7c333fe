"""Defines the commands that change configuration."""

from collections.abc import Callable
from typing import Any

import click

from relay.net.outbound import ROUTES
from relay.util.errors import RelayError
from relay.wrapper.commands.options import AGENT, F, agent_commands, flag_of, with_options, yes_option
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal

_dry_run = click.option("--dry-run", is_flag=True, help="Show what would be written, and write nothing.")


def _output_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        click.option("--project", "scope", flag_value="project", help="Use this project's config, in .nemo-relay."),
        click.option("--user", "scope", flag_value="user", help="Use your own config, in ~/.config/nemo-relay."),
    ]
    for name, spec in REGISTRY.formats.items():
        if offer := spec.offer:
            options += [
                click.option(f"--{name}/--no-{name}", default=None, help=f"{offer.question}."),
                click.option(
                    flag_of(offer.flag),
                    metavar=offer.metavar,
                    help=f"Where --{name} output goes. [default: {offer.default}]",
                ),
            ]
    yes = click.option(
        "-y", "--yes", is_flag=True, help="Do not ask; use the default wherever no flag gives the answer."
    )
    return with_options(command, [*options, yes, _dry_run])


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
    type=click.Choice([style for agent in REGISTRY.agents if agent.better_hooks for style in agent.hook_styles]),
    help="The kind of hooks, for an agent that has several.",
)
@click.option(
    "--lasting-hooks/--no-lasting-hooks",
    default=None,
    help="Leave hooks in the agent's own config, so that a daemon can record it.",
)
@_output_options
def config(
    names: tuple[str, ...], more_names: tuple[str, ...], reset: bool, yes: bool, dry_run: bool, **flags: Any
) -> None:
    from relay.wrapper.setup import wizard

    agents = list(dict.fromkeys(REGISTRY.agents_by_name[name] for name in (*names, *more_names)))
    is_told = yes or ((reset or dry_run) and not terminal.can_ask())
    (wizard.reset if reset else wizard.set_up)(
        agents, wizard.Interview(flags, asks=_asks(is_told=is_told)), dry_run=dry_run
    )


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

    interview = wizard.Interview(flags, asks=_asks(is_told=yes or any(value is not None for value in flags.values())))
    wizard.edit_plugins(scope or ("project" if nearest_project() else "user"), interview, dry_run=dry_run)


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


def _plugin_command(name: str, text: str, *, is_wanted: bool) -> click.Command:
    agents = {agent.command: agent for agent in REGISTRY.agents if agent.has_plugin}

    @click.command(name, help=text.format(" or ".join(agent.title for agent in agents.values())))
    @click.argument("agent", type=click.Choice(list(agents)))
    @click.option("-p", "--profile", metavar="NAME", help="The agent's profile to change. [default: the active one]")
    @_dry_run
    def command(agent: str, profile: str | None, dry_run: bool) -> None:
        from relay.wrapper.setup.wizard import carry_out, daemon_advice

        change = agents[agent].plugin_change(profile, is_wanted=is_wanted)
        if carry_out([], [change], ask=False, dry_run=dry_run):
            terminal.say(f"installed. {daemon_advice(agents[agent])}" if is_wanted else "removed.")

    return command


install = _plugin_command("install", "Install relay's plugin in {}.", is_wanted=True)
uninstall = _plugin_command("uninstall", "Remove relay's plugin from {}.", is_wanted=False)
