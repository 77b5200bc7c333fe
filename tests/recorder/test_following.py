"""Following the log that hooks name. `tests/interop/test_unrouted.py` does it with the real agents."""

import os

import pytest

from relay.hooks.common.jsonl import time_of
from relay.recorder.log_follower import Following
from relay.wrapper.registry import REGISTRY
from support.conversations import CLAUDE_SESSION
from support.logs import CLAUDE, imported, lay_out, logged, own_rows
from support.rig import Rig, only_trace

PROMPTED_AT = [time_of(row["timestamp"]) for row in own_rows(logged(CLAUDE)) if row.get("turnPromptId")]


def follow(log, since=PROMPTED_AT[0], takes_calls=True):
    """A run whose hooks come before and after all that the log has `since` then."""
    logs = REGISTRY.agents_by_name["claude-code"].logs()
    with Rig(since - 20_000, agent="claude-code", following=Following(logs, {}, since, takes_calls)) as rig:
        for event in ("SessionStart", "SessionEnd"):
            hook = {"hook_event_name": event, "session_id": CLAUDE_SESSION, "transcript_path": str(log)}
            rig.hook(hook, "claude-code")
            rig.tick(60)
    return rig.problems


def laid_out(home):
    paths = lay_out(home, CLAUDE)
    for path in paths:
        os.utime(path, ns=(PROMPTED_AT[-1] * 1000,) * 2)
    return paths


def test_the_calls_of_the_session_and_its_children_are_recorded_and_never_imported_again(world):
    assert follow(laid_out(world.home)[0]) == {}
    assert imported().outcome.changed == []
    totals = only_trace().totals
    assert (totals.model_calls, totals.prompt_tokens) == (12, 12_775)


def test_a_resume_records_only_its_own_part_and_an_import_adds_the_earlier(world):
    follow(laid_out(world.home)[0], since=PROMPTED_AT[-1])
    assert [call.reply.message.text for call in only_trace().calls] == ["Done."]
    imported()
    totals = only_trace().totals
    assert (totals.model_calls, totals.prompt_tokens, totals.cost_usd) == (12, 12_775, pytest.approx(0.0542, abs=1e-4))


def test_a_run_that_saw_only_hooks_gets_its_calls_from_an_import(world):
    follow(laid_out(world.home)[0], takes_calls=False)
    assert only_trace().calls == []
    imported()
    assert only_trace().totals.prompt_tokens == 12_775


@pytest.mark.parametrize("kind", ["outside", "a link to outside", "by way of ..", "a pipe", "a folder"])
def test_only_a_regular_file_within_the_agents_folder_is_read(world, kind):
    outside, *_ = laid_out(world.root / "elsewhere")
    named = world.home / ".claude/projects/p" / outside.name
    named.parent.mkdir(parents=True)
    if make := {
        "a link to outside": lambda path: path.symlink_to(outside),
        "a pipe": os.mkfifo,
        "a folder": os.mkdir,
    }.get(kind):
        make(named)
    else:
        named = outside if kind == "outside" else named.parent / os.path.relpath(outside, named.parent)
    assert "no regular file within the agent's own folder" in follow(named)["logs not followed"]["cause"]
    assert only_trace().calls == []


def test_a_damaged_row_marks_the_session(world):
    own, *_ = laid_out(world.home)
    own.write_bytes(own.read_bytes().replace(b'{"type": "tools-used"', b"{{", 1))
    os.utime(own, ns=(PROMPTED_AT[-1] * 1000,) * 2)
    assert follow(own)["log rows skipped"]["count"] == 1
    assert (only_trace().lost_captures, len(only_trace().calls)) == (1, 12)
