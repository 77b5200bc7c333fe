"""Exit is short, and what it leaves is finished by the next start."""

import contextlib
import math
import signal
import subprocess
import time

import pytest

from relay.recorder import ingest
from relay.store.database import Database
from relay.store.runs import Run
from support.checks import spans_received
from support.rig import Rig, assistant, completion, traces, user
from support.world import RELAY, eventually

pytestmark = pytest.mark.slow
PROMPTS = [f"Classify {number}" for number in range(150)]
DYING_RELAY = """import os
from relay.recorder import recovery
from relay.store.writer import Writer
from relay.wrapper.main import main

recovery._BYTES_AT_ONCE, attempt, commits = 5000, Writer.attempt, iter(range(2))
Writer.attempt = lambda *arguments: (attempt(*arguments), next(commits, None) is None and os._exit(9))[0]
main()
"""


def batch():
    rig = Rig()
    for prompt in PROMPTS:
        rig.call([user(prompt)], "Done")
    return rig


def handed_over():
    """With no time at all."""
    rig = batch()
    rig.recorder._stopping.set()  # so that delivery does nothing before the stop
    rig.recorder.runner.deadline = 0
    rig.recorder.start()
    rig.recorder.stop(patience=0)
    return rig


@pytest.mark.parametrize("next_start", ["recover", "daemon"])
def test_what_exit_has_no_time_for_is_stored_and_the_next_start_exports_it_once(world, backend, next_start):
    world.export_everything(backend)
    assert handed_over().recorder.runner.is_unfinished
    assert not world.out.exists()
    if next_start == "recover":
        said = world.run("recover").stderr
    else:
        with world.gateway() as gateway:
            eventually(lambda: spans_received(backend) == 2 * len(PROMPTS), 120)
        said = gateway.log
    assert "killed" not in said
    assert spans_received(backend) == 2 * len(PROMPTS)
    assert len(world.exports(backend).trajectories) == len(PROMPTS)
    assert {(row["status"], row["model_calls"]) for row in world.json("sessions")} == {("ended", 1)}
    assert list(world.data.glob("runs/*")) == []


@pytest.mark.parametrize("has_room", [True, False])
def test_a_long_queue_is_spooled_masked_and_placed_by_the_next_start(world, monkeypatch, has_room):
    monkeypatch.setattr("relay.recorder.recorder._TOO_MANY_TO_STORE", 3)
    monkeypatch.setattr("relay.recorder.recovery._BYTES_AT_ONCE", 1)
    if not has_room:
        monkeypatch.setattr("relay.store.runs.write_atomically", lambda *_: open("/no/such/file", "wb"))  # noqa: SIM115
    world.export_everything()
    rig, history = Rig(), [user("DB_PASSWORD=Xk29fjq0Lm3zzA")]
    slow = rig.begin([user("Slow")])
    rig.recorder._drain_queue()
    beside = rig.begin([user("Beside")])
    for number in range(3):
        rig.call(history, f"Answer {number}")
        history = [*history, assistant(f"Answer {number}"), user("More")]
    rig.end(slow, "At last")
    rig.end(beside, "Also")
    rig.recorder._stopping.set()
    rig.recorder.runner.deadline = time.monotonic() + 600
    with rig:
        pass
    spooled = b"".join(path.read_bytes() for path in world.data.glob("runs/*.spool"))
    assert (b"Answer 2" in spooled, "captures spooled" in rig.problems, b"Xk29" in spooled) == (
        has_room,
        has_room,
        False,
    )
    answers = sorted([call.reply.message.text for call in trace.calls] for trace in traces().values())
    assert answers == [["Also"], ["Answer 0", "Answer 1", "Answer 2"], ["At last"]]
    assert len(world.exports().trajectories) == 3
    assert list(world.data.glob("runs/*")) == []


def test_sessions_with_unended_work_are_closed_first(monkeypatch):
    monkeypatch.setattr("relay.recorder.delivery._MAX_SESSIONS", 2)
    with Rig() as rig:
        rig.call([user("Done")], "Yes", session="a")
        rig.call([user("Look")], completion(assistant(None, "t")), session="evicted")
        for name in "bcd":
            rig.call([user("Done")], "Yes", session=name)
        delivery = rig.recorder.runner.delivery
        eventually(lambda: list(delivery.sessions) == ["c", "d"])
        assert delivery.open_sessions()[0] == "evicted"


