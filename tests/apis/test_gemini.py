"""Google's own SDK, through a real gateway. The scripted replies are made by that SDK's types."""

import json
import sys

import pytest
from google.genai import errors, types

from support.clouds import as_json, as_sse, gemini, in_turn
from support.rig import Rig, only_trace, tools_of
from support.upstreams import RawServer
from support.world import NOWHERE

MODEL = "gemini-2.5-flash"
PATH = f"/v1beta/models/{MODEL}:streamGenerateContent"
COUNTS = {
    "prompt_token_count": 2000,
    "cached_content_token_count": 1500,
    "candidates_token_count": 10,
    "thoughts_token_count": 40,
}


def reply(*parts, usage=COUNTS, **candidate):
    candidate = {"content": {"role": "model", "parts": parts}, "finish_reason": "STOP"} | candidate
    made = types.GenerateContentResponse(candidates=[candidate], usage_metadata=usage, model_version=MODEL)
    return made.model_dump(mode="json", by_alias=True, exclude_none=True)


def going_on(*parts):
    return reply(*parts, usage=None, finish_reason=None)


def one_call(body):
    with Rig() as rig:
        rig.call({"contents": {"parts": {"text": "Hi"}}}, body, "gemini", target=PATH)
    return only_trace().calls[0]


def port_of(service: str) -> str:
    """Looks up a port."""
    return {"web": "8443", "db": "5432"}[service]


@pytest.mark.parametrize("vertexai", [False, True])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_conversation_with_thoughts_media_and_tools_is_one_whole_session(world, vertexai, is_streamed):
    thought = {"text": "Look it up.", "thought": True}
    asks = [{"function_call": {"name": "port_of", "args": {"service": name}}} for name in ("web", "db")]
    if is_streamed:
        replies = as_sse(reply(thought, *asks)), as_sse(going_on({"text": "It uses "}), reply({"text": "8443."}))
    else:
        replies = as_json(reply(thought, *asks)), as_json(reply({"text": "It uses 8443."}))
    question = ["Which port?", types.Part.from_bytes(data=b"\xff\xfe" * 30, mime_type="image/png")]
    ask = {"model": MODEL, "contents": question, "config": {"system_instruction": "Be brief.", "tools": [port_of]}}
    with (
        RawServer(in_turn(*replies)) as google,
        world.gateway(NOWHERE, "--gemini-base-url", google.url) as gateway,
        gemini(gateway.url, vertexai=vertexai) as client,
    ):
        chunks = (
            client.models.generate_content_stream(**ask) if is_streamed else [client.models.generate_content(**ask)]
        )
        assert "".join(each.text or "" for each in chunks) == "It uses 8443."
    trace = only_trace()
    first = trace.calls[0]
    assert (first.model, first.reasoning, first.request.streamed) == (MODEL, "Look it up.", is_streamed)
    assert ([each.text for each in first.request.system], [tool.name for tool in first.request.tools]) == (
        ["Be brief."],
        ["port_of"],
    )
    assert [(turn.prompt.captioned, turn.answer) for turn in trace.turns] == [
        ("Which port?\n[image image/png 60 bytes]", "It uses 8443.")
    ]
    assert [
        (tool.request.arguments["service"], json.loads(tool.result.text)["result"]) for tool in tools_of(trace)
    ] == [("web", "8443"), ("db", "5432")]
    assert (trace.totals.prompt_tokens, trace.totals.cached_tokens, trace.totals.completion_tokens) == (
        4000,
        3000,
        100,
    )
    assert trace.totals.cost_usd == pytest.approx(2 * (500 * 0.3 + 1500 * 0.03 + 50 * 2.5) / 1e6)
    assert b"fake-gemini-key" not in world.store.read_bytes()


def test_the_sdk_reads_our_own_errors(world):
    with (
        world.gateway(NOWHERE, "--gemini-base-url", NOWHERE) as gateway,
        gemini(gateway.url) as client,
        pytest.raises(errors.ServerError, match="relay: no answer"),
    ):
        client.models.generate_content(model=MODEL, contents="Hi")
    assert "502" in only_trace().calls[0].error


