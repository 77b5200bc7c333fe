"""Traffic passes unchanged. Both sides are real sockets."""

import gzip
import http.client
import json
import threading
import time

import anthropic
import brotli
import openai
import pytest

from relay.util.compression import zstd
from support.calls import ASK, CHAT
from support.rig import only_trace, traces, user
from support.upstreams import STREAM_HEAD, RawServer, chunk, whole
from support.world import eventually


def event(text):
    return b'data: {"choices":[{"delta":{"content":"%s"}}]}\r\n\r\n' % text


def test_official_sdks_work_streamed_and_not(world, provider):
    messages = [user("Hi")]
    with world.gateway(provider.url) as gateway:
        for base in (f"{gateway.url}/v1", gateway.url):
            client = openai.OpenAI(base_url=base, api_key="fake")
            assert (
                client.chat.completions.create(model="m", messages=messages).choices[0].message.content
                == "You said: Hi"
            )
            assert (
                next(client.chat.completions.create(model="m", messages=messages, stream=True)).choices[0].delta.content
                == "You said: Hi"
            )
            assert client.responses.create(model="m", input="Hi").output_text == "You said: Hi"
            assert (
                list(client.responses.create(model="m", input="Hi", stream=True))[-1].response.output_text
                == "You said: Hi"
            )
        claude = anthropic.Anthropic(base_url=gateway.url, api_key="fake")
        assert claude.messages.create(model="m", max_tokens=9, messages=messages).content[0].text == "You said: Hi"
        with claude.messages.stream(model="m", max_tokens=9, messages=messages) as stream:
            assert stream.get_final_text() == "You said: Hi"
    calls = [call for trace in traces().values() for call in trace.calls]
    assert [(call.reply.message.text, call.reply.usage.prompt, call.error) for call in calls] == [
        ("You said: Hi", 1000, "")
    ] * 10


def test_headers_pass_untouched_but_for_hop_by_hop_and_our_own(world):
    sent_back = ["Set-Cookie: a=1", "Set-Cookie: b=2", "retry-after: 7", "Request-Id: r", "Keep-Alive: timeout=5"]
    headers = {
        "X-Api-Key": "k",
        "Accept-Encoding": "br",
        "x-nemo-relay-session-id": "s",
        "Connection": "x-hop",
        "x-hop": "1",
    }
    with RawServer(whole(b"slow down", 429, *sent_back)) as upstream, world.gateway(upstream.url) as gateway:
        for _ in range(2):  # the second would carry a cookie if we kept them
            response = gateway.request("POST", "/v1/messages?beta=true&q=a%2Fb+c", b"{}", headers)
    assert (response.status, response.reason, response.body) == (429, "Whatever", b"slow down")
    assert [f"{name}: {value}" for name, value in response.getheaders()] == ["Content-Length: 9", *sent_back[:4]]
    request = upstream.received[1]
    assert request.line == "POST /v1/messages?beta=true&q=a%2Fb+c HTTP/1.1"
    assert dict(request.headers) == {
        "Host": f"127.0.0.1:{upstream.port}",
        "Content-Length": "2",
        "X-Api-Key": "k",
        "Accept-Encoding": "br",
    }


def test_odd_bodies_pass_exactly_and_are_kept(world):
    bodies = [
        b'{"messages":[{"role":"user","content":"\\ud800 lone"}],"seed":123456789012345678901234567890,"t":NaN}',
        b'{"messages":[{"role":"user","content":' + b"[" * 100_000 + b"]" * 100_000 + b"}]}",
        b'{"messages":[{"role":"user","content":' + b"[" * 600 + b"]" * 600 + b"}]}",
        b"\xff\xfe not JSON",
    ]
    world.export_everything()
    with (
        RawServer(lambda request, out: out.sendall(whole(request.body))) as upstream,
        world.gateway(upstream.url) as gateway,
    ):
        for body in bodies:
            assert gateway.request("POST", CHAT, body, {"x-nemo-relay-session-id": "odd"}).body == body
    assert [request.body for request in upstream.received] == bodies
    assert "unreadable bodies" in gateway.log
    assert "nested deeper" in gateway.log
    assert world.json("show", "odd", "--call", 1)["request"]["body"]["seed"] == 123456789012345678901234567890
    assert "not JSON" in world.json("show", "odd", "--call", 4)["response"]["body"]
    assert world.exports().trajectories[0]["final_metrics"]["extra"]["model_calls"] == 4


def test_a_stream_passes_byte_for_byte_and_unbuffered(world):
    first, go_on = b": hello\r\n\r\n" + event("é".encode())[:-10], threading.Event()
    rest = event("é".encode())[-10:] + event(b"x" * 3_000_000) + b"data: not json\n\ndata: [DONE]\n\n"

    def answer(_, out):
        out.sendall(STREAM_HEAD + b"".join(chunk(bytes([byte])) for byte in first))
        go_on.wait(60)
        out.sendall(chunk(rest) + chunk(b""))

    with RawServer(answer) as upstream, world.gateway(upstream.url) as gateway:
        response = gateway.open("POST", CHAT, ASK)
        assert response.read(len(first)) == first
        go_on.set()
        assert response.read() == rest
    reply = only_trace().calls[0].reply
    assert (reply.message.text, reply.error, reply.incomplete) == (
        "é" + "x" * 3_000_000,
        "",
        "1 event could not be read",
    )


