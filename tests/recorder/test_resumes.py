"""A secret that one run or import found by its name stays masked when the session goes on in another."""

import json
import time

import pytest

from relay.model.messages import MASK
from relay.recorder import resumes
from support.checks import everything_kept
from support.logs import CLAUDE, as_lines, imported, lay_out, logged, own_rows
from support.rig import Rig, announce_call, assistant, only_trace, traces, user
from support.world import eventually, write

VALUE = "Zq8vR2mK7xW4pL9t"
NAMED, BARE = f"DB_PASSWORD={VALUE}", f"I typed {VALUE} again"
HISTORY = [user(NAMED), assistant("I see."), user(BARE)]
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def prompt(rig, text, agent="opencode", **more):
    rig.hook({"hook_event_name": "UserPromptSubmit", "session_id": "s", "prompt": text} | more, agent)


def ask(rig, messages, session="s", tools=TOOLS):
    rig.call({"model": "gpt-4o", "messages": messages, "tools": tools}, "I see.", session=session)


def assert_masked(world):
    kept = everything_kept(world)
    assert (VALUE in kept, f"I typed {MASK} again" in kept) == (False, True)


def wait_for_turns(number):
    deadline = time.monotonic() + 20
    while len(traces()["s"].turns) < number:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def named_earlier(world):
    world.export_everything()
    with Rig() as rig:
        prompt(rig, NAMED)
        ask(rig, HISTORY[:1])


def test_a_prompt_waits_for_its_own_sessions_history_and_no_longer(world, named_earlier):
    with Rig() as rig:
        prompt(rig, BARE)
        ask(rig, [user(f"Give a title to: {BARE}")], tools=[])
        ask(rig, [user("Hello")], session="another")
        ask(rig, HISTORY)
        wait_for_turns(2)  # while the clock stands still
    assert_masked(world)


def test_another_session_does_not_wait_with_it(world, named_earlier):
    with Rig() as rig:
        prompt(rig, BARE)
        prompt(rig, "Hello", session_id="another")
        ask(rig, [user("Hello")], session="another")
        eventually(lambda: traces()["another"].calls[0].ended)  # while the clock stands still
        assert len(traces()["s"].turns) == 1
        ask(rig, HISTORY)
    assert_masked(world)


def test_a_prompt_has_a_whole_wait_of_its_own(world, named_earlier):
    with Rig() as rig:
        rig.hook({"hook_event_name": "SessionStart", "session_id": "s"}, "opencode")
        rig.tick(19)
        prompt(rig, BARE)
        rig.tick(19)
        ask(rig, [user("Hello")], session="another")
        ask(rig, HISTORY)
    assert_masked(world)


def test_a_hook_may_have_the_history(world):
    with Rig() as rig:
        rig.hermes("pre_llm_call", user_message=NAMED)
    with Rig() as rig:
        rig.hermes("pre_llm_call", user_message=BARE)
        announce_call(rig, "s", HISTORY)
        wait_for_turns(2)
    assert_masked(world)


def test_a_prompt_is_stored_though_no_history_comes(named_earlier):
    with Rig() as rig:
        prompt(rig, "Go on")
        rig.tick(21)
        wait_for_turns(2)
    with Rig() as rig:
        prompt(rig, "And exit at once")
    assert len(only_trace().turns) == 3


def test_a_plain_program_has_it_in_its_history(world, named_earlier):
    with Rig() as rig:
        rig.call([{"role": "system", "content": BARE}, *HISTORY], f"So {VALUE} it is.")
    assert_masked(world)


def log_that_names_it(folder):
    row = {"type": "user", "timestamp": "2026-12-01T10:00:00Z", "message": user(f"My .env:\n{NAMED}\nDB_HOST=db")}
    return str(write(folder / "projects/p/s.jsonl", as_lines([row])))


def test_a_daemon_learns_from_the_log_that_a_hook_names(world):
    with Rig() as rig:
        prompt(rig, BARE, "claude-code", transcript_path=log_that_names_it(world.home / ".claude"))
    assert_masked(world)


def test_a_log_outside_the_agents_folder_is_not_read(world):
    with Rig() as rig:
        prompt(rig, BARE, "claude-code", transcript_path=log_that_names_it(world.root / "elsewhere"))
    assert only_trace().turns[0].prompt.text == BARE


def test_the_history_stands_in_for_a_log_that_is_too_long(world, named_earlier, monkeypatch):
    monkeypatch.setattr(resumes, "_READING_SECONDS", -1)
    rows = [{"type": "user", "timestamp": "2026-12-01T10:00:00Z", "message": user(text)} for text in ("Hi", NAMED)]
    with Rig() as rig:
        path = write(world.home / ".claude/projects/p/s.jsonl", as_lines(rows))
        prompt(rig, BARE, "claude-code", transcript_path=str(path))
        ask(rig, HISTORY)
    assert_masked(world)


def test_a_second_import_learns_from_the_entries_that_it_skips(world):
    files = logged(CLAUDE)
    rows = own_rows(files)
    _, *_, last = (row for row in rows if row.get("type") == "user" and isinstance(row["message"]["content"], str))
    result = next(row for row in rows if "tool_result" in json.dumps(row.get("message")))
    result["message"]["content"][0]["content"], last["message"]["content"] = NAMED, BARE
    own, *_ = lay_out(world.home, files)
    own.write_text(as_lines(rows[: rows.index(last)]))
    imported()
    own.write_text(as_lines(rows))
    imported()
    assert_masked(world)
