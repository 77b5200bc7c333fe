"""AWS's own SDK, through a real gateway. It parses each scripted reply too, which checks its shape and framing."""

import contextlib
import json

import pytest
from botocore.exceptions import EventStreamError
from hypothesis import given
from hypothesis import strategies as st

from relay.apis import eventstream
from relay.masking.headers import credentials
from support.clouds import as_event_stream, as_json, bedrock, frame, in_turn, model_chunk
from support.rig import Rig, claude_reply, only_trace, tools_of, user
from support.upstreams import RawServer

MODEL = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
COUNTS = {"inputTokens": 100, "outputTokens": 10, "totalTokens": 1110, "cacheReadInputTokens": 1000}
USE = {"toolUseId": "tooluse_a", "name": "port_of"}
THOUGHT = {"reasoningContent": {"reasoningText": {"text": "Look it up.", "signature": "c2ln"}}}


@contextlib.contextmanager
def served(world, *replies):
    with RawServer(in_turn(*replies)) as aws, world.gateway(aws.url) as gateway:
        yield bedrock(gateway.url)


def whole_reply(*blocks):
    return as_json(
        {"output": {"message": {"role": "assistant", "content": blocks}}, "stopReason": "end_turn", "usage": COUNTS}
    )


def delta(index, **fields):
    return frame("contentBlockDelta", {"contentBlockIndex": index, "delta": fields})


STREAM = [
    frame("messageStart", {"role": "assistant"}),
    delta(0, reasoningContent={"text": "Look it "}),
    delta(0, reasoningContent={"text": "up."}),
    frame("contentBlockStart", {"contentBlockIndex": 1, "start": {"toolUse": USE}}),
    delta(1, toolUse={"input": '{"service"'}),
    delta(1, toolUse={"input": ': "web"}'}),
    frame("messageStop", {"stopReason": "tool_use"}),
    frame("metadata", {"usage": COUNTS, "metrics": {"latencyMs": 1}}),
]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_converse_conversation_is_one_whole_session(world, is_streamed):
    said = [THOUGHT, {"toolUse": USE | {"input": {"service": "web"}}}]
    picture = {"image": {"format": "png", "source": {"bytes": b"x" * 60}}}
    history = [user([{"text": "Which port?"}, picture, {"cachePoint": {"type": "default"}}])]
    tool = {"toolSpec": {"name": "port_of", "inputSchema": {"json": {"type": "object"}}}}
    ask = {"modelId": MODEL, "system": [{"text": "Be brief."}], "toolConfig": {"tools": [tool]}}
    with served(
        world, as_event_stream(*STREAM) if is_streamed else whole_reply(*said), whole_reply({"text": "8443."})
    ) as aws:
        if is_streamed:
            assert len(list(aws.converse_stream(messages=history, **ask)["stream"])) == len(STREAM)
        else:
            assert aws.converse(messages=history, **ask)["output"]["message"]["content"] == said
        result = {"toolUseId": "tooluse_a", "content": [{"json": {"port": 8443}}], "status": "error"}
        aws.converse(messages=[*history, {"role": "assistant", "content": said}, user([{"toolResult": result}])], **ask)
    trace = only_trace()
    first, (tool,) = trace.calls[0], tools_of(trace)
    assert (first.model, first.reasoning, bool(first.first_token_at)) == (MODEL, "Look it up.", is_streamed)
    assert (first.request.system[0].text, first.request.tools[0].parameters) == ("Be brief.", {"type": "object"})
    assert [(turn.prompt.captioned, turn.answer) for turn in trace.turns] == [
        ("Which port?\n[image image/png 60 bytes]", "8443.")
    ]
    assert (tool.request.arguments, tool.result.text, bool(tool.error)) == ({"service": "web"}, '{"port":8443}', True)
    assert (trace.totals.prompt_tokens, trace.totals.cached_tokens) == (2200, 2000)
    assert first.cost.total == pytest.approx((100 * 3.3 + 1000 * 0.33 + 10 * 16.5) / 1e6)


def test_an_exception_in_mid_stream_fails_the_call_and_keeps_its_text(world):
    throttled = frame("throttlingException", {"message": "Slow down."}, "exception")
    with served(world, as_event_stream(delta(0, text="It uses"), throttled)) as aws, pytest.raises(EventStreamError):
        list(aws.converse_stream(modelId=MODEL, messages=[user([{"text": "Hi"}])])["stream"])
    call = only_trace().calls[0]
    assert (call.reply.message.text, call.error) == ("It uses", "throttlingException: Slow down.")


