"""`relay import`, on the logs that three releases of each agent wrote."""

import json
import os
import shutil
from datetime import datetime

import pytest

from relay.store.captures import pages_of
from relay.util.compression import zstd
from support import conversations as talk
from support.checks import assert_coherent, everything_kept
from support.logs import CLAUDE, CODEX, HERMES, RELEASES, as_lines, imported, lay_out, logged, own_rows
from support.rig import Rig, only_trace, reader, traces, user
from support.world import snapshot, write

SECRET = "sk-ant-api03-" + "Zq9xT2" * 14
# Calls, prompt tokens and completion tokens, as the provider served them, less the side calls that a log lacks.
SERVED = {
    "claude-2.0.30": (18, 19_665, 405),
    "claude-2.1.100": (10, 11_665, 245),
    CLAUDE: (12, 12_775, 355),
    "codex-0.63.0": (7, 906_554, 202),
    "codex-0.130.0": (10, 909_887, 271),
    CODEX: (10, 909_887, 271),
    "hermes-0.13.0": (13, 204_886, 338),
    "hermes-0.17.0": (13, 204_886, 338),
    HERMES: (15, 206_441, 413),
}


def used(world):
    rows = world.json("sessions")
    return tuple(sum(row[key] for row in rows) for key in ("model_calls", "prompt_tokens", "completion_tokens"))


def replaced(release, old, new):
    return json.loads(json.dumps(logged(release)).replace(old, new))


def write_a_copy(own, release):
    """With one more turn. Returns its id."""
    copy_id = talk.CLAUDE_SESSION.replace("5e55", "0001")
    rows = [row | {"sessionId": copy_id} for row in own_rows(logged(release))]
    reply = [row for row in rows if row["type"] == "assistant"][-1]
    later = {"timestamp": "2027-01-01T00:00:00Z", "sessionId": copy_id}
    rows.append(later | {"type": "user", "uuid": "u", "message": {"role": "user", "content": "One more."}})
    rows.append(reply | later | {"uuid": "a", "message": reply["message"] | {"id": "msg_new"}})
    write(own.with_stem(copy_id), as_lines(rows))
    return copy_id


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_comes_in_whole_and_once(world, release):
    lay_out(world.home, release)
    before = snapshot(world.home)
    result = imported()
    assert (result.skipped.unknown_rows, result.skipped.files, result.skipped.damaged_rows) == ({}, {}, 0)
    assert result.outcome.model_calls == SERVED[release][0]
    assert imported().outcome.changed == []
    assert used(world) == SERVED[release]
    assert {path: path.read_bytes() for path in before} == before
    (trace,) = [each for each in traces().values() if each.turns]
    shape = talk.shape_of(trace)
    assert sorted(prompt for prompt, *_ in shape.turns) == [talk.DELEGATE, talk.READ, talk.FINISH]
    helpers = 0 if release == "codex-0.63.0" else 1 if release.startswith("codex") else 2
    assert [answer for _, answer, _ in shape.subagents] == ["Four words.", "Two lines."][2 - helpers :]
    assert shape.compactions == 1
    failed = [arguments for _, _, arguments, error, *_ in shape.tools if error]
    assert failed and all("missing.txt" in each for each in failed)
    assert_coherent(json.loads(world.run("export", trace.id).stdout))


def test_it_keeps_the_real_times_and_says_what_it_cannot_see(world):
    lay_out(world.home, CLAUDE)
    assert "imported 1 session (1 claude-code), with 12 model calls" in world.run("import").stderr
    prompt = next(row for row in own_rows(logged(CLAUDE)) if row["type"] == "user")
    (row,) = world.json("sessions")
    assert datetime.fromisoformat(row["started_at"]) == datetime.fromisoformat(prompt["timestamp"])
    assert (row["project"], row["status"], row["title"]) == ("/srv/project", "ended", talk.READ)
    for command in (["show", "last"], ["usage"], ["sessions"]):
        done = world.run(*command)
        assert "titles, suggestions" in done.stdout + done.stderr, command
    assert "tool schemas" in world.run("explain", "last").stdout
    assert {hit["session"] for hit in world.json("search", "missing")} == {talk.CLAUDE_SESSION}


