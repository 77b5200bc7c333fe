"""Defines the commands that bring sessions into the store, take them out, or tidy it."""

import math
import os
from pathlib import Path
from typing import Any

import click

from relay.util.errors import RelayError
from relay.util.structs import replace
from relay.wrapper.commands import options
from relay.wrapper.commands.options import json_option, reader, settings_for, yes_option
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal

_NOT_ERASED = (
    "deleted text is still in the store's file: the disk had no room to compact it, or another program is reading it. "
    "When that has changed, run: relay recover"
)


@click.command("import")
@click.argument("names", metavar="[PATH]...", nargs=-1)
@click.option("--agent", type=options.AGENT, metavar="AGENT", help="Only this agent.")
@click.option("--since", type=options.Moment(), help="Only sessions active since WHEN: an age such as 7d, or a date.")
@click.option("--once", is_flag=True, help="Import now, and do not start to follow the logs.")
@click.option("--catch-up", is_flag=True, help="Only take in what is new in the logs that are already followed.")
@click.option("--export", "exports", is_flag=True, help="Also send them to the configured exporters.")
@click.option("--dry-run", is_flag=True, help="Show what would be imported, and write nothing.")
@json_option
def import_(
    names: tuple[str, ...],
    agent: str | None,
    since: int | None,
    once: bool,
    catch_up: bool,
    exports: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Import past sessions from agents' logs, or from a bundle.

    With no PATH, relay looks where each agent keeps its logs, and follows them from then on: every report first takes
    in what is new. It never changes them.

    PATH is a log, a folder of logs, a bundle (a .relay file from relay export), a relay.db.corrupt-… file beside the
    store, or the id of a logged session. It is not followed. Importing again adds only what is new.
    """
    from relay.wrapper import imports

    settings = settings_for(quiet=not exports)
    if catch_up:
        if names or agent or since is not None or once or exports or dry_run or as_json:
            raise click.UsageError("--catch-up goes by your earlier imports, so it takes no PATH and no other option.")
        imports.catch_up(settings)
        return
    if exports and not settings.destinations:
        raise RelayError("--export needs an exporter, and none is configured. Add one with: relay plugins edit")
    result = imports.Import(settings, names, agent, since, writes=not dry_run, follows=not once)
    result.run(exports=exports)
    if as_json:
        terminal.print_json(result.as_json())
    result.report()
    if result.has_failed:
        raise click.exceptions.Exit(1)


@click.command()
@click.argument("names", metavar="[SESSION]...", nargs=-1)
@click.option(
    "--format",
    "kind",
    type=click.Choice(list(REGISTRY.formats)),
    help="The format to write. [default: by the output's extension, or else atif]",
)
@click.option("-o", "--output", "place", type=click.Path(), help="The file or folder to write. [default: stdout]")
@click.option("--endpoint", metavar="URL", help="Send to the backend at this URL instead.")
@click.option("--metadata-only", is_flag=True, help="Keep names, ids, counts and times, and leave out all content.")
@options.filter_options
def export(
    names: tuple[str, ...],
    kind: str | None,
    place: str | None,
    endpoint: str | None,
    metadata_only: bool,
    **chosen: Any,
) -> None:
    """Export stored sessions to a file, a folder or a backend.

    SESSION is an id, a unique prefix of one, or "last". To choose many, give filters such as --tag instead. The
    formats chat and bundle put them all in one file. The others write a file for each, in the folder that -o names.
    Today's masking settings apply, whatever they were when a session was recorded.
    """
    from relay.store.sessions import newest_first
    from relay.wrapper import exports

    output = Path(place) if place else None
    names_a_folder = place is not None and (place.endswith("/") or os.path.isdir(place))
    if output and endpoint:
        raise RelayError("give --output or --endpoint, not both.")
    if bool(names) == options.is_any_given(chosen):
        raise click.UsageError("give either sessions or filters, such as: last, or --since 7d")
    spec = REGISTRY.formats[kind] if kind else exports.format_for(output)
    store, settings = reader(*(names if spec.reads_facts else ()), needs_totals=not names), settings_for(quiet=True)
    if metadata_only:
        settings = replace(settings, privacy=replace(settings.privacy, metadata_only=True))
    matching = [] if names else reversed(newest_first(store.database, options.filter_of(store, chosen)))
    if not (sessions := [each.id for each in matching] or list(dict.fromkeys(map(store.resolve, names)))):
        raise RelayError(options.no_match(chosen))
    output = None if str(output) == "-" else output
    if endpoint:
        for session in sessions:
            terminal.say(f"sent {exports.send(spec, store, settings, session, endpoint)}.")
    elif not spec.holds_many and (len(names) != 1 or names_a_folder):
        exports.write_each(spec, store, settings, sessions, output)
    elif names_a_folder:
        raise RelayError(f"{place} is a folder, and {spec.name} is one file. Name a file.")
    else:
        exports.write(spec, store, settings, sessions, output)


@click.command()
@click.argument("session")
@click.argument("given", metavar="[TAG]...", nargs=-1)
@click.option("--remove", is_flag=True, help="Remove these tags instead.")
@json_option
def tag(session: str, given: tuple[str, ...], remove: bool, as_json: bool) -> None:
    """Tag a session, to find or export it with --tag.

    SESSION is an id, a unique prefix of one, or "last". With no TAG, lists the session's tags.
    """
    from relay.store import tags
    from relay.wrapper.store import open_store

    session, database = reader(is_report=False).resolve(session), open_store(to_write=bool(given))
    if given:
        tags.change(database, session, given, removes=remove)
    found = tags.by_session(database)[database.number_of(session) or 0]
    if as_json:
        terminal.print_json({"session": session, "tags": found})
    else:
        click.echo(terminal.inert(f"{session}: {', '.join(found) or 'no tags'}"))


@click.command()
@click.argument("names", metavar="SESSION...", nargs=-1, required=True)
@yes_option
@json_option
def rm(names: tuple[str, ...], yes: bool, as_json: bool) -> None:
    """Delete sessions from the store, and free their space.

    SESSION is an id, a unique prefix of one, or "last". Exported files stay, and relay says where.
    """
    from relay.query.reader import resolve
    from relay.store import ownership, removal
    from relay.wrapper.store import open_store

    store = reader(is_report=False)
    try:
        chosen = dict.fromkeys(resolve(store.database, name) for name in names)
    except RelayError:
        removal.erase_deleted(open_store())  # a killed rm may have deleted the session, and left its text
        raise
    if held := ownership.in_use(store.database) & chosen.keys():
        raise RelayError(
            f"a running relay still has {held.pop()} open. Stop it, or try again a minute after the session's end."
        )
    _remove({each: store.session(each).summary.title for each in chosen}, yes=yes, as_json=as_json)


@click.command()
@click.option(
    "--older-than",
    "before",
    type=options.Moment(),
    required=True,
    help="Only sessions last active before WHEN: an age such as 30d, or a date.",
)
@yes_option
@json_option
def prune(before: int, yes: bool, as_json: bool) -> None:
    """Delete old sessions from the store, and free their space."""
    from relay.store import ownership, sessions

    database = reader(is_report=False).database
    in_use = ownership.in_use(database)
    old = sessions.newest_first(database, sessions.Filter(before=before))
    _remove({each.id: each.summary.title for each in old if each.id not in in_use}, yes=yes, as_json=as_json)


def _remove(titles: dict[str, str], *, yes: bool, as_json: bool) -> None:
    """Delete the sessions whose ids are the keys of `titles`, once the user agrees."""
    from relay.store import problems, removal
    from relay.wrapper.store import open_store

    database = open_store()
    if titles:
        problems.check_integrity(database)  # damage that is met halfway would start the command again after deleting
    what = terminal.plural(len(titles), "session")
    if titles and not yes:
        for session, title in list(titles.items())[:10]:
            click.echo(f"  {terminal.one_line(session, 80)}  {terminal.one_line(title, 60)}", err=True)
        try:
            is_sure = click.confirm(f"Delete {what} from the store? Exported files stay.", err=True)
        except click.Abort:
            is_sure = False
        if not is_sure:
            raise RelayError("nothing was deleted. Answer y, or pass --yes.")
    done = removal.remove(database, list(titles))
    if as_json:
        terminal.print_json(done._asdict())
    elif titles:
        terminal.say(f"deleted {terminal.plural(len(done.deleted), 'session')}; {done.bytes_freed / 1e6:.1f} MB freed.")
    else:
        terminal.say("no session is that old.")
    for place in done.copies:
        terminal.warn(f"a copy may remain in {place}. Delete it there too, if it must be gone.")
    if done.not_deleted:
        left = terminal.plural(len(done.not_deleted), "session")
        raise RelayError(f"the disk had no room to delete {left}. Free a few megabytes there, and try again.")
    if not done.is_compacted:
        terminal.warn(_NOT_ERASED)


@click.command()
def rebuild() -> None:
    """Recompute the totals and the search index.

    After an upgrade, relay does this by itself.
    """
    from relay.store import facts
    from relay.wrapper.store import catch_up, open_store, recover_dead_runs

    database = open_store()
    recover_dead_runs(database, settings_for(quiet=True))
    facts.invalidate_all(database)
    terminal.say(f"rebuilt {terminal.plural(catch_up(database), 'session')}.")


@click.command()
def recover() -> None:
    """Finish the exports that earlier runs left undone.

    relay does some of this each time it starts. This command goes on until it is done, and exits 1 if any export
    is still pending. It also repairs any damage in the store, and finishes an rm or prune that was cut short.
    """
    from relay.store import cursors, liveness, ownership, problems, removal
    from relay.wrapper import store

    database = store.open_store()
    store.recover(database, settings_for(quiet=True), math.inf)
    database.check_current()  # recovery may have met damage, and repaired the store
    if ownership.dead_runs(database):
        raise RelayError("the store could not take what an earlier run left. Run relay doctor.")
    if liveness.sessions_being_recovered(database.path) or liveness.is_recovering_a_run(database.path):
        raise RelayError("another relay is already finishing these exports. Try again when it is done.")
    problems.check_integrity(database)
    store.catch_up(database)
    if not removal.erase_deleted(database):
        raise RelayError(_NOT_ERASED)
    if pending := cursors.pending(database):
        places = ", ".join(f"{number:,} for {destination}" for destination, number in pending.items())
        raise RelayError(f"some exports are still pending: {places}. Run relay doctor.")
    terminal.say("nothing is left to finish.")