def test_a_recovery_that_dies_after_any_commit_stores_nothing_twice(world, monkeypatch):
    monkeypatch.setattr("relay.recorder.recorder._TOO_MANY_TO_STORE", 3)
    handed_over()
    world.relay = world.program("dying-relay", DYING_RELAY)
    codes = [world.run("recover", code=None).returncode for _ in range(4)]
    world.relay = RELAY
    world.run("recover")
    assert codes == [9] * 4
    assert sorted(trace.title for trace in traces().values()) == sorted(PROMPTS)


def test_recover_fails_while_the_store_cannot_take_what_was_left(world):
    handed_over()
    with contextlib.closing(Database(world.store)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert "could not take what an earlier run left" in world.run("recover", code=1).stderr


def test_a_report_that_cannot_finish_recovery_says_so_and_its_totals_are_whole(world, monkeypatch, caplog):
    world.export_everything()
    handed_over()
    monkeypatch.setattr("relay.recorder.export_runner.EXIT_SECONDS", 0)
    assert sum(len(trace.calls) for trace in traces().values()) == len(PROMPTS)
    assert "recovery is unfinished" in caplog.text
    assert world.json("usage")[0]["model_calls"] == len(PROMPTS)
    world.run("recover")
    assert len(world.exports().trajectories) == len(PROMPTS)


def test_a_report_says_what_another_process_still_has_in_hand(world):
    with Rig() as rig:
        rig.call([user("Hi")], "Hello")
    other = Run(world.store)
    other.claim({"recovering": 70, "uncounted": 900})
    said = world.run("usage").stderr
    other.release(finished=True)
    assert "another relay has 70 sessions to go" in said
    assert "yet to count 900 captures" in said


def test_what_the_user_would_not_wait_for_is_counted_and_marked(world, monkeypatch):
    monkeypatch.setattr(ingest, "_SLICE_SECONDS_WHEN_BEHIND", 0)
    monkeypatch.setattr("relay.recorder.recorder._HURRY_SECONDS", -1)
    rig = batch()
    rig.recorder.hurry()
    rig.recorder.start()
    rig.recorder.stop(patience=math.inf)
    assert rig.problems["captures dropped"]["count"] == 2 * len(PROMPTS)
    assert "captures lost (300)" in world.run("sessions").stderr
    assert [row["lost_captures"] for row in world.json("sessions")] == [2 * len(PROMPTS)]


def test_kill_9_leaves_the_captures_that_waited_counted(world, provider):
    with world.gateway(provider.url) as gateway:
        gateway.chat("Stored", "s")
        gateway.chat("Later", "whole")
        gateway.await_calls(2)
        other = Database(world.store)
        other.execute("BEGIN EXCLUSIVE")
        gateway.chat("Waiting", "s")
        eventually(lambda: b'{"s":2}' in next(world.data.glob("runs/*.notes")).read_bytes())
        gateway.stop(signal.SIGKILL)
        other.close()
    assert [(row["id"], row["lost_captures"]) for row in world.json("sessions")] == [("whole", 0), ("s", 2)]


SLOWED_RELAY = """import time
from relay.recorder.capturer import Capturer
from relay.wrapper.main import main

to_capture = Capturer.to_capture
Capturer.to_capture = lambda self, raw: time.sleep(1) or to_capture(self, raw)
main()
"""
MANY_CALLS = """import os, urllib.request
BODY = b'{"messages": [{"role": "user", "content": "Hi"}]}'
for _ in range(150):
    urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", BODY).read()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_long_wait_shows_progress_and_obeys_a_signal(world, provider, number):
    world.relay = world.program("slowed-relay", SLOWED_RELAY)
    world.program("app", MANY_CALLS)
    run = world.spawn("run", "--openai-base-url", provider.url, "--", "app", stderr=subprocess.PIPE, text=True)
    assert "still storing" in run.stderr.readline()
    run.send_signal(number)
    assert "told to stop before it had stored them" in run.communicate(timeout=120)[1]
    assert run.returncode == 0
