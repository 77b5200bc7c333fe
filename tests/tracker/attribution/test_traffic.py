"""Traffic that could be taken for something else."""

import itertools
import random

import pytest

from relay.model.spans import Subagent
from support.agents import METADATA_ONLY
from support.checks import said, spans_of
from support.rig import (
    ORIGIN,
    Rig,
    announce_call,
    assistant,
    completion,
    only_trace,
    output_text,
    report_call,
    response,
    result,
    tools_of,
    traces,
    user,
)
from support.world import eventually


def system(text):
    return {"role": "system", "content": text}


def test_the_system_prompt_tells_identical_conversations_apart():
    with Rig() as rig:
        for name in "AB":
            rig.call([system(name), user("Hi")], "Hello")
        rig.call([system("B"), user("Hi"), assistant("Hello"), user("More")], "Yes")
        rig.call([user("Fail")], {"error": "no"}, status=500)
        rig.tick(86400)
        rig.call([user("Fail")], "This is no retry")
    found = [[each.text for call in trace.calls for each in call.request.system] for trace in traces().values()]
    assert sorted(found) == [[], [], ["A"], ["B", "B"]]


def test_a_prefill_is_the_start_of_the_reply():
    with Rig() as rig:
        rig.call([user("One"), assistant("{")], "1}")
        rig.call([user("One"), assistant("{1}"), user("Two"), assistant("{")], "2}")
    assert [turn.prompt.text for turn in only_trace().turns] == ["One", "Two"]


def test_results_find_their_tools_with_no_ids_and_past_an_unrelated_call():
    with Rig() as rig:
        rig.call([user("Go")], completion(assistant(None, "", "")), session="s")
        rig.call([user("Unrelated")], "Aside", session="s")
        rig.call([user("Go"), assistant(None, "", ""), result("", "A"), result("", "B")], "Done", session="s")
    assert [tool.result.text for tool in only_trace().calls[0].tools] == ["A", "B"]


def test_a_programs_own_transcript_is_no_title_call():
    with Rig() as rig:
        rig.call([system("Grade this."), user("User: Hi\n\nAssistant: Hello")], "Good", session="s")
    assert only_trace().calls[0].side == ""


def test_hooks_that_trail_a_call_in_flight_do_not_double_it():
    with Rig() as rig:
        begun = rig.begin([user("Hi")])
        rig.hermes("pre_api_request", api_request_id="1", base_url=ORIGIN, request_messages=[user("Hi")])
        rig.hermes("post_api_request", api_request_id="1", base_url=ORIGIN, usage={"prompt_tokens": 10})
        rig.end(begun, "Hello")
    assert sum(len(trace.calls) for trace in traces().values()) == 1


HERMES = system("Be brief. You run on Hermes Agent (by Nous Research).")


@pytest.mark.parametrize("keeps_content", [True, False])
@pytest.mark.parametrize("hooks_come_after", range(1, 5))
def test_requests_that_overtake_their_hooks_stay_in_their_session(world, keeps_content, hooks_come_after):
    if not keeps_content:
        world.user_config(METADATA_ONLY, "plugins.toml")
    first = [HERMES, user("Hi")]
    calls = (first, assistant(None, "c")), ([*first, assistant(None, "c"), result("c", "Seen")], assistant("Hello"))

    def traffic():
        for history, reply in calls:
            yield (begun := rig.begin(history))
            yield rig.end(begun, completion(reply))

    def hooks():
        yield rig.hermes("pre_llm_call", user_message="Hi")
        for key, (history, reply) in enumerate(calls):
            yield announce_call(rig, "s", history, str(key))
            yield report_call(rig, "s", reply, str(key), base_url=ORIGIN)
        rig.hermes("on_session_end")

    with Rig() as rig:
        wire, told = traffic(), hooks()
        list(itertools.islice(wire, hooks_come_after))
        list(itertools.islice(told, 2))
        list(itertools.zip_longest(wire, told))
    ((name, trace),) = traces().items()
    assert (name, [turn.error for turn in trace.turns], trace.totals.prompt_tokens) == ("s", [""], 20)
    assert ([call.parent for call in trace.calls], trace.calls[0].seen_by) == (trace.turns * 2, ("hook", "wire"))


def test_a_hermes_with_no_hooks_is_stored_once_they_are_overdue():
    with Rig() as rig:
        rig.call([HERMES, user("Hi")], "Hello")
        rig.call([HERMES, user("Hi"), assistant("Hello"), user("More")], "Yes")
        rig.tick(11)
        eventually(lambda: [len(trace.calls) for trace in traces().values()] == [2])


def test_a_call_whose_announcement_never_comes_counts_once():
    with Rig() as rig:
        rig.call([HERMES, user("Hi")], "Hello")
        report_call(rig, "s", assistant("Hello"), base_url=ORIGIN)
    assert sum(len(trace.calls) for trace in traces().values()) == 1


