import contextlib

from hypothesis import given
from hypothesis import strategies as st
from msgspec import to_builtins

from relay.model.captures import Attribution, CloseCapture, HookCapture, RunInfo
from relay.model.shared import Shared
from relay.model.spans import Mark
from relay.store import captures, sessions
from relay.store.captures import capture_from
from relay.store.database import Database
from relay.store.sessions import captures_in
from relay.store.writer import Writer
from relay.util.health import Health
from relay.util.jsonio import dumps_exact
from support.checks import spans_of
from support.rig import Rig, only_trace
from support.values import TEXT, VALUES
from support.world import eventually, write


@given(st.lists(st.dictionaries(TEXT, VALUES, max_size=3), max_size=3), VALUES)
def test_the_store_gives_back_what_it_was_given(world, items, other):
    data = {"shared": [Shared(item, dumps_exact(item)) for item in items], "other": other}
    attribution, run = Attribution("s", joins=""), RunInfo("run", metadata={"other": other})
    capture = HookCapture(at=1, attribution=attribution, agent="a", payload=data, headers={}, gateway=run)
    with contextlib.closing(Database(world.store)) as database:
        (position,) = captures.append(database, [capture], "run")
        (stored,) = captures.pages_of(database, "s")(position, position + 1)
    assert (stored.payload, stored.attribution, to_builtins(stored.gateway)) == (data, attribution, to_builtins(run))


def test_fields_that_a_later_version_adds_are_passed_over():
    document = {"version": 9, "placement": {"session": "s", "mood": "good"}, "data": {"reason": "idle", "more": 1}}
    capture = capture_from("close", 5, document)
    assert (capture.version, capture.attribution, capture.reason) == (9, Attribution("s"), "idle")


def test_a_hole_among_the_positions_feeds_no_capture_twice(world):
    with Rig() as rig:
        for name in "abc":
            rig.hermes(name)
    with contextlib.closing(Database(world.store)) as database:
        database.execute("DELETE FROM captures WHERE position = 0")
    assert [mark.name for mark in spans_of(only_trace(), Mark)] == ["b", "c"]


def test_a_full_writer_counts_the_captures_that_it_drops(world):
    health, obstacle = Health(), write(world.data, "a file, where a folder should be")
    writer = Writer(world.store, health, 1500)
    writer.append([CloseCapture(at=at, reason="", attribution=Attribution("s"), weight=1000) for at in range(4)], "run")
    assert (writer.flush(), health.problems()["captures not stored"]["count"]) == (False, 2)
    obstacle.unlink()
    eventually(writer.flush)
    assert writer.read(captures_in, "s") == 2
    writer.close()


def test_a_write_that_fails_midway_leaves_nothing_and_costs_no_other(world):
    def half(database):
        sessions.save_key(database, b"half", "s", "")
        raise ValueError

    health = Health()
    writer = Writer(world.store, health, 1500)
    writer.write(half)
    writer.write(sessions.save_key, b"whole", "s", "")
    assert writer.flush()
    assert [writer.read(sessions.find_by_key, key) for key in (b"half", b"whole")] == [None, ("s", "")]
    assert list(health.problems()) == ["bookkeeping not stored"]
    writer.close()


def test_a_capture_that_the_store_refuses_costs_no_other_of_its_batch(world):
    health = Health()
    writer = Writer(world.store, health, 1500)
    times = [("a", 1), ("b", 2), ("a", 1 << 70), ("a", 3)]
    batch = [CloseCapture(at=at, reason="", attribution=Attribution(session)) for session, at in times]
    writer.append(batch, "run")
    assert writer.flush()
    writer.close()
    assert [capture.position for capture in batch] == [0, 0, None, 1]
    assert health.problems()["captures not stored"]["count"] == 1
