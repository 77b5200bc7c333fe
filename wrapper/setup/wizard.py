"""Asks the questions of `relay config` and `relay plugins edit`, and writes the answers. A flag can give any answer."""

import contextlib
import difflib
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from relay.config import trust
from relay.config.draft import Draft
from relay.config.files import CONFIG, PLUGINS
from relay.config.load import PROJECT_FOLDER, SYSTEM_FOLDER, first_run_mark, folder_of, nearest_project, project_risks
from relay.config.settings import DEFAULT_BIND
from relay.net.outbound import BASE_URL, PROXY
from relay.spec.agent import AgentSpec, Change, SetUp
from relay.spec.output import FormatSpec, Offer
from relay.spec.rules import Rule
from relay.util.errors import RelayError
from relay.util.files import make_folder, write_atomically
from relay.util.jsonio import Json
from relay.util.structs import Struct
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal
from relay.wrapper.run.preflight import relay_command

_TAG = "set by relay config"
_ABOUT_THE_PROXY = (
    "On the proxy route an agent keeps its provider's URL, and relay decrypts its traffic to model hosts with a CA\n"
    "that only that run trusts. It also records cloud providers and logins that take no base URL."
)


class CancelledError(RelayError):
    """The user has declined to write the changes."""


def daemon_advice(agent: AgentSpec) -> str:
    return f"To record plain {agent.command}, keep this running: relay --bind {DEFAULT_BIND}"


def _show_difference(path: Path, before: str, after: str) -> None:
    if before == after:
        return
    note = " (new)" if not path.exists() else "" if after else " (to be deleted)"
    click.echo(terminal.paint(f"\n{path}{note}", bold=True), err=True)
    # With no lines of context, since an agent's config may hold keys.
    for line in list(difflib.unified_diff(before.splitlines(), after.splitlines(), n=0, lineterm=""))[2:]:
        if not line.startswith("@@"):
            click.echo(terminal.paint(f"  {terminal.inert(line)}", fg="green" if line[0] == "+" else "red"), err=True)


def _save(draft: Draft) -> None:
    folder = draft.path.parent
    if folder.name != PROJECT_FOLDER:
        is_new = not draft.path.exists()
        draft.save()
        if folder == SYSTEM_FOLDER and is_new:  # every user's relay must be able to read it
            folder.chmod(0o755)
            draft.path.chmod(0o644)
    else:
        # What we write is trusted. What came with the repository stays as it was.
        doubtful = trust.untrusted(folder.parent, project_risks(folder.parent, REGISTRY))
        draft.save()
        risks = project_risks(folder.parent, REGISTRY)
        trust.record_trust(folder.parent, [risk for risk in risks if risk not in doubtful])
    with contextlib.suppress(OSError):
        folder.rmdir()


class Interview(Struct):
    flags: Mapping[str, Any]
    asks: bool

    def yes_or_no(self, flag: str, question: str, default: bool) -> bool:
        given = self.flags.get(flag)
        if given is None and self.asks:
            return click.confirm(f"{question}?", default=default, err=True)
        return default if given is None else bool(given)

    def text(self, flag: str, question: str, default: str, rule: Rule) -> str:
        if (given := self.flags.get(flag)) is not None and not rule.accepts(given):
            raise RelayError(f"--{flag.replace('_', '-')} must be {rule.wanted}.")
        while given is None and self.asks:
            if not rule.accepts(given := click.prompt(f"  {question}", default=default, err=True)):
                click.echo(f"  That must be {rule.wanted}.", err=True)
                given = None
        return str(given or default).strip()

    def carry_out(self, drafts: Sequence[Draft], changes: Sequence[Change], if_written: str) -> None:
        """Show the changes, ask, and write them."""
        drafts = [draft for draft in drafts if draft.text != draft.before]
        changes = [change for change in changes if change.text != change.before or change.steps]
        if not (drafts or changes):
            terminal.say("nothing to change.")
            return
        for draft in drafts:
            _show_difference(draft.path, draft.before, draft.text)
        for change in changes:
            _show_difference(change.path, change.before, change.text)
            for step in change.steps:
                click.echo(f"\nAlso: {step}.", err=True)
        click.echo(err=True)
        if self.flags.get("dry_run"):
            terminal.say("this was a dry run; nothing was written.")
            return
        if self.asks and not click.confirm("Write this?", default=True, err=True):
            raise CancelledError("cancelled; nothing was written.")
        for change in changes:
            change.apply()
        for draft in drafts:
            _save(draft)
        terminal.say(if_written)


