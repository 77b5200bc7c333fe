import json

import pytest

from support.rig import (
    Rig,
    claude_reply,
    completion,
    only_trace,
    response,
)

MILLION = 1_000_000
SEARCH = {"type": "web_search_call", "id": "ws_a", "status": "completed", "action": {"type": "search"}}
ADVISED = claude_reply(
    2000,
    output=100,
    iterations=[
        {"type": "message", "input_tokens": 1000, "output_tokens": 50},
        {"type": "advisor_message", "model": "claude-opus-4-8", "input_tokens": 20_000, "output_tokens": 1000},
        {"type": "message", "input_tokens": 1000, "output_tokens": 50},
    ],
)
WRITTEN_FOR_12_HOURS = {
    "input_tokens": 1000,
    "output_tokens": 0,
    "input_tokens_details": {"cache_write_tokens": 900, "cache_write_tokens_details": {"ttl_12h_tokens": 800}},
}


# The sums are worked out from the providers' published rates, in dollars a million tokens.
@pytest.mark.parametrize(
    ("api", "model", "reply", "dollars"),
    [
        (
            "chat",
            "gpt-4o",
            completion("Hi", 10_000, 500, prompt_tokens_details={"cached_tokens": 4000}),
            6000 * 2.5 + 4000 * 1.25 + 500 * 10,
        ),
        (
            "responses",
            "gpt-5",
            {
                "output": [],
                "usage": {
                    "input_tokens": 20_000,
                    "output_tokens": 3000,
                    "input_tokens_details": {"cached_tokens": 15_000},
                    "output_tokens_details": {"reasoning_tokens": 2000},
                },
            },
            5000 * 1.25 + 15_000 * 0.125 + 3000 * 10,
        ),
        (
            "messages",
            "claude-sonnet-4-5-20250929",
            claude_reply(
                100,
                50_000,
                900,
                400,
                cache_creation={"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 800},
            ),
            100 * 3 + 50_000 * 0.3 + 100 * 3.75 + 800 * 6 + 400 * 15,
        ),
        (
            "messages",
            "claude-sonnet-4-5",
            claude_reply(150_000, 100_000, output=1000),
            150_000 * 6 + 100_000 * 0.6 + 1000 * 22.5,
        ),
        ("chat", "openai/gpt-4o", completion("Hi", 1000, 100), 1000 * 2.5 + 100 * 10),
        ("chat", "gpt-4o", completion("Hi", 1000, 100, cost=0.25), 0.25 * MILLION),
        (
            "chat",
            "own-key",
            completion("Hi", cost=0.01, is_byok=True, cost_details={"upstream_inference_cost": 0.25}),
            0.26 * MILLION,
        ),
        ("chat", "models/gemini-2.5-flash", completion("Hi", 1000, 100, total_tokens=1500), 1000 * 0.3 + 500 * 2.5),
        (
            "chat",
            "gpt-audio",
            completion("Hi", 1000, 100, prompt_tokens_details={"audio_tokens": 600}),
            400 * 2.5 + 600 * 32 + 100 * 10,
        ),
        ("messages", "claude-opus-4-8[1m]", claude_reply(1000, output=100), 1000 * 5 + 100 * 25),
        ("messages", "claude-opus-4-8", claude_reply(1000, output=100, speed="fast"), 1000 * 10 + 100 * 50),
        (
            "messages",
            "claude-opus-4-8",
            claude_reply(1000, output=100, inference_geo="us"),
            1.1 * (1000 * 5 + 100 * 25),
        ),
        ("messages", "claude-opus-4-8", claude_reply(1000, output=100, service_tier="batch"), 1000 * 2.5 + 100 * 12.5),
        ("messages", "claude-sonnet-4-6", ADVISED, 2000 * 3 + 100 * 15 + 20_000 * 5 + 1000 * 25),
        ("responses", "gpt-5", response([], service_tier="flex"), 1000 * 0.625 + 100 * 5),
        ("responses", "gpt-5", response([SEARCH] * 3), 1000 * 1.25 + 100 * 10 + 3 * 10_000),
        ("responses", "gpt-6.2-sol", response([], usage=WRITTEN_FOR_12_HOURS), 100 * 2 + 100 * 2.5 + 800 * 4),
    ],
)
def test_costs_match_published_rates_everywhere_they_appear(world, backend, api, model, reply, dollars):
    world.export_everything(backend)
    with Rig() as rig:
        rig.call({"model": model}, reply, api)
    exports = world.exports(backend)
    figures = [
        exports.trajectories[0]["final_metrics"]["total_cost_usd"],
        exports.spans_of("LLM")[0]["llm.cost.total"],
        rig.recorder.tally.totals.cost_usd,
        world.json("sessions")[0]["cost_usd"],
    ]
    assert figures == [pytest.approx(dollars / MILLION)] * 4


def test_a_call_is_priced_at_its_own_date():
    for at in (1_746_100_000, 1_751_400_000):  # o3's price fell from $10 to $2 on 10 June 2025
        with Rig(at * MILLION) as rig:
            rig.call({"model": "o3"}, completion("Hi", MILLION, 0), session="s")
    assert [call.cost.total for call in only_trace().calls] == [10, 2]


def test_an_unknown_model_is_unpriced_until_the_user_prices_it(world):
    with Rig() as rig:
        rig.call(
            {"model": "own-1"}, completion("Hi", 1000, 100, prompt_tokens_details={"cached_tokens": 400}), session="s"
        )
    assert [(row["cost_usd"], row["unpriced_calls"]) for row in world.json("sessions")] == [(None, 1)]
    with Rig() as rig:
        rig.call({"model": "gpt-4o"}, completion("Hi", MILLION, 0), session="s")
    assert "$2.50 + 1 unpriced" in world.run("sessions").stdout
    world.user_config('[prices]\n"own-*" = {input = 1, output = 2, cache_read = 0.5}\ngpt-4o = {input = 7, output = 0}')
    wanted = pytest.approx(7 + (600 + 200 + 200) / MILLION)
    assert (
        world.json("sessions")[0]["cost_usd"],
        world.json("show", "s")["cost_usd"],
        world.json("usage")[0]["cost_usd"],
    ) == (wanted,) * 3


def test_every_report_follows_the_prices_in_todays_config(world):
    def costs():
        return {
            world.json("show", "s")["cost_usd"],
            *(world.json(name)[0]["cost_usd"] for name in ("sessions", "usage")),
        }

    config = world.user_config("prices.alias = {input = 1, output = 0}")
    with Rig() as rig:
        rig.call({"model": "alias"}, completion("Hi", MILLION, 0) | {"model": "gpt-4o"}, session="s")
        contradictory = completion("Hi", 10, 0, prompt_tokens_details={"cached_tokens": 20})
        rig.call({"model": "alias"}, contradictory | {"model": "gpt-4o"}, session="s")
    assert costs() == {1}
    config.write_text("prices.alias = {input = 7, output = 0}")
    assert costs() == {7}
    config.unlink()
    assert costs() == {2.5}


@pytest.mark.parametrize(
    ("api", "model", "reply", "floor", "part"),
    [
        (
            "chat",
            "gpt-4o-audio-preview",
            completion("Hi", 1000, 0, prompt_tokens_details={"audio_tokens": 600}),
            400 * 2.5,
            "audio tokens",
        ),
        ("messages", "claude-sonnet-4-6", claude_reply(1000, output=0, speed="fast"), 1000 * 3, "fast mode"),
        ("messages", "claude-sonnet-4-6", claude_reply(1000, output=0, inference_geo="eu"), 1000 * 3, "region eu"),
        ("chat", "gpt-4-turbo", completion("Hi", 1000, 0) | {"service_tier": "flex"}, 1000 * 5, "flex tier"),
        ("responses", "gpt-5", response([{"type": "code_interpreter_call", "id": "ci"}]), 2250, "hosted containers"),
        ("messages", "claude-sonnet-4-6", json.loads(json.dumps(ADVISED).replace("opus-4-8", "x")), 7500, "claude-x"),
    ],
)
def test_a_part_with_no_price_makes_a_floor_that_says_so(world, api, model, reply, floor, part):
    with Rig() as rig:
        rig.call({"model": model}, reply, api)
    for total in (world.json("sessions")[0], world.json("show")):
        assert (total["cost_usd"], total["cost_is_floor"]) == (pytest.approx(floor / MILLION), True)
    listed = world.run("usage")
    assert ("at least $" in listed.stdout, part in listed.stderr) == (True, True)
    extra = json.loads(world.run("export", "last").stdout)["steps"][-1]["extra"]
    assert (extra["cost_is_floor"], part in extra["cost_leaves_out"][0]) == (True, True)


@pytest.mark.parametrize(
    ("model", "upstream", "is_priced"),
    [
        ("openai/gpt-oss-20b", "http://127.0.0.1:8000/v1", False),
        ("deepseek-r1", "http://192.168.1.20:11434/v1", False),
        ("deepseek-r1:8b", "http://host.docker.internal:11434/v1", False),
        ("devstral-small", "http://gpu-box:8080/v1", False),
        ("gpt-4o", "http://127.0.0.1:4000/v1", True),
        ("anthropic/claude-sonnet-4-5", "http://10.0.0.5:4000/v1", True),
        ("deepseek-chat", "http://localhost:4000/v1", True),
        ("openai/gpt-oss-20b", "https://api.groq.com/openai/v1", True),
    ],
)
def test_an_open_model_served_locally_gets_no_cloud_price(model, upstream, is_priced):
    with Rig() as rig:
        rig.call({"model": model}, "Hi", upstream=upstream)
    assert (only_trace().calls[0].cost is not None) == is_priced


def test_llama_cpp_gets_no_cloud_price_whatever_it_is_asked_to_be(world):
    with Rig() as rig:
        rig.call({"model": "gpt-4o"}, completion("Hi") | {"timings": {"prompt_n": 10}})
    assert "gpt-4o: it is self-hosted" in world.run("show").stdout


def test_the_users_prices_keep_a_calls_fees_and_tier(world):
    with Rig() as rig:
        rig.call({"model": "gpt-5"}, response([SEARCH], service_tier="priority"), "responses")
    world.user_config("prices.gpt-5 = {input = 1, output = 0}")
    wanted = pytest.approx(2 * 1000 / MILLION + 0.01)
    assert (world.json("sessions")[0]["cost_usd"], world.json("show")["cost_usd"]) == (wanted, wanted)


def test_every_unpriced_total_names_the_model_and_the_mend(world, provider):
    with world.gateway(provider.url) as gateway:
        gateway.request("POST", "/v1/chat/completions", {"model": "claude-next", "messages": [{"content": "Hi"}]})
    said = [gateway.log, world.run("show").stdout, world.run("sessions").stderr, world.run("usage").stderr]
    assert ["claude-next: no price is known. Run relay prices update" in each for each in said] == [True] * 4


def test_cache_writes_of_no_stated_lifetime_last_as_long_as_the_request_asked():
    with Rig() as rig:
        body = {"model": "claude-opus-4-8", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
        rig.call(body, claude_reply(0, written=100_000, output=0), "messages")
    assert only_trace().totals.cost_usd == pytest.approx(1)
