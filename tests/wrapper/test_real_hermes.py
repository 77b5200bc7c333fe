"""Hermes 0.19.0 itself, through the real wrapper. Only the model is scripted."""

import json
import re

import pytest

from relay.wrapper.setup.demo.provider import Answer
from support.agents import by_prompt, install_hermes
from support.checks import converted, said, tool_results
from support.grading import well_formed
from support.rig import only_trace
from support.terminal import Terminal
from support.world import eventually

pytestmark = pytest.mark.slow
ROUTED = "${NEMO_RELAY_GATEWAY_URL}"
PROMPT, ANSWER = "Run echo.", "It printed hello."


@pytest.fixture(autouse=True)
def script(world, provider, backend):
    provider.script = by_prompt(
        {PROMPT: [Answer("", "I should run it.", [("terminal", {"command": "echo hello-relay"})]), Answer(ANSWER)]}
    )
    world.env |= {"NEMO_RELAY_OPENAI_BASE_URL": f"{provider.url}/v1", "NEMO_RELAY_ANTHROPIC_BASE_URL": provider.url}
    world.export_everything(backend)


def assert_recorded(world, backend, provider, seen_by):
    exports = world.exports(backend)
    assert list(well_formed(exports)) == []
    (ours,) = exports.trajectories
    for trajectory in (ours, converted(exports.atof_files[0])):
        assert (said(trajectory, "user"), said(trajectory, "agent")) == ([PROMPT], [ANSWER])
        assert ["hello-relay" in result for result in tool_results(trajectory).values()] == [True]
    assert [step.get("reasoning_content") for step in ours["steps"] if "tool_calls" in step] == ["I should run it."]
    assert (ours["agent"]["name"], ours["agent"]["model_name"]) == ("hermes", "mock-model")
    assert [call.seen_by for call in only_trace().calls if not call.side] == [seen_by] * 2
    assert len(exports.spans_of("LLM")) == (len(provider.requests) if "wire" in seen_by else len(only_trace().calls))
    assert [len(exports.spans_of(kind)) for kind in ("AGENT", "TOOL")] == [1, 1]
    return ours


@pytest.mark.parametrize("mode", ["chat", "messages", "responses"])
@pytest.mark.parametrize("routed", [True, False])
def test_a_turn_with_a_tool_call_in_each_api_mode(world, provider, backend, mode, routed):
    own_hook = {"post_tool_call": [{"command": f"touch {world.root}/own-hook-fired"}]}
    config = install_hermes(world, ROUTED if routed else provider.url, mode, hooks=own_hook, hooks_auto_accept=True)
    before = config.read_bytes()
    done = world.run("hermes", "--hooks", "shell", "--", "chat", "-q", PROMPT)
    assert (ANSWER in done.stdout, "relay:" in done.stdout, "recorded 1 turn" in done.stderr) == (True, False, True)
    trajectory = assert_recorded(world, backend, provider, ("hook", "wire") if routed else ("hook",))
    assert (trajectory["session_id"] in done.stdout + done.stderr, trajectory["agent"]["version"]) == (True, "0.19.0")
    assert {request.api for _, _, request in provider.requests if request.tools} == {mode}
    assert (config.read_bytes(), (world.root / "own-hook-fired").exists()) == (before, True)


def test_only_our_hooks_are_approved_beside_an_unapproved_one(world, provider, backend):
    install_hermes(world, provider.url, hooks={"post_tool_call": [{"command": f"touch {world.root}/ran"}]})
    world.run("run", "--agent", "hermes", "--hooks", "shell", "--", "chat", "-q", PROMPT)
    assert_recorded(world, backend, provider, ("hook",))
    assert not (world.root / "ran").exists()


@pytest.mark.parametrize("routed", [True, False])
def test_the_plugin_is_the_default_and_lasts_one_run(world, provider, backend, routed):
    config = install_hermes(world, ROUTED if routed else provider.url)
    before = config.read_bytes()
    world.run("hermes", "--", "-z", PROMPT)  # which exits without running atexit
    assert_recorded(world, backend, provider, ("hook", "middleware", "wire") if routed else ("hook", "middleware"))
    assert (config.read_bytes(), only_trace().turns[0].error) == (before, "")
    assert not config.with_name("shell-hooks-allowlist.json").exists()


@pytest.mark.parametrize("ways", [["config"], ["install"], ["config", "install"]])
def test_bare_hermes_reports_to_the_daemon_once(world, provider, backend, ways):
    install_hermes(world, provider.url)
    for way in ways:
        world.run(way, "hermes", *["--yes"] * (way == "config"))
    with world.gateway() as gateway:
        world.relay = str(world.bin / "hermes")
        world.run("chat", "-q", PROMPT, env={"NEMO_RELAY_GATEWAY_URL": gateway.url})
    assert_recorded(world, backend, provider, ("hook", "middleware") if "install" in ways else ("hook",))


def test_an_interactive_chat_in_a_terminal(world, provider, backend):
    install_hermes(world, ROUTED)
    terminal = Terminal(world, world.relay, "hermes", "--", "chat")
    terminal.expect("❯", f"{PROMPT}\r").expect(ANSWER)
    eventually(lambda: world.exports().trajectories)
    assert "relay:" not in terminal.screen
    terminal.expect("❯", "/quit\r").expect("recorded 1 turn")
    assert terminal.finish() == 0
    assert_recorded(world, backend, provider, ("hook", "middleware", "wire"))


@pytest.mark.interop
def test_the_demo_offers_its_replay(world, provider):
    install_hermes(world, provider.url)
    terminal = Terminal(world, world.relay, "demo").expect("asking Hermes").expect("asking Hermes")
    terminal.expect("Replay it now?", "\n").expect("no tool will run").expect("to see it").expect("main calls.")
    assert re.search(r"replayed (\d+) of \1 main calls", terminal.screen)
    assert "another result" not in terminal.screen
    assert world.json("show")["turns"] == 2
    assert len(world.json("sessions")) == 2


def test_the_demo(world, provider):
    assert "nousresearch.com/install.sh" in world.run("demo", code=1).stderr
    config = install_hermes(world, provider.url)
    done = world.run("demo")
    for wanted in ("2 subagents", "HTTP 429", "error: exit code 1", "tool todo was added"):
        assert wanted in done.stdout
    assert ("model was scripted" in done.stderr, " ui " in done.stderr, list(config.parent.iterdir())) == (
        True,
        True,
        [config],
    )
    assert len(json.loads(next(world.data.glob("demo/*.json")).read_text())["subagent_trajectories"]) >= 2
    assert world.json("usage") == []
