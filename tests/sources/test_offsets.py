"""An import goes on from where the last one stopped, and notices when the log is no longer what it read."""

import contextlib
import json
import shutil
import uuid

import pytest

from relay.hooks.claude.replies import LastReply
from relay.hooks.common import jsonl
from relay.hooks.common.logfiles import key_of
from relay.spec.logs import Log
from relay.store import checkpoints, sessions
from relay.store.captures import read_all
from relay.store.database import Database
from relay.util.clock import now, timestamp
from support.checks import all_rows, everything_kept
from support.logs import CLAUDE, CODEX, RELEASES, as_lines, imported, lay_out, logged
from support.rig import Rig, completion, traces, user
from support.world import write

HOUR = 3_600_000_000
SECRET = "Zq8vR2mK7xW4pL9t"


class Transcript:
    """Writes a session as Claude Code 2.1.100 does."""

    def __init__(self, home, at=None, number=1):
        self.id, self.at, self.rows = str(uuid.UUID(int=number)), at or now() - 2 * HOUR, []
        self.path = home / f".claude/projects/-srv-shop/{self.id}.jsonl"

    def row(self, role, message):
        self.at += 1000
        parent = self.rows[-1]["uuid"] if self.rows else None
        about = {"uuid": f"{self.id}-{len(self.rows)}", "parentUuid": parent, "timestamp": timestamp(self.at)}
        self.rows.append({"type": role, "message": message | {"role": role}, "sessionId": self.id} | about)
        self.rows[-1]["cwd"] = "/srv/shop"

    def reply(self, block, stop, output=20, goes_on=False):
        name = self.rows[-1]["message"]["id"] if goes_on else f"msg_{self.id.replace('-', '')}_{len(self.rows)}"
        usage = {"input_tokens": 1000, "output_tokens": output}
        said = {"id": name, "model": "claude-sonnet-4-5", "content": [block], "stop_reason": stop, "usage": usage}
        self.row("assistant", said)
        self.rows[-1]["requestId"] = name

    def ask_for_a_tool(self, goes_on=False):
        tool = {"type": "tool_use", "id": f"toolu_{self.id}_{len(self.rows)}", "name": "Bash"}
        self.reply(tool | {"input": {"command": f"cat file{len(self.rows)}"}}, "tool_use", goes_on=goes_on)
        return tool["id"]

    def answer_tool(self, tool_id):
        result = {"type": "tool_result", "tool_use_id": tool_id, "content": f"the output of {tool_id} " * 20}
        self.row("user", {"content": [result]})

    def turns(self, number, prompt="Go on"):
        for _ in range(number):
            self.row("user", {"content": f"{prompt} {len(self.rows)}"})
            self.answer_tool(self.ask_for_a_tool())
            self.reply({"type": "text", "text": "Done."}, "end_turn")
        return self.save()

    def save(self):
        write(self.path, as_lines(self.rows))
        return self


def take(log):
    return imported(at=log.at + 1000).outcome


def facts(world):
    with contextlib.closing(Database(world.store)) as database:
        return all_rows(database)


def assert_as_from_one_import(world, at):
    in_pieces = facts(world)
    shutil.rmtree(world.data)
    imported(at=at)
    assert in_pieces == facts(world)


@pytest.fixture
def parsed(monkeypatch):
    """The rows that `Lines` has parsed for a reader."""
    seen, read = [], jsonl.Lines.rows

    def rows(lines):
        for row in read(lines):
            seen.append(lines.number)
            yield row

    monkeypatch.setattr(jsonl.Lines, "rows", rows)
    return seen


def test_only_the_new_rows_of_a_long_log_are_read(world, parsed):
    take(log := Transcript(world.home).turns(30))
    parsed.clear()
    assert take(log.turns(1)).model_calls == 2
    assert [number for number in parsed if number > 4] == [121, 122, 123, 124]
    assert_as_from_one_import(world, log.at)


def test_a_history_is_not_stored_again_by_each_import(world):
    def stored_bytes():
        with contextlib.closing(Database(world.store)) as database:
            return database.value("SELECT sum(length(data)) FROM blobs")

    take(log := Transcript(world.home).turns(100))
    before = stored_bytes()
    for _ in range(5):
        take(log.turns(1))
    assert stored_bytes() < 1.5 * before


def test_no_close_is_stored_and_a_session_stays_one_stretch(world):
    take(log := Transcript(world.home).turns(1))
    take(log.turns(1))
    with contextlib.closing(Database(world.store)) as database:
        assert {capture.kind for capture in read_all(database, log.id)} == {"log"}
    assert [(len(each.segments), each.end_reason) for each in traces().values()] == [(1, "imported")]


