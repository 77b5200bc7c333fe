"""What a release stored or exported outlasts every later one. Add fixtures when the format changes; never change one.

`ids.json` has the ids that each store's own release gave its spans.

- In `format-1-exported`, the session "whole" had reached every destination. Of "behind", the ATOF endpoint had four
  events and the OTLP endpoint none.
- `format-4-exported` is that store after the second release had caught up, resumed "whole" and recorded "fresh". It
  then resumed "behind" while the endpoints were down. The bundle `format-1-resumed` is its export of "whole".
- `format-1-unfinished` has what today's tracker reads differently: a background call, a paused tool, and a turn's end
  under an unknown id. Its `.json` lists the events that the first release made of them.
"""

import contextlib
import fcntl
import hashlib
import json
import lzma
import os
import sqlite3
import subprocess
import sys

import pytest

from relay.indexer import format_1, indexer, stale
from relay.model.destination import Destination
from relay.model.spans import AgentTotal, Mark, ModelCall, Span, Task, ToolCall
from relay.model.trace import Cursor
from relay.prices import catalogue
from relay.query.search import search
from relay.query.totals import session_rows
from relay.store import cursors, schema
from relay.store.database import Database
from relay.store.sessions import Filter
from relay.tracker import TRACKER_VERSION
from relay.tracker.conversations import Conversations
from relay.tracker.spans import SpanKey
from relay.util.errors import RelayError
from support.checks import said, spans_received
from support.logs import CLAUDE, CODEX, HERMES, imported, lay_out
from support.playback import FIXTURES, SESSIONS
from support.rig import DECEMBER_2026, Rig, hermes_hook, only_trace, reader, traces
from support.world import eventually, write

STORES = FIXTURES / "stores"
IDS = json.loads((STORES / "ids.json").read_text())
HELD = ("hermes-delegate-interactive", "claude-compact", "codex-nested")
# The keys are values of TRACKER_VERSION.
MEANINGS = {8: "cc0a8876af4e1942"}
BUNDLES = sorted(FIXTURES.glob("bundles/*.relay"))
OLD_RUN = "runs/1798000000-4242-abcdef.lock"


def restore(world, name):
    for path in world.data.glob("relay.db*"):
        path.unlink()
    write(world.store, lzma.decompress((STORES / f"{name}.db.xz").read_bytes()))


def run_sql(world, statement, *parameters):
    with contextlib.closing(sqlite3.connect(world.store, isolation_level=None)) as store:
        return store.execute(statement, parameters).fetchall()


def upgrade_the_tracker(monkeypatch):
    """To one that adds a mark for each call."""
    end = Conversations.end

    def end_with_a_mark(self, decoded, pending, reply):
        self._spans.mark(pending.conversation, SpanKey("something new", decoded.at), {})
        end(self, decoded, pending, reply)

    monkeypatch.setattr(Conversations, "end", end_with_a_mark)
    for module in (indexer, stale):
        monkeypatch.setattr(module, "TRACKER_VERSION", TRACKER_VERSION + 1)


def list_every_model_as(monkeypatch, model):
    """Whatever the installed price data knows by now."""
    find = catalogue.find_listing
    monkeypatch.setattr(catalogue, "find_listing", lambda stamp, *_: find(stamp, model))


def export_everywhere(world, backend):
    config = world.export_everything(backend)
    endpoint = f'"out/atof", endpoints = [{{url = "{backend.url}/events"}}]'
    config.write_text(config.read_text().replace('"out/atof"', endpoint))


def restore_with_exports(world, backend, name="format-1-exported"):
    restore(world, name)
    for (table,) in run_sql(world, "SELECT name FROM sqlite_master WHERE name IN ('deliveries', 'cursors')"):
        moved = f"UPDATE {table} SET destination = replace(destination, ?1, ?2), settings = replace(settings, ?1, ?2)"
        run_sql(world, moved, "http://backend.test", backend.url)
        run_sql(world, moved, "/srv/shop", str(world.project))
    if name == "format-1-exported":
        write(world.out / "atof/nemo-relay-events-whole.jsonl", (STORES / f"{name}.jsonl").read_bytes())
    export_everywhere(world, backend)


def started_ids(trace):
    return [event.span.id for event in trace.events if not event.is_end]


def stored_ids():
    return {session: started_ids(trace) for session, trace in traces().items()}


def posted_events(backend):
    return [json.loads(each.body) for each in backend.received if "/events" in each.line]


def identities(lines):
    return [(line["uuid"], line.get("scope_category")) for line in lines]


