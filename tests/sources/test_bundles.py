"""A bundle carries sessions to another store, and is trusted in nothing."""

import json
import random
import re
import shutil
import subprocess
import sys

import pytest

from relay.sources.bundles import VERSION
from relay.util.compression import zstd
from relay.wrapper.registry import REGISTRY
from support.checks import everything_kept
from support.logs import CLAUDE, HERMES, imported, lay_out
from support.playback import FIXTURES, rows_of
from support.rig import Rig, traces
from support.values import ODD_VALUES, places_in
from support.world import World, write

HEADER = {"format": "relay-bundle", "version": 1}
SECRET = "sk-ant-api03-" + "Zq9xT2" * 14


@pytest.fixture
def teammate(tmp_path, world):
    return World(tmp_path / "teammate", world.is_warm)


def converse(turns, session="s", answer="Answer", since=0):
    with Rig(1_798_000_000_000_000 + since * 10**9) as rig:
        rig.converse(range(since, turns), session, answer)


def exported(world, *sessions, name="run.relay"):
    world.run("export", *sessions, "-o", path := world.root / name)
    return path


def lines_of(path):
    return list(map(json.loads, zstd.decompress(path.read_bytes()).splitlines()))


def bundle(world, lines):
    text = "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines)
    return write(world.root / "made.relay", zstd.compress(text.encode()))


def hook(payload):
    data = {"agent": "hermes", "payload": payload, "headers": {}, "gateway": {}}
    return {"capture": "hook", "at": 10**15, "is": {"placement": {"session": "x"}, "data": data}}


@pytest.mark.slow
def test_every_report_and_export_is_equal_there(world, teammate):
    with Rig() as rig:
        rig.play(rows_of("codex-nested"), "both")
    lay_out(world.home, CLAUDE)
    lay_out(world.home, HERMES)
    imported()
    sessions = list(traces())
    path = exported(world, *sessions)
    assert "would import 3 sessions" in teammate.run("import", path, "--dry-run").stderr
    assert teammate.json("import", path)["new"] == 3
    assert teammate.json("usage") == []  # it is not the teammate's spend
    commands = [["sessions", "--json"], ["search", "notes", "--json"]]
    for session in sessions:
        commands += [["show", session], ["show", session, "--call", "2", "--json"], ["explain", session, "--json"]]
        commands += [["export", session, "--format", name] for name, spec in REGISTRY.formats.items() if spec.is_text]
    for command in commands:
        code = None if "chat" in command else 0  # a session may have no whole conversation
        own = world.run(*command, code=code)
        assert own.returncode == 0 or "no conversation is whole" in own.stderr, command
        theirs = teammate.run(*command, code=own.returncode).stdout
        assert re.sub(r'\s*"own_spend": ?false,', "", theirs) == own.stdout, command
    assert teammate.json("import", path)["unchanged"] == 3
    assert world.json("import", exported(teammate, *sessions))["unchanged"] == 3


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_released_bundle_opens_whole(world, version):
    world.run("import", FIXTURES / f"bundles/format-{version}.relay")
    rows = {
        row["agent"]: (row["model_calls"], row["prompt_tokens"], row["subagents"]) for row in world.json("sessions")
    }
    assert rows == {"claude-code": (12, 12_775, 2), "codex": (8, 30_796, 2), "hermes": (15, 206_441, 2)}
    assert len(traces()) == 3


def test_it_holds_only_its_sessions_masked(world):
    converse(1, answer=f"The key is {SECRET}")
    converse(1, "other", answer="Private words")
    text = json.dumps(lines_of(exported(world, "s")))
    assert [each in text for each in ("The key is", SECRET, "Private words")] == [True, False, False]


@pytest.mark.parametrize("setting", ["patterns = ['ACME-\\d+']", "metadata_only = true"])
def test_the_receivers_masking_applies_and_a_later_bundle_still_adds(world, teammate, setting):
    world.user_config('[[components]]\nkind = "masking"\nenabled = false', "plugins.toml")
    teammate.export_everything(more=f'[[components]]\nkind = "masking"\nconfig.{setting}')
    for turns in (1, 2):
        converse(turns, answer=f"ACME-123456 has {SECRET}", since=turns - 1)
        path = exported(world, "s")
        assert SECRET in json.dumps(lines_of(path))
        assert teammate.json("import", path, "--export")["model_calls"] == 1
    kept = everything_kept(teammate)
    assert [each in kept for each in ("ACME-123456", SECRET, "total_prompt_tokens")] == [False, False, True]


