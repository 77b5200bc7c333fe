"""Each way in which Claude Code's releases have logged a subagent."""

import pytest

from support.log_writers import Transcript, spent, tool, trace_of
from support.logs import imported


def work(child, goal="Find the tax code"):
    child.user(goal)
    child.reply(tool(f"grep-{child.agent}", "Grep"), (20_000, 30))
    child.result(f"grep-{child.agent}")
    child.reply("In tax.py.", (21_000, 40))
    return child


@pytest.mark.parametrize("place", ["{}/subagents/", "{}/subagents/workflows/wf_1/", ""])
def test_subagents_count_though_their_sessions_own_transcript_is_gone(world, place):
    log = Transcript()
    children = [work(log.child(agent, f"{place.format(log.session)}agent-{agent}.jsonl")) for agent in ("a1", "a2")]
    trace = trace_of(world, *children)
    assert (trace.id, trace.subagents, spent(trace)) == (log.session, 2, (4, 82_000, 140))


def test_a_workflows_journal_is_passed_over_in_silence(world):
    log = Transcript()
    journal = log.child("", f"{log.session}/subagents/workflows/wf_1/journal.jsonl")
    journal.rows.append({"type": "started", "agentId": "a1"})
    journal.save(world)
    assert imported(world.home).skipped.files == {}
