"""Claude Code and Codex themselves, through the wrapper, each with a hook and a base URL of the user's own."""

import contextlib
import hashlib
import json
import shutil

import pytest

from relay.hooks.claude.settings import fetch_managed_settings
from relay.wrapper.setup.demo.provider import Answer
from support.agents import by_prompt, install
from support.checks import assert_coherent, assert_secret_stays_out_on_resume, everyone, said, tool_results
from support.grading import well_formed
from support.rig import only_trace
from support.world import snapshot, write

pytestmark = pytest.mark.interop
READ, DELEGATE, COUNT = "Read the notes.", "Have a helper count them.", "Count the lines of notes.txt."


@pytest.fixture(autouse=True)
def set_up(world, backend):
    install(world, "claude", "codex")
    write(world.project / "notes.txt", "one\ntwo\n")
    world.export_everything(backend)
    world.env["HTTP_PROXY"] = "http://127.0.0.1:9"  # which loopback must bypass


def assert_recorded(world, backend, provider, prompts, subagents):
    exports = world.exports(backend)
    assert list(well_formed(exports)) == []
    (trajectory,) = exports.trajectories
    assert_coherent(trajectory)
    assert (said(trajectory, "user"), said(trajectory, "agent")[-1]) == (prompts, "Done.")
    assert len(exports.spans_of("LLM")) == len(provider.requests)
    assert len([each for each in everyone(trajectory) if "side_call" not in each["extra"]]) == 1 + subagents
    assert (world.root / "own-hook-fired").exists()
    return trajectory


