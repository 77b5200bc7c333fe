"""Limits on cost and tokens, against calls that run at the same time."""

import http.client
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from relay.apis.fields import output_cap
from relay.wrapper.setup.demo.provider import Answer
from support.calls import DIME, ask
from support.upstreams import RawServer, whole
from support.world import eventually

COSTLY = [{"role": "user", "content": "word" * 10_000}]  # It is 10,000 tokens, which cost a dollar.
SHORT = [{"role": "user", "content": "Go on."}]


class Held:
    """A script whose replies wait until the test lets them go."""

    def __init__(self, **counts):
        self.go, self.counts = threading.Event(), counts

    def __call__(self, _):
        assert self.go.wait(60)
        return Answer("Done.", **self.counts)


@pytest.fixture(autouse=True)
def prices(world):
    world.user_config(DIME)


def send(gateway, body, path="/v1/chat/completions"):
    """Return the connection, without waiting for the answer."""
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=60)
    body = {"model": "dime", "messages": COSTLY} | body
    connection.request("POST", path, json.dumps(body), {"x-nemo-relay-session-id": "one"})
    return connection


def status_of(connection):
    """Read the whole reply, since the gateway can only estimate one that its client leaves early."""
    try:
        reply = connection.getresponse()
        reply.read()
        return reply.status
    finally:
        connection.close()


@pytest.mark.parametrize("limit", [["--max-cost", "2"], ["--max-tokens", "20000"]])
@pytest.mark.parametrize(
    ("body", "prompt", "completion"),
    [({"max_tokens": 1000}, 10_000, 5), ({"messages": SHORT, "max_tokens": 10_000}, 5, 10_000)],
    ids=["long prompts", "long replies"],
)
def test_calls_that_start_together_spend_what_they_would_in_turn(world, provider, limit, body, prompt, completion):
    provider.script = held = Held(prompt_tokens=prompt, completion_tokens=completion)
    with world.gateway(provider.url, *limit) as gateway:
        calls = [send(gateway, body) for _ in range(12)]
        eventually(lambda: len(provider.requests) >= 2)
        gateway.health()
        held.go.set()
        assert sorted(map(status_of, calls)) == [200] * 2 + [400] * 10
    assert len(provider.requests) == 2


@pytest.mark.parametrize("limit", [["--max-cost", "1"], ["--max-tokens", "10000"]])
def test_calls_with_no_cap_are_taken_for_long_until_a_reply_has_come(world, provider, limit):
    provider.script = held = Held(prompt_tokens=5, completion_tokens=8000)
    with world.gateway(provider.url, *limit) as gateway:
        calls = [send(gateway, {"messages": SHORT}) for _ in range(12)]
        eventually(lambda: provider.requests)
        gateway.health()
        held.go.set()
        assert sorted(map(status_of, calls)) == [200] * 2 + [400] * 10


@pytest.mark.parametrize("config", ["policy.daemon.max_cost = 32", "policy.day.max_cost = 32"])
def test_calls_that_fit_the_budget_all_run_at_once(world, provider, config):
    world.user_config(f"{config}\n{DIME}")
    all_there = threading.Barrier(12, timeout=60)
    provider.script = lambda _: (all_there.wait(), Answer("Done.", prompt_tokens=10_000))[1]
    with world.gateway(provider.url) as gateway, ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda _: ask(gateway, messages=COSTLY).status, range(12))) == [200] * 12


def test_observing_holds_no_call_back(world, provider):
    world.user_config(f'policy.mode = "observe"\n{DIME}')
    all_there = threading.Barrier(4, timeout=60)
    provider.script = lambda _: (all_there.wait(), Answer("Done."))[1]
    with world.gateway(provider.url, "--max-cost", "0.5") as gateway:
        assert list(map(status_of, [send(gateway, {}) for _ in range(4)])) == [200] * 4


@pytest.mark.parametrize("status", [200, 500])
def test_an_estimate_that_was_too_high_stops_no_call(world, provider, status):
    provider.script = held = Held(status=status, prompt_tokens=10, completion_tokens=5)
    with world.gateway(provider.url, "--max-cost", "0.5") as gateway:
        calls = [send(gateway, {}) for _ in range(5)]
        eventually(lambda: provider.requests)
        held.go.set()
        assert list(map(status_of, calls)) == [status] * 5


def test_a_waiting_call_whose_client_has_left_is_never_sent(world, provider):
    provider.script = held = Held(prompt_tokens=10, completion_tokens=5)
    with world.gateway(provider.url, "--max-cost", "0.5") as gateway:
        first = send(gateway, {})
        eventually(lambda: provider.requests)
        waiting = send(gateway, {})
        gateway.health()
        waiting.close()
        gateway.health()
        held.go.set()
        assert (status_of(first), ask(gateway).status) == (200, 200)
    assert len(provider.requests) == 2


