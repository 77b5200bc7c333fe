"""No process is left calling a port at which nothing listens."""

import itertools
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

from relay.wrapper.setup.demo.provider import Answer
from support.rig import traces
from support.world import eventually, free_port

# It asks the model whatever a file named ask-* tells it to, and ends at a file named quit.
ASKER = """import json, os, pathlib, time, urllib.error, urllib.request
url = os.environ.get("OPENAI_BASE_URL", "https://llm.corp.test/v1") + "/chat/completions"
pathlib.Path("ready").write_text(json.dumps(dict(os.environ)))
for _ in range(3000):
    for path in pathlib.Path().glob("ask-*"):
        path.unlink()
        body = {"model": "gpt-4o", "messages": [{"role": "user", "content": path.name}]}
        try:
            reply = urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode())).read().decode()
        except urllib.error.HTTPError as error:
            reply = error.read().decode()
        except OSError as error:
            reply = repr(error)
        pathlib.Path(f"reply-{path.name}").write_text(reply)
    if os.path.exists("quit"):
        break
    time.sleep(0.03)
"""
LEAVES_THE_ASKER = "asker >/dev/null 2>&1 & while [ ! -e {} ]; do sleep 0.03; done"


@pytest.fixture(autouse=True)
def asker(world, provider):
    world.program("asker", ASKER)
    world.env["NEMO_RELAY_OPENAI_BASE_URL"] = f"{provider.url}/v1"
    yield
    (world.project / "quit").touch()


def ask(world, name):
    (world.project / f"ask-{name}").touch()
    return eventually((world.project / f"reply-ask-{name}").read_text)


def is_listening(port):
    """Connecting would wake the keeper."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return True
    return False


def end(world):
    """Ends the asker, and waits for the keeper to follow it."""
    variables = json.loads((world.project / "ready").read_text())
    (world.project / "quit").touch()
    eventually(lambda: not is_listening(int(variables["NEMO_RELAY_GATEWAY_URL"].rpartition(":")[2])))


def prompts():
    return sorted(call.request.history[-1].text for trace in traces().values() for call in trace.calls)


def test_the_agent_of_a_killed_wrapper_is_served_and_recorded(world):
    wrapper = world.spawn("run", "--", "asker")
    assert "You said: ask-1" in ask(world, 1)
    eventually(lambda: world.store.exists() and prompts())
    wrapper.kill()
    wrapper.wait()
    assert "You said: ask-2" in ask(world, 2)
    end(world)
    eventually(lambda: prompts() == ["ask-1", "ask-2"])


def test_a_process_that_outlives_the_run_is_served_without_holding_up_the_command(world):
    done = world.run("run", "--", "sh", "-c", LEAVES_THE_ASKER.format("ready"))
    assert re.search(r"recording +goes on in process \d+", done.stderr)
    assert "You said: ask-1" in ask(world, 1)
    end(world)
    eventually(lambda: prompts() == ["ask-1"])


def test_the_proxy_and_its_certificates_last_as_long_as_their_clients(world, outside, provider):
    outside.serve(provider, "llm.corp.test")
    (temporary := world.root / "tmp").mkdir()
    flags = ("--route", "proxy", "--record-host", "llm.corp.test")
    env = outside.variables | {"TMPDIR": str(temporary)}
    world.run("run", *flags, "--", "sh", "-c", LEAVES_THE_ASKER.format("ready"), env=env)
    assert "You said: ask-1" in ask(world, 1)
    end(world)
    eventually(lambda: prompts() == ["ask-1"] and not list(temporary.iterdir()))


def test_a_runs_budget_is_not_started_afresh(world, provider):
    wrapper = world.spawn("run", "--max-calls", "1", "--", "asker")
    assert "You said" in ask(world, 1)
    wrapper.kill()
    wrapper.wait()
    assert "counted this run's spending has ended" in ask(world, 2)
    assert len(provider.requests) == 1
    end(world)


@pytest.mark.parametrize("flags", [[], ["--fork-at", "1", "--max-calls", "9"]], ids=["offline", "fork"])
def test_the_agent_of_a_killed_replay_is_refused_with_the_reason(world, provider, flags):
    recorded = world.spawn("run", "--", "asker")
    ask(world, 1)
    end(world)
    recorded.wait()
    for name in ("quit", "ready", "reply-ask-1"):
        (world.project / name).unlink()
    replay = world.spawn("replay", "last", "--yes", *flags)
    assert "You said: ask-1" in ask(world, 1)
    eventually(lambda: prompts() == ["ask-1"] * 2)
    replay.kill()
    replay.wait()
    sent = len(provider.requests)
    assert "the relay command that played it has ended" in ask(world, 2)
    end(world)
    assert (len(provider.requests), prompts()) == (sent, ["ask-1"] * 2)


def test_a_process_that_outlives_a_replay_is_refused_with_the_reason(world):
    world.run("run", "--", "sh", "-c", f"touch ask-1; {LEAVES_THE_ASKER.format('reply-ask-1')}")
    end(world)
    for name in ("quit", "reply-ask-1"):
        (world.project / name).unlink()
    assert re.search(r"refusing +goes on in process \d+", world.run("replay", "last", "--yes").stderr)
    assert "the relay command that played it has ended" in ask(world, 2)
    end(world)


def test_nothing_is_left_when_no_process_has_the_url(world):
    port = free_port()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"URL": f"http://127.0.0.1:{port}"}):
        time.sleep(0.05)  # which makes it older than the run, by the system's coarse clock
        done = world.run("run", "--bind", f"127.0.0.1:{port}", "--", "true")
    assert ("goes on" in done.stderr, is_listening(port)) == (False, False)


@pytest.mark.parametrize("is_patient", [True, False])
def test_a_call_under_way_when_the_agent_ends_gets_its_reply_unless_the_user_will_not_wait(world, provider, is_patient):
    may_answer = threading.Event()

    def slowly(_):
        (world.project / "called").touch()
        may_answer.wait(60)
        return Answer("At last.")

    provider.script = slowly
    (world.project / "ask-1").touch()
    wrapper = world.spawn("run", "--", "sh", "-c", LEAVES_THE_ASKER.format("called"), stderr=subprocess.PIPE)
    assert b"is in a model call" in wrapper.stderr.readline()
    may_answer.set() if is_patient else wrapper.send_signal(signal.SIGINT)
    wrapper.communicate(timeout=50)
    may_answer.set()
    assert ("At last." in eventually((world.project / "reply-ask-1").read_text)) == is_patient
    assert [call.error for trace in traces().values() for call in trace.calls] == [
        "" if is_patient else "cut off: relay was stopped"
    ]
    end(world)


def test_a_process_is_served_after_the_runs_folder_is_removed(world):
    (folder := world.root / "worktree").mkdir()
    script = f"rmdir {folder}; cd {world.project}; {LEAVES_THE_ASKER.format('ready')}"
    world.run("run", "--", "sh", "-c", script, cwd=folder)
    assert "You said: ask-1" in ask(world, 1)
    end(world)
    eventually(lambda: prompts() == ["ask-1"])


# It overwrites its environment's memory, as setproctitle does, and only then lets the agent end.
RETITLED = """import ctypes, pathlib
start, end = map(int, pathlib.Path("/proc/self/stat").read_text().split()[49:51])
ctypes.memset(start, 0, end - start)
"""
# Orphans go to this parent, so that the runs of other tests do not take them for their own.
ADOPTS_ORPHANS = """import ctypes, os, subprocess, sys
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
subprocess.run(sys.argv[1:])
open("ended", "w").close()
os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs control groups")
def test_a_server_that_has_overwritten_its_environment_is_served(world):
    world.program("asker", RETITLED + ASKER)
    argv = [world.program("parent", ADOPTS_ORPHANS), world.relay, "run", "sh", "-c", LEAVES_THE_ASKER.format("ready")]
    world.processes.append(subprocess.Popen(argv, cwd=world.project, env=world.env, start_new_session=True))
    eventually((world.project / "ended").exists)
    assert "You said: ask-1" in ask(world, 1)
    end(world)