def calls_in(lines):
    ends = [line for line in lines if (line.get("category"), line.get("scope_category")) == ("llm", "end")]
    return [line["metadata"]["call"] for line in ends]


def listed_calls(session):
    with reader() as store:
        return session_rows(store, Filter(session=session))[0].model_calls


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
def test_spans_keep_the_ids_that_they_were_exported_with(world, monkeypatch, name, is_upgraded):
    restore(world, name)
    list_every_model_as(monkeypatch, "unheard-of")  # as when the agents' own figures were exported
    if is_upgraded:
        upgrade_the_tracker(monkeypatch)
    for session, trace in traces().items():
        ids, exported = started_ids(trace), list(IDS[name][session])
        if session == "stray":
            del exported[2]  # a subagent that there never was
        assert [each for each in ids if each in exported] == exported
        assert len(set(ids)) == len(ids) >= len(exported) + (len(trace.calls) if is_upgraded else 0)


def test_a_list_price_that_comes_later_replaces_the_agents_own_figures_and_moves_no_id(world, monkeypatch):
    def spans_with(model):
        with monkeypatch.context() as patch:
            list_every_model_as(patch, model)
            return {event.span.id: event.span for trace in traces().values() for event in trace.events}

    restore(world, "format-3-imported")
    before, after = spans_with("unheard-of"), spans_with("claude-haiku-4-5")
    assert [each for each in before if each in after] == list(after)
    assert [type(span) for each, span in before.items() if each not in after] == [AgentTotal] * 4


def meaning_of(span):
    """Prices are left out, since they have a version of their own."""
    yield type(span).__name__, span.id, span.parent and span.parent.id, span.name, span.started, span.ended, span.error
    match span:
        case ModelCall(request=request, reply=reply):
            yield span.side, span.seen_by, span.unseen, [message.text for message in request.history], reply.incomplete
            yield reply.message.text, reply.usage.prompt, reply.usage.completion, reply.usage.cache_read
        case ToolCall():
            yield span.request.arguments, span.subject, span.waited, span.result and span.result.text
        case Task():
            yield span.prompt and span.prompt.text, span.answer
        case Mark():
            yield span.data


def test_the_trackers_version_rises_when_stored_captures_change_their_meaning(world, monkeypatch):
    list_every_model_as(monkeypatch, "unheard-of")
    meaning = hashlib.sha256()
    for path in [*sorted(STORES.glob("*.db.xz")), *BUNDLES]:
        if path in BUNDLES:
            restore(world, "format-1-unfinished")
            world.run("import", path)
        else:
            restore(world, path.name.removesuffix(".db.xz"))
        for _, trace in sorted(traces().items()):
            meaning.update(repr([list(meaning_of(span)) for span in trace.spans(Span)]).encode())
    assert MEANINGS[TRACKER_VERSION] == meaning.hexdigest()[:16], "raise TRACKER_VERSION, and add a row to MEANINGS"


@pytest.mark.parametrize("recorded_by", ["format 1", "this version"])
def test_a_session_resumed_under_a_tracker_that_emits_more_doubles_nothing(world, backend, monkeypatch, recorded_by):
    if recorded_by == "format 1":
        restore_with_exports(world, backend)
        world.run("rm", "behind", "--yes")
    else:
        export_everywhere(world, backend)
        with Rig(DECEMBER_2026 - 10**9) as rig:
            rig.converse(range(3), "whole")
    before = world.atof_lines()
    backend.received.clear()
    backend.traces.clear()
    upgrade_the_tracker(monkeypatch)
    with Rig() as rig:
        rig.converse([3], "whole")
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


def test_a_store_of_the_second_release_sends_what_it_owed_and_what_is_new(world, backend):
    restore_with_exports(world, backend, "format-4-exported")
    with Rig(DECEMBER_2026 + 10**10) as rig:
        rig.converse([4], "whole")
        rig.converse([2], "fresh")
    posted, exported = identities(posted_events(backend)), IDS["format-4-exported"]
    assert len(set(posted)) == len(posted) == 3 * 6  # each session has one more segment, turn and call
    old = {each for each, _ in posted} & {each for ids in exported.values() for each in ids}
    assert old == set(exported["behind"][-3:])
    assert sorted(calls_in(posted_events(backend))) == [3, 4, 5]
    assert spans_received(backend) == 3 * 2


