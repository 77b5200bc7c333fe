"""A damaged store keeps all that can still be read, and says what it lost."""

import contextlib
import json
import lzma
import random
import signal
import sqlite3
import subprocess
import sys
import urllib.request

import pytest

from relay.store import facts, problems, removal, tags
from relay.store import repair as repairs
from relay.store.blobs import DamagedError, decompress
from relay.store.database import Database
from relay.store.location import inode_of, is_corruption, repair_marker
from relay.store.repair import KEPT_TABLES, repair, salvage
from relay.util.errors import RelayError
from support.calls import DIME, statuses
from support.checks import assert_whole, stored_captures
from support.logs import CLAUDE, imported, lay_out
from support.playback import FIXTURES
from support.rig import Rig, assistant, traces, user
from support.world import eventually, write

SESSIONS = [f"s{number}" for number in range(12)]


@pytest.fixture
def store(world):
    """A store with rows in each table that is kept, and with values that overflow their pages."""
    world.export_everything()
    words = random.Random(1)
    with Rig() as rig:
        for session in (*SESSIONS, "removed"):
            history = [{"role": "system", "content": "Be brief. " * 50}]
            for turn in range(4):
                history += [user(f"quokka {turn} {words.randbytes(words.choice((20, 3000))).hex()}")]
                rig.call(history, f"Answer {turn}", session=session)
                history += [assistant(f"Answer {turn}")]
    with contextlib.closing(Database(world.store)) as database:
        tags.change(database, "s1", ["good", "très bien"], removes=False)
        removal.remove(database, ["removed"])
    return world.store


def query(store, statement, *parameters):
    with contextlib.closing(sqlite3.connect(store)) as connection:
        return connection.execute(statement, parameters).fetchall()


def kept_rows(store):
    """Blobs that only derived rows use are not kept, so the captures are compared as they are read."""
    names = {name for (name,) in query(store, "SELECT name FROM sqlite_master")} & KEPT_TABLES.keys()
    rows = {name: query(store, f"SELECT * FROM {name}") for name in names - {"sessions", "blobs", "problems"}}
    return rows | {"sessions": query(store, "SELECT number, id, agent, captures FROM sessions")}


def prompts():
    return {session: [turn.prompt.text for turn in trace.turns] for session, trace in traces().items()}


def pages_of(store, name, kind="%"):
    try:
        found = query(store, "SELECT pageno FROM dbstat WHERE name LIKE ? AND pagetype LIKE ?", name, kind)
    except sqlite3.OperationalError:
        pytest.skip("this SQLite cannot list a table's pages")
    assert found
    return [page for (page,) in found]


def overwrite(store, pages, filler=bytes):
    with store.open("r+b") as file:
        size = int.from_bytes(file.read(18)[16:])
        for page in pages:
            file.seek((page - 1) * size)
            file.write(filler(size))


def zero_the_indexes(store):
    overwrite(store, [page for (page,) in query(store, "SELECT rootpage FROM sqlite_master WHERE type = 'index'")])


def zero_what_is_derived(store):
    names = [name for (name,) in query(store, "SELECT name FROM sqlite_master WHERE rootpage > 0")]
    overwrite(store, [page for name in names if name not in KEPT_TABLES for page in pages_of(store, name)])


def zero_the_header(store):
    store.write_bytes(bytes(100) + store.read_bytes()[100:])


def repaired(store):
    message = repair(store, inode_of(store))
    with contextlib.closing(Database(store)) as database:
        problems.check_integrity(database)
    return message


HARMLESS = {
    "indexes": zero_the_indexes,
    "derived tables": zero_what_is_derived,
    "search index": lambda store: overwrite(store, pages_of(store, "words_data"), random.Random(1).randbytes),
    "header": zero_the_header,
    "first page": lambda store: overwrite(store, [1]),
    "branches of captures": lambda store: overwrite(store, pages_of(store, "captures", "internal")),
    "branches of blobs": lambda store: overwrite(store, pages_of(store, "blobs", "internal")),
}


