"""Traffic that could be taken for something else."""

import pytest

from support.checks import said
from support.rig import ORIGIN, Rig, assistant, completion, only_record, records, result, user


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
    found = [[each.text for call in record.calls for each in call.request.system] for record in records().values()]
    assert sorted(found) == [[], [], ["A"], ["B", "B"]]


def test_a_prefill_is_the_start_of_the_reply():
    with Rig() as rig:
        rig.call([user("One"), assistant("{")], "1}")
        rig.call([user("One"), assistant("{1}"), user("Two"), assistant("{")], "2}")
    assert [turn.prompt.text for turn in only_record().turns] == ["One", "Two"]


def test_results_find_their_tools_with_no_ids_and_past_an_unrelated_call():
    with Rig() as rig:
        rig.call([user("Go")], completion(assistant(None, "", "")), session="s")
        rig.call([user("Unrelated")], "Aside", session="s")
        rig.call([user("Go"), assistant(None, "", ""), result("", "A"), result("", "B")], "Done", session="s")
    assert [tool.result.text for tool in only_record().calls[0].tools] == ["A", "B"]


def test_a_programs_own_transcript_is_no_title_call():
    with Rig() as rig:
        rig.call([system("Grade this."), user("User: Hi\n\nAssistant: Hello")], "Good", session="s")
    assert only_record().calls[0].side == ""


def test_hooks_that_trail_a_call_in_flight_do_not_double_it():
    with Rig() as rig:
        begun = rig.begin([user("Hi")])
        rig.hermes("pre_api_request", api_request_id="1", base_url=ORIGIN, request_messages=[user("Hi")])
        rig.hermes("post_api_request", api_request_id="1", base_url=ORIGIN, usage={"prompt_tokens": 10})
        rig.end(begun, "Hello")
    assert sum(len(record.calls) for record in records().values()) == 1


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
    record = only_record()
    assert ([turn.error for turn in record.turns], record.calls[0].tools[0].error) == (["", ""], "exit code 1")


@pytest.mark.parametrize(("status", "hint"), [(400, {}), (500, {"x-claude-code-request-class": "main"})])
def test_the_call_after_a_failed_compaction_is_no_side_call(status, hint):
    headers = {"x-claude-code-session-id": "s"}
    with Rig() as rig:
        rig.hook({"hook_event_name": "PreCompact", "session_id": "s"}, "claude-code")
        rig.call([user("Summarise")], {"error": "no"}, status=status, headers=headers)
        rig.call([user("Go")], "Done", headers=headers | hint)
    assert [call.side for call in only_record().calls] == ["compaction", ""]


def test_a_wrapper_in_front_of_the_daemon_counts_a_call_once(world, provider):
    with world.gateway(provider.url) as daemon:
        call = 'curl -sf "$OPENAI_BASE_URL/responses" -d \'{"input": "Hi"}\''
        world.run("run", "--", "sh", "-c", call, env={"OPENAI_BASE_URL": f"{daemon.url}/v1"})
        world.program("hermes", "import os; print(os.environ['NEMO_RELAY_GATEWAY_URL'])")
        (world.home / ".hermes").mkdir()
        (world.home / ".hermes/config.yaml").write_text(f"model:\n  base_url: {daemon.url}/v1\n")
        assert world.run("hermes").stdout == f"{daemon.url}\n"
    assert len(only_record().calls) == len(provider.requests) == 1


def test_resuming_a_deleted_session_keeps_its_earlier_trajectory(world):
    world.export_everything()
    for number, prompt in enumerate(("First", "Second")):
        with Rig() as rig:
            rig.tick(number)
            rig.call([user(prompt)], "Yes", session="s")
        world.run("rm", "s", "--yes")
    assert sorted(said(each, "user") for each in world.exports().trajectories) == [["First"], ["Second"]]
