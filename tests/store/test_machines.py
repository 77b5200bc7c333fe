"""Full disks, network disks, and an SQLite that will not do."""

import contextlib
import json
import lzma
import random
import sqlite3
import subprocess

import pytest

from relay.store import location
from relay.store.database import Database
from relay.util.errors import RelayError
from support.playback import FIXTURES
from support.rig import Rig, only_trace, user
from support.world import write

OWN_MOUNTS = ["unshare", "--mount", "--map-root-user", "sh", "-c"]


def on_a_small_disk(world, free_kib, *commands):
    """Runs each on a copy of the store, and returns its exit code, stdout and stderr. `N.files` has the store."""
    (world.project / "disk").mkdir()
    if subprocess.run(["sh", "-c", '"$@" "mount -t tmpfs none disk"', "sh", *OWN_MOUNTS], env=world.env).returncode:
        pytest.skip("this system gives no mount namespace")
    script = f"""mount -t tmpfs -o size=16m none disk && cp {world.store} disk/ || exit 1
        cat /dev/zero >disk/fill 2>/dev/null; truncate -s -{free_kib}K disk/fill
        export NEMO_RELAY_DATA_DIR=$PWD/disk
    """
    for number, command in enumerate(commands):
        script += f"{world.relay} {command} >{number}.out 2>{number}.err; echo $? >{number}.code\n"
        script += f"cat disk/relay.db* >{number}.files\n"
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
    with contextlib.closing(Database(world.store)) as database:
        largest = "SELECT data FROM blobs JOIN uses ON blob = id WHERE session = ? ORDER BY length(data) DESC"
        text = database.value(largest, database.number_of("s7"))

    def holds_the_text(path):
        data = path.read_bytes()
        return any(text[start : start + 20] in data for start in range(100, len(text) - 20, 1000))

    assert holds_the_text(world.store)
    rm, prune, sessions = on_a_small_disk(
        world, 700, "rm -y s7 --json", "prune -y --older-than 0d --json", "sessions --json"
    )
    assert rm[0] == "0"
    assert json.loads(rm[1])["deleted"] == ["s7"]
    is_compacted = made_by == "this version"  # a file of format 1 cannot shrink, so nothing makes room there
    assert json.loads(rm[1])["is_compacted"] == ("no room to compact" not in rm[2]) == is_compacted
    assert not (is_compacted and holds_the_text(world.project / "0.files"))
    assert not holds_the_text(world.project / "1.files")
    done = json.loads(prune[1])
    assert (prune[0], len(done["deleted"]), done["not_deleted"], sessions[1]) == ("0", 29, [], "[]")
    assert json.loads(rm[1])["bytes_freed"] + done["bytes_freed"] > large_store / 2


@pytest.fixture
def old_store(world):
    """A store of the second release, with a search index of two megabytes."""
    write(world.store, lzma.decompress((FIXTURES / "stores/format-4.db.xz").read_bytes()))
    words = " ".join(random.Random(number).randbytes(40).hex() for number in range(25_000))
    with contextlib.closing(sqlite3.connect(world.store, isolation_level=None)) as store:
        store.execute("INSERT INTO words (rowid, text) VALUES (1000000, ?)", (f"{words} zebraquokka",))
        return store.execute("SELECT count(*) FROM sessions").fetchone()[0]


def test_a_migration_leaves_none_of_the_old_search_index(world, old_store):
    assert b"ebraquokka" in world.store.read_bytes()
    Database(world.store).close()
    assert b"ebraquokka" not in world.store.read_bytes()


def test_a_migration_needs_less_room_than_it_frees(world, old_store):
    ((code, listed, _),) = on_a_small_disk(world, 1024, "sessions --json")
    assert (code, len(json.loads(listed))) == ("0", old_store)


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
