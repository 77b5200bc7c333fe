"""Whatever a reply holds reaches the trace, in its own place."""

import json

import pytest

from relay.apis.messages import MESSAGES
from support.agents import METADATA_ONLY
from support.rig import (
    Rig,
    assistant,
    claude_reply,
    completion,
    only_trace,
    output_text,
    response,
    result,
    tools_of,
    user,
)

ASK = user("Which port?")
SOURCE = "https://example.com/ports"


def exported(world):
    return json.loads(world.run("export", "last").stdout)


def one_call(reply, api, request=None):
    with Rig() as rig:
        rig.call(request or [ASK], reply, api)
    return only_trace().calls[0]


def claude(*blocks, **more):
    return claude_reply(50) | {"content": list(blocks), "stop_reason": "end_turn"} | more


CITING = {
    "responses": response([output_text("8443", annotations=[{"type": "url_citation", "url": SOURCE}])]),
    "messages": claude({"type": "text", "text": "8443", "citations": [{"type": "web_search", "url": SOURCE}]}),
    "chat": completion(
        assistant("8443") | {"annotations": [{"type": "url_citation", "url_citation": {"url": SOURCE}}]}
    ),
}


@pytest.mark.parametrize("api", CITING)
def test_a_citation_is_exported_beside_the_answer(world, api):
    one_call(CITING[api], api)
    step = exported(world)["steps"][-1]
    assert (step["message"], step["extra"]["citations"]) == ("8443", [{"source": SOURCE}])


ODD = {"type": "hologram", "shape": "cube"}
APPROVAL = {"type": "mcp_approval_request", "id": "mcpr_a", "name": "drop_table", "arguments": "{}"}


@pytest.mark.parametrize(
    ("api", "reply", "block"),
    [
        ("messages", claude(ODD, {"type": "text", "text": "8443"}), ODD),
        ("chat", completion(assistant([ODD, {"type": "text", "text": "8443"}])), ODD),
        ("responses", response([ODD, output_text("8443")]), ODD),
        ("responses", response([APPROVAL, output_text("8443")]), APPROVAL),
    ],
)
def test_an_unknown_block_is_labelled_and_stays_out_of_the_answer(world, api, reply, block):
    one_call(reply, api)
    step = exported(world)["steps"][-1]
    assert (step["message"], step["extra"]["other_blocks"]) == ("8443", [{"kind": block["type"], "data": block}])


def test_what_a_hosted_tool_lists_is_its_result():
    hosted = {"call_id": None, "execution": "server", "status": "completed"}
    listed = [{"type": "function", "name": "list_ports"}]
    one_call(
        response(
            [
                {"type": "tool_search_call", "id": "ts_a", "arguments": {}} | hosted,
                {"type": "tool_search_output", "id": "tso_a", "tools": listed} | hosted,
                {"type": "mcp_list_tools", "id": "mcpl_a", "server_label": "net", "tools": listed},
            ]
        ),
        "responses",
    )
    assert [json.loads(tool.result.text) for tool in tools_of(only_trace())] == [listed, listed]


