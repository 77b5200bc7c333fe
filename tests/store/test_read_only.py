"""Reports on a store that cannot be written, as in an agent's sandbox."""

import contextlib
import copy
import json
import signal
import subprocess
import sys
import urllib.request

import pytest

from relay.store import sessions, tags
from relay.store.database import Database, open_for_reading
from relay.store.sessions import Filter
from relay.util.errors import RelayError
from support.rig import Rig, user
from support.transcripts import Transcript
from support.world import eventually, snapshot, write

pytestmark = pytest.mark.slow


@pytest.fixture
def sandboxed(world):
    """Runs relay where the store, the project and every temporary folder are mounted read-only."""
    with Rig() as rig:
        rig.call([user("An old quokka")], "Answer", session="old")
    script = f"""#!/bin/sh
exec unshare --mount --map-root-user sh -c '
    for folder in /var/tmp /usr/tmp /tmp {world.root}; do
        test -d $folder || continue
        mount --rbind $folder $folder && mount -o remount,bind,ro $folder || exit 99
    done
    cd "$PWD" && ! touch {world.data}/file 2>/dev/null && exec "$@"' sh {world.relay} "$@"
"""
    sandboxed = copy.copy(world)
    sandboxed.relay = str(write(world.bin / "sandboxed", script, 0o755))
    if sys.platform != "linux" or sandboxed.run("--version", code=None).returncode:
        pytest.skip("this system gives no mount namespace")
    return sandboxed


def found(world, word):
    return sorted({hit["session"] for hit in world.json("search", word)})


def test_every_report_gives_what_it_gives_outside(world, sandboxed):
    assert [path.name for path in world.data.glob("relay.db*")] == ["relay.db"]
    reports = ["sessions", "usage", "search quokka", "show old", "explain old", "status old", "export old", "tag old"]
    for command in map(str.split, reports):
        inside = sandboxed.run(*command)
        assert (inside.stdout, inside.stderr) == (world.run(*command).stdout, "")


def test_a_live_writers_latest_calls_are_seen(world, sandboxed, provider):
    with world.gateway(provider.url) as gateway:
        gateway.chat("A new quokka", "new")
        eventually(lambda: found(world, "quokka") == ["new", "old"])
        assert found(sandboxed, "quokka") == ["new", "old"]
        assert sandboxed.run("sessions").stderr == ""


@pytest.mark.parametrize("has_shm", [True, False])
def test_a_killed_writers_log_is_read_and_the_report_says_that_it_is_behind(world, sandboxed, provider, has_shm):
    gateway = world.gateway(provider.url)
    gateway.chat("A new quokka", "new")
    eventually(lambda: found(world, "quokka") == ["new", "old"])
    gateway.stop(signal.SIGKILL)
    if not has_shm:
        (world.data / "relay.db-shm").unlink()
    assert (world.data / "relay.db-wal").stat().st_size
    assert found(sandboxed, "quokka") == ["new", "old"]
    assert "1 unfinished run could not be recovered" in sandboxed.run("sessions").stderr


def test_sessions_that_are_not_indexed_are_counted(world, sandboxed):
    with contextlib.closing(Database(world.store)) as database:
        database.execute("UPDATE summaries SET tracker_version = 0")
    assert "1 session could not be indexed" in sandboxed.run("search", "quokka").stderr
    world.run("recover")
    assert sandboxed.run("search", "quokka").stderr == ""


@pytest.mark.parametrize("command", ["rm -y old", "prune -y --older-than 2999-01-01", "tag old good", "rebuild"])
def test_a_command_that_writes_says_why_it_cannot(sandboxed, command):
    assert "is read-only here" in sandboxed.run(*command.split(), code=1).stderr


def test_a_store_that_does_not_exist_is_empty(world, sandboxed):
    world.store.unlink()
    assert sandboxed.json("sessions") == []


def test_the_page_sees_a_writer_that_starts_after_it(world, sandboxed, provider):
    page = sandboxed.spawn("ui", "--no-open", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    url = next(word for line in page.stdout for word in line.split() if word.startswith("http://"))

    def listed():
        with urllib.request.urlopen(url.replace("/?", "/api/sessions?limit=9&")) as answer:
            return sorted(row["id"] for row in json.load(answer)["sessions"])

    assert listed() == ["old"]
    with world.gateway(provider.url) as gateway:
        gateway.chat("Hi", "new")
        eventually(lambda: listed() == ["new", "old"])
    page.stdout.close()


@pytest.fixture
def unwritable(world, monkeypatch):
    with Rig() as rig:
        for name in "abc":
            rig.call([user("Hi")], "Hello", session=name)
    monkeypatch.setattr("relay.store.location.is_writable", lambda _: False)


def test_a_current_store_is_neither_copied_nor_changed(world, unwritable):
    before = snapshot(world.data)
    with contextlib.closing(open_for_reading(world.store)) as database:
        assert database.execute("PRAGMA database_list").fetchone()[2] == str(world.store)
        assert sessions.total(database, Filter()) == 3
        assert snapshot(world.data) == before


def test_rows_read_while_a_writer_changes_the_file_are_refused(world, unwritable):
    with contextlib.closing(open_for_reading(world.store)) as database:
        rows = database.execute("SELECT id FROM sessions")
        next(rows)
        with contextlib.closing(Database(world.store)) as writer:
            tags.change(writer, "a", ["good"], removes=False)
        with pytest.raises(RelayError, match="Try again"):
            list(rows)
        assert list(tags.by_session(database).values()) == [["good"]]


def test_a_report_says_that_it_is_behind_the_followed_logs(world, sandboxed):
    world.run("import")
    assert "behind" not in sandboxed.run("sessions").stderr
    log = Transcript(world.home / ".claude").turn()
    done = sandboxed.run("sessions")
    assert ("read-only here, so what is new" in done.stderr, log.id in done.stdout) == (True, False)
