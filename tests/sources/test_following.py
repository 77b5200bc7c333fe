"""After one `relay import`, every report first takes in what is new in the agents' logs."""

import contextlib
import json
import os
import re
import sqlite3
import subprocess
import sys
import time

import pytest

from relay.config.load import load
from relay.sources import importer, survey
from relay.store import charges
from relay.store.database import Database
from relay.store.location import import_lock
from relay.util.locks import locked_file
from relay.wrapper import following
from relay.wrapper.registry import REGISTRY
from support import conversations as talk
from support.agents import METADATA_ONLY
from support.checks import everything_kept
from support.logs import CLAUDE, CODEX, HERMES, RELEASES, as_lines, lay_out, logged
from support.rig import Rig, assistant, reader, user
from support.transcripts import Transcript, calls_by_session, calls_of
from support.world import eventually, write

SPY = """
import json, sys
opened = set()
sys.addaudithook(lambda event, arguments: event == "open" and opened.add(str(arguments[0])))
from relay.wrapper.cli import cli
cli(["usage"], standalone_mode=False)
print(json.dumps({"opened": sorted(opened), "modules": sorted(sys.modules)}))
"""
HEAVY = r"relay\.(masking\.|tracker\.|indexer\.indexer|recorder|sources\.(importer|logs)|hooks\.\w+\.(logs|state))"


@pytest.fixture
def claude(world):
    return world.home / ".claude"


def settle(*paths):
    """Date the files back, so that none has changed within the clock's present tick."""
    for path in paths:
        os.utime(path, (time.time() - 60,) * 2)


def spied_usage(world):
    """The logs that `relay usage` opens, and the modules that it loads."""
    done = subprocess.run([sys.executable, "-c", SPY], env=world.env, capture_output=True, text=True, check=True)
    seen = json.loads(done.stdout.splitlines()[-1])
    return {path for path in seen["opened"] if path.endswith(".jsonl") and os.path.exists(path)}, seen["modules"]


@pytest.mark.parametrize("command", ["sessions", "usage", "search go", "show", "explain", "export last", "status"])
def test_a_report_first_takes_in_what_is_new(world, claude, command):
    grown = Transcript(claude).turn()
    assert "from now on" in world.run("import").stderr
    new = Transcript(claude, project="new").turn()
    grown.turn()
    assert "warning" not in world.run(*command.split()).stderr
    world.user_config("logs.follow = false")
    assert calls_by_session(world) == calls_of(grown, new)


@pytest.mark.parametrize("release", RELEASES)
def test_logs_in_folders_that_were_made_later_come_in_as_an_import_brings_them(world, release):
    world.run("import")
    lay_out(world.home, release)
    followed = world.json("sessions")
    elsewhere = {"NEMO_RELAY_DATA_DIR": str(world.root / "other")}
    world.run("import", "--once", env=elsewhere)
    assert followed == world.json("sessions", env=elsewhere) != []


@pytest.mark.parametrize("release", ["claude-2.0.30", CLAUDE, "codex-0.130.0", CODEX])
def test_a_subagents_file_joins_its_session_and_no_other_file_is_read(world, release):
    files = logged(release)
    own, *others = lay_out(world.home, files)
    whole = {"NEMO_RELAY_DATA_DIR": str(world.root / "whole")}
    world.run("import", "--once", env=whole)
    expected = calls_by_session(world, env=whole)
    late = [path for path in others if path.suffix == ".jsonl"][-1]
    text = late.read_text()
    late.unlink()
    strangers = [Transcript(world.home / ".claude").turn().path]
    meta = {"type": "session_meta", "payload": {"id": "stranger"}}
    strangers.append(write(world.home / ".codex/sessions/2020/01/01/rollout-stranger.jsonl", as_lines([meta])))
    settle(own, *strangers, *(path for path in others if path != late))
    world.run("import")
    write(late, text)
    opened, _ = spied_usage(world)
    assert str(late) in opened
    assert opened.isdisjoint(map(str, strangers))
    assert expected.items() <= calls_by_session(world).items()