def test_the_agents_own_figure_prices_only_what_has_no_list_price(world):
    lay_out(world.home, files := replaced(CLAUDE, "claude-opus-5-6", "unheard-of"))
    imported()
    dollars = [row["totalCostUSD"] for row in own_rows(files) if row["type"] == "cost-state"][-1]
    (row,) = world.json("sessions")
    assert (row["cost_usd"], row["cost_by_agent_usd"]) == pytest.approx((dollars, dollars))
    assert row["unpriced_calls"] == 0
    assert "the agent's own figure" in world.run("show", "last").stdout
    world.user_config('[prices."unheard-of"]\ninput = 0\noutput = 1000\n')
    (row,) = world.json("sessions")
    assert (row["cost_usd"], row["cost_by_agent_usd"]) == (pytest.approx(0.355), None)


def test_a_listed_model_keeps_its_list_price(world):
    lay_out(world.home, replaced(CLAUDE, "claude-opus-5-6", "claude-haiku-4-5"))
    imported()
    (row,) = world.json("sessions")
    assert row["cost_usd"] == pytest.approx((12_775 - 1045 + 0.1 * 1045 + 5 * 355) / 1e6)
    assert row["cost_by_agent_usd"] is None


def test_a_dry_run_makes_no_store_and_changes_none(world):
    lay_out(world.home, CODEX)
    assert "would import 1 session (1 codex), with about 10 model calls" in world.run("import", "--dry-run").stderr
    assert not world.store.exists()
    imported()
    lay_out(world.home, CLAUDE)
    assert world.json("import", "--dry-run")["sessions"] == [talk.CLAUDE_SESSION]
    assert len(traces()) == 1


def test_agent_and_since_choose(world):
    lay_out(world.home, HERMES)
    lay_out(world.home, CODEX)
    lay_out(world.home, replaced(CLAUDE, '"timestamp": "2026-', '"timestamp": "2024-'))
    assert world.json("import", "--agent", "hermes")["new"] == 1
    assert "no session that was active" in world.run("import", "--agent", "claude", "--since", "2025-01-01").stderr
    world.run("import", "--since", "2025-01-01")
    assert sorted(row["agent"] for row in world.json("sessions")) == ["codex", "hermes"]
    assert "reads no logs of OpenCode" in world.run("import", "--agent", "opencode", code=1).stderr


@pytest.mark.parametrize(
    ("release", "variable", "folder"),
    [(CLAUDE, "CLAUDE_CONFIG_DIR", ".claude"), (CODEX, "CODEX_HOME", ".codex"), (HERMES, "HERMES_HOME", ".hermes")],
)
@pytest.mark.parametrize("way", ["variable", "folder", "file"])
def test_logs_elsewhere(world, release, variable, folder, way):
    own, *_ = lay_out(elsewhere := world.root / "old laptop", release)
    assert imported().outcome.changed == []
    arguments = {"variable": [], "folder": [elsewhere], "file": [own]}[way]
    world.run("import", *arguments, env={variable: str(elsewhere / folder)} if way == "variable" else None)
    assert used(world) == SERVED[release]


def test_a_compressed_rollout_is_the_same_session(world):
    paths = lay_out(world.home, CODEX)
    imported()
    for path in paths:
        write(path.with_suffix(".jsonl.zst"), zstd.compress(path.read_bytes()))
        path.unlink()
    assert imported().outcome.changed == []
    shutil.rmtree(world.data)
    assert imported().outcome.model_calls == 10


@pytest.mark.parametrize("release", [CLAUDE, CODEX, HERMES])
@pytest.mark.parametrize("metadata_only", [False, True])
def test_it_masks_and_omits_as_a_live_run_does(world, release, metadata_only):
    lay_out(world.home, replaced(release, "two and three", f"two and three {SECRET}"))
    masking = f'[[components]]\nkind = "masking"\nconfig.metadata_only = {json.dumps(metadata_only)}'
    world.user_config(masking, "plugins.toml")
    imported()
    kept = everything_kept(world)
    assert SECRET not in kept
    assert [text in kept for text in ("two and three", talk.READ, "missing.txt", "Look first")] == [
        not metadata_only
    ] * 4
    assert used(world) == SERVED[release]


