"""Sessions entering and leaving memory."""

import pytest

from support.checks import assert_whole, said, spans_received
from support.grading import grade_session, well_formed
from support.playback import SESSIONS, rows_of, timeline
from support.rig import Rig, hermes_hook, reader, traces, user
from support.world import eventually


@pytest.mark.parametrize("name", ["hermes-resume", "claude-resume", "claude-compact"])
def test_a_resume_days_later_through_another_process_grows_the_same_files(world, backend, name):
    world.export_everything(backend)
    actions = timeline(rows_of(name), "both")
    resumed = max(
        i
        for i, (row, _) in enumerate(actions)
        if row.get("payload", {}).get("hook_event_name") in ("pre_llm_call", "SessionStart")
    )
    with Rig() as first:
        first.play([], "both", actions[:resumed])
    before = world.exports(backend)
    stream = before.atof_files[0].read_bytes()
    with Rig(first.tick(3 * 86400)) as second:
        second.play([], "both", actions[resumed:])
    after = world.exports(backend)
    assert list(grade_session(after, SESSIONS[name], "both")) == []
    assert after.trajectories[0]["steps"][: len(before.trajectories[0]["steps"])] == before.trajectories[0]["steps"]
    assert after.atof_files[0].read_bytes().startswith(stream)
    assert second.recorder.tally.turns == 1


def test_two_live_processes_can_take_turns_with_one_session(world, backend):
    def delivered_captures():
        with reader() as store:
            return store.database.value("SELECT captures FROM cursors WHERE destination LIKE 'open%' AND NOT pending")

    world.export_everything(backend)
    with Rig() as daemon, Rig() as wrapper:
        for number, rig in enumerate((daemon, wrapper, daemon)):
            rig.tick(number)
            rig.call([user(f"Question {number}")], f"Answer {number}", session="s")
            eventually(lambda number=number: len(said(world.exports().trajectories[0], "agent")) == number + 1)
            eventually(lambda number=number: delivered_captures() == 2 * (number + 1))
    assert spans_received(backend) == 6
    assert said(world.exports().trajectories[0], "user") == ["Question 0", "Question 1", "Question 2"]
    assert list(well_formed(world.exports())) == []
    assert world.json("sessions")[0]["model_calls"] == 3


def test_an_idle_session_is_evicted_and_picked_up_again(world, provider, backend):
    world.export_everything(backend)
    world.user_config("[gateway]\nidle_session_seconds = 1")
    with world.gateway(provider.url) as gateway:
        gateway.hook(hermes_hook("pre_llm_call", "hooked", user_message="Slow"))
        gateway.chat("One", "plain")
        gateway.await_calls(1)
        eventually(lambda: gateway.health()["sessions_in_memory"] == 0)
        gateway.chat("Slow", "hooked")
        gateway.chat("Two", "plain")
        gateway.await_calls(3)
        eventually(lambda: gateway.health()["sessions_in_memory"] == 0)
    assert_whole(world, ["Slow", "One", "Two"], backend)


def test_a_backlog_past_its_limit_is_read_back_from_the_store(world, monkeypatch, read):
    monkeypatch.setattr("relay.recorder.export_queue._MAX_BYTES", -1)
    world.export_everything()
    with Rig() as rig:
        for number in range(3):
            rig.call([user(f"Question {number}")], "Yes", session="s")
        eventually(lambda: rig.recorder.tally.totals.model_calls == 3)
    assert read == list(range(6))
    assert_whole(world, [f"Question {number}" for number in range(3)])


def test_crowded_sessions_leave_memory_and_are_still_closed_and_exported(world, monkeypatch):
    monkeypatch.setattr("relay.recorder.delivery._MAX_SESSIONS", 2)
    world.export_everything()
    with Rig() as rig:
        for session in "abcde":
            rig.call([user(session)], "Yes", session=session)
        eventually(lambda: rig.recorder.tally.totals.model_calls == 5)
        eventually(lambda: list(rig.recorder.runner.delivery.sessions) == ["d", "e"])
    assert_whole(world, list("abcde"))
    assert {trace.end_reason for trace in traces().values()} == {"shutdown"}
