"""Whatever is lost marks its session."""

import contextlib
import json
import shutil

import pytest

from relay.model.spans import Loss
from relay.recorder import ingest_queue
from relay.recorder.capturer import Capturer
from relay.store.database import Database
from support.checks import said, stored_captures
from support.grading import well_formed
from support.rig import Rig, only_trace, traces, user
from support.world import eventually

pytestmark = pytest.mark.slow
LARGE = "x " * 10000


def losses(trace):
    return [event.span.error for event in trace.events if isinstance(event.span, Loss)]


@pytest.fixture
def full_rig(world):
    """Not started, so its queue only fills."""

    def make():
        world.user_config("[gateway]\nmax_queue_bytes = 10000")
        rig = Rig()
        rig.call([user("Kept")], "Yes", session="s")
        return rig

    return make


def test_a_dropped_capture_shows_in_every_report_and_export(world, backend, full_rig):
    world.export_everything(backend)
    rig = full_rig()
    rig.call([user("Whole")], "Yes", session="other")
    for _ in range(2):
        rig.begin([user(LARGE)], headers={"x-nemo-relay-session-id": "s"})
    with rig:
        pass
    loss = "2 model calls lost: the recorder's queue was full"
    assert {row["id"]: row["lost_captures"] for row in world.json("sessions")} == {"s": 2, "other": 0}
    assert [world.json(command, "s")["lost_captures"] for command in ("show", "explain")] == [2, 2]
    assert [row["lost_captures"] for row in world.json("usage")] == [2]
    assert loss in world.run("show", "s").stdout
    assert "[2 lost] Kept" in world.run("sessions").stdout
    assert "incomplete: 2 captures lost" in world.run("explain", "s").stdout
    assert "incomplete: 2 captures lost in 1 session" in world.run("usage").stderr
    assert loss in world.run("export", "s", "--format", "html").stdout
    exports = world.exports(backend)
    assert list(well_formed(exports)) == []
    assert [said(each, "system") for each in exports.trajectories if "lost_captures" in each["extra"]] == [[loss]]
    assert [line["metadata"]["number"] for line in world.atof_lines() if line["name"] == "captures lost"] == [2]
    assert loss.encode() in b"".join(backend.traces)


def test_a_hook_a_response_and_a_nameless_request_each_find_their_session(full_rig):
    rig = full_rig()
    rig.end(rig.begin([user("Long answer")], headers={"x-nemo-relay-session-id": "s"}), LARGE)
    rig.begin([user(LARGE)])
    rig.recorder.queue.submit(ingest_queue.RawHook(rig.tick(), "hermes", [], {"session_id": "h", "text": LARGE}, 20000))
    with rig:
        pass
    assert {name: trace.lost_captures for name, trace in traces().items()} == {"s": 2, "h": 1}


def test_losses_past_those_that_can_be_told_apart_are_still_counted(full_rig, monkeypatch):
    monkeypatch.setattr(ingest_queue, "_MAX_SAMPLES", 2)
    rig = full_rig()
    for _ in range(7):
        rig.begin([user(LARGE)], headers={"x-nemo-relay-session-id": "s"})
    assert len(rig.recorder.queue) == 5
    with rig:
        pass
    assert sorted(trace.lost_captures for trace in traces().values()) == [2, 5]


def test_a_capture_that_relay_stumbles_over_is_a_loss(monkeypatch):
    to_capture = Capturer.to_capture
    monkeypatch.setattr(Capturer, "to_capture", lambda self, raw: 1 / 0 if raw.size > 9999 else to_capture(self, raw))
    with Rig(expected_faults=["captures"]) as rig:
        rig.begin([user(LARGE)], headers={"x-nemo-relay-session-id": "s"})
    assert losses(only_trace()) == ["1 model call lost: a fault in relay"]


def test_what_a_locked_store_made_us_give_up_is_marked_once_it_clears(world, provider):
    world.user_config("[gateway]\nmax_queue_bytes = 10000")
    with world.gateway(provider.url) as gateway, contextlib.closing(Database(world.store)) as other:
        other.execute("BEGIN EXCLUSIVE")
        for number in range(1, 9):
            gateway.chat(f"{number} {'x' * 3000}", "s")
            gateway.await_calls(number)
        other.execute("ROLLBACK")
        eventually(lambda: stored_captures(world))
        lost = gateway.health()["problems"]["captures not stored"]["count"]
    assert world.json("sessions")[0]["lost_captures"] == lost > 0


@pytest.mark.parametrize("how", ["deleted", "replaced"])
def test_a_store_that_goes_in_mid_run_marks_the_session_and_the_run_stays_live(world, provider, how):
    world.export_everything()
    with world.gateway(provider.url) as gateway:
        gateway.chat("Gone", "untouched")
        gateway.chat("One", "s")
        gateway.await_calls(2)
        shutil.move(world.data, world.root / "old data")
        shutil.rmtree(world.root / "old data")
        if how == "replaced":
            Database(world.store, patience=30).close()
        gateway.chat("Two", "s")
        gateway.await_calls(3)
        rows = eventually(lambda: [row for row in world.json("sessions") if row["lost_captures"]])
        assert [(row["id"], row["status"], row["lost_captures"]) for row in rows] == [("s", "live", 2)]
        assert "store replaced" in gateway.health()["problems"]
    assert losses(traces()["s"]) == ["2 earlier captures lost: the store was deleted or replaced in mid-run"]
    trajectory = json.loads((world.out / "atif/nemo-relay-atif-s.json").read_text())
    assert (said(trajectory, "user"), trajectory["extra"]["lost_captures"]) == (["One", "Two"], 2)


def test_a_session_says_how_many_values_were_masked(world):
    prompt = user("DB_PASSWORD=Xk29fjq0Lm3zzA\nSMTP_PASSWORD=Zq81mV0aPx7T")
    with Rig() as rig:
        rig.call([prompt], "Noted", session="s")
        rig.call([prompt, {"role": "assistant", "content": "Noted"}, user("Go on")], "Yes", session="s")
    assert world.json("show", "s")["masked_values"] == 2
    assert "2 values masked" in world.run("show", "s").stdout
