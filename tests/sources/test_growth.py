"""However a log is cut into imports, and whatever its rows hold, the trace is sound."""

import json
import random
import shutil

import pytest

from relay.hooks.common.jsonl import time_of
from relay.indexer.reindex import SessionIndex
from support import conversations as talk
from support.logs import CLAUDE, CODEX, HERMES, RELEASES, as_lines, imported, lay_out, logged
from support.rig import tools_of, traces
from support.values import ODD_VALUES, places_in
from support.world import write

pytestmark = pytest.mark.slow
IN_LINES = [release for release in RELEASES if not release.startswith("hermes")]


def summed_up():
    def summary(trace):
        totals = trace.totals
        return talk.shape_of(trace), totals.model_calls, totals.prompt_tokens, round(totals.cost_usd or 0, 9)

    return {session: summary(trace) for session, trace in traces().items()}


def written_by(files, at):
    """Each file as it stood then."""

    def before(rows):
        times = [time_of(row.get("timestamp")) or 0 for row in rows]
        return rows[: next((place for place, each in enumerate(times) if each > at), len(rows))]

    return {name: before(rows) for name, rows in files.items()}


@pytest.mark.parametrize("release", IN_LINES)
@pytest.mark.parametrize("seed", range(5))
def test_imports_of_a_growing_log_come_to_one_import_of_the_whole(world, release, seed):
    lay_out(world.home, files := logged(release))
    imported()
    whole = summed_up()
    shutil.rmtree(world.data)
    chance = random.Random(seed)
    times = sorted({time_of(row.get("timestamp")) for rows in files.values() for row in rows} - {None})
    for at in sorted(chance.sample(times, 8)):
        for name, rows in written_by(files, at).items():
            torn = as_lines(files[name][len(rows) :])[: chance.choice([0, 20])]
            write(world.home / name, as_lines(rows) + torn)
        imported(at=at)
    lay_out(world.home, files)
    imported()
    assert summed_up() == whole


def test_hermess_totals_grow_by_what_is_new(world):
    ((name, tables),) = logged(HERMES).items()
    root = min(tables["sessions"], key=lambda row: row["started_at"])["id"]
    third_turn = next(row["id"] for row in tables["messages"] if row["content"] == talk.FINISH)

    def earlier(row, own_key):
        is_main = row[own_key] == root and not row.get("task")
        return row | {"input_tokens": 6000, "api_call_count": 7} if is_main else row

    before = {
        "sessions": [earlier(row, "id") for row in tables["sessions"]],
        "messages": [row for row in tables["messages"] if row["id"] < third_turn],
        "session_model_usage": [earlier(row, "session_id") for row in tables["session_model_usage"]],
    }
    lay_out(world.home, {name: before})
    imported()
    assert len(traces()[root].turns) == 2
    lay_out(world.home, HERMES)
    assert imported().outcome.grown == 1
    trace = traces()[root]
    assert (len(trace.turns), trace.totals.model_calls, trace.totals.prompt_tokens) == (3, 15, 206_441)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("seed", range(6))
def test_a_value_of_any_type_anywhere_is_no_fault(world, release, seed):
    chance, files = random.Random(seed), logged(release)
    for content in files.values():
        is_database = isinstance(content, dict)
        rows = [row for table in content.values() for row in table] if is_database else content[1:]
        places = [place for row in rows for place in places_in(row)]
        for holder, key in chance.sample(places, len(places) // chance.choice([8, 40])):
            odd = chance.choice(ODD_VALUES)
            holder[key] = json.dumps(odd) if is_database and not isinstance(odd, float | bool | None) else odd
    lay_out(world.home, files)
    changed = imported().outcome.changed
    assert sorted(traces()) == sorted(changed)
    assert imported().outcome.changed == []


@pytest.mark.parametrize("release", [CLAUDE, CODEX, HERMES])
@pytest.mark.parametrize("is_rebuilt_meanwhile", [False, True])
def test_rows_written_during_a_pruned_import_equal_those_made_anew(world, monkeypatch, release, is_rebuilt_meanwhile):
    def reports():
        return [world.json(*command) for command in (["sessions"], ["usage", "--by", "model"], ["search", "notes"])]

    def append_and_spoil(self, *arguments):
        append(self, *arguments)
        self._database.execute("UPDATE summaries SET tracker_version = -1")

    append = SessionIndex.add
    monkeypatch.setattr(SessionIndex, "add", append_and_spoil if is_rebuilt_meanwhile else append)
    monkeypatch.setattr("relay.store.captures._CAPTURES_AT_ONCE", 1)
    monkeypatch.setattr("relay.indexer.rebuild._MOST_WEIGHT", 0)
    lay_out(world.home, release)
    imported()
    before = reports()
    world.run("rebuild")
    assert reports() == before


@pytest.mark.parametrize("release", sorted(set(IN_LINES) - {"codex-0.63.0"}))  # which logs a reply after its tools
def test_a_tool_that_outlasts_an_import_by_hours_still_gets_its_result(world, release):
    lay_out(world.home, files := logged(release))
    imported()
    whole, listed = summed_up(), world.json("sessions")
    tools = [tool for trace in traces().values() for tool in tools_of(trace) if not tool.error]
    shutil.rmtree(world.data)
    lay_out(world.home, written_by(files, min(tool.ended for tool in tools) - 1))
    imported()
    assert {trace.end_reason for trace in traces().values()} >= {"imported"}
    lay_out(world.home, files)
    imported()
    assert (summed_up(), world.json("sessions")) == (whole, listed)
