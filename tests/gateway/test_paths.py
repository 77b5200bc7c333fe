"""Every billed call is recorded or named, whatever its path."""

import contextlib
import json

import httpx
import openai
import pytest

from relay.gateway.upstreams import Upstreams
from relay.net.outbound import Upstream
from relay.wrapper.registry import REGISTRY
from support.clouds import as_json, in_turn
from support.rig import completion, only_trace, output_text, response, traces, user
from support.upstreams import RawServer, whole

GENERATE = "/v1beta/models/gemini-2.5-flash:generateContent"


@contextlib.contextmanager
def served(world, *replies):
    with RawServer(in_turn(*map(as_json, replies))) as upstream, world.gateway(upstream.url) as gateway:
        yield openai.OpenAI(
            base_url=f"{gateway.url}/v1", api_key="fake", default_headers={"x-nemo-relay-session-id": "s"}
        )


@pytest.mark.parametrize(
    ("path", "api"),
    [
        ("/api/v1/chat/completions", "chat"),
        ("/v1beta/openai/chat/completions", "chat"),
        ("/openai/v1/responses?api-version=1", "responses"),
        ("/v1/responses/input_tokens", ""),
        ("/team/v1/messages", "messages"),
        ("/v1/assistants/chat/completions", "chat"),
        ("/v1/threads/thread_a/messages", ""),
        ("/v1/messages/count_tokens", ""),
        ("/model/arn%3Aaws%3Ax%2Fy/converse-stream", "converse"),
        ("/v1/projects/p/locations/l/publishers/anthropic/models/count-tokens:rawPredict", ""),
        ("/v1/projects/p/locations/l/publishers/google/models/gemini-embedding-001:predict", "embeddings"),
    ],
)
def test_a_call_is_known_by_its_ending(path, api):
    assert Upstreams(REGISTRY, Upstream()).route("POST", path, {}).api == api


@pytest.mark.parametrize(
    ("named", "path", "url"),
    [
        ([], GENERATE, f"https://generativelanguage.googleapis.com{GENERATE}"),
        (["openai"], GENERATE, f"https://openai.test{GENERATE}"),
        (["openai", "gemini"], GENERATE, f"https://gemini.test{GENERATE}"),
        (["gemini"], "/v1/embeddings", "https://api.openai.com/v1/embeddings"),
        (["anthropic"], "/model/m/invoke", "https://anthropic.test/model/m/invoke"),
        (["openai", "anthropic"], "/team/v1/messages", "https://openai.test/team/v1/messages"),
    ],
)
def test_a_path_with_no_named_upstream_of_its_own_goes_with_the_rest(named, path, url):
    upstream = Upstream({name: f"https://{name}.test" for name in named})
    assert Upstreams(REGISTRY, upstream).route("POST", path, {}).url == url


def test_an_azure_deployment_names_the_model_of_a_request_that_does_not(world):
    with RawServer(as_json(completion("Hi"))) as azure, world.gateway(azure.url) as gateway:
        gateway.request("POST", "/openai/deployments/gpt-4o/chat/completions?api-version=1", {"messages": [user("Hi")]})
    assert only_trace().model == "gpt-4o"


def test_a_background_response_is_one_call_however_often_it_is_polled(world):
    queued, done = response([], status="queued", usage=None), response([output_text("8443")])
    with served(world, queued, queued, done, done) as client:
        client.responses.create(model="gpt-5", input="Which port?", background=True)
        assert [client.responses.retrieve("resp_a").status for _ in range(3)] == ["queued", "completed", "completed"]
    trace = only_trace()
    assert (len(trace.calls), trace.totals.prompt_tokens, trace.turns[0].answer) == (1, 1000, "8443")


def test_calls_that_are_no_part_of_the_conversation_are_billed_beside_it(world):
    picture = {"data": [{"b64_json": "cGljdHVyZQ=="}], "usage": {"input_tokens": 10, "output_tokens": 1000}}
    replies = (
        response([output_text("8443")]),
        response([{"type": "compaction", "encrypted_content": "b3BhcXVl"}], object="response.compaction"),
        {"data": [{"embedding": [0.1]}], "usage": {"prompt_tokens": 500, "total_tokens": 500}},
        picture,
        picture,
        {"choices": [{"text": "upon a time"}], "usage": {"prompt_tokens": 1, "completion_tokens": 3}},
    )
    with served(world, *replies) as client:
        client.responses.create(model="gpt-5", input=[user("Which port?")])
        client.responses.compact(model="gpt-5", input=[user("Which port?"), output_text("8443")])
        client.embeddings.create(model="text-embedding-3-small", input=["a doc"])
        client.images.generate(model="gpt-image-1", prompt="A cat")
        client.images.edit(model="gpt-image-1", prompt="A hat", image=b"\x89PNG\xff")
        client.completions.create(model="gpt-3.5-turbo-instruct", prompt="Once")
    trace = only_trace()
    assert [(call.side, call.request.history[0].text, call.reply.usage.prompt) for call in trace.calls[1:]] == [
        ("compaction", "Which port?", 1000),
        ("embedding", "a doc", 500),
        ("image generation", "A cat", 10),
        ("image generation", "A hat", 10),
        ("completion", "Once", 1),
    ]
    assert ([turn.answer for turn in trace.turns], trace.totals.cost_gaps) == (["8443"], [])
    assert trace.calls[4].cost.total == pytest.approx((10 * 5 + 1000 * 40) / 1e6)