def test_a_change_that_is_only_in_hermess_wal_is_news(world):
    (path,) = lay_out(world.home, HERMES)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as hermes:
        hermes.executescript("PRAGMA journal_mode = WAL; CREATE TABLE later AS SELECT * FROM messages")
        hermes.executescript("DELETE FROM messages; PRAGMA wal_checkpoint(TRUNCATE)")
        settle(*path.parent.iterdir())
        world.run("import")
        assert world.json("sessions") == []
        before = path.stat().st_mtime_ns
        hermes.execute("INSERT INTO messages SELECT * FROM later")
        assert path.stat().st_mtime_ns == before
        assert sum(calls_by_session(world).values()) == 15


@pytest.mark.parametrize(("age", "is_news"), [(0, True), (10_000_000, False)])
def test_a_file_that_changed_in_the_tick_of_its_stat_is_looked_at_again(world, claude, monkeypatch, age, is_news):
    world.run("import")
    changed_at = Transcript(claude).turn().path.stat().st_mtime_ns // 1000
    monkeypatch.setattr(survey, "now", lambda: changed_at + age)
    with contextlib.closing(Database(world.store)) as database:
        following.keep_up(database, load(REGISTRY))
        homes = list(survey.usual_homes(database, REGISTRY.agents, os.environ))
        assert bool(following.news_in(database, homes)) == is_news


def test_with_nothing_new_no_log_is_opened_and_no_reader_is_loaded(world, claude):
    settle(*(path for release in (CLAUDE, CODEX, HERMES) for path in lay_out(world.home, release)))
    assert [name for name in spied_usage(world)[1] if re.match(HEAVY, name)] == []
    world.run("import")
    world.run("search", "x")
    opened, modules = spied_usage(world)
    assert (opened, [name for name in modules if re.match(HEAVY, name)]) == (set(), [])
    Transcript(claude).turn()
    unneeded = r"aiohttp|watchfiles|relay\.(exporters\.(at|otlp.exporter)|sources\.bundles|store\.repair)"
    assert [name for name in spied_usage(world)[1] if re.match(unneeded, name)] == []


@pytest.mark.parametrize("way", ["--once", "--dry-run", "path", "config"])
def test_some_imports_are_no_consent(world, claude, way):
    Transcript(claude).turn()
    if way == "config":
        world.user_config("logs.follow = false")
    done = world.run("import", *{"path": [claude], "config": []}.get(way, [way]))
    assert "from now on" not in done.stderr
    world.user_config("")
    later = Transcript(claude).turn()
    assert later.id not in calls_by_session(world)
    assert "follows no agent's logs" in world.run("import", "--catch-up", code=1).stderr


def test_agent_limits_the_consent(world, claude):
    world.run("import", "--agent", "codex")
    Transcript(claude).turn()
    lay_out(world.home, CODEX)
    done = world.run("sessions", "--json")
    assert [row["agent"] for row in json.loads(done.stdout)] == ["codex"]
    assert "lacks 1 session that Claude Code has logged" in done.stderr
    assert done.stderr.endswith("relay import --agent claude\n")


def test_since_is_not_undone_until_an_old_session_goes_on(world, claude):
    old, resumed, new = (Transcript(claude, days).turn() for days in (20, 20, 1))
    world.run("import", "--since", "7d")
    os.utime(old.path)
    assert (calls_by_session(world), "lacks" in world.run("sessions").stderr) == (calls_of(new), False)
    resumed.at = time.time() - 60
    resumed.turn()
    assert calls_by_session(world) == calls_of(new, resumed)
    world.run("import")
    assert calls_by_session(world) == calls_of(new, resumed, old)