def test_a_providers_tool_may_get_its_result_in_the_next_reply():
    asked = {"type": "server_tool_use", "id": "srvtoolu_a", "name": "web_search", "input": {"query": "port"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_a", "content": [{"url": SOURCE}]}
    with Rig() as rig:
        rig.call([ASK], claude(asked, stop_reason="pause_turn"), "messages")
        rig.call([ASK, assistant([asked])], claude(found, {"type": "text", "text": "8443"}), "messages")
    trace = only_trace()
    assert [(tool.name, SOURCE in tool.result.text) for tool in tools_of(trace)] == [("web_search", True)]
    assert [turn.answer for turn in trace.turns] == ["8443"]


def test_a_result_is_kept_though_its_call_came_before_the_recording(world):
    one_call("Done", "chat", [ASK, assistant(None, "call_a"), result("call_a", "port = 8443")])
    assert [(tool.name, tool.result.text) for tool in tools_of(only_trace())] == [("look", "port = 8443")]
    assert "port = 8443" in json.dumps(exported(world))


@pytest.mark.parametrize(("kind", "media"), [("document_url", "document"), ("video_url", "video")])
def test_media_is_never_taken_for_the_users_words(kind, media):
    part = {"type": kind, kind: "data:application/pdf;base64," + "JVBERi0x" * 100}
    message = one_call("Done", "chat", [user([{"type": "text", "text": "Read this."}, part])]).request.history[0]
    assert message.captioned == f"Read this.\n[{media} application/pdf 600 bytes]"


def test_a_compaction_within_a_call_is_a_step_and_the_conversation_goes_on(world):
    item = {"type": "compaction", "id": "cmp_a", "encrypted_content": "b3BhcXVl" * 50}
    with Rig() as rig:
        rig.call([ASK], response([item, output_text("8443")]), "responses")
        rig.call([item, output_text("8443"), user("And the host?")], response([output_text("db1")]), "responses")
    steps = exported(world)["steps"]
    assert len([step for step in steps if "context_management" in step.get("extra", {})]) == 1
    assert [turn.answer for turn in only_trace().turns] == ["8443", "db1"]
    assert "b3BhcXVl" not in json.dumps(steps)


def test_llama_cpps_timings_stand_in_for_usage():
    chunk = {"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}
    chunk["timings"] = {"cache_n": 30, "prompt_n": 12, "predicted_n": 4}
    usage = one_call([f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode()], "chat").reply.usage
    assert (usage.prompt, usage.cache_read, usage.completion) == (42, 30, 4)


def test_a_message_stream_that_lacks_its_start_is_marked():
    delta = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 4}}
    assert "no opening event" in one_call([f"data: {json.dumps(delta)}\n\n".encode()], "messages").incomplete


FAILURES = {
    b'{"code": 500, "msg": "no capacity", "success": false}': "500: no capacity",
    b'{"success": false, "message": "no capacity", "data": null, "output": null}': "no capacity",
    b'{"choices": null, "base_resp": {"status_code": 1008, "status_msg": "no balance"}}': "1008: no balance",
    b'{"object": "error", "message": "no capacity"}': "no capacity",
    b'data: {"code": 503, "msg": "no capacity"}\n\ndata: [DONE]\n\n': "503: no capacity",
    b'{"detail": "Not Found"}': "instead of a reply: Not Found",
    b'{"errorType": "Sandbox.Timedout", "errorMessage": "no capacity"}': "instead of a reply: no capacity",
    b'{"Message": "no capacity"}': "instead of a reply: no capacity",
    b'{"errmsg": "no capacity"}': "instead of a reply: no capacity",
    b'{"errors": [{"message": "no capacity"}]}': "instead of a reply: no capacity",
    b"{}": "instead of a reply",
    b"upstream timed out": "instead of a reply: upstream timed out",
    b"data: [DONE]\n\n": " a reply",
    b'{"Output": {"__type": "UnknownOperationException"}, "Version": "1.0"}': "UnknownOperationException",
}


@pytest.mark.parametrize(
    "api", ["chat", "messages", "responses", "gemini", "completions", "embeddings", "images", "converse", "invoke"]
)
def test_a_200_that_is_no_reply_is_a_failure(api):
    with Rig() as rig:
        for body in FAILURES:
            rig.call([user("Hi")], body, api, session="s")
    errors = [call.error for call in only_trace().calls]
    assert [(want, got) for want, got in zip(FAILURES.values(), errors, strict=True) if want not in got] == []


@pytest.mark.parametrize("config", ["", METADATA_ONLY])
@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat", {"id": "a", "choices": None, "usage": None}),
        ("chat", {"id": "a", "choices": [], "usage": {"prompt_tokens": 0, "completion_tokens": 0}}),
        ("completions", {"choices": []}),
        ("messages", {"type": "message", "content": None}),
        ("invoke", {"choices": None}),
    ],
)
def test_the_empty_shell_of_a_reply_is_a_failure(world, config, api, body):
    world.user_config(config, "plugins.toml")
    with Rig() as rig:
        rig.call([user("Hi")], body, api)
    assert "no answer" in only_trace().calls[0].error


@pytest.mark.parametrize("config", ["", METADATA_ONLY])
@pytest.mark.parametrize("body", [b"", b"\n\n", b'{"answer": "Hello"}', b'{"choices": [{"mess', b"\x00\xff"])
def test_a_200_that_tells_nothing_is_marked_as_unreadable(world, config, body):
    world.user_config(config, "plugins.toml")
    with Rig() as rig:
        rig.call([user("Hi")], body)
    (call,) = only_trace().calls
    assert (call.error, call.reply.is_unreadable, "could not be read" in call.incomplete) == ("", True, True)


def test_metadata_only_keeps_that_a_200_failed(world):
    world.user_config(METADATA_ONLY, "plugins.toml")
    with Rig() as rig:
        for body in FAILURES:
            rig.call([user("Hi")], body, session="s")
    errors = [call.error for call in only_trace().calls]
    assert list(map(bool, errors)) == [True] * len(FAILURES)
    assert "capacity" not in "".join(errors)


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("messages", {"type": "message", "content": [], "stop_reason": "end_turn"}),
        ("chat", {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 0}}),
        ("chat", {"choices": [{"message": {"content": None}, "finish_reason": "stop"}], "code": 20000}),
        ("chat", b'data: {"id": "a", "choices": [{"delta": {"role": "assistant"}}]}\n\ndata: [DONE]\n\n'),
        ("responses", {"status": "completed", "output": [], "error": None}),
        ("gemini", {"usageMetadata": {"promptTokenCount": 9}}),
        ("embeddings", {"code": 0, "msg": "success", "data": [{"embedding": [0.5]}]}),
        ("chat", {"result": "Hello", "usage": {"prompt_tokens": 9}}),
    ],
)
def test_an_empty_or_unknown_reply_is_no_failure(api, body):
    with Rig() as rig:
        rig.call([user("Hi")], body, api)
    assert only_trace().calls[0].error == ""


def test_a_thread_that_is_sent_whole_keeps_only_its_newest_markers():
    def marked(text):
        return user([{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}])

    earlier = {"system": "Be brief.", "messages": [marked("One")], "thread": {"type": "create"}}
    body = {"messages": [marked("Two")], "thread": {"type": "continue", "previous_message_id": "msg_1"}}
    messages = [user([{"type": "text", "text": "One"}]), assistant("First"), marked("Two")]
    assert MESSAGES.with_history(body, earlier, {"content": "First"}) == earlier | {"messages": messages}
