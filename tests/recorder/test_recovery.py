"""What one run leaves undone, the next finishes."""

import contextlib
import signal

import pytest

from relay.model.destination import Destination
from relay.store import cursors
from relay.store.database import Database
from support.checks import assert_whole, spans_received, stored_captures
from support.rig import Rig, hermes_hook, traces, user
from support.upstreams import Backend
from support.world import eventually, free_port, write

pytestmark = pytest.mark.slow


def test_exports_that_failed_until_exit_are_completed_by_a_later_run(world, provider):
    config, obstacle = world.export_everything(), write(world.out, "in the way")
    with world.gateway(provider.url) as gateway:
        gateway.chat("Hi")
    assert "events pending for" in gateway.log
    obstacle.unlink()
    config.unlink()
    with world.gateway():
        eventually(lambda: world.exports().trajectories)
    assert_whole(world, ["Hi"])


@pytest.mark.parametrize("fault", ["hangs", "is down"])
def test_spans_that_a_backend_missed_are_sent_by_a_later_run(world, provider, fault):
    with Backend(free_port()) as backend:
        world.export_everything(backend)
        backend.awake.clear()
        if fault == "is down":
            backend.__exit__()
        with world.gateway(provider.url) as gateway:
            for prompt in ("One", "Two"):
                gateway.chat(prompt, "s")
    assert f"4 spans pending for {backend.url}" in gateway.log
    with Backend(backend.port) as backend:
        for _ in range(2):
            with world.gateway() as gateway:
                eventually(lambda: backend.traces)
        assert_whole(world, ["One", "Two"], backend)
        assert len(backend.traces) == 1
        assert "pending" not in gateway.log


def test_after_kill_9_the_next_start_finishes_the_dead_run_and_leaves_live_ones_alone(world, provider, backend):
    config = world.export_everything(backend)
    backend.status = 503
    with world.gateway(provider.url) as doomed, world.gateway(provider.url) as living:
        doomed.hook(hermes_hook("pre_llm_call", "dead", user_message="Hi"))
        doomed.chat("Hi", "dead")
        doomed.hook(hermes_hook("pre_tool_call", "dead", tool_name="terminal", tool_call_id="c"))
        living.hook(hermes_hook("on_session_start", "alive"))
        eventually(lambda: stored_captures(world) == 5 and len(list(world.out.glob("atof/*.jsonl"))) == 2)
        doomed.stop(signal.SIGKILL)
        with next(world.out.glob("atof/*dead*")).open("ab") as stream:
            stream.write(b'{"kind":"sco')
        config.unlink()  # the next start knows nothing of the dead run's destinations
        backend.status = 200
        with world.gateway() as successor:
            eventually(lambda: world.exports().trajectories)
        assert "closed 1 session" in successor.log
        assert {row["id"]: row["status"] for row in world.json("sessions")} == {"dead": "interrupted", "alive": "live"}
    assert_whole(world, ["Hi"], backend)
    assert [span["failed"] for span in world.exports(backend).spans_of("TOOL")] == [True]
    assert list(world.data.glob("runs/*")) == []


def test_calls_that_wait_for_a_hook_to_name_their_session_survive_kill_9(world, provider):
    with world.gateway(provider.url) as gateway:
        for session in "ab":
            gateway.hook(
                hermes_hook(
                    "pre_api_request",
                    session,
                    api_request_id="1",
                    base_url=gateway.url,
                    request_messages=[user("Same")],
                )
            )
        gateway.chat("Same")
        eventually(
            lambda: next(iter(world.data.glob("runs/*.spool")), world.store).read_bytes().count(b'"kind":"response"')
        )
        gateway.stop(signal.SIGKILL)
    assert [call.reply.message.text for trace in traces().values() for call in trace.calls] == ["You said: Same"]


def test_two_runs_that_start_together_deliver_what_is_owed_once(world, backend):
    world.export_everything(backend)
    backend.status = 503
    with Rig() as rig:
        rig.call([user("Hi")], "Hello")
    backend.status = 200
    with Rig(), Rig():
        eventually(lambda: backend.traces)
    assert spans_received(backend) == 2


def test_a_destination_of_an_unknown_kind_is_named_and_stays_owed(world):
    with Rig() as rig:
        rig.call([user("Hi")], "Hello", session="s")
    with contextlib.closing(Database(world.store)) as database:
        cursors.mark_pending(database, "s", Destination("diary", "somewhere").storable())
        with Rig() as rig:
            pass
        assert 'no destination of the kind "diary"' in rig.problems["diary somewhere"]["cause"]
        assert cursors.pending(database) == {"diary somewhere": 1}


def test_a_session_resumed_while_its_backlog_is_on_its_way_sends_nothing_twice(world, backend):
    world.export_everything(backend)
    backend.status = 503
    with Rig() as rig:
        rig.call([user("One")], "Yes", session="s")
    with Rig(rig.tick()) as rig:
        eventually(lambda: "s" in rig.recorder.runner.delivery.sessions and rig.problems)
        rig.call([user("Two")], "Yes", session="s")
        eventually(lambda: rig.recorder.tally.totals.model_calls)
        backend.status = 200
    assert spans_received(backend) == 4


def test_a_session_evicted_while_its_spans_are_on_their_way_is_not_owed_them_again(world, backend, monkeypatch):
    monkeypatch.setattr("relay.recorder.delivery._MAX_SESSIONS", 0)
    world.export_everything(backend)
    backend.status = 503
    with Rig() as rig:
        rig.call([user("One")], "Yes", session="s")
        eventually(lambda: rig.problems and not rig.recorder.runner.delivery.sessions)
        backend.status = 200
        eventually(lambda: backend.traces)
    with Rig():
        pass
    assert spans_received(backend) == 2