def test_a_prompt_in_mid_turn_interrupts_nothing():
    headers = {"session-id": "s", "thread-id": "s"}
    with Rig() as rig:

        def hook(event, **fields):
            rig.hook({"hook_event_name": event, "session_id": "s", "turn_id": "t"} | fields, "codex")

        hook("UserPromptSubmit", prompt="Go")
        rig.call([user("Go")], completion(assistant(None, "c")), headers=headers)
        hook("PostToolUse", tool_use_id="c", tool_response="no such file")
        hook("UserPromptSubmit", prompt="And hurry")
        failed = result("c", "Process exited with code 1\nOutput:\nno such file")
        rig.call([user("Go"), assistant(None, "c"), failed, user("And hurry")], "Done", headers=headers)
        hook("Stop")
    trace = only_trace()
    assert ([turn.error for turn in trace.turns], trace.calls[0].tools[0].error) == (["", ""], "exit code 1")


@pytest.mark.parametrize(("status", "hint"), [(400, {}), (500, {"x-claude-code-request-class": "main"})])
def test_the_call_after_a_failed_compaction_is_no_side_call(status, hint):
    headers = {"x-claude-code-session-id": "s"}
    with Rig() as rig:
        rig.hook({"hook_event_name": "PreCompact", "session_id": "s"}, "claude-code")
        rig.call([user("Summarise")], {"error": "no"}, status=status, headers=headers)
        rig.call([user("Go")], "Done", headers=headers | hint)
    assert [call.side for call in only_trace().calls] == ["compaction", ""]


def test_a_wrapper_in_front_of_the_daemon_counts_a_call_once(world, provider):
    with world.gateway(provider.url) as daemon:
        call = 'curl -sf "$OPENAI_BASE_URL/responses" -d \'{"input": "Hi"}\''
        world.run("run", "--", "sh", "-c", call, env={"OPENAI_BASE_URL": f"{daemon.url}/v1"})
        world.program("hermes", "import os; print(os.environ['NEMO_RELAY_GATEWAY_URL'])")
        (world.home / ".hermes").mkdir()
        (world.home / ".hermes/config.yaml").write_text(f"model:\n  base_url: {daemon.url}/v1\n")
        assert world.run("hermes").stdout == f"{daemon.url}\n"
    assert len(only_trace().calls) == len(provider.requests) == 1


def test_resuming_a_deleted_session_keeps_its_earlier_trajectory(world):
    world.export_everything()
    for number, prompt in enumerate(("First", "Second")):
        with Rig() as rig:
            rig.tick(number)
            rig.call([user(prompt)], "Yes", session="s")
        world.run("rm", "s", "--yes")
    assert sorted(said(each, "user") for each in world.exports().trajectories) == [["First"], ["Second"]]


@pytest.mark.parametrize("seed", range(8))
def test_sessions_with_identical_prompts_never_mix(seed):
    chance, names, ask = random.Random(seed), ["a", "b", "c", "d"], [user("Same")]

    def session(rig, name):
        yield rig.hermes("pre_llm_call", name, user_message="Same", turn_id="t")
        yield announce_call(rig, name, ask, turn_id="t")
        begun = rig.begin(ask)
        yield
        yield rig.end(begun, completion(assistant(f"For {name}", f"call-{name}")))
        yield report_call(
            rig, name, {"content": f"For {name}", "tool_calls": [{"id": f"call-{name}", "name": "look"}]}, turn_id="t"
        )
        yield rig.hermes(
            "post_tool_call", name, tool_call_id=f"call-{name}", tool_name="look", result=name, turn_id="t"
        )

    with Rig() as rig:
        running = [session(rig, name) for name in names]
        while running:
            if next(chosen := chance.choice(running), "done"):
                running.remove(chosen)
            if seed % 2:  # so that the recorder takes them one at a time, as on a busy machine
                eventually(lambda: not rig.recorder.queue)
    found = {
        name: [(call.reply.message.text, call.seen_by, call.tools[0].result.text) for call in trace.calls]
        for name, trace in traces().items()
    }
    assert found == {name: [(f"For {name}", ("hook", "wire"), name)] for name in names}


def test_traffic_alone_groups_by_history_also_across_processes(world):
    first = [user("Same")]
    with Rig() as rig:
        for name in "ab":
            rig.call(first, completion(assistant(None, f"call-{name}")))
        rig.call([*first, assistant(None, "call-b"), result("call-b", "B")], "Done with b")
    with Rig(rig.tick(60)) as rig:
        rig.call(
            [*first, assistant(None, "call-b"), result("call-b", "B"), assistant("Done with b"), user("Same")], "Again"
        )
    one, other = sorted(traces().values(), key=lambda trace: len(trace.calls))
    assert [call.found_by for call in (*one.calls, *other.calls)] == ["none", "none", "history", "history"]
    assert [turn.prompt.text for turn in other.turns] == ["Same", "Same"]
    assert (other.calls[0].tools[0].result.text, one.calls[0].tools[0].result) == ("B", None)