def _ask_outputs(draft: Draft, interview: Interview, *, suggests: bool) -> None:
    """With `suggests`, a file that says nothing of outputs yet gets the usual ones."""
    suggests = suggests and not draft.values.get("observability")
    for spec in REGISTRY.formats.values():
        if spec.offer:
            _ask_output(draft, interview, spec, spec.offer, is_suggested=suggests and spec.offer.is_usual)


def _ask_output(draft: Draft, interview: Interview, spec: FormatSpec, offer: Offer, *, is_suggested: bool) -> None:
    config = draft.values.get("observability", {})
    table, holds_destination = spec.section_to_edit(config)
    section: Json = config.get(table, {})
    is_component_on = config.get("enabled", True)
    was_on = is_component_on and section.get("enabled", False)
    is_flagged = interview.flags.get(offer.flag) is not None
    is_on = interview.yes_or_no(spec.name.replace("-", "_"), offer.question, was_on or is_suggested or is_flagged)
    if is_on and not is_component_on:
        draft.put(("observability", "enabled"), True)
    if is_on or section.get("enabled"):
        draft.put(("observability", table, "enabled"), is_on)
    if is_on and holds_destination:
        writes_here = was_on and offer.key == "output_directory"  # as it has so far, with no folder named
        current = section.get(offer.key, "." if writes_here else offer.default)
        chosen = interview.text(offer.flag, offer.noun, current, offer.rule)
        if chosen != current or not was_on:
            draft.put(("observability", table, offer.key), chosen)


def edit_plugins(scope: str, interview: Interview) -> None:
    draft = Draft(folder_of(scope) / PLUGINS, REGISTRY)
    terminal.say(f"editing {draft.path}")
    _ask_outputs(draft, interview, suggests=False)
    was_masking = draft.values.get("masking", {}).get("enabled", True)
    if interview.yes_or_no("masking", "Mask secrets in everything recorded", was_masking) != was_masking:
        draft.put(("masking", "enabled"), not was_masking)
    interview.carry_out([draft], [], "saved.")


def _ask_scope(interview: Interview, *, is_first: bool) -> str:
    has_only_the_users = (folder_of("user") / CONFIG).exists() and not nearest_project()
    default = "user" if is_first or has_only_the_users else "project"
    if scope := interview.flags.get("scope"):
        return str(scope)
    question, choice = "Set up only this project, or all of this user's projects", click.Choice(["project", "user"])
    return str(click.prompt(question, default=default, type=choice, err=True)) if interview.asks else default


def set_up(named: Sequence[AgentSpec], interview: Interview, *, is_first: bool = False) -> None:
    """With `is_first`, the user came to launch an agent, and Enter must change nothing of that agent's."""
    folder = folder_of(_ask_scope(interview, is_first=is_first))
    config, plugins = Draft(folder / CONFIG, REGISTRY, _TAG), Draft(folder / PLUGINS, REGISTRY, _TAG)
    known = config.values.get("agents", {})
    agents = named or [agent for agent in REGISTRY.agents if _wants(agent, interview, known)]
    changes: list[Change] = []
    advice = ""
    for agent in agents:
        if "command" not in agent.table_in(known):
            config.put(("agents", agent.command, "command"), agent.command)
        if agent.hook_styles:
            _ask_hook_style(config, agent, interview)
        own = _lasting_set_up(agent, interview, default=not is_first)
        for key, value in own.settings.items():
            config.put(("agents", agent.command, key), value)
        if own.changes:
            changes += own.changes
            advice += f". {daemon_advice(agent)}"
    _ask_route(config, agents, interview)
    _ask_outputs(plugins, interview, suggests=not known)
    start = f"relay {agents[0].command}" if agents else "relay run -- COMMAND"
    interview.carry_out([config, plugins], changes, f"done. Record with: {start}{advice}")