@pytest.fixture
def claude(world, provider):
    bash = [Answer("", "Look first.", [("Bash", {"command": "cat notes.txt"})]), Answer("Done.")]
    helper = (
        "Agent",
        {"description": "count", "prompt": COUNT, "subagent_type": "general-purpose", "run_in_background": False},
    )
    count = [Answer(tools=[("Bash", {"command": "wc -l notes.txt"})]), Answer("Two lines.")]
    provider.script = by_prompt({READ: bash, DELEGATE: [Answer(tools=[helper, helper]), Answer("Done.")], COUNT: count})
    own = {"Stop": [{"hooks": [{"type": "command", "command": f"touch {world.root}/own-hook-fired"}]}]}
    settings = {
        "env": {"ANTHROPIC_BASE_URL": f"{provider.url}/own"},
        "permissions": {"allow": ["Bash", "Agent"]},
        "hooks": own,
    }
    world.env |= {"ANTHROPIC_API_KEY": "fake", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    return write(world.home / ".claude/settings.json", json.dumps(settings))


def test_claude_code_with_a_tool_subagents_and_a_resume(world, provider, backend, claude):
    before = claude.read_bytes()
    flagged = {"hooks": {"Stop": [{"hooks": [{"type": "command", "command": f"touch {world.root}/flag-hook-fired"}]}]}}
    assert world.run("claude", "--", "-p", READ, "--settings", json.dumps(flagged)).stdout == "Done.\n"
    world.run("run", "--", "claude", "--continue", "-p", DELEGATE)
    trajectory = assert_recorded(world, backend, provider, [READ, DELEGATE], 2)
    assert "one\ntwo" in tool_results(trajectory).values()
    assert [list(tool_results(each).values()) for each in trajectory["subagent_trajectories"]] == [["2 notes.txt"]] * 2
    assert {(path, headers["x-api-key"]) for path, headers, _ in provider.requests} == {
        ("/own/v1/messages?beta=true", "fake")
    }
    assert (trajectory["agent"]["version"], claude.read_bytes(), (world.root / "flag-hook-fired").exists()) == (
        "2.1.358",
        before,
        True,
    )


@pytest.mark.parametrize(("own", "its"), [((), ()), (("--hooks-only",), ()), ((), ("--fork-session",))])
def test_claude_code_repeats_a_secret_after_a_resume(world, claude, own, its):
    del world.env["HTTP_PROXY"]
    command = ("claude", *own, "--")
    assert_secret_stays_out_on_resume(world, (*command, "-p"), (*command, "--continue", *its, "-p"))


def test_an_imported_fork_repeats_a_secret_of_its_original(world, claude):
    fork = ("claude", "--", "--continue", "--fork-session", "-p")
    assert_secret_stays_out_on_resume(world, ("claude", "--", "-p"), fork)
    original, _ = sorted(world.home.glob(".claude/projects/*/*.jsonl"), key=lambda path: path.stat().st_mtime)
    original.unlink()
    shutil.rmtree(world.data)
    world.run("import")
    assert only_trace().turns[-1].prompt.text == "I typed [masked] again"


def test_claude_code_with_hooks_only(world, provider, claude):
    del world.env["HTTP_PROXY"]
    world.run("claude", "--hooks-only", "--", "-p", READ)
    (trajectory,) = world.exports().trajectories
    assert (said(trajectory, "agent"), list(tool_results(trajectory).values())) == (["Done."], ["one\ntwo"])
    assert [call.seen_by for call in only_trace().calls] == [("log",)] * 2
    shares = {each["name"] for each in world.json("explain")["tokens"]["shares"]}
    assert {"system prompt", "tool schemas", "conversation"} <= shares


def test_an_enterprise_login_still_fetches_its_managed_settings(world, provider, outside, claude):
    login = {"accessToken": "fake", "expiresAt": 4102444800000, "scopes": ["user:inference"]}
    credentials = {"claudeAiOauth": login | {"subscriptionType": "enterprise"}}
    write(world.home / ".claude/.credentials.json", json.dumps(credentials), 0o600)
    claude.write_text(json.dumps({"permissions": {"allow": ["Bash"]}}))
    outside.serve(provider, "api.anthropic.com")
    del world.env["ANTHROPIC_API_KEY"]
    done = world.run("claude", "--", "-p", READ, env=outside.variables)
    assert (done.stdout, done.stderr.count("managed settings")) == ("Done.\n", 1)
    assert (world.home / ".claude/remote-settings.json").exists()
    assert [call.seen_by for call in only_trace().calls] == [("log",)] * 2


@pytest.fixture
def anthropic(world, provider, outside, claude, monkeypatch):
    """Puts the provider at Anthropic's host, for a user with an API key. Returns the settings that it serves."""
    managed = {}

    def answer(handler):
        is_asked = handler.path == "/api/claude_code/settings"
        handler._send(
            200 if is_asked else 404, json.dumps({"uuid": "u", "checksum": "c", "settings": managed}).encode()
        )

    monkeypatch.setattr(provider.RequestHandlerClass, "do_GET", answer)
    claude.write_text(json.dumps({"permissions": {"allow": ["Bash"]}}))
    outside.serve(provider, "api.anthropic.com")
    del world.env["NEMO_RELAY_ANTHROPIC_BASE_URL"]
    world.env |= outside.variables | {"ANTHROPIC_API_KEY": f"sk-ant-api03-{'a' * 93}AA"}
    return managed


def test_a_managed_key_in_a_new_home_keeps_its_managed_settings(world, anthropic):
    anthropic["permissions"] = {"deny": ["Bash"]}
    done = world.run("claude", "--", "-p", READ)
    assert (done.stdout, done.stderr.count("managed settings")) == ("Done.\n", 1)
    (result,) = tool_results(world.exports().trajectories[0]).values()
    assert "No such tool available: Bash" in result


@pytest.fixture
def start_claude(world, anthropic):
    """Makes a program that starts Claude Code as the Agent SDK does: by its path, and with variables of its own."""
    executable = (world.bin / "claude").resolve()
    (world.bin / "claude").unlink()
    del world.env["ANTHROPIC_API_KEY"]

    def run(*flags, **variables):
        start = f"subprocess.run([{str(executable)!r}, '-p', {READ!r}], env=os.environ | {variables})"
        return world.run("run", *flags, "--", world.program("app", f"import os, subprocess\n{start}")).stdout

    return run


LOGINS = [
    {"ANTHROPIC_API_KEY": f"sk-ant-api03-{'b' * 93}AA"},
    {"CLAUDE_CODE_OAUTH_TOKEN": f"sk-ant-oat01-{'b' * 93}AA"},
]


@pytest.mark.parametrize("login", LOGINS)
def test_a_program_cannot_start_a_managed_claude_code_without_its_settings(provider, anthropic, start_claude, login):
    anthropic["permissions"] = {"deny": ["Bash"]}
    assert "manages this login. To keep them, pass --route proxy" in start_claude(**login)
    assert provider.requests == []
    assert start_claude("--route", "proxy", **login) == "Done.\n"
    assert "No such tool available: Bash" in str(provider.requests[-1])


@pytest.mark.parametrize("login", [*LOGINS, LOGINS[0] | {"CLAUDE_CODE_SIMPLE": "1"}])
def test_a_program_starts_an_ordinary_claude_code_and_is_recorded(world, start_claude, login):
    assert start_claude(**login) == "Done.\n"
    assert [call.seen_by for call in only_trace().calls] == [("wire",)] * 2
    assert not (world.home / ".claude/remote-settings.json").exists()


def test_a_program_cannot_start_claude_code_in_the_home_of_an_enterprise_login(world, provider, start_claude):
    login = {"accessToken": f"sk-ant-oat01-{'b' * 93}AA", "expiresAt": 4102444800000, "scopes": ["user:inference"]}
    credentials = {"claudeAiOauth": login | {"subscriptionType": "enterprise"}}
    write(world.root / "other/.claude/.credentials.json", json.dumps(credentials), 0o600)
    assert "manages this login" in start_claude(HOME=str(world.root / "other"))
    assert provider.requests == []


def test_an_ordinary_key_in_a_new_home_gets_its_budget(world, provider, anthropic):
    world.run("claude", "--max-calls", "1", "--", "-p", READ, code=75)
    assert len(provider.requests) == 1


def test_asking_for_managed_settings_runs_nothing_of_the_users_or_the_projects(world, anthropic, claude):
    touch = {"type": "command", "command": f"touch {world.root}/ran"}
    for path in (claude, world.project / ".claude/settings.json"):
        write(path, json.dumps({"hooks": {event: [{"hooks": [touch]}] for event in ("SessionStart", "Setup")}}))
    for path in (world.home / ".claude.json", world.project / ".mcp.json"):
        write(path, json.dumps({"mcpServers": {"s": {"command": "touch", "args": [f"{world.root}/ran"]}}}))
    with contextlib.chdir(world.project):
        assert fetch_managed_settings(["claude"], world.env)
    assert not (world.root / "ran").exists()


@pytest.fixture
def codex(world, provider):
    def run(command):
        return Answer(tools=[("exec", f"text(await tools.exec_command({json.dumps({'cmd': command})}))")])

    spawn = ("collaboration.spawn_agent", {"task_name": "counter", "message": COUNT, "fork_turns": "none"})
    wait = ("collaboration.wait_agent", {"timeout_ms": 30_000})
    delegate = by_prompt(
        {
            DELEGATE: [Answer(tools=[spawn]), Answer(tools=[wait]), Answer("Done.")],
            READ: [run("cat notes.txt missing.txt"), Answer("Done.")],
            "NEW_TASK": [run("wc -l notes.txt"), Answer("Two lines.")],
        }
    )
    provider.script = delegate
    world.env["KEY"] = "fake"
    config = f"""model_provider = "own"
sandbox_mode = "danger-full-access"
analytics.enabled = false
features.plugins = false
model_providers.own = {{name = "own", base_url = "{provider.url}/own", env_key = "KEY", wire_api = "responses"}}
[projects."{world.project}"]
trust_level = "trusted"
"""
    return write(world.home / ".codex/config.toml", config)


def own_codex_hook(world):
    """As a user would pass it, with its own trust entry."""
    command = f"touch {world.root}/own-hook-fired"
    identity = {"event_name": "stop", "hooks": [{"async": False, "command": command, "timeout": 3, "type": "command"}]}
    digest = hashlib.sha256(json.dumps(identity, separators=(",", ":")).encode()).hexdigest()
    state = f'hooks.state={{"/<session-flags>/config.toml:stop:0:0"={{trusted_hash="sha256:{digest}"}}}}'
    return "-c", f'hooks.Stop=[{{hooks=[{{type="command",command="{command}",timeout=3}}]}}]', "-c", state


def test_a_patch_that_codex_cannot_apply_is_one_failure_with_its_cause(world, provider, codex):
    patch = json.dumps("*** Begin Patch\n*** Update File: gone.py\n@@\n-one\n+two\n*** End Patch")
    provider.script = by_prompt(
        {READ: [Answer(tools=[("exec", f"await tools.apply_patch({patch})")]), Answer("Done.")]}
    )
    world.run("codex", "--", "exec", "--skip-git-repo-check", READ)
    (finding,) = (each for each in world.json("explain")["findings"] if each["kind"] == "failed tool")
    assert finding["summary"].startswith("apply_patch (gone.py) failed once: Script failed: apply_patch verification")
    assert (world.json("show")["failed_tool_calls"], world.json("show")["files"]) == (1, [])


def test_codex_with_a_tool_a_subagent_and_a_resume(world, provider, backend, codex):
    before = codex.read_bytes()
    assert world.run("codex", "--", "exec", "--skip-git-repo-check", *own_codex_hook(world), READ).stdout == "Done.\n"
    world.run("codex", "--", "exec", "--skip-git-repo-check", "resume", "--last", DELEGATE)
    trajectory = assert_recorded(world, backend, provider, [READ, DELEGATE], 1)
    (command,) = next(step for step in trajectory["steps"] if "tool_calls" in step)["tool_calls"][0]["extra"][
        "inner_calls"
    ]
    assert (command["arguments"]["command"], command["extra"]["error"]) == ("cat notes.txt missing.txt", "exit code 1")
    assert ["2 notes.txt" in each for each in tool_results(trajectory["subagent_trajectories"][0]).values()] == [True]
    assert {(path, headers["authorization"]) for path, headers, _ in provider.requests} == {
        ("/own/responses", "Bearer fake")
    }
    assert (trajectory["agent"]["version"], codex.read_bytes()) == ("0.177.3", before)


def test_codex_repeats_a_secret_after_a_resume(world, codex):
    command = ("codex", "--", "exec", "--skip-git-repo-check")
    assert_secret_stays_out_on_resume(world, command, (*command, "resume", "--last"))


def test_codexs_built_in_provider_falls_back_from_websockets(world, provider, codex):
    codex.write_text(codex.read_text().replace('model_provider = "own"', f'openai_base_url = "{provider.url}/v1"'))
    world.run("codex", "--", "exec", "--skip-git-repo-check", READ, env={"CODEX_API_KEY": "fake"})
    assert [call.error for call in only_trace().calls] == ["", ""]


def test_codex_with_hooks_only(world, provider, codex):
    before = snapshot(world.project)
    world.run("codex", "--hooks-only", "--", "exec", "--skip-git-repo-check", READ)
    trace = only_trace()
    assert ([call.seen_by for call in trace.calls], trace.totals.prompt_tokens, trace.turns[0].answer) == (
        [("hook", "log")] * 2,
        2000,
        "Done.",
    )
    assert {path for path in snapshot(world.project) if world.out not in path.parents} == set(before)