def test_it_exports_only_when_asked(world, backend):
    lay_out(world.home, CODEX)
    assert "none is configured" in world.run("import", "--export", code=1).stderr
    world.export_everything(backend)
    world.run("import")
    world.run("recover")
    assert (world.out.exists(), backend.received) == (False, [])
    lay_out(world.home, CLAUDE)
    world.run("import", "--export")
    exports = world.exports(backend)
    assert [each["session_id"] for each in exports.trajectories] == [talk.CLAUDE_SESSION]
    assert len(exports.spans_of("LLM")) == 12


@pytest.mark.parametrize("removal", [["rm", "last"], ["prune", "--older-than", "2999-01-01"]])
@pytest.mark.parametrize("naming", ["id", "file"])
def test_what_was_removed_stays_so_unless_it_is_named(world, removal, naming):
    own, *_ = lay_out(world.home, CLAUDE)
    imported()
    world.run(*removal, "--yes")
    os.utime(own)
    for arguments in ([], [world.home]):
        assert f"To bring one back: relay import {talk.CLAUDE_SESSION}" in world.run("import", *arguments).stderr
    assert "store lacks" not in world.run("sessions").stderr
    assert talk.CLAUDE_SESSION not in everything_kept(world)
    world.run("import", own if naming == "file" else talk.CLAUDE_SESSION[:8])
    assert used(world) == SERVED[CLAUDE]


@pytest.mark.parametrize("release", ["claude-2.1.100", CLAUDE])
@pytest.mark.parametrize("is_original_removed", [False, True])
def test_a_log_that_copies_anothers_history_adds_only_its_own(world, release, is_original_removed):
    own, *_ = lay_out(world.home, release)
    if is_original_removed:
        imported()
        world.run("rm", "last", "--yes")
    copy_id = write_a_copy(own, release)
    imported()
    copy = traces()[copy_id]
    assert ([turn.prompt.text for turn in copy.turns], len(copy.calls)) == (["One more."], 1)
    assert used(world)[0] == 1 + (0 if is_original_removed else SERVED[release][0])


def test_a_fork_of_a_codex_thread_adds_only_its_own(world):
    own, *_ = lay_out(world.home, "codex-0.63.0")
    rows = own_rows(logged("codex-0.63.0"))
    meta = rows[0] | {"payload": rows[0]["payload"] | {"id": "a-fork"}}
    write(own.with_name("rollout-fork.jsonl"), as_lines([meta, *rows]))
    imported()
    assert used(world) == SERVED["codex-0.63.0"]


def test_what_cannot_be_read_is_counted_and_the_rest_comes_in(world):
    own, *_ = lay_out(world.home, CLAUDE)
    lines = own.read_bytes().splitlines(keepends=True)
    lines[5:5] = [b"\xff\x00 not JSON\n", b'{"type": "hologram"}\n', b"[1]\n", b"\n"]
    own.write_bytes(b"".join(lines) + b'{"type": "user", "mess')
    garbage = write(own.with_stem("garbage"), bytes(range(256)))
    database = write(world.home / ".hermes/state.db", b"SQLite format 3\0" + b"\7" * 5000)
    os.mkfifo(pipe := own.with_stem("pipe"))
    done = world.run("import", "--json")
    outcome = json.loads(done.stdout)
    assert (outcome["torn_lines"], outcome["damaged_rows"], outcome["unknown_rows"]) == (1, 2, {"hologram": 1})
    assert outcome["skipped_files"].keys() == {str(garbage), str(database), str(pipe)}
    assert "skipped 1 torn last line, 2 damaged rows, 1 unknown row (hologram)" in done.stderr
    assert used(world) == SERVED[CLAUDE]
    assert only_trace().lost_captures == 2


