"""What a release stored or exported outlasts every later one. Add fixtures when the format changes; never change one.

`ids.json` has the ids that each store's own release gave its spans. In `format-1-exported`, the session "whole" had
reached every destination. Of "behind", the ATOF endpoint had four events and the OTLP endpoint none.
"""

import contextlib
import fcntl
import hashlib
import json
import lzma
import os
import sqlite3

import pytest

from relay.indexer import reindex
from relay.model.money import Pricing
from relay.model.spans import AgentTotal
from relay.prices import catalogue
from relay.query.listing import session_rows
from relay.query.outline import nodes
from relay.query.search import search
from relay.store.sessions import Filter
from relay.tracker import TRACKER_VERSION
from relay.tracker.ids import SpanKey
from relay.tracker.pending_calls import CallSpans
from support.checks import said
from support.faults import spans_received
from support.logs import CLAUDE, CODEX, HERMES, imported, lay_out
from support.playback import FIXTURES, SESSIONS
from support.rig import DECEMBER_2026, Rig, assistant, hermes_hook, only_trace, reader, traces, user
from support.world import write

STORES = FIXTURES / "stores"
IDS = json.loads((STORES / "ids.json").read_text())
HELD = ("hermes-delegate-interactive", "claude-compact", "codex-nested")
# The keys are values of TRACKER_VERSION.
MEANINGS = dict.fromkeys((3, 4, 5, 6), "aa43dc47db7b929e") | dict.fromkeys((7, 8), "a757f020679fb515")


def restore(world, name):
    write(world.store, lzma.decompress((STORES / f"{name}.db.xz").read_bytes()))


def run_sql(world, statement, *parameters):
    with contextlib.closing(sqlite3.connect(world.store, isolation_level=None)) as store:
        return store.execute(statement, parameters).fetchall()


def upgrade_the_tracker(monkeypatch):
    """To one that adds a mark for each call."""
    end = CallSpans.end

    def end_with_a_mark(self, decoded, pending, reply):
        self._spans.mark(pending.conversation, SpanKey("something new", decoded.at), {})
        end(self, decoded, pending, reply)

    monkeypatch.setattr(CallSpans, "end", end_with_a_mark)
    monkeypatch.setattr(reindex, "TRACKER_VERSION", TRACKER_VERSION + 1)


def list_every_model_as(monkeypatch, model):
    """Whatever the installed price data knows by now."""
    find = catalogue.find_listing
    monkeypatch.setattr(catalogue, "find_listing", lambda stamp, *_: find(stamp, model))


def export_everywhere(world, backend):
    config = world.export_everything(backend)
    endpoint = f'"out/atof", endpoints = [{{url = "{backend.url}/events"}}]'
    config.write_text(config.read_text().replace('"out/atof"', endpoint))


def restore_with_exports(world, backend):
    restore(world, "format-1-exported")
    moved = "UPDATE deliveries SET destination = replace(destination, ?1, ?2), settings = replace(settings, ?1, ?2)"
    run_sql(world, moved, "http://backend.test", backend.url)
    run_sql(world, moved, "/srv/shop", str(world.project))
    write(world.out / "atof/nemo-relay-events-whole.jsonl", (STORES / "format-1-exported.jsonl").read_bytes())
    export_everywhere(world, backend)


def converse(rig, numbers, session="whole"):
    for number in numbers:
        earlier = [each for n in range(number) for each in (user(f"Question {n}"), assistant(f"Answer {n}"))]
        rig.call([*earlier, user(f"Question {number}")], f"Answer {number}", session=session)


def posted_events(backend):
    return [json.loads(each.body) for each in backend.received if "/events" in each.line]


def identities(lines):
    return [(line["uuid"], line.get("scope_category")) for line in lines]


def calls_in(lines):
    ends = [line for line in lines if (line.get("category"), line.get("scope_category")) == ("llm", "end")]
    return [line["metadata"]["call"] for line in ends]


