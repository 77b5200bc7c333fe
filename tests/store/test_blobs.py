"""A long history is stored in chunks, and damage to one row costs no other."""

import contextlib
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relay.model.messages import digest
from relay.model.shared import Shared
from relay.store.blobs import Packer, Unpacker
from relay.store.database import Database
from relay.util.compression import zstd
from relay.util.jsonio import loads
from support.logs import imported
from support.rig import Rig, announce_call, assistant, only_trace, reader, report_call, traces, user

CALLS = 40


def message(number):
    return Shared({"text": number}, digest(number))


def converse(session="s"):
    with Rig() as rig:
        rig.converse(range(CALLS), session)


def lengths(trace):
    return [len(call.request.history) for call in trace.calls]


def spoil(world, harm, part):
    """Harm the first blob that holds these bytes."""
    with contextlib.closing(Database(world.store)) as database:
        blobs = database.execute("SELECT id, data FROM blobs ORDER BY id").fetchall()
        database.execute(f"{harm} WHERE id = ?", [next(blob for blob, data in blobs if part in zstd.decompress(data))])


WHOLE = list(range(1, 2 * CALLS, 2))
EDITS = st.lists(st.tuples(st.integers(0, 150), st.integers(0, 40), st.lists(st.integers(0, 3), max_size=40)))


@given(EDITS)
def test_a_history_reads_back_however_it_was_edited(edits):
    history = list(map(message, range(100)))
    with contextlib.closing(Database.temporary()) as database:
        for at, removed, added in [(0, 0, []), *edits]:
            history[at : at + removed] = map(message, added)
            document = database.packer.document(1, history)
            assert Unpacker(database.connection).document(document) == history


@pytest.mark.parametrize("dropped", [0, 2])
def test_a_request_costs_work_only_for_its_last_messages(monkeypatch, dropped):
    history, handled, shared = list(map(message, range(3000))), [], Packer._shared
    with contextlib.closing(Database.temporary()) as database:
        database.packer.document(1, history[:-2])
        monkeypatch.setattr(Packer, "_shared", lambda *given: handled.append(given) or shared(*given))
        database.packer.document(1, history[dropped:])
    assert 2 <= len(handled) < 70


def test_a_damaged_request_costs_no_later_one(world):
    converse()
    with contextlib.closing(Database(world.store)) as database:
        database.execute("UPDATE captures SET document = x'00' WHERE position = 40")
    trace = only_trace()
    assert trace.lost_captures == 1
    assert lengths(trace) == WHOLE[:20] + WHOLE[21:]


@pytest.mark.parametrize("harm", ["DELETE FROM blobs", "UPDATE blobs SET data = x'00'"])
@pytest.mark.parametrize(("part", "first_marked"), [(b"Question 3", 3), (b"\\u0000l", 18), (b'"port"', 0)])
def test_a_lost_blob_costs_no_call_and_marks_those_that_held_it(world, harm, part, first_marked):
    converse()
    spoil(world, harm, part)
    calls = only_trace().calls
    assert [call.reply.message.text for call in calls] == [f"Answer {number}" for number in range(CALLS)]
    assert all("damaged" in call.request.incomplete for call in calls[first_marked:])
    assert calls[-1].request.history[-1].text == f"Question {CALLS - 1}"


def test_a_call_that_only_hooks_saw_is_marked_too(world):
    with Rig() as rig:
        announce_call(rig, "s", [user("Old"), assistant("Yes"), user("New")], base_url="https://elsewhere.test")
        report_call(rig, "s", assistant("Done"))
    spoil(world, "DELETE FROM blobs", b'"content":"Old"')
    (call,) = only_trace().calls
    assert "damaged" in call.request.incomplete


def test_salvage_keeps_the_calls_of_a_session_that_has_lost_a_chunk(world):
    converse()
    spoil(world, "UPDATE blobs SET data = x'00'", b"\\u0000l")
    with contextlib.closing(Database(world.store)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        page = database.value("SELECT rootpage FROM sqlite_master WHERE name = 'uses'")
        size = database.value("PRAGMA page_size")
    with world.store.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    assert "repairing the store" in world.run("recover").stderr
    assert lengths(only_trace())[-1] == WHOLE[-1] - 32


def test_removal_keeps_the_chunks_that_another_session_uses_and_no_others(world):
    converse("a")
    converse("b")
    world.run("rm", "a", "--yes")
    assert lengths(only_trace()) == WHOLE
    world.run("rm", "b", "--yes")
    with reader() as store:
        assert store.database.value("SELECT count(*) FROM blobs") == 0


def test_a_bundle_holds_no_chunk_since_released_relays_know_none(world):
    converse()
    world.run("export", "s", "-o", path := world.root / "s.relay")
    lines = list(map(loads, zstd.decompress(path.read_bytes()).splitlines()))
    values = {line["value"]: line["is"] for line in lines if "value" in line}
    *_, last = (line["is"] for line in lines if line.get("capture") == "request")
    listed = accumulate(last["data"]["body"]["messages"]["\0l"])
    assert [values[blob]["role"] for blob in listed] == ["user", "assistant"] * (CALLS - 1) + ["user"]
    world.run("rm", "s", "--yes")
    imported(path)
    assert lengths(traces()["s"]) == WHOLE
