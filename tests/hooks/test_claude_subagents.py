"""Each way in which Claude Code's releases have logged a subagent."""

import random
import shutil

import pytest

from relay.hooks.common.jsonl import time_of
from relay.model.spans import Subagent
from support.log_writers import Transcript, history_of, prompts, spent, text, tool, trace_of
from support.logs import imported
from support.rig import traces
from support.values import ODD_VALUES, places_in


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


def delegating(version="2.1.38"):
    log = Transcript(version)
    log.user("Fix the tax")
    log.reply(tool("task", "Task", description="Find it", prompt="Find the tax code"))
    return log


def finish(log, **about):
    log.result("task", "In tax.py.", toolUseResult=about)
    log.reply("Fixed.")


def retell(log, child):
    """As 2.1.38 does, which leaves out the last reply."""
    for row in child.rows[:-1]:
        data = {"type": "agent_progress", "agentId": child.agent, "prompt": "Find the tax code", "message": row}
        log.row("progress", parentToolUseID="task", data=data)


def subagents_of(trace):
    return [(each.parent.name, each.prompt.text, each.answer, each.error) for each in trace.spans(Subagent)]


FOUND = [("Task", "Find the tax code", "In tax.py.", "")]


@pytest.mark.parametrize(("has_file", "is_retold", "calls"), [(1, 0, 4), (1, 1, 4), (0, 1, 3), (0, 0, 2)])
def test_a_subagent_comes_in_once_from_whatever_tells_of_it(world, has_file, is_retold, calls):
    log = delegating()
    child = work(log.child("a1"))
    if is_retold:
        retell(log, child)
    finish(log, agentId="a1")
    trace = trace_of(world, log, *[child] * has_file)
    assert (subagents_of(trace), len(trace.calls)) == (FOUND, calls)
    assert ("calls of subagents whose logs are gone" in trace.totals.unseen_calls) is not bool(has_file)


def test_a_subagent_among_the_sessions_own_rows_goes_under_its_tool(world):
    log = delegating("1.0.100")
    log.rows += [{key: value for key, value in row.items() if key != "agentId"} for row in work(log.child("a1")).rows]
    finish(log)
    trace = trace_of(world, log)
    assert (subagents_of(trace), len(trace.calls)) == (FOUND, 4)


def test_a_copy_of_a_session_has_none_of_its_subagents(world):
    log = delegating()
    retell(log, child := work(log.child("a1")))
    finish(log, agentId="a1")
    copy = Transcript()
    copy.rows = [row | {"sessionId": copy.session} for row in log.rows]
    copy.turn("One more")
    for each in (log, child, copy):
        each.save(world)
    imported()
    assert {session: trace.subagents for session, trace in traces().items()} == {log.session: 1, copy.session: 0}


@pytest.mark.parametrize("opening", ["Ready.", tool("never run")])
def test_an_agent_with_no_prompt_is_a_warm_up_unless_a_tool_began_it(world, opening):
    log = delegating("2.0.42")
    child, warm_up = (log.child(agent, f"agent-{agent}.jsonl") for agent in ("a1", "a2"))
    child.reply("In tax.py.")
    finish(log, agentId="a1")
    warm_up.reply(opening)
    trace = trace_of(world, log, child, warm_up)
    assert (subagents_of(trace), len(trace.turns)) == (FOUND, 1)
    assert [call.side for call in trace.calls] == ["", "", "", "warm-up"]


@pytest.mark.parametrize(("goal", "title"), [("Warmup", "(warm-up only)"), ("Find it", "(subagents only)")])
def test_a_session_with_no_prompt_says_what_it_holds(world, goal, title):
    log = Transcript("2.0.37")
    trace_of(world, log, work(log.child("a1", "agent-a1.jsonl"), goal))
    assert [row["title"] for row in world.json("sessions")] == [title]


def eventful():
    log = delegating()
    retell(log, work(log.child("a1")))
    log.row("queue-operation", operation="enqueue", content="Skip the docs", uuid=...)
    log.result("task", "In tax.py.", toolUseResult={"agentId": "a1"})
    log.row("queue-operation", operation="remove", uuid=...)
    log.row("system", subtype="api_error", error={"status": 529})
    kept = log.reply("Fixed.", (1000, 1), None)
    log.turn("Fortran")
    log.row("attachment", attachment={"type": "queued_command", "prompt": [text("Hurry")]})
    log.turn("Python", parentUuid=kept["uuid"])
    return log


def test_a_log_that_is_imported_row_by_row_comes_to_one_import_of_the_whole(world):
    def summed_up(trace):
        return spent(trace), prompts(trace), subagents_of(trace), [history_of(call) for call in trace.calls]

    log = eventful()
    whole, rows = summed_up(trace_of(world, log)), log.rows
    shutil.rmtree(world.data)
    for length in range(1, len(rows)):
        log.rows = rows[:length]
        log.save(world)
        imported(at=time_of(log.rows[-1]["timestamp"]))
    log.rows = rows
    assert summed_up(trace_of(world, log)) == whole


@pytest.mark.parametrize("seed", range(6))
def test_a_value_of_any_type_in_those_rows_is_no_fault(world, seed):
    chance, log = random.Random(seed), eventful()
    places = [place for row in log.rows for place in places_in(row)]
    for holder, key in chance.sample(places, len(places) // 10):
        holder[key] = chance.choice(ODD_VALUES)
    log.save(world)
    assert imported().outcome.faults == []
