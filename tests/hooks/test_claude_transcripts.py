"""What Claude Code's many releases have written in a conversation's rows."""

import pytest

from relay.hooks.claude.logs import ClaudeLogs
from relay.model.raw import RawEntry, RawHook
from relay.recorder.log_follower import Following, LogFollower
from relay.util.health import Health
from support.log_writers import Transcript, history_of, prompts, spent, text, tool, trace_of
from support.logs import imported
from support.rig import tools_of, traces


@pytest.mark.parametrize(
    ("block", "output", "stop", "is_floor"),
    [
        ("word " * 2000, 1, None, True),
        ("word " * 2000, 1, "end_turn", True),
        (tool("t", command="make check"), 25, None, True),
        ("word " * 2000, 2100, None, False),
        ("Yes", 1, "end_turn", False),
    ],
)
def test_an_output_count_from_the_start_of_the_stream_makes_the_cost_a_floor(world, block, output, stop, is_floor):
    log = Transcript("2.1.29")
    log.user("Write the guide")
    log.reply(block, (1000, output), stop)
    assert trace_of(world, log).totals.cost_is_floor is is_floor


def test_a_partial_count_stays_a_floor_at_the_users_own_prices(world):
    log = Transcript("2.1.29")
    log.user("Write the guide")
    log.reply("word " * 2000, (1000, 1), None)
    trace_of(world, log)
    world.user_config('[prices."claude-*"]\ninput = 1\noutput = 1\n')
    (day,) = world.json("usage")
    assert day["cost_is_floor"]
    assert "output count" in day["cost_gaps"][0]["cause"]


def test_the_final_count_stands_though_its_row_is_not_the_last(world):
    log = Transcript("2.1.29")
    log.user("Look")
    log.reply("I will look.", (1000, 90), "tool_use", "msg_1", requestId="req_1")
    log.reply(tool("t"), (1000, 1), None, "msg_1", requestId="req_1")
    assert spent(trace_of(world, log)) == (1, 1000, 90)


def test_a_reply_that_counts_only_zeros_is_not_free(world):
    log = Transcript()
    log.user("Hello")
    log.reply("Hello.", (0, 0))
    assert trace_of(world, log).totals.unpriced_calls == 1


@pytest.mark.parametrize("reply_id", ["gateway", "msg_" + "0" * 24])
@pytest.mark.parametrize("has_request_ids", [False, True])
def test_replies_that_share_an_id_each_count(world, reply_id, has_request_ids):
    log, same = Transcript(), {"reply_id": reply_id} | ({} if has_request_ids else {"requestId": ...})
    for turn in (1, 2):
        log.user(f"Question {turn}")
        for step in (1, 2):
            log.reply(tool(f"t{turn}{step}"), (1000 * step, 100), **same)
            log.result(f"t{turn}{step}")
        log.reply("Done.", (3000, 100), **same)
    assert spent(trace_of(world, log)) == (6, 12_000, 600)


def test_a_result_between_the_rows_of_a_reply_does_not_split_it(world):
    log = Transcript()
    log.user("Look twice")
    for tool_id in ("first", "second"):
        log.reply(tool(tool_id), reply_id="gateway", requestId=...)
        log.result(tool_id)
    assert spent(trace_of(world, log)) == (1, 1000, 100)


@pytest.mark.parametrize("agent", ["aside_question-1a2b", "acompact-1a2b"])
def test_the_conversation_that_a_side_transcript_copies_counts_once(world, agent):
    log = Transcript("2.1.80")
    log.turn("Step one")
    aside = log.child(agent)
    aside.rows = [row | {"isSidechain": True, "requestId": "req_copy"} for row in log.rows]
    aside.turn("Which port is it?")
    assert [bool(call.side) for call in trace_of(world, log, aside).calls] == [False, True]


@pytest.mark.parametrize(
    ("goes_on_from", "history"),
    [(None, []), (0, ["Plan", "Planned."]), (1, ["Plan", "Planned.", "Fortran", "Done."])],
)
def test_a_request_after_a_rewind_holds_only_its_own_branch(world, goes_on_from, history):
    log = Transcript()
    ends = [log.turn("Plan", "Planned."), log.turn("Fortran")]
    log.turn("Cobol", parentUuid=ends[0]["uuid"])
    log.turn("Python", parentUuid=None if goes_on_from is None else ends[goes_on_from]["uuid"])
    calls = trace_of(world, log).calls
    assert [history_of(call) for call in calls[2:]] == [["Plan", "Planned.", "Cobol"], [*history, "Python"]]


def test_a_prompt_that_was_edited_before_any_reply_is_in_no_request(world):
    log = Transcript()
    log.turn("Plan", "Planned.")
    note = log.row("attachment", attachment={"type": "date"})
    log.user("Fortran")
    log.turn("Python", parentUuid=note["uuid"])
    assert history_of(trace_of(world, log).calls[-1]) == ["Plan", "Planned.", "Python"]


def test_rows_that_are_written_again_are_in_a_request_once(world):
    log = Transcript()
    log.turn("One")
    log.turn("Two")
    log.rows += log.rows[2:]
    log.turn("Three")
    assert history_of(trace_of(world, log).calls[-1]) == ["One", "Done.", "Two", "Done.", "Three"]


GOAL = "<command-name>/goal</command-name>\n<command-args>all checks pass</command-args>"
PRINTED = "<local-command-stdout>Set.</local-command-stdout>"


