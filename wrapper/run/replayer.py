"""Runs one replay: its checks, its question, a launch for each recorded run, and its verdict."""

import contextlib
import os
import shlex
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click

from relay.config.settings import Settings
from relay.model.decisions import Decision
from relay.model.messages import MASK
from relay.model.trace import FORKED_AT, REPLAY_OF
from relay.net.addresses import host_and_port
from relay.net.outbound import BASE_URL, PROXY
from relay.policy.replay import EXIT_CODE
from relay.policy.replay.fork import Fork
from relay.policy.replay.matcher import Difference
from relay.policy.replay.places import Places, folder_swaps
from relay.policy.replay.playback import Playback
from relay.policy.replay.recording import Recording, check, recording_of
from relay.sources.bundles import is_bundle, opened
from relay.spec.agent import AgentSpec
from relay.spec.policy import NO_POLICY, ToolRule
from relay.store import sessions
from relay.store.sessions import Filter
from relay.util.errors import RelayError
from relay.util.git import repository_root
from relay.util.jsonio import Json, as_text
from relay.util.structs import replace
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal
from relay.wrapper.render.terminal import one_line, plural
from relay.wrapper.run import backup
from relay.wrapper.run.launch import Launch
from relay.wrapper.store import open_reader, reader_of

_LISTED_DRIFTS = 10


class AgentCommand(NamedTuple):
    agent: AgentSpec | None
    command: list[str]
    arguments: list[str]
    run: str = ""  # the recorded one that it repeats


def read_recording(name: str, settings: Settings) -> Recording:
    if not is_bundle(path := Path(name)):
        if path.suffix == ".relay" or (os.sep in name and path.exists()):
            raise RelayError(f"there is no bundle at {name}. Make one with: relay export SESSION -o NAME.relay")
        store = open_reader(settings, needs_totals=True)
        return recording_of(store, store.resolve(name))
    with opened(path, REGISTRY) as database:
        if not (held := sessions.newest_first(database, Filter())):
            raise RelayError(f"{name} holds no session. Have it exported again.")
        longest = min(held, key=lambda each: (-each.summary.turns, each.started_at))
        recording = recording_of(reader_of(database, settings), longest.id)
    if len(held) > 1 + len(recording.others):
        raise RelayError(
            f"{name} holds sessions of several launches. Run relay import {name}, and replay one by its id."
        )
    return recording


def replay(recording: Recording, given: AgentCommand | None, settings: Settings, flags: Json) -> int:
    if source := recording.trace.replay_of:
        raise RelayError(f"that session is itself a replay. Replay its source: relay replay {source}")
    fork = Fork(recording, flags["fork_at"], flags.get("model", "")) if "fork_at" in flags else None
    check(recording, allows_masks=flags["force"])
    commands = [given] if given else _recorded_commands(recording)
    agent = commands[0].agent
    skips_tools = _skips_tools(agent, flags.get("tools"), forks=bool(fork))
    folders = [] if skips_tools or flags["no_backup"] else _reach(recording, is_scratch=flags["scratch"])
    at_risk = [backup.work_in(folder, allows_gaps=flags["force"]) for folder in folders]
    with contextlib.ExitStack() as stack:
        if flags["scratch"]:
            stack.enter_context(backup.scratch_checkout(recording.trace))
        places = _places_for(recording, runs_tools=not skips_tools)
        if agent and not given and recording.trace.id in commands[0].arguments:  # the command chose its id
            places.note_id(recording.trace.id, str(uuid.uuid4()))
        playback = Playback(recording, places, REGISTRY, agent, fork, skips_tools=skips_tools)

        def launch_of(command: AgentCommand) -> Launch:
            return _launch(command if given else _moved(command, places), recording, settings, playback, flags)

        for work in at_risk:
            backup.warn_of_gaps(work)
        _introduce(recording, [launch_of(each) for each in commands], playback, fork, asks=not flags["yes"])
        for work in at_risk:
            stack.enter_context(backup.backed_up(work))
        code = 0
        for command in commands:
            code = launch_of(command).run()
            code = os.EX_TEMPFAIL if playback.repeated_stop else code
            is_behind = any(stored.call.run == command.run for stored in playback.matcher.unused())
            if playback.miss or is_behind or code < 0 or playback.was_stopped(code):
                break
            if playback.session:  # the next command may resume it by its id
                places.note_id(recording.trace.id, playback.session)
    return _conclude(recording, playback, code, is_strict=flags["strict"])


