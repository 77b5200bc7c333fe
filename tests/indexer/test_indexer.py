"""The rows are the same however they came about, and each kind of staleness costs only its own work."""

import contextlib
import random
import threading
from types import SimpleNamespace

import pytest

from relay.config.load import load
from relay.indexer import findings, indexer, reindex, stale
from relay.indexer.indexer import Indexer, indexed_up_to
from relay.indexer.rebuild import Rebuild
from relay.policy.ledgers import StoredSpend
from relay.prices import catalogue
from relay.prices.pricing import Prices
from relay.recorder.live_session import LiveSession
from relay.recorder.recorder import _reindexing
from relay.store import fact_tables, facts, search_index, sessions
from relay.store.captures import pages_of
from relay.store.database import Database
from relay.store.facts import Outcome
from relay.store.sessions import Filter
from relay.util.clock import now
from relay.wrapper.registry import REGISTRY
from relay.wrapper.store import open_reader
from support.checks import all_rows
from support.logs import RELEASES, imported, lay_out
from support.playback import SESSIONS, rows_of
from support.rig import Rig, fetch_in_a_later_run, reader
from support.working import Working
from support.world import eventually


@pytest.fixture
def store(world):
    with contextlib.closing(Database(world.data / "relay.db")) as database:
        yield database


def catch_up(database):
    assert list(reindex.reindex(database, REGISTRY, stale.stale_sessions(database))) == []
    assert stale.stale_sessions(database) == []


def rebuilt_rows(database):
    fact_tables.create(database.connection)
    catch_up(database)
    return all_rows(database)


def index_in_pieces(database, chance):
    """Index a few captures at a time. Now and then an update is lost, is written twice, or a new process goes on."""
    fact_tables.create(database.connection)
    prices = Prices({})
    for session in sessions.newest_first(database, Filter()):
        rebuild, stop, last = None, 0, sessions.captures_in(database, session.id)
        while indexed_up_to(database, session.id) < last:
            if rebuild is None or chance.random() < 0.05:
                rebuild = Rebuild(session.id, REGISTRY, prices.of_call)
                rows = Indexer(rebuild.trace, REGISTRY.adapters, prices, indexed_up_to(database, session.id))
            rebuild.catch_up(pages_of(database, session.id), stop := stop + chance.choice([1, 1, 2, 5]))
            if rebuild.trace.captures == last:
                rebuild.end_if_idle(now())
            update = rows.update()
            for _ in range(chance.choices([0, 1, 2], [1, 30, 3])[0]):
                update.apply(database)


def check_that_the_split_does_not_matter(database, seed):
    as_recorded, whole = all_rows(database), rebuilt_rows(database)
    assert whole["spans"]
    assert as_recorded == whole
    index_in_pieces(database, random.Random(seed))
    assert all_rows(database) == whole


@pytest.mark.parametrize("name", SESSIONS)
def test_however_a_recorded_session_is_split_its_rows_equal_those_of_one_rebuild(store, name):
    with Rig() as rig:
        rig.play(rows_of(name), random.Random(name).choice(SESSIONS[name]["modes"]))
    check_that_the_split_does_not_matter(store, name)


@pytest.mark.parametrize("release", RELEASES)
def test_however_a_log_is_split_its_rows_equal_those_of_one_rebuild(world, store, release):
    lay_out(world.home, release)
    imported()
    check_that_the_split_does_not_matter(store, release)


@pytest.mark.parametrize("seed", range(3))
def test_a_call_that_a_later_run_fetches_has_one_row_however_it_is_split(store, seed):
    fetch_in_a_later_run()
    assert store.column("SELECT prompt_tokens FROM call_facts ORDER BY number") == [1000, None, 1000]
    assert store.column("SELECT failed_calls FROM summaries") == [0]
    check_that_the_split_does_not_matter(store, seed)


def work_with_every_finding():
    with Rig() as rig:
        agent = Working(rig, tools=["Bash", "mcp__idle__find"]).prompt("Go").run("cat dump", "x" * 90_000, seconds=30)
        for _ in range(4):
            agent.run("make", "No rule", fails=True)
        agent.call(status=529)
        agent.system += "Be kind."
        agent.delegate("Look", lambda child: child.run("ls", "gone", fails=True))
        del agent.history[1:3]
        agent.use("Write", {"file_path": "a.py", "content": "pass"}).answer()


@pytest.mark.parametrize("seed", range(5))
def test_findings_do_not_depend_on_the_split_either(store, seed):
    work_with_every_finding()
    kinds = set(store.column("SELECT kind FROM finding_facts"))
    assert kinds == {"loop", "failed tool", "failed call", "cache miss", "context jump", "slow step"}
    check_that_the_split_does_not_matter(store, seed)


@pytest.mark.parametrize("seed", range(3))
def test_loops_that_come_and_go_do_not_depend_on_the_split(store, seed):
    chance = random.Random(seed)
    with Rig() as rig:
        agent = Working(rig).prompt("Go")
        for _ in range(12):
            for command in chance.choices("abcdefghijkl", k=chance.randint(1, 4)) * chance.randint(1, 4):
                agent.run(command)
    assert store.value("SELECT count(*) FROM finding_facts WHERE kind = 'loop'") > 1
    check_that_the_split_does_not_matter(store, seed)


def test_an_update_searches_only_the_latest_tool_calls_for_loops():
    tools = [Outcome(span, span, None) for span in range(1000)]
    assert findings._latest_tools(reversed(tools), 990) == (tools[986:], 986)


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} was called"))


