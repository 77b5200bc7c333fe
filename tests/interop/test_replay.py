"""Real agents, recorded and then replayed from a bundle: in another folder, with another home and no provider."""

import json
import subprocess
import threading

import pytest

from relay.wrapper.setup.demo.provider import Answer
from support.agents import by_prompt, install, install_hermes
from support.conversations import driver
from support.rig import only_trace
from support.world import World, snapshot, write

pytestmark = pytest.mark.interop
WORK, MORE = "Have two helpers count.", "Now say more."
AGENTS = ["hermes", "claude", "codex"]


def set_up(world, agent, url):
    """With no `url`, as on a machine that has no key."""
    write(world.project / "notes.txt", "one\ntwo\n")
    if agent == "hermes":
        config = install_hermes(world, url or "http://a.test")
        return config if url else config.unlink()
    install(world, agent)
    world.env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    if url:
        world.env |= {"ANTHROPIC_API_KEY": "fake", "KEY": "fake", "ANTHROPIC_BASE_URL": url}
    own = f'model_provider = "own"\nmodel_providers.own = {{name = "own", base_url = "{url}/v1", env_key = "KEY"}}\n'
    config = 'sandbox_mode = "danger-full-access"\nanalytics.enabled = false\nfeatures.plugins = false\n'
    return write(world.home / ".codex/config.toml", config + own * bool(url))


def shell(agent, command, **more):
    tool = {
        "hermes": ("terminal", {"command": command}),
        "claude": ("Bash", {"command": command}),
        "codex": ("exec", f"text(await tools.exec_command({json.dumps({'cmd': command})}))"),
    }[agent]
    return Answer(tools=[tool], **more)


def delegation(agent):
    if agent == "hermes":
        return [Answer(tools=[("delegate_task", {"tasks": [{"goal": "Count alpha."}, {"goal": "Count beta."}]})])]
    if agent == "claude":
        common = {"subagent_type": "general-purpose", "run_in_background": False}
        tasks = [common | {"description": name, "prompt": f"Count {name}."} for name in ("alpha", "beta")]
        return [Answer(tools=[("Agent", task) for task in tasks])]
    tasks = [{"task_name": name, "message": "Count.", "fork_turns": "none"} for name in ("alpha", "beta")]
    return [Answer(tools=[("collaboration.spawn_agent", task) for task in tasks])]


def script(agent, folder, awaited=("alpha", "beta"), slowest=0.6):
    """Each helper has its own answer, so that a mix-up would show."""
    main = [shell(agent, f"cat notes.txt; echo made > {folder}/made.txt"), *delegation(agent), Answer("All done.")]
    opening = "Task name: /root/" if agent == "codex" else "Count "
    helpers = {
        opening + name: [shell(agent, f"echo {name}", seconds=seconds), Answer(f"It is {name}.")]
        for name, seconds in (("alpha", slowest), ("beta", 0))
    }
    next_step = by_prompt({WORK: main} | helpers)

    def answer(request):
        step, heard = next_step(request), "".join(each.text for each in request.history)
        if agent == "codex" and step is main[-1] and not all(f"It is {name}." in heard for name in awaited):
            return Answer(tools=[("collaboration.wait_agent", {"timeout_ms": 10_000})])
        return step

    return answer


def arguments(agent, prompt):
    return {
        "hermes": ["-t", "terminal,delegation", "-z", prompt],
        "claude": ["-p", prompt, "--allowedTools", "Bash,Agent"],
        "codex": ["exec", "--skip-git-repo-check", prompt],
    }[agent]


def record(world, provider, agent):
    set_up(world, agent, provider.url)
    provider.script = script(agent, world.project)
    assert world.run(agent, "--", *arguments(agent, WORK)).stdout.strip() == "All done."
    assert world.json("show")["subagents"] == 2
    (world.project / "made.txt").unlink()
    return world.json("show")["id"]


def elsewhere(world):
    return write(world.root / "other/notes.txt", "one\ntwo\n").parent