def test_a_fork_does_not_bring_in_what_since_left_out(world, claude):
    original, fork = Transcript(claude, 20).turn().turn(), Transcript(claude)
    world.run("import", "--since", "7d")
    write(fork.path, original.path.read_text().replace(original.id, fork.id))
    fork.turn()
    assert calls_by_session(world) == calls_of(fork)


def test_a_narrower_import_hides_nothing_from_following(world, claude):
    world.run("import")
    copied_in = Transcript(claude, 20).turn()
    settle(copied_in.path)
    world.run("import", "--since", "7d")
    assert calls_by_session(world) == calls_of(copied_in)


def test_a_removed_session_stays_removed_and_leaves_no_name(world, claude):
    removed = Transcript(claude).turn()
    world.run("import")
    world.run("rm", removed.id, "--yes")
    removed.turn()
    assert calls_by_session(world) == {}
    assert removed.id not in everything_kept(world)


@pytest.mark.parametrize(
    ("variable", "release", "folder"),
    [("CLAUDE_CONFIG_DIR", CLAUDE, ".claude"), ("CODEX_HOME", CODEX, ".codex"), ("HERMES_HOME", HERMES, ".hermes")],
)
def test_it_remembers_where_the_logs_were(world, variable, release, folder):
    world.run("import", env={variable: f"../elsewhere/{folder}"})
    lay_out(world.root / "elsewhere", release)
    assert calls_by_session(world, cwd=world.bin)


def test_the_masking_that_was_configured_at_the_consent_holds_in_any_folder(world, claude):
    world.project_config(METADATA_ONLY, "plugins.toml")
    world.run("import")
    log = Transcript(claude).turn("A private quokka.")
    assert calls_by_session(world, cwd=world.bin) == calls_of(log)
    assert "quokka" not in everything_kept(world)


def test_a_projects_masking_goes_with_its_sessions_and_not_with_the_report(world, claude):
    private, plugins = world.home / "private", world.home / "private/.nemo-relay/plugins.toml"
    world.run("import")
    write(plugins, "[[components")
    own, other = Transcript(claude).turn("A private quokka."), Transcript(claude, 2).turn("A public wombat.")
    write(own.path, as_lines(json.loads(line) | {"cwd": str(private)} for line in own.path.read_text().splitlines()))
    assert "masking cannot be read" in world.run("import").stderr
    assert calls_by_session(world) == calls_of(other)
    write(plugins, METADATA_ONLY)
    other.turn("A public numbat.")
    assert calls_by_session(world, cwd=private)[other.id] == other.calls
    world.run("import")
    assert calls_by_session(world) == calls_of(own, other)
    assert [word in everything_kept(world) for word in ("quokka", "numbat")] == [False, True]


def test_a_session_comes_in_unasked_once_its_projects_masking_is_mended(world, claude, monkeypatch):
    log, plugins = Transcript(claude).turn(), write(world.home / "private/.nemo-relay/plugins.toml", "[[components")
    rows = (json.loads(line) | {"cwd": str(plugins.parents[1])} for line in log.path.read_text().splitlines())
    settle(write(log.path, as_lines(rows)))
    assert "masking cannot be read" in world.run("import").stderr
    write(plugins, METADATA_ONLY)
    monkeypatch.setattr(survey, "now", lambda: int(time.time() + 61) * 1_000_000)
    with contextlib.closing(Database(world.store)) as database:
        following.keep_up(database, load(REGISTRY))
    assert calls_by_session(world) == calls_of(log)


def test_following_sends_nothing_to_the_exporters_until_an_import_is_asked_to(world, claude, backend):
    world.export_everything(backend)
    world.run("trust", "--yes")
    world.run("import")
    log = Transcript(claude).turn()
    assert calls_by_session(world) == calls_of(log)
    world.run("recover")
    assert (backend.traces, world.out.exists()) == ([], False)
    world.run("import", "--export")
    sent = len(backend.traces)
    world.run("import", "--export")
    assert len(backend.traces) == sent > 0