def test_a_session_whose_id_the_receiver_masks_comes_in_once(world, teammate):
    converse(1, "ACME-123456")
    path = exported(world, "ACME-123456")
    teammate.user_config("[[components]]\nkind = 'masking'\nconfig.patterns = ['ACME-\\d+']", "plugins.toml")
    assert [teammate.json("import", path)["new"] for _ in range(2)] == [1, 0]
    assert "ACME-123456" not in everything_kept(teammate)


def test_a_later_bundle_adds_and_another_recording_is_refused(world, teammate):
    converse(2)
    earlier = exported(world, "s", name="earlier.relay")
    teammate.run("import", earlier)
    converse(3, since=2)
    assert "added to 1 session, with 1 model call" in teammate.run("import", exported(world, "s")).stderr
    assert "nothing is new" in teammate.run("import", earlier).stderr
    shutil.rmtree(world.data)
    converse(4, answer="Another")
    assert "first run: relay rm s" in teammate.run("import", exported(world, "s"), code=1).stderr
    assert teammate.json("sessions")[0]["model_calls"] == 3


def test_a_removed_session_comes_back_only_from_a_bundle_that_is_named(world):
    converse(1)
    path = exported(world, "s", name="bundles/run.relay")
    world.run("rm", "s", "--yes")
    assert imported(path.parent).outcome.removed == ["s"]
    assert imported(path.rename(path.with_suffix(".bin"))).outcome.changed == ["s"]


def test_an_opened_bundle_has_no_name_on_the_disk_for_a_kill_to_leave(world):
    converse(1, answer=random.Random(1).randbytes(4_000_000).hex())  # more than SQLite keeps in memory
    (folder := world.root / "tmp").mkdir()
    source = """import os, pathlib, sys
from relay.sources.bundles import opened
from relay.wrapper.registry import REGISTRY
with opened(pathlib.Path(sys.argv[1]), REGISTRY): os.kill(os.getpid(), 9)"""
    argv = [sys.executable, "-c", source, exported(world, "s")]
    assert subprocess.run(argv, env=world.env | {"TMPDIR": str(folder)}).returncode == -9
    assert list(folder.iterdir()) == []


def doubling(times):
    values = [{"value": n + 1, "is": [{"\0v": n}, {"\0v": n}]} for n in range(1, times)]
    return [{"value": 1, "is": "a" * 1000}, *values, hook({"x": {"\0v": times}})]


def chained(times):
    return [{"value": 1, "is": "a"}, *({"value": n + 1, "is": [{"\0v": n}]} for n in range(1, times))]


REFUSED = {
    "newer relay": [HEADER | {"version": VERSION + 1}],
    "is no bundle": [{"format": "other"}],
    "larger than 256 MiB": [HEADER, *doubling(40)],
    "64 GiB": [HEADER, *doubling(17), *[hook({"x": {"\0v": 17}})] * 1100],
    "deeper than 200": [HEADER, *chained(500)],
    "damaged at line 2": [HEADER, "[" * 100_000],
    "damaged at line 3: it lacks 7": [HEADER, hook({}), {"value": 7, "is": [{"\0v": 7}]}],
    "wrong type": [HEADER, hook({}) | {"at": "noon"}],
    "does not know": [HEADER, hook({}) | {"capture": "hologram"}],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_bundle_is_refused_whole(world, cause):
    (error,) = imported(bundle(world, REFUSED[cause])).errors
    assert (cause in error, traces()) == (True, {}), error


def test_the_limits_on_length(world, monkeypatch):
    converse(2)
    path = exported(world, "s")
    for name, cause in (("MOST_LINES", "more than 3 lines"), ("MOST_BYTES", "once decompressed")):
        monkeypatch.setattr(f"relay.sources.bundles.{name}", 3)
        assert cause in imported(path).errors[0]


@pytest.mark.parametrize(
    "harm", [lambda data: data[:-9], lambda data: data[:90] + b"\0" * 9 + data[99:], lambda _: b""]
)
def test_a_bundle_that_was_harmed_on_its_way(world, teammate, harm):
    converse(2)
    path = exported(world, "s")
    path.write_bytes(harm(path.read_bytes()))
    assert "no bundle" in teammate.run("import", path, code=1).stderr
    assert teammate.json("sessions") == []


@pytest.mark.parametrize("seed", range(25))
def test_a_changed_bundle_is_refused_or_leaves_every_report_working(world, seed):
    chance, lines = random.Random(seed), lines_of(FIXTURES / "bundles/format-1.relay")
    places = [place for line in lines[1:] if "capture" in line for place in places_in(line)]
    for holder, key in chance.sample(places, 2):
        holder[key] = chance.choice(ODD_VALUES)
    result = imported(bundle(world, lines), may_fault=True)
    assert bool(result.errors) != bool(result.outcome.changed)
    assert {row["id"] for row in world.json("sessions")} == set(result.outcome.changed)
