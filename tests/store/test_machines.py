"""Full disks, network disks, and an SQLite that will not do."""

import contextlib
import json
import random
import sqlite3
import subprocess

import pytest

from relay.store import location
from relay.store.database import Database
from relay.util.errors import RelayError
from support.rig import Rig, only_trace, user

OWN_MOUNTS = ["unshare", "--mount", "--map-root-user", "sh", "-c"]


def on_a_small_disk(world, free_kib, *commands):
    """Runs each on a copy of the store, and returns its exit code, stdout and stderr."""
    (world.project / "disk").mkdir()
    if subprocess.run(["sh", "-c", '"$@" "mount -t tmpfs none disk"', "sh", *OWN_MOUNTS], env=world.env).returncode:
        pytest.skip("this system gives no mount namespace")
    script = f"""mount -t tmpfs -o size=16m none disk && cp {world.store} disk/ || exit 1
        cat /dev/zero >disk/fill 2>/dev/null; truncate -s -{free_kib}K disk/fill
        export NEMO_RELAY_DATA_DIR=$PWD/disk
    """
    for number, command in enumerate(commands):
        script += f"{world.relay} {command} >{number}.out 2>{number}.err; echo $? >{number}.code\n"
    subprocess.run([*OWN_MOUNTS, script], env=world.env, cwd=world.project, check=True)
    return [
        [(world.project / f"{number}.{part}").read_text().strip() for part in ("code", "out", "err")]
        for number in range(len(commands))
    ]


@pytest.fixture
def large_store(world):
    words = random.Random(1)
    with Rig() as rig:
        for number in range(30):
            rig.call([user(" ".join(f"w{words.getrandbits(14):x}" for _ in range(15000)))], "Yes", session=f"s{number}")
    return world.store.stat().st_size


@pytest.mark.parametrize("made_by", ["this version", "format 1"])
def test_rm_and_prune_work_with_little_room_and_say_what_they_did(world, large_store, made_by):
    if made_by == "format 1":
        with contextlib.closing(sqlite3.connect(world.store)) as store:
            store.executescript("PRAGMA auto_vacuum = NONE; VACUUM")
    rm, prune, sessions = on_a_small_disk(
        world, 700, "rm -y s7 --json", "prune -y --older-than 0d --json", "sessions --json"
    )
    assert rm[0] == "0"
    assert json.loads(rm[1])["deleted"] == ["s7"]
    if made_by == "format 1":  # its file cannot shrink, so dropping the search index makes no room
        assert "no room to compact" in rm[2]
    done = json.loads(prune[1])
    assert (prune[0], len(done["deleted"]), done["not_deleted"], sessions[1]) == ("0", 29, [], "[]")
    assert json.loads(rm[1])["bytes_freed"] + done["bytes_freed"] > large_store / 2


@pytest.mark.parametrize("free_kib", [0, 48])
def test_with_no_room_at_all_nothing_is_deleted_and_one_line_says_why(world, large_store, free_kib):
    ((code, _, said),) = on_a_small_disk(world, free_kib, "rm -y s7")
    assert code == "1"
    assert "deleted 1" not in said
    assert "megabyte" in said.splitlines()[-1]


def test_a_repair_that_finds_no_room_says_so_and_leaves_the_store(world, large_store):
    world.store.write_bytes(bytes(100) + world.store.read_bytes()[100:])
    for code, _, said in on_a_small_disk(world, 700, "sessions", "sessions"):
        assert code == "1"
        assert "could not be repaired: database or disk is full" in said


def test_a_store_on_a_network_disk_does_without_shared_memory(world, monkeypatch):
    monkeypatch.setattr(location, "_mounts", lambda: [("/", "ext4"), (str(world.home), "nfs4"), ("/srv", "ext4")])
    with Rig() as rig:
        rig.call([user("Hi")], "Hello")
    with contextlib.closing(Database(world.store)) as database:
        assert database.value("PRAGMA journal_mode") == "delete"
    assert (only_trace().title, rig.problems) == ("Hi", {})
    assert "network disk (nfs4)" in location.advice_for(world.store)
    assert location.network_disk_of(world.project) == ""


def test_this_machines_disks_are_listed():
    assert "/" in dict(location._mounts())


def test_an_old_sqlite_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(RelayError, match=r"relay needs 3\.24"):
        location.check_sqlite.__wrapped__()
