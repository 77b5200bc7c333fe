"""Resuming from a checkpoint, and what happens when it is missing, stale or not enough."""

import contextlib
import os
import pickle
import sqlite3
import time

import pytest

from relay.model.messages import MASK
from relay.recorder import checkpoints, delivery, live_session
from relay.store.database import Database
from relay.util.compression import zstd
from support.checks import all_rows, assert_whole, spans_received
from support.rig import Rig, only_trace, output_text, response, user
from support.world import eventually

OBSERVABILITY = 'version = 1\n[[components]]\nkind = "observability"\nenabled = true\n[components.config]\n'
ATOF = 'atof = {enabled = true, output_directory = "out/atof"}\n'


@pytest.fixture(autouse=True)
def even_for_short_sessions(monkeypatch):
    monkeypatch.setattr(live_session, "_WORTH_A_CHECKPOINT", 1)


def run(*prompts, after=None):
    with Rig(after.tick()) if after else Rig() as rig:
        for prompt in prompts:
            rig.call([user(prompt)], "Yes", session="s")
    return rig


def in_store(world, statement):
    with contextlib.closing(sqlite3.connect(world.store)) as store, store:
        return store.execute(statement).fetchall()


def assert_stream_is_whole(world):
    (path,) = (world.out / "atof").glob("*-s.jsonl")
    assert path.read_text() == world.run("export", "s", "--format", "atof").stdout


def assert_rows_equal_those_of_a_rebuild(world):
    with contextlib.closing(Database(world.store)) as database:
        as_recorded = all_rows(database)
        world.run("rebuild")
        assert all_rows(database) == as_recorded


def test_a_resume_reads_no_earlier_capture_for_streams_and_spans(world, backend, read):
    endpoint = f'endpoints = [{{url = "{backend.url}/events"}}]'
    spans = f'openinference = {{enabled = true, endpoint = "{backend.url}/v1/traces"}}\n'
    world.project_config(OBSERVABILITY + ATOF.replace("}", f", {endpoint}}}") + spans, "plugins.toml")
    last = run("Four", after=run("Three", after=run("One", "Two")))
    assert read == []
    assert last.recorder.tally.turns == 1
    assert_stream_is_whole(world)
    posted = b"".join(request.body for request in backend.received if request.body.startswith(b'{"kind"'))
    assert posted.decode() == world.run("export", "s", "--format", "atof").stdout
    assert spans_received(backend) == 8
    assert_rows_equal_those_of_a_rebuild(world)


def test_a_trajectory_is_whole_after_a_resume(world, backend):
    world.export_everything(backend)
    run("Three", after=run("One", "Two"))
    assert_whole(world, ["One", "Two", "Three"], backend)


def test_a_delivery_just_after_a_cursor_was_saved_is_saved_too(world, backend, monkeypatch):
    def save_and_await_backend(live, **options):
        save_cursors(live, **options)
        eventually(lambda: not live.is_in_transit)

    save_cursors = live_session.LiveSession.save_cursors
    monkeypatch.setattr(live_session.LiveSession, "save_cursors", save_and_await_backend)
    world.export_everything(backend)
    with Rig() as rig:
        rig.call([user("One")], "Yes", session="s")
        eventually(lambda: spans_received(backend))
        # Else a kill would have the next start send those spans again.
        eventually(lambda: in_store(world, "SELECT pending FROM cursors WHERE destination LIKE 'open%'") == [(0,)])


