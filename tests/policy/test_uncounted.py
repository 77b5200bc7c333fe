"""What follows when a limit on cost or tokens cannot count a call."""

import json

import pytest

from relay.wrapper.setup.demo.provider import Answer
from support.calls import CALLER, DIME, ask, statuses
from support.upstreams import RawServer, whole

CHAT = "/v1/chat/completions"
NO_COUNTS = {"model": "dime", "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hi"}}]}


@pytest.fixture(autouse=True)
def caller(world, provider):
    provider.script = lambda _: Answer("Done.", prompt_tokens=900, completion_tokens=100)
    world.env["NEMO_RELAY_OPENAI_BASE_URL"] = f"{provider.url}/v1"
    world.program("caller", CALLER)


@pytest.mark.parametrize("first_config", ["policy.day.max_cost = 0.15", ""], ids=["under the limit", "with no policy"])
def test_an_unpriced_call_stops_the_days_later_runs_until_it_has_a_price(world, provider, first_config):
    world.user_config(first_config)
    world.run("run", "--", "caller", 1)
    world.user_config("policy.day.max_cost = 0.15")
    said = world.run("run", "--", "caller", 1, code=75).stderr
    assert ("An earlier call today could not be counted. dime" in said, len(provider.requests)) == (True, 1)
    world.user_config(f"policy.day.max_cost = 0.15\n{DIME}")
    done = world.run("run", "--", "caller", 2, code=75)
    assert (done.stdout.split(), "today's runs have cost $0.20" in done.stderr) == (["200", "400"], True)


def test_an_unpriced_call_does_not_stop_a_days_limit_on_tokens(world):
    world.user_config("policy.day.max_tokens = 9000")
    assert [world.run("run", "--", "caller", 1).stdout for _ in range(2)] == ["200\n"] * 2


def test_an_unpriced_call_stops_its_session_in_later_runs_and_no_other(world, provider):
    world.user_config("policy.session.max_cost = 5")
    with world.gateway(provider.url) as gateway:
        assert statuses(gateway, 1, "one") == [200]
    with world.gateway(provider.url) as gateway:
        assert b"An earlier call of this session could not be counted" in ask(gateway, "one").body
        assert statuses(gateway, 1, "other") == [200]


def test_a_reply_with_no_counts_bars_its_model_for_the_day(world, provider):
    world.user_config(f"policy.day.max_tokens = 9000\n{DIME}")
    with RawServer(whole(json.dumps(NO_COUNTS).encode())) as server, world.gateway(server.url) as gateway:
        assert statuses(gateway, 2) == [200, 400]
    with world.gateway(provider.url) as gateway:
        assert b"no usable token counts" in ask(gateway).body
        gateway.chat("Another model goes on.")


def test_a_failed_call_stops_no_later_run(world, provider):
    world.user_config(f"policy.day.max_cost = 5\n{DIME}")
    provider.script = lambda _: Answer("Busy.", status=500)
    assert [world.run("run", "--", "caller", 2).stdout.split() for _ in range(2)] == [["500", "500"]] * 2


def test_a_daemons_calls_that_name_no_session_share_one_sessions_limit(world, provider):
    world.user_config(f"policy.session.max_calls = 2\n{DIME}")
    with world.gateway(provider.url) as gateway:
        assert (statuses(gateway, 3), statuses(gateway, 1, "named")) == ([200, 200, 400], [200])
        assert b"x-nemo-relay-session-id" in ask(gateway).body


def test_a_part_of_a_call_with_no_price_stops_the_next_until_the_model_has_the_users(world):
    reply = NO_COUNTS | {"model": "gpt-4o", "service_tier": "unheard-of"}
    reply["usage"] = {"prompt_tokens": 9, "completion_tokens": 1}
    body = {"model": "gpt-4o", "messages": []}
    with RawServer(whole(json.dumps(reply).encode())) as server:
        with world.gateway(server.url, "--max-cost", "5") as gateway:
            gateway.chat("Hi")
            assert b"no price is known for the unheard-of tier" in gateway.request("POST", CHAT, body).body
        world.user_config(DIME.replace("dime", "gpt-4o"))
        with world.gateway(server.url, "--max-cost", "5") as gateway:
            assert [gateway.request("POST", CHAT, body).status for _ in range(2)] == [200, 200]


