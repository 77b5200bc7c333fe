import json
import socket
import subprocess
import sys

import pytest

from relay.hooks.common.launcher import guard_command
from support.upstreams import RawServer, whole
from support.world import NOWHERE, eventually

START = '{"session_id":"smoke-hermes","hook_event_name":"on_session_start"}'


def test_the_guides_smoke_test_as_written(world):
    (world.bin / "relay").symlink_to(world.relay)
    world.export_everything()
    gateway = world.spawn("--bind", "127.0.0.1:4040")

    def shell(command):
        return subprocess.run(command, shell=True, env=world.env, capture_output=True, text=True)

    eventually(lambda: shell("curl -f http://127.0.0.1:4040/healthz").stdout.startswith('{"status":"ok"'))
    done = shell(
        f"printf '{START}' | NEMO_RELAY_GATEWAY_URL=http://127.0.0.1:4040 relay hook-forward hermes --fail-closed"
    )
    assert (done.returncode, done.stdout) == (0, "{}\n")
    world.run(
        "hook-forward", "claude", "--fail-closed", stdin='{"session_id":"by-default","hook_event_name":"SessionStart"}'
    )
    gateway.terminate()
    assert gateway.wait(30) == 0
    assert [each["session_id"] for each in world.exports().trajectories] == ["by-default", "smoke-hermes"]


def test_the_variable_beats_the_flag_and_labels_reach_the_record(world):
    with world.gateway() as gateway:
        labels = ["--session-metadata", '{\n"équipe": "記録"}', "--profile=night", "--gateway-mode", "hook-only"]
        env = {"NEMO_RELAY_GATEWAY_URL": f"http://localhost:{gateway.port}/", "HTTP_PROXY": NOWHERE}
        world.run("hook-forward", "hermes", "--fail-closed", "--gateway-url", NOWHERE, *labels, stdin=START, env=env)
    assert world.json("show")["metadata"] == {"équipe": "記録", "profile": "night", "gateway_mode": "hook-only"}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["hermes", "--gateway-url", NOWHERE], "Is relay running?"),
        (["hermes", "--gateway-url", "{refusing}"], "answered 500"),
        (["hermes", "--gateway-url", "{stranger}"], "answered 200: Welcome"),
        (["hermes", "--gateway-url", "{deaf}"], "timed out"),
        (["hermes", "--gateway-url", "ftp://x"], "http://"),
        (["hermes", "--nonsense"], "unknown option"),
        (["hermes", "--session-metadata", "[1]"], "JSON object"),
        (["hermes", "--gateway-mode", "sideways"], "hook-only"),
        (["hermes", "--profile"], "needs a value"),
        ([], "name one agent"),
    ],
)
def test_it_fails_open_or_closed_but_never_with_2(world, arguments, reason):
    with (
        RawServer(whole(b'{"decision":"block"}', 500)) as refusing,
        RawServer(whole(b"Welcome")) as stranger,
        socket.create_server(("127.0.0.1", 0)) as deaf,
    ):
        urls = {"refusing": refusing.url, "stranger": stranger.url, "deaf": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        arguments = [each.format(**urls) for each in arguments]
        assert world.run("hook-forward", *arguments, stdin=START).stdout == ""
        closed = world.run("hook-forward", "--fail-closed", *arguments, stdin=START, code=1)
    assert (closed.stdout, reason in closed.stderr) == ("", True), closed.stderr


def test_it_gives_up_on_a_stdin_that_never_closes_by_an_alarm_set_for_under_2_seconds(world):
    """The alarm is read rather than timed, so that a busy machine changes nothing."""
    source = """import signal, sys, types
from relay.hooks.forward import main
def read():
    print(signal.getitimer(signal.ITIMER_REAL)[0], flush=True)
    signal.pause()
sys.stdin = types.SimpleNamespace(buffer=types.SimpleNamespace(read=read))
sys.exit(main(["hermes"]))"""
    done = subprocess.run([sys.executable, "-c", source], env=world.env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "relay hook-forward: timed out\n")
    assert 0 < float(done.stdout) < 1.8


def test_a_guard_denies_the_tool_when_the_gateway_is_away(world):
    done = world.run("hook-forward", "codex", "--deny-on-failure", "--gateway-url", NOWHERE, stdin="{}", code=2)
    assert json.loads(done.stdout) == {"decision": "block", "reason": done.stderr.strip()}
    assert done.stderr.startswith("Denied by relay: ") and "Is relay running?" in done.stderr


def test_a_guard_denies_the_tool_when_relay_cannot_start(world):
    assert subprocess.run(guard_command(f"{world.bin}/gone"), shell=True, capture_output=True).returncode == 2


@pytest.mark.parametrize(
    ("manner", "event", "code"),
    [("closed", "pre_tool_call", 2), ("open", "pre_tool_call", 0), ("closed", "post_tool_call", 0)],
)
def test_a_shell_hook_of_hermes_denies_by_the_runs_policy(world, manner, event, code):
    hook = json.dumps({"hook_event_name": event, "tool_input": {"query": "pre_tool_call"}})
    env = {"NEMO_RELAY_GATE": manner}
    done = world.run("hook-forward", "hermes", "--gateway-url", NOWHERE, stdin=hook, env=env, code=code)
    assert ("block" in done.stdout) == bool(code)