@pytest.mark.parametrize("delivered", range(10))
def test_a_count_of_events_becomes_a_cursor_wherever_it_stopped(world, backend, delivered):
    restore_with_exports(world, backend, "format-1-unfinished")
    run_sql(world, "UPDATE deliveries SET delivered = ? WHERE pending > 0", delivered)
    world.run("recover")
    posted = [f"{span} {edge}" for span, edge in identities(posted_events(backend))]
    for session, events in json.loads((STORES / "format-1-unfinished.json").read_text()).items():
        false = events[2:4] if session == "stray" else []
        assert [each for each in posted if each in events] == [each for each in events[delivered:] if each not in false]


def test_a_session_that_cannot_be_upgraded_yet_is_not_exported_until_it_can(world, backend, monkeypatch):
    def refuse(*_):
        raise sqlite3.OperationalError("database or disk is full")

    restore_with_exports(world, backend, "format-1-unfinished")
    run_sql(world, "UPDATE deliveries SET delivered = 10, pending = 0")
    with monkeypatch.context() as patch:
        patch.setattr(format_1, "save", refuse)
        with Rig(DECEMBER_2026 + 10**10, expected_faults=["recorder"]) as rig:
            rig.converse([0], "background")
    assert posted_events(backend) == []
    world.run("recover")
    assert calls_in(posted_events(backend)) == [3]


@pytest.mark.parametrize("options", [[], ["--metadata-only"]])
def test_the_old_ids_in_a_released_bundle_go_on_into_the_next_one(world, options):
    expected = {"whole": IDS["format-4-exported"]["whole"]}
    world.run("import", FIXTURES / "bundles/format-1-resumed.relay")
    assert stored_ids() == expected
    world.run("export", "whole", "-o", "again.relay", *options)
    world.run("rm", "whole", "--yes")
    world.run("import", "again.relay")
    assert stored_ids() == expected


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_a_released_bundle_is_the_same_session_as_in_the_store_that_it_came_from(world, options):
    restore(world, "format-4-exported")
    outcome = world.json("import", FIXTURES / "bundles/format-1-resumed.relay", *options)
    assert (outcome["unchanged"], outcome["conflicting"]) == (1, [])


def test_the_first_command_after_an_upgrade_may_be_an_export(world):
    restore(world, "format-4-exported")
    world.run("export", "whole", "--format", "atof", "-o", "whole.jsonl")
    lines = map(json.loads, (world.project / "whole.jsonl").read_text().splitlines())
    assert [each for each, edge in identities(lines) if edge != "end"] == IDS["format-4-exported"]["whole"]