def test_a_long_rebuild_holds_up_no_other_export(world, monkeypatch):
    world.export_everything()
    first = run("One", "Two")
    in_store(world, "DELETE FROM checkpoints")
    read_page = live_session._StoredRebuild.read_page
    with Rig(first.tick()) as rig:
        monkeypatch.setattr(live_session._StoredRebuild, "read_page", lambda *_: True)  # It never gets further.
        rig.call([user("Three")], "Yes", session="s")
        rig.call([user("Other")], "Answered meanwhile", session="other")
        eventually(lambda: "Answered meanwhile" in str(world.atof_lines()))
        assert "Three" not in str(world.atof_lines())
        monkeypatch.setattr(live_session._StoredRebuild, "read_page", read_page)
    assert_stream_is_whole(world)


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_exit_finishes_a_resumed_sessions_exports_however_late_it_is(world, monkeypatch, has_checkpoint):
    def read_only_at_exit(rebuild, stop):
        if not rig.recorder.runner.is_overdue:
            return True
        time.sleep(delivery._READING_SECONDS)  # so each slice reads one capture
        return read_page(rebuild, min(stop, rebuild.trace.captures + 1))

    world.export_everything()
    first = run("One", "Two", "Three")
    if not has_checkpoint:
        in_store(world, "DELETE FROM checkpoints")
    read_page = live_session._StoredRebuild.read_page
    monkeypatch.setattr(live_session._StoredRebuild, "read_page", read_only_at_exit)
    monkeypatch.setattr("relay.recorder.export_runner._ALWAYS_READ", 0)
    monkeypatch.setattr("relay.recorder.recorder.FEW_CAPTURES", 2)
    with Rig(first.tick()) as rig:
        rig.call([user("Four")], "Yes", session="s")
        eventually(lambda: rig.recorder.tally.sessions)
        rig.recorder.runner.deadline = 0
    assert rig.recorder.runner.undelivered == {}
    assert not rig.recorder.runner.is_unfinished
    (path,) = (world.out / "atif").glob("*.json")
    assert "Four" in path.read_text()
    assert_whole(world, ["One", "Two", "Three", "Four"])


def test_a_trajectory_that_the_user_will_not_wait_for_is_written_by_the_next_start(world, monkeypatch):
    world.export_everything()
    first = run("One")
    with monkeypatch.context() as slow:
        slow.setattr(live_session._StoredRebuild, "read_page", lambda *_: True)
        slow.setattr("relay.recorder.export_runner._ALWAYS_READ", 0)
        with Rig(first.tick()) as rig:
            rig.call([user("Two")], "Yes", session="s")
            rig.recorder.hurry()
    assert [key.split()[0] for key in rig.recorder.runner.undelivered] == ["atif"]
    assert not rig.recorder.runner.is_unfinished  # The summary's counts are whole.
    assert_stream_is_whole(world)
    run(after=rig)
    assert_whole(world, ["One", "Two"])


def test_a_session_resumed_while_it_is_rebuilt_for_a_pending_export_is_not_read_again(world, monkeypatch, read):
    def read_one_capture_only(rebuild, stop):
        return rebuild.trace.captures > 0 or read_page(rebuild, 1)

    world.export_everything()
    first = run("One")
    in_store(world, "UPDATE cursors SET pending = 1 WHERE destination LIKE 'atif %'")
    read_page = live_session._StoredRebuild.read_page
    monkeypatch.setattr(live_session._StoredRebuild, "read_page", read_one_capture_only)
    with Rig(first.tick()) as rig:
        eventually(lambda: read == [0])
        rig.call([user("Two")], "Yes", session="s")
        eventually(lambda: rig.recorder.tally.totals.model_calls == 1)
        monkeypatch.setattr(live_session._StoredRebuild, "read_page", read_page)
    assert read == sorted(set(read))
    assert rig.recorder.tally.sessions == 1
    assert rig.recorder.runner.undelivered == {}
    assert_whole(world, ["One", "Two"])


