"""Defines the commands that tell how things stand."""

from dataclasses import replace
from typing import TYPE_CHECKING

import click

from relay.util.errors import RelayError
from relay.wrapper.commands.options import AGENT, json_option, settings_for
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal

if TYPE_CHECKING:
    from relay.config.settings import Settings
    from relay.spec.agent import Check
    from relay.spec.policy import Policy

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


def _check_config() -> "tuple[Settings, list[Check]]":
    from relay.config.settings import Settings
    from relay.spec.agent import Check
    from relay.wrapper.render.policy import policy_lines

    try:
        settings = settings_for(quiet=True)
    except RelayError as error:
        return Settings(), [
            Check("config", "fail", str(error), "fix that setting; the other checks ran with no config")
        ]
    read = ", ".join(map(str, settings.files)) or "none; sessions go to the store only (relay config adds exporters)"
    return settings, [
        Check("config", "ok", read),
        Check("policy", "ok", "; ".join(policy_lines(_every_limit(settings))) or "none"),
        *(Check("config", "warn", warning, "fix or remove it") for warning in settings.warnings),
        *(Check("trust", "warn", f"ignored: {risk}", "run: relay trust") for risk in settings.untrusted),
    ]


def _every_limit(settings: "Settings") -> "Policy":
    limits = dict.fromkeys([*settings.policy.limits, *settings.daemon_policy.limits])
    return replace(settings.policy, limits=tuple(limits))


@click.command()
@click.argument("name", metavar="[AGENT]", required=False, type=AGENT)
@json_option
def doctor(name: str | None, as_json: bool) -> None:
    """Check the set-up, and say how to fix each problem.

    Run this when nothing is recorded. AGENT limits the checks of agents to that one. Exits 1 if a check fails.
    """
    from relay.wrapper.setup.doctor import check_agent, check_round_trip, check_store

    settings, findings = _check_config()
    for agent in [REGISTRY.agents_by_name[name]] if name else REGISTRY.agents:
        findings += check_agent(agent, settings, is_wanted=bool(name))
    findings += [
        check_round_trip(settings),
        *(REGISTRY.format_of(each.kind).check(each) for each in settings.destinations),
        *check_store(),
    ]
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
        [
            row["name"],
            row["version"] or "-",
            row["path"] or f"not found; {REGISTRY.agents_by_name[row['name']].install}",
        ]
        for row in rows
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