@pytest.mark.parametrize("damage", HARMLESS)
def test_a_report_repairs_damage_that_spared_the_record_and_loses_nothing(world, store, damage):
    before, said, listed = kept_rows(store), prompts(), world.json("search", "quokka", "--limit", "99")
    HARMLESS[damage](store)
    done = world.run("search", "quokka", "--limit", "99", "--json")
    assert "12 sessions kept, and nothing was lost" in done.stderr + world.run("export", "s0").stderr
    assert done.stdout.count('"session"') == len(listed) == 48
    assert kept_rows(store) == before
    assert prompts() == said
    assert [path.name for path in world.data.glob("relay.db*") if path.name[-4:] not in ("-wal", "-shm")] == [
        store.name
    ]


def test_rows_are_told_by_their_types_when_the_whole_schema_is_lost(store):
    before, said = kept_rows(store), prompts()
    overwrite(store, pages_of(store, "sqlite_schema"))
    assert "12 sessions kept. Lost: perhaps some" in repaired(store)
    after = kept_rows(store)
    for table in ("sessions", "captures", "cursors", "logs", "session_keys"):
        assert after[table] == before[table]
    assert set(after["tags"]) <= set(before["tags"])
    assert prompts() == said


def test_lost_captures_become_gaps_in_their_places(world, store):
    before = set(query(store, "SELECT * FROM captures"))
    overwrite(store, pages_of(store, "captures", "leaf")[2:3])
    damaged = store.read_bytes()
    message = repaired(store)
    after = set(query(store, "SELECT * FROM captures"))
    gaps = after - before
    assert 0 < len(gaps) < 20
    assert {row[:3] for row in gaps} == {(*row[:2], "gap") for row in before - after}
    assert f"Lost: {len(gaps)} captures, marked in" in message
    assert sum(row["lost_captures"] for row in world.json("sessions")) == len(gaps)
    assert [path.read_bytes() for path in world.data.glob("relay.db.corrupt-*[0-9]")] == [damaged]
    assert "data lost to damage" in world.run("doctor", code=None).stdout


@pytest.mark.parametrize("damage", ["leaf of blobs", "overflow of blobs", "truncation"])
def test_every_session_can_be_read_and_exported_after_texts_were_lost(world, store, damage):
    if damage == "truncation":
        store.write_bytes(store.read_bytes()[: max(pages_of(store, "blobs")) * 2048 - 5000])
    else:
        overwrite(store, pages_of(store, "blobs", damage.split()[0])[:1])
    assert "12 sessions kept. Lost: " in repaired(store)
    assert sum(row["model_calls"] for row in world.json("sessions")) >= (36 if damage == "truncation" else 48)
    for kind in ("atif", "bundle"):
        assert "repair" not in world.run("export", "--since", "2020-01-01", "--format", kind, "-o", kind).stderr


def test_lost_sessions_are_made_again_from_their_captures(store):
    before, said = kept_rows(store), prompts()
    overwrite(store, pages_of(store, "sessions"))
    assert "nothing was lost" in repaired(store)
    assert (kept_rows(store), prompts()) == (before, said)


def change_a_letter(store, table, column, letters):
    """Change one bit of a value, and leave every page well formed."""
    (value,) = next(row for row in query(store, f"SELECT CAST({column} AS BLOB) FROM {table}") if letters in row[0])
    changed = value.replace(letters, bytes([letters[0] ^ 1]) + letters[1:], 1)
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as connection:
        kind = connection.execute(f"SELECT typeof({column}) FROM {table}").fetchone()[0]
        update = f"UPDATE {table} SET {column} = CAST(? AS {kind}) WHERE CAST({column} AS BLOB) = ?"
        connection.execute(update, (changed, value))


@pytest.mark.parametrize(
    ("place", "outcome"),
    [
        (("blobs", "data", b"quokka"), "Lost: 1 stored text"),
        (("contents", "document", b"\x28\xb5"), "nothing was lost"),
        (("summaries", "runs", b"["), "nothing was lost"),
    ],
)
def test_one_changed_letter_is_found_and_repaired(world, store, place, outcome):
    change_a_letter(store, *place)
    with pytest.raises(sqlite3.Error) as found:
        problems.inspect(store, 0)
    assert is_corruption(found.value)
    assert outcome in world.run("recover").stderr


def test_a_capture_with_any_bit_changed_is_never_read_as_another(store):
    (document,) = query(store, "SELECT document FROM captures")[0]
    for bit in range(8 * len(document)):
        changed = (int.from_bytes(document) ^ 1 << bit).to_bytes(len(document))
        with contextlib.suppress(DamagedError):
            assert decompress(changed) == decompress(document)