def test_embeddings_that_name_no_session_share_one(world):
    with (
        RawServer(as_json({"data": [], "usage": {"prompt_tokens": 5}})) as upstream,
        world.gateway(upstream.url) as gateway,
    ):
        for number in range(3):
            gateway.request("POST", "/v1/embeddings", {"model": "m", "input": f"doc {number}"})
    assert [trace.totals.prompt_tokens for trace in traces().values()] == [15]


def test_a_post_that_no_api_reads_is_named_unless_it_is_free_or_failed(world):
    def answer(request, connection):
        connection.sendall(whole(b"{}", 404 if "absent" in request.line else 200))

    with RawServer(answer) as upstream, world.gateway(upstream.url) as gateway:
        for path in (
            "/v1/videos/video_0123456789/remix",
            "/v1/videos/video_9876543210/remix?key=hidden",
            "/v1/absent",
            "/v1/files",
        ):
            gateway.request("POST", path, {})
        gateway.request("GET", "/v1/models")
        counts = {kind: each["count"] for kind, each in gateway.health()["problems"].items()}
    assert counts == {"unrecorded POST /v1/videos/ID/remix": 2}
    assert "unrecorded POST /v1/videos/ID/remix (2 times)" in gateway.log
    assert "/v1/videos/ID/remix" in world.run("doctor", code=None).stdout


def test_a_background_response_that_a_later_run_fetches_is_one_call(world):
    with served(world, response([], status="queued", usage=None)) as client:
        client.responses.create(model="gpt-5", input="Which port?", background=True)
    assert world.json("sessions")[0]["unpriced_calls"] == 1
    with served(world, response([output_text("8443")])) as client:
        client.responses.retrieve("resp_a")
    for total in (world.json("sessions")[0], world.json("show")):
        assert [total[key] for key in ("turns", "model_calls", "prompt_tokens", "unpriced_calls", "cost_gaps")] == [
            1,
            1,
            1000,
            0,
            [],
        ]
    (call,) = only_trace().calls
    assert (call.number, call.input.messages[0].text, call.reply.message.text) == (1, "Which port?", "8443")
    assert world.run("show").stdout.count("call 1 ") == 1
    steps = json.loads(world.run("export", "last", "--format", "atif").stdout)["steps"]
    assert [step["message"] for step in steps] == ["Which port?", "8443"]


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_redirect_within_the_upstream_comes_back_through_relay(world, is_absolute):
    def answer(request, connection):
        location = upstream.url * is_absolute + "/team/v1/eu/chat/completions"
        connection.sendall(whole(b"{}") if "/eu/" in request.line else whole(b"", 307, f"Location: {location}"))

    with RawServer(answer) as upstream, world.gateway(f"{upstream.url}/team") as gateway:
        assert httpx.post(f"{gateway.url}/v1/chat/completions", json={}, follow_redirects=True).status_code == 200
        gateway.await_calls(2)
    assert upstream.received[1].line.split()[1] == "/team/v1/eu/chat/completions"


def test_a_redirect_beyond_the_upstream_goes_there_and_is_counted(world):
    with RawServer(whole(b"", 307, "Location: /other")) as upstream, world.gateway(f"{upstream.url}/team") as gateway:
        assert gateway.request("POST", "/v1/chat/completions", {}).getheader("location") == f"{upstream.url}/other"
        assert "calls redirected" in gateway.health()["problems"]


def test_an_sdk_that_adds_its_version_to_a_base_url_that_has_one_still_arrives(world):
    with RawServer(whole(b"{}")) as upstream, world.gateway(upstream.url) as gateway:
        gateway.request("POST", "/anthropic/v1/v1/messages", {})
    assert upstream.received[0].line.split()[1] == "/v1/messages"
