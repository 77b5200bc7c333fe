"""What a replay says before it starts, and when it has ended."""

import os
import shlex

import click

from relay.policy.replay import EXIT_CODE
from relay.policy.replay.forking import Fork
from relay.policy.replay.matching import Difference
from relay.policy.replay.playback import Playback
from relay.policy.replay.recording import Recording
from relay.util.errors import RelayError
from relay.wrapper.render import terminal
from relay.wrapper.render.terminal import one_line, plural
from relay.wrapper.run.launch import Launch

_LISTED_DRIFTS = 10


def introduce(
    recording: Recording, launches: list[Launch], playback: Playback, fork: Fork | None, *, asks: bool
) -> None:
    """A command is shown whole, since it may be a stranger's."""
    commands = [[*launch.full_command(), *launch.arguments] for launch in launches]
    terminal.say(f"replaying session {one_line(recording.trace.id, 80)}, in {os.getcwd()}")
    for words in commands:
        _line("$ " + shlex.join(words).replace("\n", "\\n"))
    if playback.replay.skips_tools:
        terminal.say("no tool will run: each gets its recorded result.")
    else:
        terminal.say("tools really run, with the arguments that were recorded.")
    if fork:
        terminal.say(f"from call {fork.number} on, calls go to {fork.model or 'the provider'}, and are billed.")
    given = " ".join(word for words in commands for word in words)
    typed = [turn.prompt.text.strip() for turn in recording.trace.turns if turn.prompt and not turn.prompt.injected]
    if launches[0].agent and (to_type := [text for text in map(playback.places.moved, typed) if text not in given]):
        terminal.say("give it these prompts, in this order:")
        for number, text in enumerate(to_type, start=1):
            _line(f"{number}. {text}")
    if asks and not terminal.can_ask():
        raise RelayError("there is no terminal to ask in. Pass --yes to run it.")
    if asks and not click.confirm("Run it?", err=True):
        raise click.exceptions.Exit(1)


def conclude(recording: Recording, playback: Playback, code: int, *, is_strict: bool) -> int:
    """Returns the exit code."""
    drifts, unused = list(playback.drifts), playback.matcher.unused()
    if playback.replay.is_offline and not playback.matcher.used:
        unused = unused or recording.takes  # a recording may have only side calls, such as embeddings
    for drift in drifts[:_LISTED_DRIFTS]:
        terminal.warn(f"{drift.what}.")
        _show_texts(drift)
    if drifts[_LISTED_DRIFTS:]:
        terminal.warn(f"and {len(drifts) - _LISTED_DRIFTS} more differences; relay diff shows the tools' results.")
    required = [take for take in recording.takes if take.is_required]
    live = ", then went live" if playback.has_forked else ""
    terminal.say(
        f"replayed {len(playback.matcher.used.intersection(required))} of {plural(len(required), 'main call')}{live}."
    )
    if playback.repeated_stop:
        terminal.say(f"stopped where the recording was: {one_line(playback.repeated_stop.reason, 300)}")
    if playback.miss:
        terminal.fail(f"the replay left its recording: {playback.miss.what}.")
        _show_texts(playback.miss)
    elif unused and code >= 0 and not playback.was_stopped(code):
        terminal.fail(
            f"the replay ended early: {unused[0].name} was never asked for. The command's exit code was {code}."
        )
        if playback.doubt and playback.doubt.recorded:
            _show_texts(playback.doubt)
    elif drifts and is_strict:
        terminal.fail(f"{plural(len(drifts), 'difference')} from the recording, and --strict allows none.")
    else:
        return code
    return EXIT_CODE


def _show_texts(difference: Difference) -> None:
    if difference.recorded or difference.now:
        _line(f"recorded: {one_line(difference.recorded, 200) or '(nothing)'}")
        _line(f"now:      {one_line(difference.now, 200) or '(nothing)'}")


def _line(text: str) -> None:
    click.echo(f"    {terminal.inert(text)}", err=True)