def test_anthropics_messages_are_read_as_bedrock_streams_them(world):
    events = [
        {"type": "message_start", "message": {"model": "claude-sonnet-4-5", "usage": {"input_tokens": 100}}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "8443."}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 10}},
    ]
    body = json.dumps({"anthropic_version": "bedrock-2023-05-31", "messages": [user("Which port?")]})
    with served(world, as_event_stream(*map(model_chunk, events))) as aws:
        assert len(list(aws.invoke_model_with_response_stream(modelId=MODEL, body=body)["body"])) == 3
    trace = only_trace()
    assert [(turn.prompt.text, turn.answer) for turn in trace.turns] == [("Which port?", "8443.")]
    assert trace.totals.cost_usd == pytest.approx((100 * 3.3 + 10 * 16.5) / 1e6)


@pytest.mark.parametrize(("region", "factor"), [("global", 1), ("europe-west1", 1.1)])
def test_anthropics_messages_are_read_as_vertex_carries_them(world, region, factor):
    path = f"/v1/projects/p/locations/{region}/publishers/anthropic/models/claude-sonnet-4-5@20250929:rawPredict"
    with RawServer(as_json(claude_reply(100))) as vertex, world.gateway(vertex.url) as gateway:
        gateway.request("POST", path, {"anthropic_version": "vertex-2023-10-16", "messages": [user("Hi")]})
    trace = only_trace()
    assert (trace.turns[0].answer, trace.totals.cost_usd) == ("Done", pytest.approx(factor * 450 / 1e6))


@pytest.mark.parametrize(
    ("model", "body", "reply", "headers", "wanted"),
    [
        (
            "amazon.titan-text-lite-v1",
            {"inputText": "Hi"},
            {"inputTextTokenCount": 5, "results": [{"tokenCount": 3, "outputText": "Yo"}]},
            [],
            (5, 3, "Yo"),
        ),
        (
            "meta.llama3-8b",
            {"prompt": "Hi"},
            {"generation": "Yo", "prompt_token_count": 5, "generation_token_count": 3},
            [],
            (5, 3, "Yo"),
        ),
        (
            "cohere.embed-v4:0",
            {"texts": ["Hi"]},
            {"embeddings": [[0.1]]},
            ["x-amzn-bedrock-input-token-count: 5"],
            (5, 0, ""),
        ),
        (
            "new.model",
            {"ask": "Hi"},
            {"said": "Yo"},
            ["x-amzn-bedrock-input-token-count: 5", "x-amzn-bedrock-output-token-count: 3"],
            (5, 3, ""),
        ),
    ],
)
def test_other_models_bodies_get_their_tokens(world, model, body, reply, headers, wanted):
    with served(world, as_json(reply, 200, *headers)) as aws:
        aws.invoke_model(modelId=model, body=json.dumps(body))["body"].read()
    call = only_trace().calls[0]
    assert (call.model, call.error) == (model, "")
    assert (call.reply.usage.prompt, call.reply.usage.completion, call.reply.message.text) == wanted


@pytest.mark.parametrize("own_cache_counts", [{}, {"cache_read_input_tokens": 900}])
def test_bedrocks_own_counts_win_over_the_models(own_cache_counts):
    metrics = {"inputTokenCount": 20, "outputTokenCount": 41, "cacheReadInputTokenCount": 900}
    events = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 20, "output_tokens": 1} | own_cache_counts}},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 57}},
        {"type": "message_stop", "amazon-bedrock-invocationMetrics": metrics},
    ]
    with Rig() as rig:
        rig.call({"anthropic_version": "1", "messages": [user("Hi")]}, list(map(model_chunk, events)), "invoke")
    usage = only_trace().calls[0].reply.usage
    assert (usage.prompt, usage.cache_read, usage.completion) == (920, 900, 41)


def test_a_secret_inside_a_base64_chunk_is_masked(world):
    secret = "sk-ant-api03-" + "a1B2" * 12
    with Rig() as rig:
        rig.call({"prompt": "Hi"}, [model_chunk({"generation": secret, "stop_reason": "stop"})], "invoke")
    assert only_trace().calls[0].reply.message.text == "[masked]"


def test_a_signature_is_not_learnt_as_a_secret():
    assert (
        list(credentials([("Authorization", "AWS4-HMAC-SHA256 Credential=a/b, SignedHeaders=host, Signature=0f0f")]))
        == []
    )


@given(st.data())
def test_a_damaged_event_stream_gives_its_sound_events_and_never_a_false_one(data):
    stream = bytearray(b"".join(STREAM))
    sound = eventstream.read(bytes(stream)).read
    cut = eventstream.read(bytes(stream[: data.draw(st.integers(0, len(stream)))]))
    assert (cut.read, cut.unreadable) == (sound[: len(cut.read)], 0)
    stream[data.draw(st.integers(0, len(stream) - 1))] ^= data.draw(st.integers(1, 255))
    damaged = eventstream.read(bytes(stream))
    assert (damaged.unreadable, [each for each in damaged.read if each not in sound]) == (1, [])