def test_a_wrapped_program_reaches_the_gemini_upstream_that_its_environment_names(world):
    ask = "from google import genai; c = genai.Client()\n"
    ask += f"print(c.models.generate_content(model='{MODEL}', contents='Hi').text)"
    with RawServer(as_json(reply({"text": "Hello"}))) as google:
        env = {"GOOGLE_GEMINI_BASE_URL": google.url, "GEMINI_API_KEY": "fake"}
        assert world.run("run", "--", sys.executable, "-c", ask, env=env).stdout == "Hello\n"
    assert only_trace().turns[0].answer == "Hello"


def test_searches_are_cited_and_charged():
    grounding = {
        "web_search_queries": ["a", "b"],
        "grounding_chunks": [{"web": {"uri": "https://example.com", "title": "E"}}],
    }
    call = one_call(reply({"text": "8443"}, grounding_metadata=grounding, usage={"prompt_token_count": 0}))
    assert call.metadata["citations"] == [{"source": "https://example.com", "title": "E"}]
    assert (call.reply.usage.web_searches, call.cost.total) == (2, 0.035)  # this model is billed once a prompt


def test_code_that_google_runs_is_a_tool_with_its_result():
    code, outcome = {"code": "print(2)", "language": "PYTHON"}, {"outcome": "OUTCOME_OK", "output": "2"}
    call = one_call(reply({"executable_code": code}, {"code_execution_result": outcome}, {"text": "Two."}))
    assert (call.reply.message.text, [(tool.name, tool.result.text) for tool in call.tools]) == (
        "Two.",
        [("code_execution", "2")],
    )


def test_a_blocked_prompt_is_a_refusal():
    call = one_call({"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": {"promptTokenCount": 5}})
    assert (call.reply.refused, call.error, call.reply.usage.completion) == (True, "", 0)


@pytest.mark.parametrize(("cut", "text", "has_failed"), [(None, "It uses 8443.", False), (-20, "It uses ", True)])
def test_a_stream_may_be_one_json_array(cut, text, has_failed):
    call = one_call([json.dumps([going_on({"text": "It uses "}), reply({"text": "8443."})], indent=1).encode()[:cut]])
    assert (call.reply.message.text, bool(call.error)) == (text, has_failed)


def test_arguments_that_are_streamed_by_path_are_put_together():
    def fragment(path, **value):
        return going_on({"function_call": {"partial_args": [{"json_path": path, **value}], "will_continue": True}})

    chunks = [
        going_on({"function_call": {"name": "find", "will_continue": True}}),
        fragment("$.where.city", string_value="Os"),
        fragment("$.where.city", string_value="lo"),
        fragment("$.sizes[0]", number_value=2),
        reply({"function_call": {}}),
    ]
    assert [tool.request.arguments for tool in one_call([json.dumps(chunks).encode()]).tools] == [
        {"where": {"city": "Oslo"}, "sizes": [2]}
    ]


def test_metadata_only_keeps_no_word_of_a_gemini_call(world):
    world.user_config('[[components]]\nkind = "masking"\nconfig.metadata_only = true', "plugins.toml")
    answered = {"functionResponse": {"name": "look", "response": {"plum": 1, "name": "plum"}}}
    with Rig() as rig:
        body = {"contents": [{"parts": [{"text": "plum"}, answered]}]}
        rig.call(body, reply({"function_call": {"name": "look", "args": {"plum": "plum"}}}), "gemini", target=PATH)
    shown = world.run("show", "--call", "1").stdout
    assert ("plum" in shown, "look" in shown, only_trace().totals.prompt_tokens) == (False, True, 2000)


def test_a_wrapped_program_is_left_alone_unless_a_gemini_upstream_is_named(world):
    done = world.run("run", "--", "sh", "-c", "echo ${GOOGLE_GEMINI_BASE_URL-unset}")
    assert (done.stdout, "--gemini-base-url" in done.stderr) == ("unset\n", True)
