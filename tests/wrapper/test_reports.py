import signal
import sqlite3
import subprocess

import pytest

from support.playback import FIXTURES, rows_of
from support.rig import (
    DECEMBER_2026,
    Rig,
    assistant,
    completion,
    hermes_hook,
    only_trace,
    reader,
    traces,
    user,
)
from support.world import eventually

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e[bold]<b>"


def test_sessions_and_usage_filter_and_group(world):
    with Rig(DECEMBER_2026 - 400 * 86400 * 1_000_000) as rig:
        rig.play(rows_of("claude-tool"), "both")
    with Rig() as rig:
        rig.hermes("on_session_start", "shop-1")
        rig.call([user("Hi")], "Hello", session="shop-1")
    newest, oldest = world.json("sessions")
    assert (newest["id"], newest["started_at"][:10], oldest["agent"], oldest["tool_calls"]) == (
        "shop-1",
        "2026-12-23",
        "claude-code",
        1,
    )
    assert (oldest["model_calls"], oldest["prompt_tokens"], oldest["completion_tokens"], oldest["cached_tokens"]) == (
        2,
        1633,
        103,
        1000,
    )
    for flags, wanted in (
        (("--agent", "claude"), oldest),
        (("--project", "shop"), newest),
        (("--project", "/srv"), newest),
        (("--since", "2026-06-01"), newest),
    ):
        assert world.json("sessions", *flags) == [wanted]
    groups = {
        by: {row[by]: row["prompt_tokens"] for row in world.json("usage", "--by", by)}
        for by in ("day", "model", "agent", "project")
    }
    assert groups == {
        "day": {"2025-11-18": 1633, "2026-12-23": 10},
        "model": {"claude-opus-5-6": 1633, "gpt-4o": 10},
        "agent": {"claude-code": 1633, "hermes": 10},
        "project": {"/home/user/project": 1633, "/srv/shop": 10},
    }
    world.run("rebuild")
    assert (world.json("sessions"), len(world.json("search", "Hello"))) == ([newest, oldest], 1)


def test_show_gives_the_tree_and_each_request_as_it_was_sent(world):
    rows = rows_of("claude-subagents")
    with Rig() as rig:
        rig.play(rows, "both")
    shown = world.run("show", "last").stdout
    for wanted in (
        "user: Use two subagents",
        "subagent a9af2910bf59f301c",
        "Bash head -n 1 todo.txt",
        "result: buy milk",
        "5,366 in (5,000 cached), 56 out",
    ):
        assert wanted in shown
    (turn,) = world.json("show")["tree"]
    assert [tool["children"][0]["kind"] for tool in turn["children"][0]["children"]] == ["subagent"] * 2
    sent = [row["body"] for row in rows if row.get("method") == "POST"]
    assert [world.json("show", "last", "--call", number)["request"]["body"] for number in (1, 6)] == [sent[0], sent[5]]
    assert "there is no call 7" in world.run("show", "--call", 7, code=1).stderr


def test_a_session_is_named_by_id_or_unique_prefix(world):
    assert "no session has been recorded" in world.run("show", code=1).stderr
    with Rig() as rig:
        for name in ("ab", "abc1", "abd"):
            rig.hermes("on_session_start", name)
    assert [world.json("show", name)["id"] for name in ("ab", "abc", "last")] == ["ab", "abc1", "abd"]
    assert "starts several sessions" in world.run("show", "a", code=1).stderr
    assert "relay sessions" in world.run("show", "%", code=1).stderr


def test_follow_tails_a_live_session_until_it_ends(world, provider):
    with world.gateway(provider.url) as gateway:
        gateway.hook(hermes_hook("pre_llm_call", user_message="First"))
        eventually(lambda: world.json("sessions"))
        tail = world.spawn("show", "s", "--follow", stdout=subprocess.PIPE, text=True)
        assert "turn 1" in tail.stdout.readline()
        gateway.chat("First", "s")
        gateway.hook(hermes_hook("on_session_finalize"))
        assert "answer: You said: First" in tail.communicate(timeout=60)[0]


def test_follow_says_so_when_the_run_is_killed(world, provider):
    gateway = world.gateway(provider.url)
    gateway.chat("First", "s")
    eventually(lambda: world.json("sessions"))
    tail = world.spawn("show", "s", "--follow", stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert "turn 1" in tail.stdout.readline()
    gateway.stop(signal.SIGKILL)
    assert "its relay has stopped" in tail.communicate(timeout=60)[1]


def test_recorded_text_cannot_command_the_terminal(world):
    with Rig() as rig:
        rig.hook(hermes_hook("pre_llm_call", HOSTILE, user_message=f"find {HOSTILE}") | {"cwd": HOSTILE})
        tools = [{"name": HOSTILE}]
        rig.call(
            {"model": HOSTILE, "messages": [user(HOSTILE)], "tools": tools},
            completion(assistant(HOSTILE, HOSTILE)),
            session=HOSTILE,
        )
    for command in (
        ["sessions"],
        ["show"],
        ["show", "--call", 1],
        ["search", "find"],
        ["explain"],
        ["usage", "--by", "model"],
        ["show", "--json"],
    ):
        shown = world.run(*command).stdout
        assert "]0;title" in shown
        assert not set(shown) & set("\x1b\x07\x9b\u202e")


def test_rm_and_prune_ask_first_and_really_free_the_space(world):
    shared = user("shared " * 100)
    with Rig(1_600_000_000 * 1_000_000) as rig:
        for name in ("old", "unwanted"):
            rig.call([shared, user(" ".join(f"{name}{number**7}" for number in range(40_000)))], "Hi", session=name)
    with Rig(4_000_000_000 * 1_000_000) as rig:
        rig.call([shared], "Hi", session="kept")
    size = world.store.stat().st_size
    for refusal in ("n\n", ""):
        assert "nothing was deleted" in world.run("rm", "unw", stdin=refusal, code=1).stderr
        world.run("prune", "--older-than", "30d", stdin=refusal, code=1)
    assert len(traces()) == 3
    world.run("rm", "unw", stdin="y\n")
    assert world.json("prune", "--older-than", "30d", "--yes")["deleted"] == ["old"]
    assert world.store.stat().st_size < size / 10
    assert b"unwanted" not in world.store.read_bytes()
    assert (only_trace().title[:6], [hit["session"] for hit in world.json("search", "shared")]) == ("shared", ["kept"])


def test_a_session_whose_id_is_last_is_not_taken_for_the_latest(world):
    with Rig() as rig:
        for session, calls in (("last", 1), ("other", 2)):
            for number in range(calls):
                rig.call([user(f"{session} {number}")], "Yes", session=session)
    world.run("rebuild")
    assert {row["id"]: row["model_calls"] for row in world.json("sessions")} == {"last": 1, "other": 2}
    assert (world.json("show", "last")["id"], world.json("show", "las")["id"]) == ("other", "last")
    assert "last 0" in world.run("show", "las", "--follow").stdout


def test_a_reader_cannot_write():
    with reader() as store, pytest.raises(sqlite3.OperationalError, match="readonly"):
        store.database.execute("DELETE FROM sessions")


def test_usage_of_only_a_bundle_does_not_deny_its_calls(world):
    world.run("import", str(FIXTURES / "bundles/format-1-resumed.relay"))
    said = world.run("usage").stderr
    assert "no model call of yours has been recorded" in said
    assert "left out 4 model calls" in said
