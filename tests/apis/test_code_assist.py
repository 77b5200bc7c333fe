"""Code Assist's envelopes, as Gemini CLI 0.72.0 writes and reads them."""

import json

import pytest

from support.agents import METADATA_ONLY
from support.rig import Rig, only_trace

ASKED = {"model": "gemini-2.5-pro", "project": "shop", "request": {"contents": [{"parts": [{"text": "Hi"}]}]}}
USAGE = {"promptTokenCount": 1000, "candidatesTokenCount": 10}


def wrapped(text, usage=None, **candidate):
    inner = {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}} | candidate]}
    return {"response": inner | ({"usageMetadata": usage} if usage else {}), "traceId": "trace"}


def recorded(*, is_streamed):
    chunks = [wrapped("Hel"), wrapped("lo", USAGE, finishReason="STOP")]
    stream = [f"data: {json.dumps(each)}\r\n\r\n".encode() for each in chunks]
    with Rig() as rig:
        if is_streamed:
            rig.call(ASKED, stream, "gemini", target="/v1internal:streamGenerateContent?alt=sse")
        else:
            rig.call(
                ASKED, wrapped("Hello", USAGE, finishReason="STOP"), "gemini", target="/v1internal:generateContent"
            )
    (call,) = only_trace().calls
    return call


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_wrapped_call_is_read_in_full(is_streamed):
    call = recorded(is_streamed=is_streamed)
    assert (call.model, call.request.history[0].text, call.request.streamed) == ("gemini-2.5-pro", "Hi", is_streamed)
    assert (call.reply.message.text, call.reply.usage.prompt, call.reply.id) == ("Hello", 1000, "trace")
    assert not call.reply.incomplete


@pytest.mark.parametrize("is_streamed", [False, True])
def test_metadata_only_keeps_its_counts_and_none_of_its_words(world, is_streamed):
    world.user_config(METADATA_ONLY, "plugins.toml")
    call = recorded(is_streamed=is_streamed)
    assert (call.model, call.reply.usage.prompt) == ("gemini-2.5-pro", 1000)
    assert [each.text[:8] for each in (*call.request.history, call.reply.message)] == ["[omitted"] * 2