def test_following_is_quiet_and_warns_of_a_bad_file_once(world, claude):
    world.run("import")
    log = Transcript(claude).turn()
    write(log.path, log.path.read_text() + '{"type": "novel"}\n{"torn')
    done = world.run("sessions", "--json")
    assert (len(json.loads(done.stdout)), done.stderr) == (1, "")
    settle(write(world.home / ".hermes/state.db", b"SQLite format 3\0" + bytes(200)))
    assert "state.db" in world.run("sessions", "--json").stderr
    assert world.run("sessions", "--json").stderr == ""


def test_a_database_that_hermes_is_still_making_is_not_warned_of(world, monkeypatch, capsys):
    world.run("import")
    (path,) = lay_out(world.home, {".hermes/state.db": {"sessions": [{"id": "first"}]}})
    for seconds_later, warns in [(1, False), (60, True)]:
        monkeypatch.setattr(survey, "now", lambda later=seconds_later: int((path.stat().st_mtime + later) * 1e6))
        with contextlib.closing(Database(world.store)) as database:
            following.keep_up(database, load(REGISTRY))
        assert ("no such table" in capsys.readouterr().err) == warns


def test_a_fault_is_said_and_costs_neither_the_report_nor_other_agents(world, claude, monkeypatch, capsys):
    def import_logs(database, registry, settings, logs, *rest, **options):
        if logs[0].agent.command == "claude":
            raise ZeroDivisionError
        real(database, registry, settings, logs, *rest, **options)

    world.run("import")
    log = Transcript(claude).turn()
    lay_out(world.home, CODEX)
    real = importer.import_logs
    monkeypatch.setattr(importer, "import_logs", import_logs)
    with reader() as store:
        assert store.session(store.resolve("last")).agent == "codex"
    assert re.search("may be behind.*ZeroDivisionError.*--catch-up", capsys.readouterr().err)
    assert log.id in calls_by_session(world)


def test_a_report_does_not_wait_out_another_import(world, claude):
    world.run("import")
    log = Transcript(claude).turn()
    with locked_file(import_lock(world.store)):
        assert "another relay is still importing" in world.run("status").stderr
    assert calls_by_session(world) == calls_of(log)


def test_a_report_with_too_much_to_take_in_stops_and_says_so(world, claude, capsys):
    world.run("import")
    logs = [Transcript(claude).turn() for _ in range(3)]
    with contextlib.closing(Database(world.store)) as database:
        following.keep_up(database, load(REGISTRY), following.Patience(0, 0))
    assert re.search(r"behind: it lacks the news of up to \d logged session", capsys.readouterr().err)
    world.run("import", "--catch-up")
    world.user_config("logs.follow = false")
    assert calls_by_session(world) == calls_of(*logs)


def is_stored(world, session):
    with contextlib.closing(Database(world.store)) as database:
        return charges.calls_in(database, session)


def test_a_log_that_a_live_run_held_is_taken_in_once_the_run_lets_it_go(world, claude):
    world.run("import")
    log = Transcript(claude, 3).turn()
    settle(log.path)
    with Rig() as rig:
        rig.call([user("Live")], "Answer", session=log.id)
        eventually(lambda: is_stored(world, log.id))
        assert calls_by_session(world) == {log.id: 1}
    assert calls_by_session(world) == {log.id: 2}


def test_a_removed_session_that_a_bundle_brings_back_catches_up_with_its_log(world, claude):
    log, bundle = Transcript(claude).turn(), world.root / "kept.relay"
    world.run("import")
    world.run("export", log.id, "-o", bundle)
    world.run("rm", log.id, "--yes")
    settle(log.turn().path)
    assert calls_by_session(world) == {}
    world.run("import", bundle)
    assert calls_by_session(world) == calls_of(log)


def test_status_shows_a_bare_session_while_it_is_live(world, claude):
    log = Transcript(claude).turn()
    world.run("import")
    assert world.json("status")["session"] is None
    log.at = time.time()
    log.turn()
    assert world.json("status")["session"] == log.id