def listed_calls(session):
    with reader() as store:
        return session_rows(store.database, store.prices, Filter(session=session))[0].model_calls


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_released_store_opens_whole(world, version):
    restore(world, f"format-{version}")
    truths = [SESSIONS[name] for name in HELD]
    tokens = sorted(truth["prompt_tokens"] + truth["side_prompt_tokens"] for truth in truths)
    assert sorted(row["prompt_tokens"] for row in world.json("sessions")) == tokens
    found = traces().values()
    assert sorted(trace.totals.prompt_tokens for trace in found) == tokens
    assert sum(trace.subagents for trace in found) == sum(truth["subagents"] for truth in truths)
    assert {answer for truth in truths for answer in truth["answers"]} <= {t.answer for r in found for t in r.turns}
    assert world.json("search", "banana")


@pytest.mark.parametrize("name", IDS)
@pytest.mark.parametrize("is_upgraded", [False, True])
def test_scopes_keep_the_ids_that_they_were_exported_with(world, monkeypatch, name, is_upgraded):
    restore(world, name)
    list_every_model_as(monkeypatch, "unheard-of")  # as when the agents' own figures were exported
    if is_upgraded:
        upgrade_the_tracker(monkeypatch)
    for session, trace in traces().items():
        ids = [event.span.id for event in trace.events if not event.is_end]
        assert [each for each in ids if each in IDS[name][session]] == IDS[name][session]
        assert len(set(ids)) == len(ids) >= len(IDS[name][session]) + (len(trace.calls) if is_upgraded else 0)


def test_a_list_price_that_comes_later_replaces_the_agents_own_figures_and_moves_no_id(world, monkeypatch):
    def spans_with(model):
        with monkeypatch.context() as patch:
            list_every_model_as(patch, model)
            return {event.span.id: event.span for trace in traces().values() for event in trace.events}

    restore(world, "format-3-imported")
    before, after = spans_with("unheard-of"), spans_with("claude-haiku-4-5")
    assert [each for each in before if each in after] == list(after)
    assert [type(span) for each, span in before.items() if each not in after] == [AgentTotal] * 4


def test_the_trackers_version_rises_when_stored_captures_change_their_meaning(world):
    restore(world, "format-1-exported")
    meaning = hashlib.sha256()
    for _, trace in sorted(traces().items()):
        for call in trace.calls:
            call.pricing = Pricing()  # prices have a version of their own
        for each in nodes(trace):
            meaning.update(repr((each.id, each.parent, each.name, each.error, each.text, each.result)).encode())
            meaning.update(repr((each.prompt, each.prompt_tokens, each.completion_tokens, each.cached_tokens)).encode())
    assert MEANINGS[TRACKER_VERSION] == meaning.hexdigest()[:16], "raise TRACKER_VERSION, and add a row to MEANINGS"


@pytest.mark.parametrize("recorded_by", ["format 1", "this version"])
def test_a_session_resumed_under_a_tracker_that_emits_more_doubles_nothing(world, backend, monkeypatch, recorded_by):
    if recorded_by == "format 1":
        restore_with_exports(world, backend)
        world.run("rm", "behind", "--yes")
    else:
        export_everywhere(world, backend)
        with Rig(DECEMBER_2026 - 10**9) as rig:
            converse(rig, range(3))
    before = world.atof_lines()
    backend.received.clear()
    backend.traces.clear()
    upgrade_the_tracker(monkeypatch)
    with Rig() as rig:
        converse(rig, [3])
    lines = world.atof_lines()
    assert (lines[: len(before)], calls_in(lines)) == (before, [1, 2, 3, 4])
    assert len(set(identities(lines))) == len(lines)
    assert posted_events(backend) == lines[len(before) :]
    exports = world.exports(backend)
    assert ([span["output.value"] for span in exports.spans], spans_received(backend)) == (["Answer 3"] * 2, 2)
    assert said(exports.trajectories[0], "agent") == [f"Answer {number}" for number in range(4)]
    assert (listed_calls("whole"), len(traces()["whole"].calls)) == (4, 4)
    with reader() as store:
        assert len([hit for hit in search(store.database, "Question", 99) if hit.session == "whole"]) == 4


