"""What is left of a session once it has been deleted."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys

import pytest

from relay.indexer.reindex import reindex
from relay.indexer.stale import stale_sessions
from relay.recorder import live_session
from relay.store import facts, removal
from relay.store.database import Database
from relay.wrapper.registry import REGISTRY
from support.rig import Rig, traces, user
from support.world import write


def record(world, backend=None):
    world.export_everything(backend)
    with Rig(1_600_000_000 * 1_000_000) as rig:
        rig.call([user("My passphrase is zebraquokka")], "Noted", session="gone")
    with Rig(4_000_000_000 * 1_000_000) as rig:
        rig.call([user("Keep me")], "Yes", session="kept")
    assert holds_the_text(world)


def holds_the_text(world):
    return any(b"zebraquokka" in path.read_bytes() for path in world.data.glob("relay.db*"))


@pytest.mark.parametrize(("command", "code"), [("prune -y --older-than 30d", 0), ("rm -y gone", 1), ("recover", 0)])
def test_the_next_command_erases_what_a_killed_removal_left(world, command, code):
    record(world)
    script = """import os, pathlib, sys
from relay.store import database, removal
removal.erase_deleted = lambda _: os._exit(9)
removal.remove(database.Database(pathlib.Path(sys.argv[1])), ["gone"])"""
    assert subprocess.run([sys.executable, "-c", script, world.store], env=world.env).returncode == 9
    assert list(traces()) == ["kept"]
    assert holds_the_text(world)
    assert "deleted text not erased" in world.run("doctor", code=None).stdout
    world.run(*command.split(), code=code)
    assert not holds_the_text(world)
    assert "deleted text not erased" not in world.run("doctor", code=None).stdout


def test_no_table_keeps_a_row_of_a_removed_session(world, monkeypatch):
    def filled_tables():
        with contextlib.closing(Database(world.store)) as database:
            database.execute("CREATE VIRTUAL TABLE temp.terms USING fts5vocab(main, words, row)")
            names = database.column("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'words%'")
            return {name for name in (*names, "terms") if database.value(f"SELECT 1 FROM {name}")}

    monkeypatch.setattr(live_session, "_WORTH_A_CHECKPOINT", 1)
    record(world)
    world.run("tag", "gone", "secret")
    assert world.json("search", "zebraquokka")
    assert filled_tables() >= {"contents", "terms", "summaries", "checkpoints", "cursors", "tags"}
    world.run("rm", "-y", "gone", "kept")
    assert filled_tables() == {"logs", "sqlite_sequence"}


def test_rows_that_were_made_before_a_removal_are_not_written_after_it(world):
    def then_remove(stale):
        yield from stale
        world.run("rm", "-y", "gone")

    record(world)
    with contextlib.closing(Database(world.store)) as database:
        facts.invalidate_all(database)
        list(reindex(database, REGISTRY, then_remove(stale_sessions(database))))
        assert database.column("SELECT session FROM summaries") == [database.number_of("kept")]
    assert not holds_the_text(world)


def test_text_that_a_reader_keeps_in_the_file_is_not_called_erased(world):
    record(world)
    with contextlib.closing(Database(world.store, patience=0.01)) as database:
        with contextlib.closing(sqlite3.connect(world.store)) as other:
            other.executescript("BEGIN; SELECT * FROM captures")
            assert not removal.remove(database, ["gone"]).is_compacted
        assert removal.erase_deleted(database)
    assert not holds_the_text(world)


@pytest.mark.parametrize("command", ["rm -y gone", "prune -y --older-than 30d"])
def test_every_place_that_still_holds_the_session_is_named(world, backend, command):
    record(world, backend)
    shutil.rmtree(world.out / "atof")
    damaged = write(world.data / "relay.db.corrupt-20260101-000000-1", b"zebraquokka")
    done = world.run(*command.split(), "--json")
    places = [str(damaged), str(world.out / "atif"), f"{backend.url}/v1/traces"]
    assert json.loads(done.stdout)["copies"] == places
    assert [place for place in places if place in done.stderr] == places
