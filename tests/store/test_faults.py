"""A store that is locked, corrupt, shared or of another version."""

import contextlib
import sqlite3

import pytest

from relay.store import schema
from relay.store.database import Database
from support.checks import assert_whole, failing, said
from support.rig import Rig, only_trace, user
from support.world import eventually, snapshot

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("until_exit", [False, True])
def test_a_locked_store_stalls_no_call_and_loses_nothing(world, provider, until_exit):
    world.export_everything()
    with world.gateway(provider.url) as gateway, contextlib.closing(Database(world.store)) as other:
        other.execute("BEGIN EXCLUSIVE")
        gateway.chat("Hi", "s")
        eventually(lambda: failing(gateway) == ["store"] and world.exports().trajectories)
        if until_exit:
            gateway.stop()
            assert "captures spooled" in gateway.log
        other.execute("ROLLBACK")
    world.run("sessions")
    assert_whole(world, ["Hi"])
    assert world.json("sessions")[0]["model_calls"] == 1


@pytest.mark.parametrize("damage", ["not a database", "overwritten pages"])
def test_a_store_with_nothing_left_to_read_is_set_aside(world, provider, damage):
    with Rig() as rig:
        rig.call([user("Old")], "Answer")
    good = world.store.read_bytes()
    broken = b"rubbish" * 999 if damage == "not a database" else good[:4096] + b"\xff" * (len(good) - 4096)
    world.store.write_bytes(broken)
    with world.gateway(provider.url) as gateway:
        gateway.chat("New")
        eventually(lambda: "The damaged file is kept" in gateway.log)
    assert [path.read_bytes() for path in world.data.glob("relay.db.corrupt-*[0-9]")] == [broken]
    assert only_trace().title == "New"


def test_eight_wrappers_share_one_store(world, provider):
    world.export_everything()
    world.program(
        "app",
        """import json, os, sys, urllib.request
for number in range(15):
    body = json.dumps({"messages": [{"role": "user", "content": f"{sys.argv[1]} {number}"}]}).encode()
    headers = {"x-nemo-relay-session-id": sys.argv[1]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
""",
    )
    runs = [world.spawn("run", "--openai-base-url", provider.url, "--", "app", f"run-{number}") for number in range(8)]
    assert [run.wait(120) for run in runs] == [0] * 8
    assert [row["model_calls"] for row in world.json("sessions")] == [15] * 8
    assert [len(said(each, "agent")) for each in world.exports().trajectories] == [15] * 8


def test_a_store_from_a_newer_version_is_refused_and_left_untouched(world):
    with contextlib.closing(Database(world.store)) as database:
        database.execute(f"PRAGMA user_version = {schema.VERSION + 1}")
    before = snapshot(world.data)
    for command in (["--bind", "127.0.0.1:0"], ["run", "--", "true"], ["sessions"]):
        assert "newer version of relay" in world.run(*command, code=1).stderr
    assert snapshot(world.data) == before


def test_migrations_run_in_order_and_whole_or_not_at_all(world, monkeypatch):
    with Rig() as rig:
        rig.call([user("Hi")], "Hello")
    for later, opens in (("this is not SQL", False), ("INSERT INTO later VALUES (1)", True)):
        with monkeypatch.context() as patch:
            patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ("CREATE TABLE later (n)",), (later,)])
            patch.setattr(schema, "VERSION", len(schema.MIGRATIONS))
            with contextlib.nullcontext() if opens else pytest.raises(sqlite3.Error):
                assert only_trace().title == "Hi"