@pytest.mark.parametrize(
    ("name", "compress"),
    [("gzip", gzip.compress), ("br", brotli.compress), ("zstd", zstd.compress), ("", zstd.compress)],
)
def test_compressed_bodies_pass_as_they_are_and_are_decoded_for_the_record(world, name, compress):
    question, answer = compress(json.dumps(ASK).encode()), compress(event(b"Hello") + b"data: [DONE]\n\n")
    with (
        RawServer(whole(answer, 200, *[f"Content-Encoding: {name}"] * bool(name))) as upstream,
        world.gateway(upstream.url) as gateway,
    ):
        assert gateway.request("POST", CHAT, question, {"Content-Encoding": name} if name else {}).body == answer
    call = only_trace().calls[0]
    assert (upstream.received[0].body, call.request.history[0].text, call.reply.message.text) == (
        question,
        "Hi",
        "Hello",
    )


def test_a_clients_disconnect_cancels_the_upstream(world):
    hung_up = threading.Event()

    def answer(_, out):
        out.sendall(STREAM_HEAD + chunk(event(b"So far")))
        return not out.recv(1) and not hung_up.set()

    with RawServer(answer) as upstream, world.gateway(upstream.url) as gateway:
        response = gateway.open("POST", CHAT, ASK)
        response.read(5)
        response.close()
        response.connection.close()
        assert hung_up.wait(30)
    call = only_trace().calls[0]
    assert (call.reply.message.text, call.error) == ("So far", "cancelled: the client disconnected")


@pytest.mark.parametrize("head", [STREAM_HEAD + chunk(event(b"So far")), whole(event(b"So far") + b"more")[:-4]])
def test_an_upstreams_death_breaks_the_clients_stream(world, head):
    with RawServer(lambda _, out: out.sendall(head) or True) as upstream, world.gateway(upstream.url) as gateway:
        with pytest.raises(http.client.IncompleteRead) as broken:
            gateway.request("POST", CHAT, ASK)
        assert broken.value.partial == event(b"So far")
    call = only_trace().calls[0]
    assert call.reply.message.text == "So far"
    assert "connection broke" in call.error


def test_back_pressure_reaches_the_upstream_and_a_long_reply_is_cut_only_in_the_record(world):
    sent, block, blocks = [], chunk(event(b"x" * 1_000_000)), 100
    world.user_config("[gateway]\nmax_recorded_response_bytes = 2500000")

    def answer(_, out):
        out.sendall(STREAM_HEAD)
        sent.extend(out.sendall(block) for _ in range(blocks))
        out.sendall(chunk(b""))

    with RawServer(answer) as upstream, world.gateway(upstream.url) as gateway:
        response = gateway.open("POST", CHAT, ASK)
        eventually(lambda: (before := len(sent)) and not time.sleep(0.5) and len(sent) == before)
        assert len(sent) < blocks / 2
        assert len(response.read()) == blocks * len(event(b"x" * 1_000_000))
    reply = only_trace().calls[0].reply
    assert (len(reply.message.text), reply.error) == (2_000_000, "")
    assert "cut at 2500000 bytes" in reply.incomplete


@pytest.mark.parametrize("own", [{}, {"Authorization": "Bearer sk-own"}])
def test_a_websocket_carries_the_login_of_its_base_url_unless_it_has_its_own(world, own):
    with RawServer(whole(b"", 418)) as upstream, world.gateway(upstream.url.replace("//", "//me:pw@")) as gateway:
        headers = own | {"Upgrade": "websocket", "Connection": "Upgrade"}
        assert gateway.request("GET", "/v1/realtime", headers=headers).status == 418
    logins = [value for name, value in upstream.received[0].headers if name.lower() == "authorization"]
    assert logins == [own.get("Authorization", "Basic bWU6cHc=")]


def test_other_paths_pass_through_and_are_no_model_calls(world):
    calls = [
        ("GET", "/v1/models"),
        ("POST", "/v1/messages/count_tokens"),
        ("HEAD", "/api/hello"),
        ("POST", "/v1/responses/input_tokens"),
        ("GET", "/api/tags"),
    ]
    with RawServer(whole(b"", 418)) as upstream, world.gateway(upstream.url) as gateway:
        assert {gateway.request(*call).status for call in calls} == {418}
        codex = {"originator": "codex_exec", "openai-beta": "responses_websockets=1"}
        upgrade = {"Upgrade": "websocket", "Connection": "Upgrade"}
        assert gateway.request("GET", "/responses", headers=codex | upgrade).status == 426
    assert [tuple(request.line.split()[:2]) for request in upstream.received] == calls
    assert traces() == {}