def _reach(recording: Recording, *, is_scratch: bool) -> list[Path]:
    """List the folders that the tools may write in. A path that relay cannot rewrite leads to the recorded project."""
    here, project = os.getcwd(), recording.trace.project
    folders = [] if is_scratch else [repository_root(here) or here]
    if project and repository_root(project) == project:
        folders.append(project)
    return list(dict.fromkeys(Path(folder).resolve() for folder in folders))


def _recorded_commands(recording: Recording) -> list[AgentCommand]:
    agent = REGISTRY.agents_by_name.get(recording.trace.agent)
    example = f"{agent.command} ARGUMENTS" if agent else "python app.py"
    mend = f"Give the command after --, as in: relay replay SESSION -- {example}"
    if not recording.launches or not (agent or all(run.command for run in recording.launches)):
        raise RelayError(f"the session's command line was not recorded, as it never is for an import. {mend}")
    if any(MASK in word for run in recording.launches for word in (*run.command, *run.arguments)):
        raise RelayError(f"the recorded command line held a secret, which was masked. {mend}")
    return [
        AgentCommand(agent_in(run.command, agent), [*run.command], [*run.arguments], run.run)
        for run in recording.launches
    ]


def agent_in(command: Sequence[str], recorded: AgentSpec | None) -> AgentSpec | None:
    """Return the agent that a command starts. A script that started the agent is a program like any other."""
    words = [os.path.basename(word) for word in command]
    return recorded if recorded and (not words or any(recorded.command in word for word in words)) else None


def _moved(command: AgentCommand, places: Places) -> AgentCommand:
    """Move a command to the new folder. An installed program that is lacking there is run where it was."""
    words, arguments = (list(map(places.moved, each)) for each in (command.command, command.arguments))
    if words and not shutil.which(words[0]) and _is_installed(Path(command.command[0])):
        words[0] = command.command[0]
    return command._replace(command=words, arguments=arguments)


def _is_installed(program: Path) -> bool:
    return program.parent.name == ".bin" or (program.parent.parent / "pyvenv.cfg").exists()


def _skips_tools(agent: AgentSpec | None, tools: str | None, *, forks: bool) -> bool:
    can_skip = bool(agent and agent.can_skip_tools)
    if tools == "recorded" and forks:
        raise RelayError("a fork runs its tools, since the live model must find the folder as they left it.")
    if tools == "recorded" and not can_skip:
        able = " and ".join(each.title for each in REGISTRY.agents if each.can_skip_tools)
        raise RelayError(f"only {able} can take recorded tool results. To keep this folder as it is, pass --scratch.")
    return can_skip and tools != "run" and not forks


def _places_for(recording: Recording, *, runs_tools: bool) -> Places:
    trace, now = recording.trace, os.getcwd()
    folder = trace.folder or trace.project
    is_a_like_root = repository_root(now) == now and os.path.isdir(now + folder.removeprefix(trace.project))
    swaps = folder_swaps(trace.project, folder, recording.home, now, is_a_like_root=is_a_like_root)
    within = folder.removeprefix(trace.project)
    for alias in (run.alias for run in recording.launches if run.alias and now != folder):
        root = alias.removesuffix(within)
        swaps |= folder_swaps(root, alias, recording.home, now, is_a_like_root=is_a_like_root and root != alias)
    asked = (as_text(tool.request.arguments) for stored in recording.calls for tool in stored.call.tools)
    needs_quotes = shlex.quote(_plain(now)) != _plain(now) and swaps.get(trace.project) != trace.project
    if runs_tools and needs_quotes and any(old in arguments for arguments in asked for old in swaps):
        raise RelayError(
            f"the recorded tools name {trace.project}, and a shell would misread {now} in its place. "
            "Replay it in a folder with a plain name, or pass --scratch."
        )
    return Places(swaps, (recording.home, os.path.expanduser("~")))