def test_a_run_that_meets_a_damaged_content_has_it_repaired_and_stores_its_captures(store):
    damage = "UPDATE contents SET document = x'00'; UPDATE summaries SET tracker_version = 0, indexed = 0"
    with contextlib.closing(sqlite3.connect(store)) as connection:
        connection.executescript(damage)
    with Rig() as rig:
        rig.call([user("More")], "Yes", session="s0")
    assert "captures spooled" not in rig.problems
    assert "nothing was lost" in rig.problems["corrupt store"]["cause"]


def test_a_changed_id_is_put_right_from_the_sessions_captures(store):
    said = prompts()
    change_a_letter(store, "sessions", "id", b"s7")
    assert "nothing was lost" in repaired(store)
    assert prompts() == said


def test_every_table_is_either_salvaged_or_made_again(store):
    made_again = {*facts.ROW_TABLES, "summaries", "contents", "checkpoints", "uses", "seen_files", "sqlite_sequence"}
    tables = query(store, "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'words%'")
    assert {name for (name,) in tables} - made_again <= KEPT_TABLES.keys()


def test_lost_tags_are_said(store):
    overwrite(store, pages_of(store, "tags"))
    assert "Lost: perhaps some tags." in repaired(store)


def test_a_shared_text_outlives_the_removal_of_one_session_after_its_uses_were_lost(world, store):
    said = prompts()
    overwrite(store, pages_of(store, "uses"))
    repaired(store)
    world.run("rm", "s0", "--yes")
    assert prompts() == {session: texts for session, texts in said.items() if session != "s0"}


def test_rm_repairs_the_store_before_it_deletes(world, store):
    overwrite(store, pages_of(store, "captures", "leaf")[-2:-1])
    said = world.run("rm", "s0", "--yes").stderr
    assert "deleted 1 session" in said
    assert "a copy may remain in " + str(next(world.data.glob("relay.db.corrupt-*"))) in said


def test_the_log_of_a_killed_writer_is_salvaged_too(world, store, provider):
    before = stored_captures(world)
    roots = [page for (page,) in query(store, "SELECT rootpage FROM sqlite_master WHERE name LIKE '%tags'")]
    gateway = world.gateway(provider.url)
    gateway.chat("In the log", "new")
    eventually(lambda: stored_captures(world) == before + 2)
    gateway.stop(signal.SIGKILL)
    overwrite(store, roots)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repairs, "_await_last_writer", lambda _: None)  # its connection would empty the log first
        assert store.with_name("relay.db-wal").stat().st_size
        repaired(store)
    assert prompts()["new"] == ["In the log"]


@pytest.mark.parametrize("damage", [zero_the_header, zero_what_is_derived])
def test_a_store_of_an_older_format_is_repaired_and_migrated(world, damage):
    old = lzma.decompress((FIXTURES / "stores/format-1-exported.db.xz").read_bytes())
    write(world.store, old)
    said = prompts()
    world.store.unlink()
    write(world.store, old)
    damage(world.store)
    assert "nothing was lost" in repaired(world.store)
    assert prompts() == said


def test_doctor_names_the_damage_and_recover_repairs_it(world, store):
    overwrite(store, pages_of(store, "words_data", "leaf")[-1:])
    (found,) = [check for check in world.json("doctor", code=1)["checks"] if check["name"] == "store"]
    assert "is damaged" in found["detail"]
    assert "nothing was lost" in world.run("recover").stderr
    assert "is damaged" not in world.run("doctor", code=None).stdout


@pytest.mark.slow
def test_a_run_that_meets_damage_goes_on_with_its_session_and_exports_nothing_twice(world, provider):
    world.export_everything()
    with world.gateway(provider.url) as gateway:
        gateway.chat("Old", "s")
    zero_the_indexes(world.store)
    with world.gateway(provider.url) as gateway:
        gateway.chat("New", "s")
        eventually(lambda: "nothing was lost" in gateway.log)
    world.run("recover")
    assert_whole(world, ["Old", "New"])