@pytest.mark.parametrize(("minutes", "status"), [(0, "live"), (20, "idle"), (90, "ended")])
def test_a_logged_sessions_status_goes_by_its_age(world, minutes, status):
    Transcript(world.home, now() - minutes * 60_000_000 - 10_000).turns(1)
    world.run("import")
    assert [row["status"] for row in world.json("sessions")] == [status]


@pytest.mark.parametrize("turns", [0, 30])
def test_a_reply_counts_at_once_and_is_mended_if_it_asks_for_more(world, turns):
    log = Transcript(world.home).turns(turns)
    log.row("user", {"content": "Look at both"})
    first = log.ask_for_a_tool()
    assert take(log.save()).model_calls == 2 * turns + 1
    second = log.ask_for_a_tool(goes_on=True)
    log.answer_tool(first)
    log.answer_tool(second)
    assert take(log.save()).model_calls == 0
    assert [tool.request.id for tool in traces()[log.id].calls[-1].tools] == [first, second]
    assert_as_from_one_import(world, log.at)


def test_a_reply_that_a_copy_cut_short_is_mended_by_the_whole_log(world):
    log = Transcript(world.home)
    log.row("user", {"content": "Look"})
    log.reply({"type": "text", "text": "I will."}, None, output=1)
    log.save()
    imported()
    log.ask_for_a_tool(goes_on=True)
    log.save()
    imported()
    assert traces()[log.id].totals.completion_tokens == 20
    assert_as_from_one_import(world, log.at + 2 * HOUR)


def test_unfinished_work_is_due_again_when_it_has_been_silent_for_an_hour(world):
    log = Transcript(world.home)
    log.row("user", {"content": "Look"})
    log.ask_for_a_tool()
    (due,) = take(log.save()).waiting.values()
    assert imported(at=due - 2).outcome.waiting
    assert not imported(at=due).outcome.waiting
    with contextlib.closing(Database(world.store)) as database:
        assert sessions.find(database, log.id).summary.is_cut_short


@pytest.mark.parametrize("kept", [40, 120])
def test_a_log_that_was_rewritten_is_read_from_its_start_and_loses_nothing(world, kept):
    take(log := Transcript(world.home).turns(30))
    log.rows = log.rows[:kept] + [{"type": "summary"}] * (130 - kept)  # so that the new rows have new ids
    log.rows[0] |= {"padding": "x" * 50}
    log.rows[-1] = log.rows[-1] | {"uuid": log.rows[kept - 1]["uuid"]}
    take(log.turns(25, "Again"))
    trace = traces()[log.id]
    assert (trace.turn_count, trace.totals.model_calls, trace.lost_captures) == (55, 110, 0)


@pytest.mark.parametrize("text", [f"DB_PASSWORD={SECRET}", f"ghp_{SECRET * 2}"])
@pytest.mark.parametrize("is_in_a_call", [True, False])
def test_offsets_keep_no_secret(world, text, is_in_a_call):
    log = Transcript(world.home).turns(30, text if is_in_a_call else "Go on")
    log.row("user", {"content": text})
    log.rows[-1]["isMeta"] = True
    take(log.save())
    with contextlib.closing(Database(world.store)) as database:
        assert checkpoints.load(database, log.id)
    take(log.turns(1, f"I typed {SECRET}" if "=" in text and is_in_a_call else "Go on"))
    assert SECRET not in everything_kept(world)


@pytest.mark.parametrize(("secret", "goes_on"), [(SECRET, True), (f"{SECRET}\x1b[0m{SECRET}", False)])
def test_a_secret_named_long_ago_is_masked_after_the_offset(world, monkeypatch, secret, goes_on):
    log = Transcript(world.home).turns(1, f"DB_PASSWORD={secret}").turns(60)
    log.row("system", {})
    log.rows[-1] |= {"subtype": "compact_boundary", "parentUuid": None, "logicalParentUuid": log.rows[-2]["uuid"]}
    take(log.turns(50))
    bare, parse, parsed = secret.replace("\x1b[0m", ""), jsonl.parse_object, []
    monkeypatch.setattr(jsonl, "parse_object", lambda line: parsed.append(line) or parse(line))
    take(log.turns(1, f"I typed {bare}"))
    assert (len(parsed) < len(log.rows)) == goes_on
    assert SECRET not in everything_kept(world)


def test_offsets_keep_no_content_under_metadata_only(world):
    world.user_config('[[components]]\nkind = "masking"\nconfig.metadata_only = true', "plugins.toml")
    take(log := Transcript(world.home).turns(30, "Paint the fence"))
    assert take(log.turns(1)).model_calls == 2
    assert "fence" not in everything_kept(world)