def _ask_hook_style(config: Draft, agent: AgentSpec, interview: Interview) -> None:
    first, *_, better = agent.hook_styles
    current = agent.table_in(config.values.get("agents", {})).get("hooks")
    if (chosen := interview.flags.get("hook_style")) is None:
        is_wanted = interview.yes_or_no("hook_style", agent.hook_styles_question, current in (None, better))
        chosen = better if is_wanted else first
    if chosen != current:
        config.put(("agents", agent.command, "hooks"), chosen)


def _lasting_set_up(agent: AgentSpec, interview: Interview, *, default: bool) -> SetUp:
    own = agent.set_up(relay_command())
    paths = ", ".join(str(change.path) for change in own.changes if change.text != change.before)
    question = (
        f"Also leave hooks in {paths}, for every project, so that plain {agent.command} is recorded by a relay daemon"
    )
    return own if not paths or interview.yes_or_no("lasting_hooks", question, default) else SetUp({})


def _ask_route(config: Draft, agents: Sequence[AgentSpec], interview: Interview) -> None:
    usual, tables = config.values.get("route", BASE_URL), config.values.get("agents", {})
    current: dict[tuple[str, ...], str] = {} if agents else {(): usual}  # by the table that sets it
    for agent in agents:
        current["agents", agent.command] = str(agent.table_in(tables).get("route", usual))
    route, was_proxy = interview.flags.get("route"), set(current.values()) == {PROXY}
    if route is None and interview.asks:
        click.echo(_ABOUT_THE_PROXY, err=True)
        if interview.yes_or_no("route", "Use the proxy route", was_proxy) != was_proxy:
            route = BASE_URL if was_proxy else PROXY
    for place in current:
        if route not in (None, current[place]):
            config.put((*place, "route"), route)


def _wants(agent: AgentSpec, interview: Interview, known: Json) -> bool:
    is_found = bool(shutil.which(agent.command))
    question = f"Record {agent.title} ({'found' if is_found else 'not found on PATH'})"
    return interview.yes_or_no(agent.command, question, agent.command in known if known else is_found)


def reset(named: Sequence[AgentSpec], interview: Interview) -> None:
    scopes = [interview.flags["scope"]] if interview.flags.get("scope") else ["project", "user"]
    agents, drafts = named or REGISTRY.agents, []
    trusted: list[tuple[Path, Json]] = []
    for scope in scopes:
        folder = folder_of(scope)
        config, plugins = Draft(folder / CONFIG, REGISTRY, _TAG), Draft(folder / PLUGINS, REGISTRY, _TAG)
        known = config.values.get("agents", {})
        if scope != "project" or not trust.untrusted(folder.parent, trust.risks(config.file, folder.parent)):
            trusted.append((folder.parent, known))
        for agent in agents:
            config.remove_tagged("agents", agent.command)
        if known.keys() <= {agent.command for agent in agents}:
            plugins.remove_tagged()
            config.remove_tagged("route")
        drafts += [config, plugins]
    changes: list[Change] = []
    for agent in agents:
        changes += agent.reset([(base, agent.table_in(tables)) for base, tables in trusted])
    interview.carry_out(drafts, changes, "undone. Recorded sessions and exported files stay.")


def before_first_launch(agent: AgentSpec) -> None:
    terminal.say("there is no config yet, so first a few questions. Enter takes the default.")
    try:
        set_up([agent], Interview({}, asks=True), is_first=True)
    except CancelledError:
        terminal.say("nothing was written, so sessions go to the store only.")
    with contextlib.suppress(OSError):
        make_folder(first_run_mark().parent)
        write_atomically(first_run_mark(), [])


def ask_for_trust(*, asks: bool = True) -> None:
    if (project := nearest_project()) is None:
        raise RelayError("there is no .nemo-relay folder with settings here or above. Run this inside the project.")
    risks = project_risks(project, REGISTRY)
    if not (doubtful := trust.untrusted(project, risks)):
        terminal.say(f"nothing in {project} is waiting for trust.")
        return
    terminal.say(f"{project} asks for settings that need your trust:")
    for risk in doubtful:
        click.echo(f"  {terminal.inert(str(risk))}", err=True)
    if asks and not terminal.can_ask():
        raise RelayError("there is no terminal to ask in. Read the settings above, and pass --yes to trust them.")
    if not asks or click.confirm("Trust them?", default=False, err=True):
        trust.record_trust(project, risks)
        terminal.say("trusted, until they change.")