def test_before_consent_a_report_says_what_it_lacks(world, claude):
    assert "relay import" not in world.run("sessions").stderr
    for release in (CLAUDE, CODEX, HERMES):
        lay_out(world.home, release)
    write(Transcript(claude).path, as_lines([{"type": "summary", "leafUuid": "x"}]))
    for command in (["sessions"], ["usage", "--json"], ["search", "x"], ["show", "last"], ["explain", "last"]):
        lines = world.run(*command, code=None).stderr.splitlines()
        assert sum(bool(re.search("lacks 3 sessions .* run: relay import$", line)) for line in lines) == 1, lines
    world.run("import", "--once")
    assert "lacks" not in world.run("usage").stderr
    Transcript(claude).turn()
    assert "lacks 1 session " in world.run("usage").stderr
    world.user_config("logs.follow = false")
    assert "lacks" not in world.run("usage").stderr


def test_what_one_import_left_out_is_still_lacking(world, claude):
    settle(*(Transcript(claude, days).turn().path for days in (20, 1)))
    world.run("import", "--once", "--since", "7d")
    assert "lacks 1 session " in world.run("usage").stderr


def test_a_session_that_was_recorded_live_or_removed_is_not_lacking(world):
    lay_out(world.home, CLAUDE)
    with Rig() as rig:
        rig.call([user("Live")], "Answer", session=talk.CLAUDE_SESSION)
    assert "lacks" not in world.run("sessions").stderr
    world.run("rm", "last", "--yes")
    assert "lacks" not in world.run("sessions").stderr


def test_many_lacking_sessions_are_counted_from_a_sample(world, claude):
    for _ in range(150):
        Transcript(claude).turn()
    assert "lacks about 150 sessions" in world.run("usage").stderr
    assert len(spied_usage(world)[0]) == 100


@pytest.mark.parametrize(("seconds_later", "turns"), [(1, 1), (600, 2)])
def test_a_prompt_that_is_imported_just_before_its_hook_opens_one_turn(world, claude, seconds_later, turns):
    log = Transcript(claude).turn("Look.")
    write(log.path, log.path.read_text().splitlines(keepends=True)[0])
    world.run("import")
    with Rig(at=int((log.at + seconds_later) * 1e6)) as rig:
        for event in ("UserPromptSubmit", "Stop"):
            rig.hook({"hook_event_name": event, "session_id": log.id, "prompt": "Look."}, agent="claude-code")
    assert [row["turns"] for row in world.json("sessions")] == [turns]


def test_traffic_ends_a_turn_whose_prompt_was_imported_just_before(world, claude):
    log = Transcript(claude).turn("Look.")
    write(log.path, log.path.read_text().splitlines(keepends=True)[0])
    world.run("import")
    with Rig(at=int(log.at * 1e6)) as rig:
        rig.call([user("Look.")], "Seen.", session=log.id)
        rig.call([user("Look."), assistant("Seen."), user("Again.")], "Still.", session=log.id)
    assert [row["turns"] for row in world.json("sessions")] == [2]


def test_a_prompt_of_hermess_waits_for_its_reply_while_a_gateway_may_be_recording_it(world):
    world.run("import")
    tables = logged(HERMES)[".hermes/state.db"]
    session = tables["sessions"][0] | {"started_at": time.time()}
    prompt = next(row for row in tables["messages"] if row["session_id"] == session["id"]) | {"timestamp": time.time()}
    with world.gateway() as gateway:
        gateway.hook({"hook_event_name": "on_session_start", "session_id": "other"})
        eventually(lambda: "other" in calls_by_session(world))
        lay_out(world.home, {".hermes/state.db": {"sessions": [session], "messages": [prompt]}})
        assert session["id"] not in calls_by_session(world)
    assert session["id"] in calls_by_session(world)