@pytest.mark.parametrize("agent", AGENTS)
def test_ten_replays_from_a_bundle_give_one_answer(world, provider, agent):
    source, bundle = record(world, provider, agent), world.root / "run.relay"
    world.run("export", source, "-o", bundle)
    provider.__exit__()
    before, there = snapshot(world.project), World(world.root / "there", world.is_warm)
    set_up(there, agent, None)
    for number in range(10):
        folder = write(there.root / f"try-{number}/notes.txt", "one\ntwo\n").parent
        runs_tools = agent != "hermes" or number % 2 == 1
        done = there.run("replay", bundle, "--yes", *["--tools", "run"] * runs_tools, cwd=folder)
        assert done.stdout.strip() == "All done.", done.stderr
        if agent != "codex":  # the result of its wait for helpers depends on which of them ends first
            assert "gave another result" not in done.stderr
        assert (folder / "made.txt").exists() == runs_tools
    assert snapshot(world.project) == before
    replayed = there.json("show")
    assert (replayed["metadata"]["replay_of"], replayed["subagents"], replayed["cost_usd"]) == (source, 2, 0)
    there.run("import")
    assert len(there.json("sessions")) == 10
    assert there.json("usage") == []


@pytest.mark.parametrize("agent", AGENTS)
def test_another_prompt_a_drifting_tool_and_a_fork(world, provider, agent):
    source, folder = record(world, provider, agent), elsewhere(world)
    provider.requests.clear()
    replay = ("replay", source, "--yes", "--tools", "run")
    done = world.run(*replay, "--", agent, *arguments(agent, "Have two helpers shout."), cwd=folder, code=76)
    assert f"call 1 had another prompt.\n    recorded: {WORK}\n    now:      Have two helpers shout." in done.stderr
    write(folder / "notes.txt", "one\nthree\n")
    done = world.run(*replay, "--strict", cwd=folder, code=76)
    assert (done.stdout.strip(), "gave another result, before call 2" in done.stderr) == ("All done.", True), (
        done.stderr
    )
    found = world.json("diff", source, "last")
    first = found["steps"][found["first_difference"]]
    assert (first["a"]["kind"], first["differs_in"], "three" in first["b"]["result"]) == ("tool", ["result"], True)
    assert provider.requests == []
    provider.script = lambda _: Answer("A new end.")
    done = world.run("replay", source, "--yes", "--fork-at", "2", "--model", "another-model", cwd=folder)
    assert done.stdout.strip() == "A new end."
    (live,) = (request for _, _, request in provider.requests if request.tools)
    assert (live.model, "three" in "".join(each.text for each in live.history)) == ("another-model", True)
    assert world.json("show")["prompt_tokens"] == 1000 * len(provider.requests)


@pytest.mark.parametrize("agent", AGENTS)
def test_a_retry_and_a_resume_by_id(world, provider, agent):
    set_up(world, agent, provider.url)
    answers = [Answer("Busy", status=500), Answer("First."), Answer("Second.")]
    provider.script = lambda request: answers.pop(0) if request.tools else Answer("A title")
    route = ["--route", "proxy"] * (agent == "hermes")
    world.run(agent, *route, "--", *arguments(agent, WORK))
    source = world.json("show")["id"]
    resume = {
        "hermes": ["chat", "--resume", source, "-Q", "-q", MORE],
        "claude": ["--resume", source, "-p", MORE],
        "codex": ["exec", "--skip-git-repo-check", "resume", source, MORE],
    }[agent]
    world.run(agent, *route, "--", *resume)
    recorded = world.json("show", source)
    provider.__exit__()
    printed = world.run("replay", source, "--yes", cwd=elsewhere(world)).stdout
    assert 0 <= printed.index("First.") < printed.index("Second.")
    replayed = world.json("show")
    assert (replayed["turns"], replayed["failed_calls"], replayed["metadata"]) == (2, 1, {"replay_of": source})
    assert world.json("show", source) == recorded


def test_hermes_may_not_run_its_tools_in_a_configured_folder(world, provider):
    install_hermes(world, provider.url, terminal={"cwd": str(world.project)})
    provider.script = lambda _: Answer("Done.")
    world.run("hermes", "--", "-z", WORK)
    done = world.run("replay", "last", "--yes", "--tools", "run", cwd=elsewhere(world), code=1)
    assert "Remove terminal.cwd" in done.stderr