def test_conversations_that_are_identical_so_far_each_keep_their_own_calls():
    with Rig() as rig:
        for _ in range(3):
            rig.call([user("Hi")], "Hello")
        for _ in range(3):
            rig.call([user("Hi"), assistant("Hello"), user("Bye")], "Bye")
        rig.call([user("Hi")], {"error": "busy"}, status=429)
        rig.call([user("Hi")], "Hello at last")
        rig.call([user("Hi")], "Hello afresh")
    assert sorted(len(trace.calls) for trace in traces().values()) == [1, 2, 2, 2, 2]


def test_previous_response_id_continues_a_session():
    asked = {"id": "resp_1", "output": [{"type": "function_call", "call_id": "c", "name": "look", "arguments": ""}]}
    with Rig() as rig:
        rig.call({"input": "Look"}, asked, "responses")
        rig.call(
            {
                "previous_response_id": "resp_1",
                "input": [{"type": "function_call_output", "call_id": "c", "output": "seen"}],
            },
            {"output": []},
            "responses",
        )
    trace = only_trace()
    assert (trace.calls[1].found_by, trace.calls[0].tools[0].result.text, len(trace.turns)) == (
        "previous_response_id",
        "seen",
        1,
    )


@pytest.mark.parametrize("name", ["conversation_id", "generation_id", "request_id"])
@pytest.mark.parametrize("place", ["header", "body"])
def test_shared_identifiers_lead_to_a_subagent(name, place):
    with Rig() as rig:
        rig.hermes("on_session_start", "root")
        rig.hermes("subagent_start", "root", child_session_id="child", child_goal="Work")
        rig.hermes("pre_llm_call", "child", **{name: "shared"})
        headers = {f"x-nemo-relay-{name.replace('_', '-')}": "shared"} if place == "header" else {}
        rig.call({"messages": [user("Work")]} | ({} if headers else {name: "shared"}), "Done", headers=headers)
    (call,) = only_trace().calls
    assert (call.speaker.agent_id, call.metadata["owner_found_by"], call.metadata[name]) == ("child", name, "shared")


def test_our_headers_name_the_session_and_the_subagent():
    with Rig() as rig:
        rig.call([user("Delegate")], completion(assistant(None, "spawn")), session="s")
        rig.call([user("Work")], "Done", session="s", headers={"x-nemo-relay-subagent-id": "worker"})
    (subagent,) = spans_of(only_trace(), Subagent)
    assert (subagent.agent_id, subagent.parent.request.id, subagent.answer) == ("worker", "spawn", "Done")


def test_a_turn_that_the_client_wrote_itself_does_not_split_the_session():
    asked = [user("Which port?"), assistant(None, "call_a")]
    with Rig() as rig:
        rig.call(asked[:1], completion(asked[1]))
        rig.call([*asked, result("call_a", "8443"), assistant("Noted."), user("Go on.")], "Done")
    assert [tool.result.text for tool in tools_of(only_trace())] == ["8443"]


def test_tool_ids_that_the_client_renamed_do_not_split_the_session():
    with Rig() as rig:
        rig.call([user("Which port?")], completion(assistant(None, "call_0")))
        rig.call([user("Which port?"), assistant(None, "turn1:call_0"), result("turn1:call_0", "8443")], "Done")
    assert [(tool.request.id, tool.result.text) for tool in tools_of(only_trace())] == [("call_0", "8443")]


def test_calls_that_name_one_stored_conversation_are_one_session():
    with Rig() as rig:
        for conversation, question in (("conv_a", "Port?"), ("conv_b", "Port?"), ({"id": "conv_a"}, "Host?")):
            rig.call({"conversation": conversation, "input": question}, response([output_text("x")]), "responses")
    assert {name: len(trace.turns) for name, trace in traces().items()} == {"conv_a": 2, "conv_b": 1}


def test_thoughts_that_the_client_quotes_before_a_reply_do_not_split_the_session():
    with Rig() as rig:
        rig.call([user("Which port?")], "8443")
        rig.call([user("Which port?"), assistant("<think>Hm.</think>"), assistant("8443"), user("Host?")], "db1")
    assert len(only_trace().turns) == 2


@pytest.mark.parametrize(("opening", "sessions"), [({"thread": {"type": "create"}}, 1), ({}, 2)])
def test_a_message_thread_continues_the_session_that_created_it(opening, sessions):
    thread = {"type": "continue", "previous_message_id": "msg_1"}
    with Rig() as rig:
        rig.call({"messages": [user("Hi")]} | opening, {"id": "msg_1", "content": "Hello"}, "messages")
        rig.call({"messages": [user("More")], "thread": thread}, {"id": "msg_2", "content": "Yes"}, "messages")
    assert len(traces()) == sessions
