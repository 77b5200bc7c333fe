"""Masking a stored session again takes out its content, and changes nothing else."""

import contextlib

import pytest

from relay.config.settings import Privacy
from relay.masking.secrets import Masker
from relay.model.captures import RequestCapture, RunInfo
from relay.query.reader import Reader
from relay.recorder.remasker import Remasker
from relay.store.captures import document_of, pages_of
from relay.store.database import Database
from relay.wrapper.registry import REGISTRY
from support.logs import CLAUDE, CODEX, HERMES, RELEASES, imported, lay_out
from support.playback import SESSIONS, rows_of
from support.rig import Rig, calling, completion, output_text, reader, response, result, user

SOURCES = [(name, mode) for name, truth in SESSIONS.items() for mode in truth["modes"]]
SOURCES += [(release, "log") for release in RELEASES]


def store_session(world, name, mode):
    if mode == "log":
        lay_out(world.home, name)
        imported()
    else:
        with Rig() as rig:
            rig.play(rows_of(name), mode)
    with reader() as store:
        assert store.database.column("SELECT id FROM sessions"), "the tests would have nothing to compare"


def documents(database, session):
    return list(map(document_of, pages_of(database, session)(0, 1 << 30)))


@contextlib.contextmanager
def remasked(store, session, privacy, salt=b"salt"):
    with contextlib.closing(Database.temporary()) as copy:
        Remasker(privacy, REGISTRY, salt).copy(store.database, [session], copy)
        yield Reader(copy, store.prices, REGISTRY)


def tree_of(trace):
    spans = [event.span for event in trace.events if not event.is_end]
    return [
        (type(each).__name__, each.id, each.parent and each.parent.id, each.started, each.ended, bool(each.error))
        for each in spans
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mode"), SOURCES)
def test_metadata_only_changes_no_count_cost_or_branch(world, name, mode):
    store_session(world, name, mode)
    with reader() as store:
        for session in store.database.column("SELECT id FROM sessions"):
            with remasked(store, session, Privacy()) as same:
                assert documents(same.database, session) == documents(store.database, session)
            with remasked(store, session, Privacy(metadata_only=True)) as bare:
                with remasked(bare, session, Privacy(metadata_only=True), b"another") as again:
                    assert documents(again.database, session) == documents(bare.database, session)
                whole, omitted = store.trace(session), bare.trace(session)
                assert omitted.totals == whole.totals
                assert tree_of(omitted) == tree_of(whole)


@pytest.mark.parametrize("privacy", [Privacy(metadata_only=True), Privacy(patterns=("invoices|notes",))])
def test_a_programs_subagents_stay_beneath_their_calls(privacy):
    tasks = ["Count the lines of notes.txt.", "List the open invoices."]
    asked = calling(*((f"call{number}", {"input": task}) for number, task in enumerate(tasks)))
    with Rig() as rig:
        rig.call([user("Go")], completion(asked), session="s")
        for task in reversed(tasks):
            rig.call([user(task)], "Two.")
        rig.call([user("Go"), asked, result("call0", '{"error": "no"}'), result("call1", "Two.")], "Done.", session="s")
    with reader() as store, remasked(store, "s", privacy) as copy:
        trace = copy.trace("s")
        assert (trace.subagents, trace.failed_tool_calls) == (2, 1)
        assert tree_of(trace) == tree_of(store.trace("s"))


@pytest.mark.parametrize("metadata_only", [False, True])
@pytest.mark.parametrize(
    ("name", "mode"),
    [(release, "log") for release in (CLAUDE, CODEX, HERMES)]
    + [(name, SESSIONS[name]["modes"][0]) for name in ("hermes-delegate-interactive", "codex-nested")],
)
def test_a_pattern_that_fits_ids_doubles_no_call_or_subagent(world, name, mode, metadata_only):
    def counts(trace):
        return len(trace.calls), trace.totals.prompt_tokens, trace.subagents, len(trace.events)

    store_session(world, name, mode)
    privacy = Privacy(patterns=(r"\d{4,}",), metadata_only=metadata_only)
    with reader() as store:
        for session in store.database.column("SELECT id FROM sessions"):
            with remasked(store, session, privacy) as copy:
                (masked,) = copy.database.column("SELECT id FROM sessions")
                assert counts(copy.trace(masked)) == counts(store.trace(session))
                with remasked(copy, masked, privacy) as again:
                    assert again.database.column("SELECT id FROM sessions") == [masked]


@pytest.mark.parametrize("name", ["hermes-delegate-interactive", "codex-nested", CLAUDE])
def test_metadata_only_finds_the_same_in_a_pruned_trace(world, monkeypatch, name):
    def omitted(store, session):
        with remasked(store, session, Privacy(metadata_only=True)) as bare:
            return documents(bare.database, session)

    store_session(world, name, SESSIONS[name]["modes"][0] if name in SESSIONS else "log")
    with reader() as store:
        whole = {session: omitted(store, session) for session in store.database.column("SELECT id FROM sessions")}
        monkeypatch.setattr("relay.indexer.rebuild._MOST_WEIGHT", 0)
        assert {session: omitted(store, session) for session in whole} == whole


def test_metadata_only_prunes_and_reads_again_only_for_what_was_forgotten(monkeypatch):
    monkeypatch.setattr("relay.indexer.rebuild._MOST_WEIGHT", 0)
    with Rig() as rig:
        for number, previous in enumerate([None, "resp_0", "resp_1", "resp_0"]):
            body = {"model": "gpt-4o", "input": [user(f"Step {number}")], "previous_response_id": previous}
            rig.call(body, response([output_text("Yes")], id=f"resp_{number}"), api="responses", session="s")
    with reader() as store:
        pages, read_again = pages_of(store.database, "s"), []

        def noted_pages(start, stop):
            read_again.append((start, stop))
            return pages(start, stop)

        remask = Remasker(Privacy(metadata_only=True), REGISTRY, b"").for_session("s", noted_pages)
        kinds = [remask(capture).kind for capture in pages(0, 8)]
    assert kinds == ["request", "response"] * 4
    assert read_again == [(0, 6)]


def test_a_pattern_leaves_a_stand_in_whole():
    stand_in = "[omitted 12345 characters 0123456789ab]"
    assert Masker([r"\d{4,}"]).mask(f"1234 {stand_in} 5678") == f"[masked] {stand_in} [masked]"


def test_a_capture_that_cannot_be_masked_is_left_out_and_marked():
    capture = RequestCapture(at=1, exchange="e", api="later", headers={}, body={"words": "plum"}, gateway=RunInfo())
    gap = Remasker(Privacy(metadata_only=True), REGISTRY, b"").for_session("s", lambda *_: [])(capture)
    assert (gap.kind, gap.number, "plum" in repr(gap)) == ("gap", 1, False)


def test_a_pattern_that_fits_the_mask_does_not_mask_it_again():
    masker = Masker([r"[a-z]{6}"])
    assert masker.mask(masker.mask("a secret")) == "a [masked]"