@pytest.mark.parametrize("is_a_system_row", [False, True])
def test_a_command_that_prints_and_then_calls_the_model_is_the_prompt(world, is_a_system_row):
    log = Transcript()
    log.user(GOAL)
    if is_a_system_row:
        log.row("system", subtype="local_command", content=PRINTED)
    else:
        log.user(PRINTED)
    log.turn("Keep going.", isMeta=True)
    assert prompts(trace_of(world, log)) == ["/goal all checks pass"]


def test_a_command_that_only_prints_is_no_prompt(world):
    log = Transcript()
    log.user(GOAL)
    log.user(PRINTED)
    log.turn("Fix it")
    assert prompts(trace_of(world, log)) == ["Fix it"]


def test_a_command_is_not_the_prompt_of_work_that_the_harness_begins_long_after(world):
    log = Transcript()
    log.user(GOAL, timestamp="2026-01-01T00:00:00Z")
    log.user(PRINTED, timestamp="2026-01-01T00:00:01Z")
    log.turn("A timer rang.", isMeta=True)
    assert prompts(trace_of(world, log)) == ["A timer rang."]


def test_a_command_after_a_turn_that_was_cut_off_begins_its_own(world):
    log = Transcript()
    log.user("Build")
    log.reply(tool("t"))
    log.turn(GOAL)
    assert prompts(trace_of(world, log)) == ["Build", "/goal all checks pass"]


def queue(log, operation, **fields):
    log.row("queue-operation", operation=operation, uuid=..., **fields)


@pytest.mark.parametrize(("has_queue_rows", "has_attachment"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("typed", ["Skip the docs", [text("Skip the docs")]])
def test_a_prompt_typed_in_mid_turn_is_kept_once_and_interrupts_nothing(world, has_queue_rows, has_attachment, typed):
    log = Transcript()
    log.user("Run the checks")
    log.reply(tool("t"))
    log.result("t")
    if has_queue_rows:
        queue(log, "enqueue", content=typed)
        queue(log, "remove")
    if has_attachment:
        log.row("attachment", attachment={"type": "queued_command", "commandMode": "prompt", "prompt": typed})
    log.reply("Done.")
    trace = trace_of(world, log)
    assert prompts(trace) == ["Run the checks", "Skip the docs"]
    assert [span.error for span in (*trace.turns, *tools_of(trace))] == ["", "", ""]
    assert history_of(trace.calls[-1])[-1] == "Skip the docs"


def test_a_notice_or_a_prompt_that_was_taken_back_is_no_turn(world):
    log = Transcript()
    log.user("Run the checks")
    log.reply(tool("t"))
    queue(log, "enqueue", content="Never mind")
    queue(log, "popAll")
    log.result("t")
    log.row("attachment", attachment={"type": "queued_command", "prompt": "<task-notification>Built."})
    log.reply("Done.")
    assert prompts(trace_of(world, log)) == ["Run the checks"]


@pytest.mark.parametrize("recovers", [False, True])
def test_the_failed_attempts_that_an_older_version_logs_are_calls(world, recovers):
    log = Transcript("2.0.55")
    log.user("Summarise")
    for _ in range(2):
        log.row("system", subtype="api_error", error={"status": 529})
    if recovers:
        log.reply("Done.")
    else:
        log.reply("API Error: 500 Oops", (0, 0), model="<synthetic>", isApiErrorMessage=True)
    trace = trace_of(world, log)
    assert [call.error for call in trace.calls] == ["HTTP 529", "HTTP 529", "" if recovers else "HTTP 500"]
    assert [bool(turn.error) for turn in trace.turns] == [not recovers]
    assert trace.totals.unpriced_calls == 0


def test_a_renamed_transcript_keeps_the_id_of_its_latest_rows(world):
    log = Transcript()
    log.rows += [{"type": "summary", "summary": "Earlier", "leafUuid": "a-message"}] * 300
    log.turn("Before the resume", sessionId="the-session-before")
    log.turn("Fix it")
    log.name = "bug-report.jsonl"
    assert trace_of(world, log).id == log.session


@pytest.mark.parametrize("is_renamed", [False, True])
@pytest.mark.parametrize("kind", ["file-history-snapshot", "summary", "call-started"])
def test_a_transcript_with_no_conversation_is_passed_over_in_silence(world, kind, is_renamed):
    log = Transcript()
    log.rows.append({"type": kind})
    log.name = "copy.jsonl" if is_renamed else log.name
    log.save(world)
    assert (imported().skipped.files, traces()) == ({}, {})


def test_a_damaged_file_with_a_transcripts_name_is_reported(world):
    path = Transcript().save(world)
    path.write_bytes(bytes(range(256)))
    assert list(imported().skipped.files) == [path]


def test_an_import_keeps_the_branch_and_passes_over_bookkeeping(world):
    log = Transcript("2.1.358")
    log.row("call-started")
    log.turn("Fix it", gitBranch="rounding")
    assert trace_of(world, log).branch == "rounding"


def test_a_followed_log_gives_a_copied_call_once(world):
    log = Transcript("2.1.80")
    log.turn("Step one")
    aside = log.child("aside_question-1a2b")
    aside.rows = [row | {"isSidechain": True, "requestId": "req_copy"} for row in log.rows]
    aside.turn("Which port is it?")
    aside.save(world)
    follower = LogFollower("claude-code", Following(ClaudeLogs(), {}, 0, takes_calls=True), Health())
    follower.holds(
        RawHook(1, "claude-code", [], {"session_id": log.session, "transcript_path": str(log.save(world))}, 1)
    )
    assert [raw.entry.side for raw in follower.release_all(2) if isinstance(raw, RawEntry)] == ["", "question"]
