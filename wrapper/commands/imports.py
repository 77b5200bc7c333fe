"""The command that brings sessions into the store."""

import click

from relay.util.errors import RelayError
from relay.wrapper.commands.filters import Moment
from relay.wrapper.commands.options import AGENT, json_option, settings_for
from relay.wrapper.render import terminal


@click.command("import")
@click.argument("names", metavar="[PATH]...", nargs=-1)
@click.option("--agent", type=AGENT, metavar="AGENT", help="Only this agent.")
@click.option("--since", type=Moment(), help="Only sessions active since WHEN: an age such as 7d, or a date.")
@click.option("--export", "exports", is_flag=True, help="Also send them to the configured exporters.")
@click.option("--dry-run", is_flag=True, help="Show what would be imported, and write nothing.")
@json_option
def import_(
    names: tuple[str, ...], agent: str | None, since: int | None, exports: bool, dry_run: bool, as_json: bool
) -> None:
    """Import past sessions from agents' logs, or from a bundle.

    With no PATH, relay looks where each agent keeps its logs. It never changes them. PATH is a log, a folder of logs,
    a bundle (a .relay file from relay export), a relay.db.corrupt-… file beside the store, or the id of a logged
    session. Importing again adds only what is new.
    """
    from relay.wrapper import imports

    settings = settings_for(quiet=not exports)
    if exports and not settings.destinations:
        raise RelayError("--export needs an exporter, and none is configured. Add one with: relay plugins edit")
    result = imports.Import(settings, names, agent, since, writes=not dry_run)
    result.run(exports=exports)
    if as_json:
        terminal.print_json(result.as_json())
    result.report()
    if result.has_failed:
        raise click.exceptions.Exit(1)