@pytest.mark.slow
def test_calls_go_through_and_are_kept_while_another_process_repairs(world, provider, monkeypatch):
    world.export_everything()
    with world.gateway(provider.url) as gateway:
        gateway.chat("Before", "s")
        gateway.await_calls(1)

        def salvage_while_the_agent_works(*arguments):
            losses = salvage(*arguments)
            gateway.chat("During", "s")
            eventually(lambda: "being repaired" in gateway.log)
            gateway.chat("Still", "s")
            return losses

        monkeypatch.setattr(repairs, "salvage", salvage_while_the_agent_works)
        repaired(world.store)
        gateway.chat("After", "s")
        eventually(lambda: [row["model_calls"] for row in world.json("sessions")] == [4])
    world.run("recover")
    assert_whole(world, ["Before", "During", "Still", "After"])
    assert world.json("sessions")[0]["lost_captures"] == 0


@pytest.mark.slow
def test_a_budget_repairs_the_store_and_still_counts_what_was_spent(world, provider):
    with world.gateway(provider.url) as gateway:
        assert statuses(gateway, 2) == [200, 200]
    overwrite(world.store, pages_of(world.store, "charges"))
    world.user_config(f"policy.day.max_calls = 3\n{DIME}")
    with world.gateway(provider.url) as gateway:
        assert statuses(gateway, 2) == [200, 400]


@pytest.mark.slow
def test_the_page_repairs_damage_and_follows_anothers_repair(world, store):
    overwrite(store, pages_of(store, "words_data"))
    page = world.spawn("ui", "--no-open", stdout=subprocess.PIPE, text=True)
    with page.stdout:
        url = page.stdout.readline().strip()

    def asked(question):
        with urllib.request.urlopen(url.replace("/?", f"/api/{question}&limit=99&")) as answer:
            return json.load(answer)

    assert len(asked("search?text=quokka")) == 48
    repaired(store)
    world.run("rm", "s0", "--yes")
    assert asked("sessions?text=")["total"] == 11


def test_a_connection_to_the_replaced_file_cannot_write(store):
    with contextlib.closing(Database(store)) as stale:
        repaired(store)
        with pytest.raises(sqlite3.Error) as refusal:
            tags.change(stale, "s2", ["lost"], removes=False)
    assert is_corruption(refusal.value)


@pytest.mark.parametrize("step", ["salvage", "write_atomically", "Path.rename"])
def test_the_next_command_finishes_a_repair_that_was_killed(world, store, step):
    before = kept_rows(store)
    zero_the_indexes(store)
    script = f"""import os, sys
from relay.store import repair
repair.{step} = lambda *_: os._exit(9)
store = repair.Path(sys.argv[1])
repair.repair(store, store.stat().st_ino)"""
    assert subprocess.run([sys.executable, "-c", script, store], env=world.env).returncode == 9
    assert "nothing was lost" in world.run("sessions").stderr
    assert kept_rows(store) == before
    assert not repair_marker(store).exists()


def test_a_repair_that_fails_leaves_the_store_as_it_was(world, store, monkeypatch):
    def fill_the_disk(*_):
        raise sqlite3.OperationalError("database or disk is full")

    zero_the_indexes(store)
    damaged = store.read_bytes()
    monkeypatch.setattr(repairs, "salvage", fill_the_disk)
    with pytest.raises(RelayError, match="disk is full"):
        repaired(store)
    assert {path.name: path.read_bytes() for path in world.data.glob("relay.db*")} == {store.name: damaged}


def test_random_damage_leaves_a_sound_store_that_holds_nothing_made_up(store):
    whole, captures = store.read_bytes(), set(query(store, "SELECT session, position, kind FROM captures"))
    for seed in range(20):
        chance, data = random.Random(seed), bytearray(whole)
        for _ in range(5):
            start, size = chance.randrange(100, len(data) - 4096), chance.choice((64, 512, 4096))
            data[start : start + size] = chance.choice((bytes, chance.randbytes))(size)
        store.write_bytes(data)
        repaired(store)
        found = set(query(store, "SELECT session, position, kind FROM captures WHERE kind != 'gap'"))
        assert found <= captures, seed
        assert len(found) > len(captures) / 2, seed


@pytest.mark.parametrize("damage", ["indexes", "derived tables", "header"])
def test_an_import_is_whole_after_a_repair_though_its_blobs_are_in_blocks(world, damage):
    lay_out(world.home, CLAUDE)
    imported()
    before = world.run("export", "last", "--format", "atif").stdout
    HARMLESS[damage](world.store)
    repaired(world.store)
    assert world.run("export", "last", "--format", "atif").stdout == before
