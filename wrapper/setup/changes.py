"""Shows what a set-up command would write, asks, and writes it."""

import contextlib
import difflib
from collections.abc import Sequence
from pathlib import Path

import click

from relay.config import trust
from relay.config.editing import Draft
from relay.config.load import PROJECT_FOLDER, SYSTEM_FOLDER, project_risks
from relay.config.settings import DEFAULT_BIND
from relay.spec.agent import AgentSpec, Change
from relay.util.errors import RelayError
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal


class CancelledError(RelayError):
    def __init__(self) -> None:
        super().__init__("cancelled; nothing was written.")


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


def carry_out(drafts: Sequence[Draft], changes: Sequence[Change], *, ask: bool, dry_run: bool = False) -> bool:
    """Returns whether anything was written."""
    drafts = [draft for draft in drafts if draft.text != draft.before]
    changes = [change for change in changes if change.text != change.before or change.steps]
    if not (drafts or changes):
        terminal.say("nothing to change.")
        return False
    for draft in drafts:
        _show_difference(draft.path, draft.before, draft.text)
    for change in changes:
        _show_difference(change.path, change.before, change.text)
        for step in change.steps:
            click.echo(f"\nAlso: {step}.", err=True)
    click.echo(err=True)
    if dry_run:
        terminal.say("this was a dry run; nothing was written.")
        return False
    if ask and not click.confirm("Write this?", default=True, err=True):
        raise CancelledError
    for change in changes:
        change.apply()
    for draft in drafts:
        _save(draft)
    return True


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
        doubtful = trust.untrusted(folder.parent, project_risks(folder.parent, REGISTRY, for_any_flag=True))
        draft.save()
        risks = project_risks(folder.parent, REGISTRY, for_any_flag=True)
        trust.record_trust(folder.parent, [risk for risk in risks if risk not in doubtful])
    with contextlib.suppress(OSError):
        folder.rmdir()