def test_a_request_that_continues_a_forgotten_reply_gets_its_history(world, backend):
    def call(rig, text, reply_id, **more):
        body = {"model": "gpt-4o", "input": [user(text)]} | more
        rig.call(body, response([output_text("Yes")], id=reply_id), api="responses", session="s")

    world.export_everything(backend)
    with Rig() as rig:
        call(rig, "One", "resp_1")
        call(rig, "Two", "resp_2", previous_response_id="resp_1")
    with Rig(rig.tick()) as rig:
        call(rig, "Three", "resp_3", previous_response_id="resp_2")
        eventually(lambda: rig.recorder.tally.totals.model_calls == 1)
        assert rig.recorder.runner.delivery.sessions["s"].trace.pruned_captures > 0
        call(rig, "Four", "resp_4", previous_response_id="resp_1")
        eventually(lambda: rig.recorder.tally.totals.model_calls == 2)
        last = rig.recorder.runner.delivery.sessions["s"].trace.calls[-1]
    assert [message.text for message in last.request.history] == ["One", "Yes", "Four"]
    assert_whole(world, ["One", "Two", "Three", "Four"], backend)
    assert spans_received(backend) == 8
    assert_stream_is_whole(world)


@pytest.mark.parametrize("harm", ["cut", "removed", "damaged checkpoint"])
def test_a_stream_is_made_whole_when_the_checkpoint_does_not_fit(world, harm):
    world.export_everything()
    first = run("One", "Two")
    (path,) = world.exports().atof_files
    if harm == "cut":
        path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:4]))
    elif harm == "removed":
        path.unlink()
    else:
        in_store(world, "UPDATE checkpoints SET data = substr(data, 1, 100)")
    run("Three", after=first)
    assert_stream_is_whole(world)


def test_rows_that_were_dropped_since_the_checkpoint_are_made_again(world):
    first = run("One", "Two")
    in_store(world, "UPDATE summaries SET tracker_version = -1")
    run("Three", after=first)
    assert_rows_equal_those_of_a_rebuild(world)


def test_a_new_destination_gets_the_whole_session(world, backend):
    world.export_everything()
    first = run("One")
    world.export_everything(backend)
    run("Two", after=first)
    assert_whole(world, ["One", "Two"], backend)


@pytest.mark.parametrize("change", ["pattern", "credential", "metadata_only", "salt"])
def test_a_checkpoint_from_other_privacy_settings_is_not_used(world, monkeypatch, change):
    world.project_config(OBSERVABILITY + ATOF, "plugins.toml")
    first = run("Open with plum4711tree")
    assert len(in_store(world, "SELECT * FROM checkpoints")) == 1
    if change == "credential":
        monkeypatch.setenv("SHOP_API_KEY", "plum4711tree")
    elif change == "salt":
        world.store.with_name("salt").write_bytes(os.urandom(32))
    else:
        setting = "patterns = ['plum4711tree']" if change == "pattern" else f"{change} = true"
        world.user_config(f"[[components]]\nkind = 'masking'\nconfig.{setting}", "plugins.toml")
    with Rig(first.tick()) as rig:
        rig.call([user("Two")], "Yes", session="s")
        eventually(lambda: rig.recorder.tally.totals.model_calls == 1)
        trace = rig.recorder.runner.delivery.sessions["s"].trace
        assert trace.pruned_captures == 0
        assert change not in ("pattern", "credential") or trace.title == f"Open with {MASK}"
    ((data,),) = in_store(world, "SELECT data FROM checkpoints")
    assert (b"plum4711tree" in zstd.decompress(data[32:])) == (change == "salt")


def test_a_checkpoint_goes_with_its_session(world):
    run("One")
    assert in_store(world, "SELECT captures FROM checkpoints") == [(only_trace().captures,)]
    world.run("rm", "s", "--yes")
    assert in_store(world, "SELECT * FROM checkpoints") == []


def test_a_checkpoint_goes_when_a_capture_is_taken_back(world):
    run("One")
    in_store(world, "DELETE FROM captures WHERE kind = 'close'")
    assert in_store(world, "SELECT * FROM checkpoints") == []


@pytest.mark.parametrize("value", [len, checkpoints.loads, live_session.LiveSession, live_session.Cursor.after])
def test_a_checkpoint_can_name_nothing_but_data_classes(value):
    with pytest.raises(pickle.UnpicklingError, match="may not hold"):
        checkpoints.loads(zstd.compress(pickle.dumps(([], None, {"feed": value}))))