def test_what_format_1_still_owed_is_delivered_from_where_it_stopped(world, backend, monkeypatch):
    restore_with_exports(world, backend)
    upgrade_the_tracker(monkeypatch)
    with Rig():
        pass
    everything = [(event.span.id, "end" if event.is_end else "start") for event in traces()["behind"].events]
    pinned = [each for each in everything if each[0] in IDS["format-1-exported"]["behind"]]
    assert [each for each in identities(posted_events(backend)) if each in pinned] == pinned[4:]
    assert [span["output.value"] for span in world.exports(backend).spans_of("LLM")] == [
        f"Answer {n}" for n in range(3)
    ]


def test_rows_that_another_tracker_derived_are_made_anew_unasked_and_once(world, monkeypatch):
    with Rig() as rig:
        converse(rig, range(3))
    run_sql(world, "UPDATE spend SET calls = 99")
    assert listed_calls("whole") == 99
    upgrade_the_tracker(monkeypatch)
    assert listed_calls("whole") == 3
    run_sql(world, "UPDATE spend SET calls = 98")
    assert listed_calls("whole") == 98


def test_a_spool_of_format_1_is_stored_with_its_ids(world):
    attribution = {"session": "s", "agent": "hermes"}
    data = {"agent": "hermes", "payload": hermes_hook("on_session_start"), "gateway": {"port": 1}, "headers": {}}
    write(world.data / "runs/dead.lock", '{"port": 1, "destinations": []}')
    write(
        world.data / "runs/dead.spool",
        json.dumps({"kind": "hook", "at": 10**15, "placement": attribution, "data": data}),
    )
    assert [row["status"] for row in world.json("sessions")] == ["interrupted"]
    assert only_trace().segments[0].id == "00e8d4a5-1000-72e9-8c87-65858b983a1b"


def test_a_store_that_cannot_be_written_is_read_from_a_copy(world, monkeypatch):
    restore(world, "format-1-exported")
    before = world.store.read_bytes()
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anything
    assert listed_calls("whole") == 3
    assert world.store.read_bytes() == before


def test_a_relay_of_format_1_that_is_still_running_is_named_and_sees_none_of_our_debts(world, backend):
    world.export_everything(backend)
    backend.status = 503
    with write(world.data / "runs/old.lock", '{"port": 4040, "destinations": []}').open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "an older relay is still running on port 4040" in world.run("run", "--", "true").stderr
        assert "older relay" in world.run("doctor", code=None).stdout
        with Rig() as rig:
            converse(rig, [0])
    assert list(rig.recorder.outlet.undelivered.values()) == [2]
    assert run_sql(world, "SELECT * FROM deliveries") == []


def test_doctor_leaves_a_store_of_format_1_as_it_is(world):
    restore(world, "format-1-exported")
    assert "10 for atof-http" in world.run("doctor", code=None).stdout
    assert run_sql(world, "PRAGMA user_version") == [(1,)]


def test_a_store_of_imported_sessions_opens_whole_and_takes_none_of_them_again(world):
    restore(world, "format-3-imported")
    for release in (CLAUDE, CODEX, HERMES, "codex-0.63.0"):
        lay_out(world.home, release)
    outcome = imported().outcome
    assert (outcome.changed, outcome.unchanged, len(outcome.removed)) == ([], 3, 1)
    assert sorted(row["prompt_tokens"] for row in world.json("sessions")) == [12_775, 206_441, 909_887]


def test_a_stores_tags_outlast_a_rebuild(world):
    restore(world, "format-4")
    world.run("rebuild")
    assert [row["tags"] for row in world.json("sessions", "--tag", "kept")] == [["kept"]]