# Its calls overlap, on connections that it keeps open and never retries.
BUSY_WORKER = """import json, openai, os, pathlib, threading
client = openai.OpenAI(api_key="k", base_url=os.getenv("OPENAI_BASE_URL", "https://llm.corp.test/v1"), max_retries=0)
def work():
    for _ in range(1000):
        try:
            client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hi"}])
        except openai.OpenAIError as error:
            pathlib.Path("failed").write_text(repr(error))
        if os.path.exists("quit"):
            break
pathlib.Path("ready").write_text(json.dumps(dict(os.environ)))
for _ in range(2):
    threading.Thread(target=work).start()
"""


@pytest.mark.parametrize("route", ["base-url", pytest.param("proxy", marks=pytest.mark.slow)])
def test_a_worker_that_is_never_idle_neither_holds_the_command_nor_loses_a_call(world, outside, provider, route):
    numbers = itertools.count(1)

    def once_the_next_call_has_come(_):
        number = next(numbers)
        (world.project / "called").touch()
        eventually(lambda: len(provider.requests) > number or (world.project / "quit").exists())
        time.sleep(0.2)
        return Answer("Done.")

    provider.script = once_the_next_call_has_come
    outside.serve(provider, "llm.corp.test")
    world.program("asker", BUSY_WORKER)
    world.env |= outside.variables | {"NEMO_RELAY_OPENAI_BASE_URL": "https://llm.corp.test/v1"}
    hosts = ("--record-host", "llm.corp.test") if route == "proxy" else ()
    done = world.run("run", "--route", route, *hosts, "--", "sh", "-c", LEAVES_THE_ASKER.format("called"))
    so_far = len(provider.requests)
    eventually(lambda: len(provider.requests) > so_far + 2)
    end(world)
    assert "goes on in process" in done.stderr
    assert not (world.project / "failed").exists()
    eventually(lambda: len(prompts()) == len(provider.requests))