@pytest.mark.parametrize("limit", ["--max-cost", "--max-tokens"])
def test_a_request_that_relay_cannot_read_is_refused_before_it_is_billed(world, limit):
    world.user_config(DIME)
    with RawServer(whole(b"{}")) as server, world.gateway(server.url, limit, "5000") as gateway:
        refused = gateway.request("POST", "/v1/videos/video_0123456789/remix", {"prompt": "A cat."})
        assert (refused.status, server.received) == (400, [])
        assert b"does not read the API at /v1/videos/ID/remix" in refused.body
        free = ("/v1/files", "/v1/batches/batch_1/cancel", "/v1/messages/count_tokens")
        assert [gateway.request("POST", path, {}).status for path in free] == [200] * 3


def test_a_program_whose_unread_request_is_refused_goes_on_and_exits_as_stopped(world, provider):
    world.user_config(DIME)
    world.program("speaker", CALLER.replace("/chat/completions", "/audio/speech"))
    done = world.run("run", "--max-cost", "5", "--", "sh", "-c", "speaker 1; caller 1", code=75)
    assert (done.stdout.split(), "/v1/audio/speech" in done.stderr) == (["400", "200"], True)


def test_an_agents_bookkeeping_passes_and_its_billed_requests_do_not(world):
    agent = {"x-claude-code-session-id": "one"}
    posts = [("/v1/notes", {}), ("/v1/messages/batches", {}), ("/v1/brand-new", {"model": "dime"})]
    with RawServer(whole(b"{}")) as server, world.gateway(server.url, "--max-cost", "5") as gateway:
        assert [gateway.request("POST", *post, agent).status for post in posts] == [200, 402, 402]


def test_a_limit_on_calls_counts_the_requests_that_relay_cannot_read(world):
    with RawServer(whole(b"{}")) as server, world.gateway(server.url, "--max-calls", "2") as gateway:
        assert [gateway.request("POST", "/v1/audio/speech", {}).status for _ in range(3)] == [200, 200, 400]


def test_a_loop_guard_refuses_only_the_unread_requests_that_have_tools(world):
    posts = [("/v1/audio/speech", {}), ("/v1/interactions", {"tools": [{"name": "look"}]})]
    with RawServer(whole(b"{}")) as server, world.gateway(server.url, "--max-repeats", "3") as gateway:
        assert [gateway.request("POST", *post).status for post in posts] == [200, 400]


def test_observing_lets_an_unread_request_through(world):
    world.user_config('policy.mode = "observe"')
    with RawServer(whole(b"{}")) as server, world.gateway(server.url, "--max-cost", "5") as gateway:
        assert gateway.request("POST", "/v1/audio/speech", {}).status == 200
    assert "would have been stopped" in gateway.log


def test_a_call_is_not_redirected_past_its_budget(world):
    with (
        RawServer(whole(b"", 307, "Location: /other")) as server,
        world.gateway(f"{server.url}/team", "--max-calls", "5") as gateway,
    ):
        answer = ask(gateway)
        assert (answer.status, answer.getheader("location"), b"redirects" in answer.body) == (400, None, True)


def test_a_request_that_relay_cannot_read_counts_for_the_session_that_a_common_header_names(world):
    world.user_config("policy.session.max_calls = 1")
    with RawServer(whole(b"{}")) as server, world.gateway(server.url) as gateway:
        headers = [{"x-session-id": name} for name in ("one", "other", "one")]
        assert [gateway.request("POST", "/v1/audio/speech", {}, each).status for each in headers] == [200, 200, 400]