def test_new_prices_redo_the_charges_alone(store, monkeypatch):
    work_with_every_finding()
    before, find = all_rows(store), catalogue.find_listing
    monkeypatch.setattr("relay.prices.source._PRICING_VERSION", "newer")
    monkeypatch.setattr(catalogue, "find_listing", lambda stamp, *_: find(stamp, "claude-haiku-4-5", "", ""))
    with monkeypatch.context() as patch:
        forbid(patch, Rebuild, "feed")
        forbid(patch, search_index, "passages_of")
        catch_up(store)
    repriced = all_rows(store)
    assert [name for name in before if before[name] != repriced[name]] == ["charges", "summaries"]
    assert repriced == rebuilt_rows(store)


@pytest.mark.parametrize("change", ["other", "none", "gained"])
@pytest.mark.parametrize("release", RELEASES)
def test_new_prices_give_a_log_the_charges_of_a_rebuild_whatever_its_totals(world, store, monkeypatch, release, change):
    lay_out(world.home, release)
    find = catalogue.find_listing
    if change == "gained":
        monkeypatch.setattr(catalogue, "find_listing", lambda *_: None)
    imported()

    def find_another(stamp, *names):
        return None if change == "none" else find(stamp, *names) and find(stamp, "claude-haiku-4-5", "", "")

    monkeypatch.setattr("relay.prices.source._PRICING_VERSION", "newer")
    monkeypatch.setattr(catalogue, "find_listing", find_another)
    with monkeypatch.context() as patch:
        if change == "other":
            forbid(patch, Rebuild, "feed")
        catch_up(store)
    assert all_rows(store) == rebuilt_rows(store)


def test_a_new_search_version_redoes_the_index_alone(store, monkeypatch):
    work_with_every_finding()
    before = all_rows(store)
    store.execute("UPDATE summaries SET search_version = -1")
    store.execute("INSERT INTO words (rowid, text) VALUES (7, 'outdated')")
    forbid(monkeypatch, Rebuild, "feed")
    catch_up(store)
    assert all_rows(store) == before


def test_an_upgrade_indexes_the_newest_first_and_goes_on_where_it_was_stopped(store, monkeypatch):
    with Rig() as rig:
        for name in ("old", "middle", "new"):
            Working(rig, name).prompt("Go").answer().end()
    for module in (indexer, stale):
        monkeypatch.setattr(module, "TRACKER_VERSION", -1)
    monkeypatch.setattr(reindex, "_ROWS_AT_ONCE", 1)

    def interrupted():
        yield stale.stale_sessions(store)[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(reindex.reindex(store, REGISTRY, interrupted()))
    assert [each.session for each in stale.stale_sessions(store)] == ["middle", "old"]
    with reader() as opened:
        assert stale.stale_sessions(opened.database) == []


@pytest.mark.parametrize("loss", [lambda store: fact_tables.create(store.connection), facts.invalidate_all])
def test_an_idle_run_indexes_what_no_report_has(store, monkeypatch, loss):
    work_with_every_finding()
    with Rig() as rig:
        rig.converse(range(3), "other")
    before = all_rows(store)
    loss(store)
    monkeypatch.setattr("relay.indexer.reindex._PAGE", 7)
    with Rig():
        eventually(lambda: not stale.stale_sessions(store))
    assert all_rows(store) == before


def test_a_budget_counts_a_session_whose_indexing_was_cut_short(store, monkeypatch):
    with Rig() as rig:
        rig.converse(range(5))
    with contextlib.closing(StoredSpend(store.path, "another run", Prices({}), REGISTRY)) as spend:
        whole = spend.of_session("s")
        fact_tables.create(store.connection)
        monkeypatch.setattr("relay.indexer.reindex._PAGE", 2)
        with contextlib.closing(_reindexing(store.path, REGISTRY)) as steps:
            while not indexed_up_to(store, "s"):
                next(steps)
        assert indexed_up_to(store, "s") == 2
        assert spend.of_session("s") == whole


def test_status_indexes_the_session_that_it_is_asked_about(world, store):
    work_with_every_finding()
    before = world.json("status", "s")
    fact_tables.create(store.connection)
    assert world.json("status", "s") == before


@pytest.mark.parametrize("wanted", [{"needs_totals": True}, {"named": ["s"]}])
def test_a_report_waits_for_a_live_run_to_index_what_it_has_stored(store, monkeypatch, wanted):
    may_index, index = threading.Event(), LiveSession._index
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: may_index.set())
    monkeypatch.setattr("relay.wrapper.store.time", clock)
    with Rig() as rig:
        rig.converse([0])
        eventually(lambda: indexed_up_to(store, "s") == 2)
        monkeypatch.setattr(LiveSession, "_index", lambda live: may_index.wait(30) and index(live))
        rig.converse([1])
        eventually(lambda: sessions.captures_in(store, "s") == 4)
        open_reader(load(REGISTRY), **wanted).database.close()
        assert indexed_up_to(store, "s") == 4


@pytest.mark.parametrize(
    "command",
    [["sessions"], ["usage"], ["search", "rule"], ["show"], ["explain"], ["explain", "--since", "2026-01-01"]],
)
def test_reports_read_no_capture(world, store, command):
    work_with_every_finding()
    before = world.json(*command)
    store.execute("DELETE FROM captures")
    assert world.json(*command) == before != []