def test_a_helper_that_was_left_at_work_is_left_again(world, provider):
    set_up(world, "codex", provider.url)
    usual, has_begun = script("codex", world.project, awaited=["beta"], slowest=300), threading.Event()

    def once_alpha_has_begun(request):
        answer = usual(request)
        if answer.seconds:
            has_begun.set()
        elif answer.text == "It is beta.":
            has_begun.wait(60)
        return answer

    provider.script = once_alpha_has_begun
    world.run("codex", "--", *arguments("codex", WORK))
    assert world.json("show")["failed_calls"] == 1
    assert world.run("replay", "last", "--yes", cwd=elsewhere(world)).stdout == "All done.\n"


def test_an_imported_compaction_is_answered_with_its_summary(world, provider):
    set_up(world, "claude", provider.url)
    work = [shell("claude", f"echo {number}") for number in range(4)]
    work[2].prompt_tokens = 990_000
    answers = [*work[:3], Answer("<summary>Three echoes.</summary>"), work[3], Answer("All done.")]
    provider.script = lambda request: answers.pop(0) if request.tools else Answer("A title")
    command = ["claude", *arguments("claude", WORK)]
    subprocess.run(command, cwd=world.project, env=world.env, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    world.run("import")
    assert world.json("show")["side_calls"] == 1
    assert world.run("replay", "last", "--yes", "--", *command, cwd=elsewhere(world)).stdout == "All done.\n"


def test_claude_codes_message_threads_are_exported_replayed_and_forked(world, provider):
    set_up(world, "claude", provider.url)
    threads = {"CLAUDE_CODE_TETHER_LIVE": "1", "_CLAUDE_CODE_ASSUME_FIRST_PARTY_BASE_URL": "1"}
    helper = [Answer(tools=delegation("claude")[0].tools[:1]), shell("claude", "echo alpha"), Answer("It is alpha.")]
    answers = [shell("claude", "cat notes.txt"), *helper, Answer("All done.")]
    provider.script = lambda _: answers.pop(0)
    world.run("claude", "--", *arguments("claude", WORK), env=threads)
    assert [bool(request.previous_response) for _, _, request in provider.requests] == [False, True, False, True, True]
    source, folder = world.json("show")["id"], elsewhere(world)
    lines = map(json.loads, world.run("export", source, "--format", "chat").stdout.splitlines())
    assert [[each["role"] for each in line["messages"] if each["role"] != "system"] for line in lines] == [
        ["user", "assistant", "tool", "assistant", "tool", "assistant"],
        ["user", "assistant", "tool", "assistant"],
    ]
    for env in (threads, {}):
        done = world.run("replay", source, "--yes", "--strict", cwd=folder, env=env)
        assert done.stdout.strip() == "All done."
        assert world.json("diff", source, "last")["first_difference"] is None
    write(folder / "notes.txt", "one\nthree\n")
    provider.script = lambda _: Answer("A new end.")
    done = world.run("replay", source, "--yes", "--fork-at", "5", cwd=folder, env=threads)
    live = provider.requests[-1][2]
    assert (done.stdout.strip(), live.previous_response) == ("A new end.", "")
    assert next(each.text for each in live.history if each.role == "tool") == "one\nthree"


@pytest.mark.parametrize("way", ["claude", "codex", "hermes-chat"])
def test_what_a_policy_refused_is_refused_again_without_it(world, provider, way):
    agent = driver(way, world, provider)
    rules = '[[policy.deny]]\ntool = "Bash|terminal"\narguments = "touch forbidden"\nreason = "Ask first."'
    world.user_config(rules)
    provider.script = by_prompt({WORK: [agent.shell("touch forbidden"), agent.shell("cat missing.txt")]})
    recorded, source = agent.run(WORK, "--max-repeats", "3", code=75), world.json("show")
    world.user_config("")
    done = world.run("replay", source["id"], "--yes", "--tools", "run", code=75)
    assert ("replayed 4 of 4" in done.stderr, done.stdout) == (True, recorded.stdout), done.stderr
    assert not (world.project / "forbidden").exists()
    assert world.json("diff", source["id"], "last")["first_difference"] is None


def test_a_session_that_was_stopped_at_a_compaction_ends_there_again(world, provider):
    agent = driver("claude", world, provider)
    steps = [agent.shell(f"echo {number}") for number in range(5)]
    steps[2].prompt_tokens = 990_000
    provider.script = by_prompt({WORK: steps})
    agent.run(WORK, "--max-tokens", "500000", code=75)
    assert [turn.error for turn in only_trace().turns] == ["stopped by relay"]
    assert "replayed 3 of 3" in world.run("replay", "last", "--yes", code=75).stderr