def _plain(path: str) -> str:
    """Replace letters of any script, which are harmless to a shell."""
    return "".join("a" if character.isalnum() else character for character in path)


def _launch(command: AgentCommand, recording: Recording, settings: Settings, playback: Playback, flags: Json) -> Launch:
    """Return the command's launch on the first route on which no call can escape."""
    must_deny = not playback.replay.skips_tools and any(Decision.read(each.data).denies for each in recording.refusals)
    settings, agent = _settings_for(settings, playback, must_deny=must_deny), command.agent
    fork = {FORKED_AT: flags["fork_at"]} if "fork_at" in flags else {}
    own = {each.key: flags[each.key] for each in REGISTRY.providers if each.key in flags}
    own["session_metadata"] = {REPLAY_OF: recording.trace.id} | fork
    own["record_host"] = sorted(filter(host_and_port, {stored.call.upstream for stored in recording.calls}))
    was_proxied = any(run.opened_hosts for run in recording.launches)
    usual = (agent.replay_route if agent else "") or (PROXY if was_proxied else BASE_URL)
    needs_plugin = agent and agent.can_skip_tools
    cause = ""
    for route in [flags["route"]] if "route" in flags else dict.fromkeys((usual, PROXY)):
        launch = Launch(settings, agent, command.command, command.arguments, own, playback, route)
        launch.require_executable()
        plan = launch.plan("http://127.0.0.1:1")
        if plan.is_routed and not plan.left_alone and (plan.asks_the_enforcer or not needs_plugin):
            if must_deny and not plan.can_deny_tools:
                obstacle = plan.hook_obstacle or "Replay it with the agent that was recorded."
                raise RelayError(f"a tool call was denied in the recording, and here it would really run. {obstacle}")
            return launch
        cause = cause or " ".join(plan.left_alone or plan.notices)
    raise RelayError(f"a replay must see every model call, and here it would not. {cause or 'Run relay doctor.'}")


def _settings_for(settings: Settings, playback: Playback, *, must_deny: bool) -> Settings:
    policy, upstream = settings.policy, settings.upstream
    if playback.replay.is_offline:  # nothing is spent, and nothing is to stand in the recording's way
        policy = replace(policy, limits=(), max_repeats=None, adds_cache_markers=False)
        for provider in (api.provider for api in REGISTRY.apis if api.name in playback.replay.apis):
            if provider and provider.shares_traffic and provider.name not in upstream.base_urls:
                upstream = upstream.with_base(provider.name, provider.default_url)
    if must_deny:  # Some agents ask before a tool only under tool rules, so this adds one.
        policy = NO_POLICY if policy.only_observes else policy
        no_tool = ToolRule("what the recording denied", (), None, "", "")  # the playback does the denying
        policy = replace(policy, tool_rules=(*policy.tool_rules, no_tool))
    return replace(settings, policy=policy, upstream=upstream)


def _introduce(
    recording: Recording, launches: list[Launch], playback: Playback, fork: Fork | None, *, asks: bool
) -> None:
    """Say what will run, and ask. A command is shown whole, since it may be a stranger's."""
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


def _conclude(recording: Recording, playback: Playback, code: int, *, is_strict: bool) -> int:
    """Say how the replay went, and return the exit code."""
    drifts, unused = list(playback.matcher.drifts), playback.matcher.unused()
    if playback.replay.is_offline and not playback.matcher.used:
        unused = unused or recording.calls  # a recording may have only side calls, such as embeddings
    for drift in drifts[:_LISTED_DRIFTS]:
        terminal.warn(f"{drift.what}.")
        _show_texts(drift)
    if rest := drifts[_LISTED_DRIFTS:]:
        terminal.warn(f"and {plural(len(rest), 'more difference')}; relay diff shows the tools' results.")
    required = [stored for stored in recording.calls if stored.is_required]
    replayed = len(playback.matcher.used.intersection(required))
    live = ", then went live" if playback.has_forked else ""
    terminal.say(f"replayed {replayed} of {plural(len(required), 'main call')}{live}.")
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
