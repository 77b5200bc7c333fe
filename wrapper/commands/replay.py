"""Defines the commands that try a session again, and compare the two."""

from typing import Any

import click

from relay.net.outbound import BASE_URL, PROXY
from relay.util.errors import RelayError
from relay.wrapper.commands.launch import split_command
from relay.wrapper.commands.options import (
    given_flags,
    json_option,
    policy_options,
    settings_for,
    upstream_options,
    yes_option,
)
from relay.wrapper.commands.reports import reader
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal

_WISHES = ("yes", "tools", "scratch", "no_backup", "strict", "force", "fork_at", "model", "route")


@click.command()
@click.argument("source", metavar="SESSION|BUNDLE")
@click.argument("words", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
@yes_option
@click.option("--scratch", is_flag=True, help="Run in a temporary clone of the recorded commit.")
@click.option("--no-backup", is_flag=True, help="Do not back up uncommitted files before tools run.")
@click.option(
    "--tools",
    type=click.Choice(["recorded", "run"]),
    help="Give tools their recorded results, or run them. [default: recorded, if the agent supports it]",
)
@click.option("--strict", is_flag=True, help="Also fail on a lesser difference, such as in a tool's result.")
@click.option("--force", is_flag=True, help="Replay even if a secret in a tool's arguments was masked.")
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
@policy_options
@upstream_options
def replay(source: str, words: tuple[str, ...], **options: Any) -> None:
    """Run a session again, with the recorded model replies.

    A replay needs no API key and reaches no provider, but tools really run, in the current folder. Uncommitted
    files are backed up first. With no COMMAND, the recorded command runs. Exits 76 if the agent departs from the
    recording.

    SESSION is an id, a unique prefix of one, or "last". BUNDLE is a .relay file from relay export.
    """
    from relay.wrapper.run import replayer
    from relay.wrapper.run.child import exit_like

    own = {name: options.pop(name) for name in _WISHES}
    wishes = replayer.ReplayOptions(**own, flagged=frozenset(given_flags(**options)))
    if wishes.model is not None and not wishes.fork_at:
        raise RelayError("--model is for the live calls of a fork. Add --fork-at N.")
    settings = settings_for(**options)
    recording, given = replayer.read_recording(source, settings), None
    if words:
        recorded = REGISTRY.agents_by_name.get(recording.trace.agent)
        is_its_own = recorded and (words[0].startswith("-") or replayer.agent_in(words[:3], recorded))
        given = replayer.AgentCommand(*split_command(recorded.name if recorded and is_its_own else None, list(words)))
    exit_like(replayer.replay(recording, given, settings, wishes))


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
    if as_json:
        terminal.print_json(found)
    else:
        click.echo("\n".join(diff_lines(found)))