@pytest.mark.parametrize("release", RELEASES)
def test_what_another_reader_imported_is_read_anew_whatever_its_keys(world, monkeypatch, release):
    def with_other_keys(log, agent, entry):
        entry.key = f"earlier {entry.key}"
        entry.text = entry.text and "misread"
        return raw_entry(log, agent, entry)

    raw_entry = Log.raw_entry
    lay_out(world.home, release)
    with monkeypatch.context() as earlier:
        earlier.setattr(Log, "raw_entry", with_other_keys)
        imported()
    with contextlib.closing(Database(world.store)) as database:
        database.execute("UPDATE logs SET reader_version = 0")
    assert imported().outcome.model_calls == 0
    assert_as_from_one_import(world, 1 << 52)


def test_a_session_that_the_daemon_saw_gets_its_project_and_branch_from_the_log(world):
    log = Transcript(world.home).turns(1)
    for row in log.rows:
        row["gitBranch"] = "trunk"
    with Rig(log.at - 20_000) as rig:
        for row in log.rows[1::2]:
            rig.call([user("Go on")], completion("Done.") | {"id": row["message"]["id"]}, session=log.id)
    assert take(log.save()).model_calls == 0
    assert [(row["project"], row["branch"]) for row in world.json("sessions")] == [("/srv/shop", "trunk")]


def import_with_released_keys(world, monkeypatch, log):
    def begin_next(reply, row, message_id, at):
        present(reply, row, message_id, at)
        return key_of(message_id, row["requestId"])

    present = LastReply.begin_next
    with monkeypatch.context() as earlier:
        earlier.setattr(LastReply, "begin_next", begin_next)
        take(log)
    with contextlib.closing(Database(world.store)) as database:
        database.execute("UPDATE logs SET reader_version = 0")


def test_a_fork_leaves_its_copies_to_an_original_whose_log_is_gone(world, monkeypatch):
    import_with_released_keys(world, monkeypatch, original := Transcript(world.home).turns(2))
    original.path.unlink()
    fork = Transcript(world.home, original.at, 2)
    fork.rows = original.rows
    assert take(fork.turns(1)).model_calls == 2


def test_what_stays_of_a_mended_session_is_not_taken_again(world, monkeypatch):
    import_with_released_keys(world, monkeypatch, log := Transcript(world.home).turns(2))
    with Rig(log.at + 1000) as rig:
        rig.call([user("Live")], "Answer", session=log.id)
    log.at += HOUR // 2
    with contextlib.closing(Database(world.store)) as database:
        database.execute("DELETE FROM entries")  # as if no key had lasted
    assert [take(log.turns(1)).model_calls for _ in range(2)] == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("release", [CLAUDE, CODEX])
def test_a_log_that_is_imported_after_every_row_comes_to_the_same(world, monkeypatch, release):
    monkeypatch.setattr("relay.sources.logs._WORTH_A_CHECKPOINT", 1)
    files = logged(release)
    times = sorted({jsonl.time_of(row.get("timestamp")) for rows in files.values() for row in rows} - {None})
    for at in times:
        for name, rows in files.items():
            later = (place for place, row in enumerate(rows) if (jsonl.time_of(row.get("timestamp")) or 0) > at)
            text, path = as_lines(rows[: next(later, len(rows))]), world.home / name
            if not path.exists() or path.read_text() != text:
                write(path, text)
        imported(at=at)
    imported()
    found = world.json("sessions")
    shutil.rmtree(world.data)
    imported()
    assert found == world.json("sessions")


def test_the_newest_comes_first_and_workers_leave_a_copy_to_its_original(world, monkeypatch):
    monkeypatch.setattr("relay.sources.importer._WORTH_WORKERS", 0)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    logs = [Transcript(world.home, now() - (99 - 2 * number) * HOUR, number).turns(3) for number in range(1, 7)]
    copy = Transcript(world.home, logs[0].at, 7)
    copy.rows = json.loads(json.dumps(logs[0].rows[4:]))
    copy.turns(1)
    logs[1].path.write_text(logs[1].path.read_text() + '{"type": "unheard-of"}\n')
    result = imported()
    assert (result.outcome.model_calls, result.outcome.new.total()) == (38, 7)
    assert result.skipped.unknown_rows == {"unheard-of": 1}
    assert [traces()[each.id].totals.model_calls for each in (*logs, copy)] == [6] * 6 + [2]
    shutil.rmtree(world.data)
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    assert imported().outcome.changed == [each.id for each in (*logs[:0:-1], logs[0], copy)]