def test_a_call_that_its_client_gave_up_on_counts_as_long_as_the_replies_before_it(world, provider):
    short = [{"role": "user", "content": "Hi"}]
    with world.gateway(provider.url, "--max-cost", "1") as gateway:
        provider.script = lambda _: Answer("Done.", prompt_tokens=5, completion_tokens=6000)
        ask(gateway)
        provider.script = held = Held()
        impatient = send(gateway, {"messages": short})
        eventually(lambda: len(provider.requests) == 2)
        impatient.close()
        gateway.await_calls(2)
        held.go.set()
        assert b"this daemon has cost $1.20" in ask(gateway).body


def test_one_sessions_calls_do_not_hold_back_anothers(world, provider):
    world.user_config(f"policy.session.max_cost = 0.5\n{DIME}")
    both_there = threading.Barrier(2, timeout=60)
    provider.script = lambda _: (both_there.wait(), Answer("Done."))[1]
    with world.gateway(provider.url) as gateway, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda session: ask(gateway, session, COSTLY).status, "ab")) == [200, 200]


@pytest.mark.parametrize("scope", ["day", "session"])
def test_calls_in_flight_count_in_every_process(world, provider, scope):
    world.user_config(f"policy.{scope}.max_cost = 2\n{DIME}")
    provider.script = held = Held(prompt_tokens=10_000, completion_tokens=5)
    with world.gateway(provider.url) as first, world.gateway(provider.url) as second:
        calls = [send(gateway, {"max_tokens": 1000}) for gateway in (first, second) * 5]
        eventually(lambda: len(provider.requests) >= 2)
        first.health(), second.health()
        held.go.set()
        assert sorted(map(status_of, calls)) == [200] * 2 + [400] * 8


@pytest.mark.parametrize("scope", ["day", "session"])
def test_the_call_of_a_killed_process_counts_as_its_estimate(world, provider, scope):
    world.user_config(f"policy.{scope}.max_cost = 0.5\n{DIME}")
    provider.script = held = Held()
    with world.gateway(provider.url) as killed, world.gateway(provider.url) as other:
        lost = send(killed, {"max_tokens": 2000})
        eventually(lambda: provider.requests)
        waiting = send(other, {})
        killed.stop(signal.SIGKILL)
        held.go.set()
        assert status_of(waiting) == 400
        lost.close()
    with world.gateway(provider.url) as later:
        assert b"cost $1.20, and the limit is $0.50" in ask(later, "one").body
    assert len(provider.requests) == 1


def test_a_call_in_the_background_counts_for_the_day_though_it_is_never_fetched(world):
    world.user_config(f"policy.day.max_cost = 0.5\n{DIME}")
    queued = {"id": "resp_1", "object": "response", "model": "dime", "status": "queued", "output": []}
    body = {"model": "dime", "input": COSTLY, "background": True}
    with RawServer(whole(json.dumps(queued).encode())) as server:
        for status in (200, 400):
            with world.gateway(server.url) as gateway:
                assert gateway.request("POST", "/v1/responses", body).status == status


def test_a_call_in_the_background_counts_as_its_fetch_tells(world):
    queued = {"id": "resp_1", "object": "response", "model": "dime", "status": "queued", "output": []}
    done = queued | {"status": "completed", "usage": {"input_tokens": 5000, "output_tokens": 2000}}

    def answer(request, connection):
        connection.sendall(whole(json.dumps(done if request.line.startswith("GET") else queued).encode()))

    with RawServer(answer) as server, world.gateway(server.url, "--max-cost", "0.5") as gateway:
        gateway.request("POST", "/v1/responses", {"model": "dime", "input": COSTLY, "background": True})
        gateway.request("GET", "/v1/responses/resp_1")
        assert b"this daemon has cost $0.70" in ask(gateway).body


@pytest.mark.parametrize(
    ("parameters", "cap"),
    [
        ({"max_completion_tokens": 100, "n": 3}, 300),
        ({"generationConfig": {"maxOutputTokens": 100, "candidateCount": 2}}, 200),
        ({"inferenceConfig": {"maxTokens": 100}}, 100),
        ({"max_tokens": "lots", "generationConfig": [], "n": 2}, None),
        ({"max_tokens": -1}, None),
    ],
)
def test_the_cap_on_output_is_read_in_every_api(parameters, cap):
    assert output_cap(parameters) == cap


def test_a_cheap_call_does_not_make_the_costly_ones_after_it_seem_cheap(world, provider):
    with world.gateway(provider.url, "--max-cost", "2") as gateway:
        provider.script = lambda _: Answer("Done.", prompt_tokens=5, completion_tokens=5)
        ask(gateway)
        provider.script = held = Held(prompt_tokens=10_000, completion_tokens=5)
        calls = [send(gateway, {}) for _ in range(12)]
        eventually(lambda: len(provider.requests) >= 3)
        gateway.health()
        held.go.set()
        assert sorted(map(status_of, calls)) == [200] * 2 + [400] * 10