_KILL_AT_EVERY_WRITE = """
import itertools, os, shutil, sqlite3, sys
from relay.config.load import load
from relay.wrapper.store import open_reader
from relay.wrapper.registry import REGISTRY

READS = ("SELECT", "--", "PRAGMA")

def upgrade(folder):
    os.environ["NEMO_RELAY_DATA_DIR"] = shutil.copytree(sys.argv[1], folder)
    open_reader(load(REGISTRY), needs_totals=True).database.close()

def die_at(last, writes=itertools.count(), connect=sqlite3.connect):
    def traced(*arguments, **options):
        def count(statement):  # every point within a transaction is like the one before its COMMIT
            is_point = statement == "COMMIT" or not (connection.in_transaction or statement.startswith(READS))
            if is_point and next(writes) == last:
                os.kill(os.getpid(), 9)
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA cache_size = 1")  # so that unfinished transactions reach the files
        connection.set_trace_callback(count)
        return connection
    sqlite3.connect = traced

upgrade("spared")
for last in itertools.count():
    if not os.fork():
        die_at(last)
        upgrade(f"killed/{last}")
        os._exit(0)
    if os.waitstatus_to_exitcode(os.wait()[1]) != -9:
        break
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format-1-unfinished", "format-4-exported"])
def test_a_kill_at_any_point_of_the_upgrade_loses_nothing(world, monkeypatch, name):
    def after_the_next_command(folder):
        monkeypatch.setenv("NEMO_RELAY_DATA_DIR", str(folder))
        with reader() as store:
            assert store.database.column("PRAGMA integrity_check") == ["ok"]
            rows = [store.database.execute(f"SELECT * FROM {table}").fetchall() for table in ("captures", "cursors")]
        return rows, {session: (ids, listed_calls(session)) for session, ids in stored_ids().items()}

    restore(world, name)
    if name == "format-1-unfinished":
        run_sql(world, "UPDATE deliveries SET delivered = 5 WHERE pending > 0")
    subprocess.run([sys.executable, "-P", "-c", _KILL_AT_EVERY_WRITE, world.data], env=world.env, check=True)
    expected, killed = after_the_next_command(world.project / "spared"), list(world.project.glob("killed/*"))
    assert len(killed) > 5
    for folder in killed:
        assert after_the_next_command(folder) == expected, folder.name


def test_rows_that_another_tracker_derived_are_made_anew_unasked_and_once(world, monkeypatch):
    with Rig() as rig:
        rig.converse(range(3), "whole")
    run_sql(world, "UPDATE charges SET calls = 33")
    assert listed_calls("whole") == 99
    upgrade_the_tracker(monkeypatch)
    assert listed_calls("whole") == 3
    run_sql(world, "UPDATE charges SET calls = 32")
    assert listed_calls("whole") == 96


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


@pytest.mark.parametrize(
    ("name", "notes", "named"),
    [
        ("format-1-unfinished", {"port": 4040}, "(pid 4242, port 4040)"),
        ("format-4-exported", {"port": 4040, "agent": "codex", "format": 4}, "(pid 4242, port 4040, agent codex)"),
    ],
)
def test_no_store_is_migrated_and_no_agent_starts_while_an_older_relay_runs(world, name, notes, named):
    restore(world, name)
    before = world.store.read_bytes()
    with write(world.data / OLD_RUN, json.dumps(notes | {"destinations": []})).open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert named in world.run("run", "--", "touch", "ran", code=1).stderr
        assert named in world.run("sessions", code=1).stderr
        assert named in world.run("doctor", code=1).stdout
    assert not (world.project / "ran").exists()
    assert world.store.read_bytes() == before
    assert len(world.json("sessions")) == 3


def test_a_migration_is_undone_if_an_older_relay_starts_during_it(world, monkeypatch):
    restore(world, "format-4-exported")
    with write(world.data / OLD_RUN, '{"port": 4040, "format": 4}').open("rb") as lock:
        last = (*schema.MIGRATIONS[-1], lambda _: fcntl.flock(lock, fcntl.LOCK_EX))
        monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS[:-1], last])
        with pytest.raises(RelayError, match="pid 4242"):
            Database(world.store)
    assert run_sql(world, "PRAGMA user_version") == [(4,)]


def test_a_run_spools_once_a_later_relay_has_migrated_its_store_and_nothing_is_sent_twice(world, backend):
    export_everywhere(world, backend)
    with Rig() as rig:
        rig.converse([0], "whole")
        eventually(lambda: world.store.exists() and traces() and traces()["whole"].calls[0].ended)
        run_sql(world, f"PRAGMA user_version = {schema.VERSION + 1}")
        rig.converse([1], "whole")
    assert "newer version" in rig.problems["store"]["cause"]
    assert run_sql(world, "SELECT count(*) FROM captures") == [(2,)]
    run_sql(world, f"PRAGMA user_version = {schema.VERSION}")
    sent = spans_received(backend), len(posted_events(backend))
    assert len(calls_in(posted_events(backend))) == 2
    world.run("recover")
    assert listed_calls("whole") == 2
    assert (spans_received(backend), len(posted_events(backend))) == sent


def test_a_dead_runs_cursor_skips_nothing_that_another_run_has_added(world):
    with Rig() as rig:
        rig.converse([0], "whole")
    trace, destination = only_trace(), Destination("atof-http", "http://backend.test")
    row = cursors.row_of(trace, destination, Cursor(trace.captures), 0)
    with Rig() as rig:
        rig.converse([1], "whole")
    with contextlib.closing(Database(world.store)) as database:
        cursors.restore(database, row)
        assert cursors.cursor(database, "whole", destination.key) == Cursor()


@pytest.mark.parametrize("name", ["format-1-exported", "format-4"])
def test_a_store_that_a_release_set_aside_is_imported_as_it_was(world, name):
    def state():
        return world.json("sessions"), world.json("usage"), stored_ids(), run_sql(world, "SELECT * FROM cursors")

    restore(world, name)
    damaged = bytes(100) + world.store.read_bytes()[100:]
    before = state()
    for path in world.data.glob("relay.db*"):
        path.unlink()
    aside = write(world.data / "relay.db.corrupt-20261201-000000-7", damaged)
    log = write(aside.with_name(f"{aside.name}-wal"), b"")
    assert world.json("import", str(aside), str(log))["new"] == len(before[0]) > 0
    assert state() == before
    assert world.json("import", str(aside))["unchanged"] == len(before[0])
    assert aside.read_bytes() == damaged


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