@pytest.mark.parametrize("release", [CLAUDE, CODEX])
@pytest.mark.parametrize(
    "saved", [lambda data: b"\xef\xbb\xbf" + data, lambda data: data.replace(b"\n", b"\r\n"), bytes.strip]
)
def test_a_log_that_an_editor_saved(world, release, saved):
    for path in lay_out(world.home, release):
        path.write_bytes(saved(path.read_bytes()))
    skipped = imported().skipped
    assert (skipped.damaged_rows, skipped.torn_lines, used(world)) == (0, 0, SERVED[release])


def test_a_wrong_name_gets_its_cause_and_the_rest_comes_in(world):
    own, *_ = lay_out(world.home, CODEX)
    assert "no file or folder, nor the id" in world.run("import", "nowhere.jsonl", code=1).stderr
    done = world.run("import", write(world.project / "notes.txt", "words"), own, code=1)
    assert "notes.txt: it is no bundle, and no log of" in done.stderr
    assert used(world) == SERVED[CODEX]


OWN_KEY = "Zq8plainGatewayCred7731xx"


@pytest.mark.parametrize(
    ("release", "name", "text"),
    [
        (CLAUDE, ".claude/settings.json", json.dumps({"env": {"ANTHROPIC_AUTH_TOKEN": OWN_KEY}})),
        (CLAUDE, "project/.claude/settings.local.json", json.dumps({"env": {"ANTHROPIC_API_KEY": OWN_KEY}})),
        (CODEX, ".codex/.env", f"OPENAI_API_KEY={OWN_KEY}"),
        (CODEX, ".codex/auth.json", json.dumps({"OPENAI_API_KEY": OWN_KEY})),
        (CODEX, ".codex/config.toml", f'model_providers.own.experimental_bearer_token = "{OWN_KEY}"'),
        (HERMES, ".hermes/.env", f"OPENAI_API_KEY={OWN_KEY}"),
        (HERMES, ".hermes/config.yaml", f"model:\n  api_key: {OWN_KEY}"),
    ],
)
@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_key_in_the_agents_own_settings_is_masked(world, release, name, text, is_elsewhere):
    home = world.root / "old laptop" if is_elsewhere else world.home
    files = json.dumps(replaced(release, "two and three", f"two and three {OWN_KEY}"))
    lay_out(home, json.loads(files.replace("/srv/project", str(home / "project"))))
    write(home / name, text)
    imported(*([home] if is_elsewhere else []))
    kept = everything_kept(world)
    assert ("two and three" in kept, OWN_KEY in kept) == (True, False)


def test_since_leaves_a_copied_history_to_its_original(world):
    own, *_ = lay_out(world.home, "claude-2.1.100")
    copy_id = write_a_copy(own, "claude-2.1.100")
    assert world.json("import", "--since", "2026-12-31")["sessions"] == [copy_id]
    imported()
    calls = {session: trace.totals.model_calls for session, trace in traces().items()}
    assert calls == {copy_id: 1, talk.CLAUDE_SESSION: SERVED["claude-2.1.100"][0]}


def test_an_empty_file_that_is_named_is_an_error(world):
    assert "it is empty" in world.run("import", write(world.project / "log.jsonl", ""), code=1).stderr


@pytest.mark.parametrize("release", [each for each in RELEASES if each.startswith("hermes")])
@pytest.mark.parametrize("is_a_stranger", [False, True])
def test_a_hermes_run_that_was_recorded_from_traffic_alone_is_not_counted_twice(world, release, is_a_stranger):
    lay_out(world.home, release)
    imported()
    with reader() as store:
        captures = pages_of(store.database, only_trace().id)(0, 1000)
    entries = [each.entry for each in captures if each.kind == "log" and each.entry.kind == "call"]
    shutil.rmtree(world.data)
    with Rig() as rig:
        for entry in entries:
            rig.at = entry.at - 25_000
            rig.call(*(([user("Other work")], "Done") if is_a_stranger else (entry.request, entry.reply)))
    recorded = len(traces())
    imported()
    calls = sum(trace.totals.model_calls for trace in traces().values())
    assert (len(traces()), calls) == (recorded + is_a_stranger, len(entries) + is_a_stranger * SERVED[release][0])
