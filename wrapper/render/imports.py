"""What `relay import` says when it has finished."""

import shlex
from collections.abc import Iterator

from relay.sources.outcome import Outcome
from relay.spec.logs import Skipped
from relay.util.jsonio import Json
from relay.wrapper.importing import Result
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal
from relay.wrapper.render.terminal import one_line, plural

_LISTED = 5


def as_json(result: Result) -> Json:
    outcome, skipped = result.outcome, result.skipped
    return {
        "dry_run": result.is_dry_run,
        "sessions": outcome.changed,
        "new": outcome.new.total(),
        "grown": outcome.grown,
        "unchanged": outcome.unchanged,
        "model_calls": outcome.model_calls,
        "removed": outcome.removed,
        "in_use": outcome.in_use,
        "conflicting": outcome.conflicting,
        "torn_lines": skipped.torn_lines,
        "damaged_rows": skipped.damaged_rows,
        "unknown_rows": dict(skipped.unknown_rows),
        "skipped_files": {str(path): cause for path, cause in skipped.files.items()},
        "errors": result.errors,
    }


def report(result: Result) -> None:
    outcome = result.outcome
    if outcome.changed:
        terminal.say(_changes(outcome, is_dry_run=result.is_dry_run))
    elif not result.has_failed:
        terminal.say(_no_change(result))
    for line in _left_alone(outcome):
        terminal.say(line)
    for line in _skipped(result.skipped):
        terminal.warn(line)
    if outcome.faults:
        terminal.warn(f"left out {plural(len(outcome.faults), 'capture')}. The first: {outcome.faults[0]}")
    for session in outcome.conflicting:
        terminal.fail(
            f"the store has another recording of {session}. To take the bundle's, first run: relay rm {session}"
        )
    for error in result.errors:
        terminal.fail(error)
    if result.is_stopped:
        terminal.warn("stopped. To go on from here, run relay import again.")
    elif outcome.changed and not result.is_dry_run:
        terminal.say(
            f"to see it: relay show {outcome.changed[0]}"
            if len(outcome.changed) == 1
            else "to see them: relay sessions"
        )


def _changes(outcome: Outcome, *, is_dry_run: bool) -> str:
    imported, added = ("would import", "would add") if is_dry_run else ("imported", "added")
    parts = []
    if outcome.new:
        agents = ", ".join(f"{number:,} {one_line(agent, 40)}" for agent, number in outcome.new.most_common())
        parts.append(f"{imported} {plural(outcome.new.total(), 'session')} ({agents})")
    if outcome.grown:
        parts.append(f"{added} to {plural(outcome.grown, 'session')}")
    return f"{' and '.join(parts)}, with {'about ' if is_dry_run else ''}{plural(outcome.model_calls, 'model call')}."


def _no_change(result: Result) -> str:
    outcome, wanted = result.outcome, result.wanted
    if outcome.unchanged or outcome.removed or outcome.in_use:
        return "nothing is new."
    if wanted.since is not None:
        return "found no session that was active since then. Leave out --since to import older ones."
    if wanted.names:
        return "found no session there."
    titles = ", ".join(agent.title for agent in ([wanted.agent] if wanted.agent else REGISTRY.agents) if agent.logs())
    return f"found no past sessions of {titles}. If the logs are elsewhere, name their folder: relay import PATH"


def _left_alone(outcome: Outcome) -> Iterator[str]:
    if outcome.unchanged:
        yield f"already in the store: {plural(outcome.unchanged, 'session')}."
    if outcome.in_use:
        yield f"still being recorded by a running relay: {plural(len(outcome.in_use), 'session')}."
    if removed := outcome.removed:
        sessions = plural(len(removed), "session")
        name = outcome.bundles.get(removed[-1], removed[-1])
        yield f"left out {sessions} that you removed. To bring one back: relay import {shlex.quote(name)}"


def _skipped(skipped: Skipped) -> Iterator[str]:
    numbers = {"torn last line": skipped.torn_lines, "damaged row": skipped.damaged_rows}
    parts = [plural(number, noun) for noun, number in numbers.items() if number]
    if unknown := skipped.unknown_rows:
        kinds = ", ".join(kind for kind, _ in unknown.most_common(_LISTED))
        parts.append(f"{plural(unknown.total(), 'unknown row')} ({kinds})")
    if parts:
        yield f"skipped {', '.join(parts)}."
    files = list(skipped.files.items())
    yield from (f"skipped {path}: {cause}." for path, cause in files[:_LISTED])
    if files[_LISTED:]:
        yield f"skipped {plural(len(files) - _LISTED, 'more file')}; --json lists all."
