"""The tables that Hermes has had since 0.20."""

import json

import pytest

from relay.hooks.hermes.plugin import with_first_session
from support.log_writers import history_of
from support.logs import HERMES, imported, lay_out, logged
from support.rig import only_trace, tools_of, traces
from support.world import write


def system_prompts():
    return [each.text for trace in traces().values() for call in trace.calls for each in call.request.system]


def test_a_system_prompt_in_its_own_table_comes_in(world):
    (tables,) = (files := logged(HERMES)).values()
    prompts = {row["id"]: row["system_prompt"] for row in tables["sessions"]}
    tables["system_prompts"] = [{"hash": key, "prompt": prompt} for key, prompt in prompts.items()]
    tables["sessions"] = [row | {"system_prompt": None, "system_prompt_hash": row["id"]} for row in tables["sessions"]]
    lay_out(world.home, files)
    imported()
    assert (len(system_prompts()), set(system_prompts()) <= set(prompts.values())) == (13, True)


def session(name, started, parent=None, end_reason=None, **markers):
    row = {"id": name, "source": "cli", "model": "gpt-4o", "model_config": json.dumps(markers)}
    times = {"started_at": 1e9 + started, "ended_at": end_reason and 1e9 + started + 5}
    return row | times | {"parent_session_id": parent, "end_reason": end_reason}


def import_sessions(world, *sessions):
    said = [(row, role) for row in sessions for role in ("user", "assistant")]
    messages = [
        {"id": number, "session_id": row["id"], "role": role, "content": row["id"], "timestamp": row["started_at"] + 1}
        for number, (row, role) in enumerate(said)
    ]
    lay_out(world.home, {".hermes/state.db": {"sessions": list(sessions), "messages": messages}})
    imported()
    return {name: (len(trace.turns), trace.subagents) for name, trace in traces().items()}


@pytest.mark.parametrize("marker", ["_branched_from", "_reset_from"])
def test_a_compaction_that_inherits_a_marker_goes_on_with_its_session(world, marker):
    fork = session("fork", 10, "first", "compression", **{marker: "first"})
    compacted = session("compacted", 20, "fork", **{marker: "first"})
    assert import_sessions(world, session("first", 0), fork, compacted) == {"first": (1, 0), "fork": (2, 0)}


def test_a_marked_subagent_is_one_though_its_parent_was_compacted_before(world):
    helper = session("helper", 10, "first", _delegate_from="first")
    assert import_sessions(world, session("first", 0, end_reason="compression"), helper) == {"first": (1, 1)}


def first_id(world, name):
    hook = {"hook_event_name": "pre_llm_call", "session_id": name}
    return with_first_session(hook, world.home / ".hermes").get("first_session_id", name)


def test_a_hook_names_the_session_that_the_import_does(world):
    fork = session("fork", 20, "second", "compression", _branched_from="second")
    rows = session("first", 0, None, "compression"), session("second", 10, "first", "compression"), fork
    later = session("third", 30, "second"), session("compacted fork", 40, "fork", _branched_from="second")
    assert list(import_sessions(world, *rows, *later)) == ["first", "fork"]
    found = [first_id(world, row["id"]) for row in (*rows, *later)]
    assert found == ["first", "first", "fork", "first", "fork"]


def test_a_hook_keeps_its_id_where_the_database_is_missing_or_damaged(world):
    assert (first_id(world, "s"), (world.home / ".hermes/state.db").exists()) == ("s", False)
    write(world.home / ".hermes/state.db", "no database")
    assert first_id(world, "s") == "s"


def import_messages(world, *messages, **fields):
    """Each message is a role, a text and any other columns."""
    blank = {"session_id": "s", "tool_calls": None, "tool_call_id": None, "active": 1}
    rows = [
        blank | {"id": number, "timestamp": 1e9 + number, "role": role, "content": content} | dict(*columns)
        for number, (role, content, *columns) in enumerate(messages)
    ]
    lay_out(world.home, {".hermes/state.db": {"sessions": [session("s", 0) | fields], "messages": rows}})
    imported()
    return only_trace()


def test_a_turn_that_was_undone_counts_but_is_in_no_later_request(world):
    undone = [("user", "Fortran", {"active": 0}), ("assistant", "Done.", {"active": 0})]
    later = [("user", "Python"), ("assistant", "Kept.")]
    trace = import_messages(world, ("user", "Plan"), ("assistant", "Planned."), *undone, *later)
    assert [history_of(call)[2:] for call in trace.calls] == [[], ["Fortran"], ["Python"]]


def ran(command, tool_id="call_0", output="ok"):
    function = {"name": "terminal", "arguments": json.dumps({"command": command})}
    asked = json.dumps([{"id": tool_id, "type": "function", "function": function}])
    return ("assistant", "", {"tool_calls": asked}), ("tool", output, {"tool_call_id": tool_id})


def test_a_prompt_that_steers_a_turn_is_a_prompt(world):
    output = "ok\n\n[OUT-OF-BAND USER MESSAGE, from the user]\nSkip the docs\n[/OUT-OF-BAND USER MESSAGE]"
    trace = import_messages(world, ("user", "Check"), *ran("make", output=output), ("assistant", "Done."))
    assert [(turn.prompt.text, turn.error) for turn in trace.turns] == [("Check", ""), ("Skip the docs", "")]


def test_a_turn_that_was_written_over_adds_all_that_is_new(world):
    opening = ("user", "Hello"), ("assistant", "Hello."), ("user", "Clean up")
    import_messages(world, *opening, *ran("ls build"), ("assistant", "Done."))
    (world.home / ".hermes/state.db").unlink()
    retried = *ran("rm build"), ("assistant", "Gone."), ("user", "Thanks")
    trace = import_messages(world, *opening, *retried, ended_at=2e9)
    assert [each.request.arguments["command"] for each in tools_of(trace)] == ["ls build", "rm build"]
    assert [call.reply.message.text for call in trace.calls] == ["Hello.", "", "Done.", "", "Gone."]


@pytest.mark.parametrize(("tokens", "unpriced"), [(0, 1), (900, 0)])
def test_a_call_that_hermes_did_not_count_is_not_free(world, tokens, unpriced):
    counts = {"input_tokens": tokens, "api_call_count": 1, "git_branch": "audit"}
    trace = import_messages(world, ("user", "Audit"), ("assistant", "Fine."), **counts)
    assert (trace.totals.model_calls, trace.totals.unpriced_calls, trace.branch) == (1, unpriced, "audit")


@pytest.mark.parametrize("rows_before", [2, 3])
def test_counters_that_are_saved_before_their_reply_count_its_call_once(world, rows_before):
    counted = session("s", 0) | {"input_tokens": 200, "output_tokens": 20, "api_call_count": 2}
    messages = [
        {"id": number, "session_id": "s", "role": role, "content": f"Text {number}", "timestamp": 1e9 + number}
        for number, role in enumerate(["user", "assistant"] * 2, 1)
    ]
    for rows in (rows_before, 4):
        (world.home / ".hermes/state.db").unlink(missing_ok=True)
        lay_out(world.home, {".hermes/state.db": {"sessions": [counted], "messages": messages[:rows]}})
        imported()
    assert [(row["model_calls"], row["prompt_tokens"]) for row in world.json("sessions")] == [(2, 200)]
