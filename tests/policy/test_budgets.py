"""Budgets, through real gateways and the providers' own SDKs."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from botocore.exceptions import ClientError
from google.genai import errors

from relay.model.spans import DecisionMark
from relay.wrapper.setup.demo.provider import Answer
from support import clouds
from support.calls import CALLER, DIME, ask, statuses
from support.checks import said, spans_of
from support.grading import well_formed
from support.rig import only_trace, traces
from support.upstreams import STREAM_HEAD, RawServer, chunk
from support.world import eventually, write


@pytest.fixture(autouse=True)
def dime_a_call(world, provider):
    provider.script = lambda _: Answer("Done.", prompt_tokens=900, completion_tokens=100)
    world.user_config(DIME)
    world.env["NEMO_RELAY_OPENAI_BASE_URL"] = f"{provider.url}/v1"
    world.program("caller", CALLER)


@pytest.mark.parametrize("limit", [["--max-cost", "1"], ["--max-tokens", "10,000"], ["--max-calls", "10"]])
def test_the_call_after_the_limit_is_stopped_and_is_no_spend(world, provider, backend, limit):
    world.export_everything(backend)
    done = world.run("run", *limit, "--", "caller", 13, code=75)
    assert (done.stdout.split(), len(provider.requests)) == (["200"] * 10 + ["400"] * 3, 10)
    assert done.stderr.count("budget warning") == 1
    assert "To go on, resume the session in a new run" in done.stderr
    (row,) = world.json("sessions")
    assert (row["model_calls"], row["failed_calls"], row["cost_usd"]) == (10, 0, pytest.approx(1))
    names = [each.name for each in spans_of(only_trace(), DecisionMark)]
    assert names == ["budget warning", *["stopped by relay"] * 3]
    assert "stopped by relay: this run has" in world.run("show", "last").stdout
    exports = world.exports(backend)
    assert list(well_formed(exports)) == []
    assert (len(exports.spans_of("GUARDRAIL")), len(exports.spans_of("LLM"))) == (4, 10)
    (trajectory,) = exports.trajectories
    assert set(said(trajectory, "agent")) == {"Done."}
    assert len([text for text in said(trajectory, "system") if text.startswith("stopped by relay")]) == 3
    assert [line["name"] for line in world.atof_lines() if line["name"] in names] == names


def test_a_run_that_ends_within_its_budget_keeps_its_exit_code(world):
    assert "stopped" not in world.run("run", "--max-calls", "2", "--", "caller", 2).stderr


@pytest.mark.parametrize("flag", ["--max-cost", "--max-tokens", "--max-calls", "--max-repeats"])
@pytest.mark.parametrize("value", ["0", "-1", "lots", "1,5", "nan", "inf", ""])
def test_a_limit_that_is_no_limit_is_refused(world, flag, value):
    assert f"{flag} must be" in world.run("run", f"{flag}={value}", "--", "true", code=1).stderr


def test_calls_that_start_together_cannot_pass_a_limit_on_calls(world, provider):
    all_sent = threading.Event()
    provider.script = lambda _: all_sent.wait(60) and Answer("Done.")
    with world.gateway(provider.url, "--max-calls", "3") as gateway, ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(ask, gateway) for _ in range(8)]
        eventually(lambda: sum(call.done() for call in calls) == 5)
        all_sent.set()
        assert sorted(call.result().status for call in calls) == [200] * 3 + [400] * 5


def test_a_call_that_follows_a_streams_last_event_is_stopped_before_its_connection_ends(world):
    usage = {"choices": [], "model": "dime", "usage": {"prompt_tokens": 900, "completion_tokens": 100}}
    text = {"choices": [{"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop"}]}
    events = f"data: {json.dumps(text)}\n\ndata: {json.dumps(usage)}\n\ndata: [DONE]\n\n".encode()
    with RawServer(STREAM_HEAD + chunk(events)) as server, world.gateway(server.url, "--max-cost", "0.1") as gateway:
        open_stream = gateway.open("POST", "/v1/chat/completions", {"model": "dime", "stream": True, "messages": []})
        assert open_stream.read(len(events)) == events
        assert (ask(gateway).status, len(server.received)) == (400, 1)
        open_stream.connection.close()


def test_a_sessions_budget_spans_runs_and_spares_other_sessions(world, provider):
    world.user_config(f"{DIME}[policy.session]\nmax_cost = 0.3")
    with world.gateway(provider.url) as gateway:
        assert statuses(gateway, 2, "one") == [200, 200]
    with world.gateway(provider.url) as gateway:
        assert (statuses(gateway, 2, "one"), statuses(gateway, 1, "other")) == ([200, 400], [200])
        assert b"raise policy.session.max_cost" in ask(gateway, "one").body


def test_two_processes_share_a_days_budget(world, provider):
    world.user_config(f"{DIME}[policy.day]\nmax_cost = 0.5")
    with world.gateway(provider.url) as first, world.gateway(provider.url) as second:
        got = []
        for gateway in (first, second) * 4:
            got.append(ask(gateway, str(gateway.port)).status)
            gateway.health()  # its loop has then counted the reply
        assert got == [200] * 5 + [400] * 3
    assert "today's runs have cost $0.50" in world.run("run", "--", "caller", 1, code=75).stderr
    assert len(provider.requests) == 5


def test_a_days_budget_counts_runs_that_had_no_policy(world):
    world.run("run", "--", "caller", 3)
    world.user_config(f"{DIME}[policy.day]\nmax_calls = 4")
    assert world.run("run", "--", "caller", 2, code=75).stdout.split() == ["200", "400"]


def test_a_runs_limit_is_not_the_daemons_nor_the_reverse(world, provider):
    world.user_config(f"{DIME}[policy.run]\nmax_calls = 1\n[policy.daemon]\nmax_calls = 2")
    with world.gateway(provider.url) as gateway:
        assert statuses(gateway, 3) == [200, 200, 400]
    assert "restart the daemon" in gateway.log
    assert world.run("run", "--", "caller", 2, code=75).stdout.split() == ["200", "400"]


def test_an_unpriced_model_stops_a_run_that_has_a_cost_limit(world):
    world.user_config("")
    done = world.run("run", "--max-cost", "5", "--", "caller", 3, code=75)
    assert (done.stdout.split(), "the policy cannot hold. dime" in done.stderr) == (["200", "400", "400"], True)
    assert "[prices" in done.stderr
    assert "would have been stopped" in world.run("run", "--max-cost", "5", "--", "caller", 1).stderr
    world.run("run", "--max-tokens", "5000", "--", "caller", 3)


def test_a_daemon_bars_only_the_unpriced_model_and_for_every_session(world, provider):
    with world.gateway(provider.url, "--max-cost", "50") as gateway:
        body, named = {"model": "unheard-of", "messages": []}, [{"x-nemo-relay-session-id": each} for each in "ab"]
        first, second = (gateway.request("POST", "/v1/chat/completions", body, headers) for headers in named)
        assert (first.status, second.status, b"restarted" in second.body) == (200, 400, True)
        assert statuses(gateway, 1, "a") + statuses(gateway, 1) == [200, 200]


def test_a_daemons_budget_holds_calls_that_a_wrapper_records(world, provider):
    world.user_config(f"{DIME}[policy.day]\nmax_calls = 4")
    with world.gateway(provider.url, "--max-cost", "0.3") as gateway:
        done = world.run("run", "--", "caller", 4, env={"NEMO_RELAY_OPENAI_BASE_URL": f"{gateway.url}/v1"})
    assert (done.stdout.split(), "this daemon has cost $0.30" in gateway.log) == (["200"] * 3 + ["400"], True)
    assert only_trace().totals.cost_usd == pytest.approx(0.3)


def test_a_stream_that_is_abandoned_before_its_counts_is_estimated(world):
    event = b'data: {"choices": [{"index": 0, "delta": {"content": "Hi"}}]}\n\n'
    body = {"model": "dime", "stream": True, "messages": [{"role": "user", "content": "word " * 1000}]}
    with RawServer(STREAM_HEAD + chunk(event)) as server, world.gateway(server.url, "--max-cost", "0.1") as gateway:
        stream = gateway.open("POST", "/v1/chat/completions", body)
        assert stream.read(len(event)) == event
        stream.close()
        stream.connection.close()
        gateway.await_calls(1)
        assert b"this daemon has cost $0.12" in ask(gateway).body


LONG = "word" * 5000  # It is 5,000 tokens, which cost half a dollar.
OPENING = {"type": "message", "role": "assistant", "content": [], "usage": {"input_tokens": 10, "output_tokens": 1}}
UNFINISHED = {
    "/v1/chat/completions": [{"choices": [{"index": 0, "delta": {"content": LONG}}]}],
    "/v1/messages": [
        {"type": "message_start", "message": OPENING},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": LONG}},
    ],
}


def events(*given):
    return b"".join(b"data: %s\n\n" % json.dumps(each).encode() for each in given)


@pytest.mark.parametrize("path", UNFINISHED)
@pytest.mark.parametrize(
    "ending",
    [b"", chunk(b""), chunk(events({"type": "error", "error": {"message": "Overloaded"}})) + chunk(b"")],
    ids=["cancelled", "ended early", "failed"],
)
def test_a_stream_that_is_cut_short_counts_what_it_had_said(world, path, ending):
    sent = events(*UNFINISHED[path])
    server = RawServer(STREAM_HEAD + chunk(sent) + ending)
    with server, world.gateway(server.url, "--max-cost", "0.4") as gateway:
        stream = gateway.open("POST", path, {"model": "dime", "stream": True, "messages": []})
        stream.read(None if ending else len(sent))
        stream.close()
        stream.connection.close()
        gateway.await_calls(1)
        assert b"this daemon has cost $0.50" in ask(gateway).body


def test_a_sessions_budget_holds_across_processes_that_run_side_by_side(world, provider):
    world.user_config(f"{DIME}[policy.session]\nmax_cost = 0.3")
    with world.gateway(provider.url) as first, world.gateway(provider.url) as second:
        for session in ("one", "two"):
            assert [ask(each, session).status for each in (first, second) * 3] == [200] * 3 + [400] * 3
        assert ask(first, "one").status == 400


def test_a_relay_inside_a_relay_gets_all_of_the_days_calls(world, provider):
    world.user_config(f"policy.day.max_calls = 3\n{DIME}")
    done = world.run("run", "--", world.relay, "run", "--", "caller", 4, code=75)
    assert (done.stdout.split(), len(provider.requests)) == (["200"] * 3 + ["400"], 3)


def test_the_estimate_of_a_broken_stream_counts_in_the_sessions_later_runs(world):
    world.user_config(f"{DIME}[policy.session]\nmax_cost = 0.4")
    with RawServer(STREAM_HEAD + chunk(events(*UNFINISHED["/v1/chat/completions"])) + chunk(b"")) as server:
        with world.gateway(server.url) as gateway:
            assert ask(gateway, "one").status == 200
        with world.gateway(server.url) as gateway:
            assert b"this session has cost $0.50" in ask(gateway, "one").body


def test_traffic_that_relay_would_not_see_refuses_the_launch(world):
    done = world.run("run", "--route", "off", "--max-cost", "1", "--", "touch", "ran", code=1)
    assert ("cannot hold" in done.stderr, "--route proxy" in done.stderr) == (True, True)
    del world.env["NEMO_RELAY_OPENAI_BASE_URL"]
    write(world.project / ".env", "OPENAI_BASE_URL=http://127.0.0.1:9/v1")
    assert ".env" in world.run("run", "--max-cost", "1", "--", "touch", "ran", code=1).stderr
    assert not (world.project / "ran").exists()


@pytest.mark.parametrize("agent", ["claude", "codex", "hermes"])
@pytest.mark.parametrize(
    ("model", "is_refused"), [("gpt-99", True), ("qwen3:8b", True), ("gpt-4o", False), ("opus", False)]
)
def test_a_model_that_is_known_to_have_no_price_refuses_the_launch(world, agent, model, is_refused):
    done = world.run(agent, "--max-cost", "1", "--dry-run", "--", "--model", model, code=int(is_refused))
    assert (f"{model} has no price" in done.stderr) == is_refused


def test_observing_records_what_would_have_been_stopped(world, provider):
    world.user_config(f'policy.mode = "observe"\n{DIME}')
    done = world.run("run", "--max-calls", "1", "--", "caller", 3)
    assert (done.stdout.split(), "would have been stopped (2 times" in done.stderr) == (["200"] * 3, True)
    assert only_trace().totals.model_calls == 3


@pytest.mark.parametrize("fails_closed", [False, True])
def test_a_gate_that_cannot_decide(world, provider, fails_closed):
    world.user_config(f"policy = {{fail_closed = {json.dumps(fails_closed)}, day.max_calls = 9}}")
    write(world.data / "days", "a file where the folder belongs")
    with world.gateway(provider.url) as gateway:
        answer = ask(gateway)
        assert (answer.status, b"day's ledger" in answer.body) == ((400, True) if fails_closed else (200, False))
        assert "policy not applied" in json.dumps(gateway.health())


def test_no_sdk_retries_a_stop_and_each_shows_its_words(world, provider):
    with world.gateway(provider.url, "--max-calls", "1", "--gemini-base-url", provider.url) as gateway:
        ask(gateway)
        gpt = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="fake")
        claude, gemini = anthropic.Anthropic(base_url=gateway.url, api_key="fake"), clouds.gemini(gateway.url)
        hello = [{"role": "user", "content": "Hi"}]
        calls = [
            lambda: gpt.chat.completions.create(model="m", messages=hello, stream=True),
            lambda: gpt.responses.create(model="m", input="Hi"),
            lambda: claude.messages.create(model="m", max_tokens=9, messages=hello),
            lambda: gemini.models.generate_content(model="m", contents="Hi"),
            lambda: clouds.bedrock(gateway.url).converse(modelId="m", messages=[]),
        ]
        refusals = openai.BadRequestError, anthropic.BadRequestError, errors.ClientError, ClientError
        for call in calls:
            with pytest.raises(refusals, match="Stopped by relay: this daemon has made 1 model call,"):
                call()
    stops = [each for trace in traces().values() for each in spans_of(trace, DecisionMark)]
    assert (len(stops), len(provider.requests)) == (len(calls), 1)


def test_status_is_of_the_run_that_asks(world, provider):
    assert world.run("status").stdout == "no live session\n"
    with world.gateway(provider.url) as other:
        script = f"caller 2; until {world.relay} status | grep '2 calls.*(20%)'; do sleep 0.1; done; read _"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        run = world.spawn("run", "--max-cost", "1", "--max-calls", "50", "--", "sh", "-c", script, **pipes)
        line = [run.stdout.readline() for _ in range(3)][-1]
        assert line == "$0.2000 · 1,000 in context · 2 calls · run budget $0.20 of $1.00 (20%)\n"
        figures = world.json("status")
        assert (figures["cost_usd"], figures["context_tokens"]) == (pytest.approx(0.2), 1000)
        assert figures["budgets"][1] == {"scope": "run", "measure": "calls", "limit": 50, "used": 2}
        ask(other, "later")
        eventually(lambda: world.json("status")["session"] == "later")
        run.communicate("\n")
