import json
import re

import pytest

from relay.prices import catalogue
from support.rig import Rig, claude_reply, only_trace
from support.upstreams import RawServer, whole
from support.world import NOWHERE, eventually, write

pytestmark = pytest.mark.slow
MODEL = {"id": "claude-next", "match": {"equals": "claude-next"}, "prices": {"input_mtok": 7, "output_mtok": 35}}
PROVIDER = {"id": "anthropic", "name": "Anthropic", "api_pattern": "https://api", "model_match": {"contains": "claude"}}
NEWER = json.dumps([PROVIDER | {"models": [MODEL]}])


def record_two_models():
    with Rig() as rig:
        for model in ("claude-next", "claude-sonnet-4-6"):
            rig.call({"model": model}, claude_reply(100_000, output=0), "messages", session="s")


def test_a_models_rates_are_shown_with_their_source_and_date(world):
    quote = world.json("prices", "claude-opus-4-8")
    assert (quote["rates"]["input"], quote["variants"]["speed fast"]["output"]) == (5, 50)
    assert re.fullmatch(r"genai-prices [\d.]+ \d{4}-\d\d-\d\d", f"{quote['source']} {quote['date']}")
    assert "PROMPT OVER 200,000 TOKENS" in world.run("prices", "claude-sonnet-4-5").stdout
    assert "relay prices update" in world.run("prices", "claude-next", code=1).stderr
    world.user_config("prices.claude-next = {input = 1, output = 2}")
    assert "config.toml" in world.run("prices", "claude-next").stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_update_reprices_the_record_and_keeps_the_models_that_it_lacks(world, encoding):
    record_two_models()
    assert world.json("sessions")[0]["cost_usd"] == pytest.approx(0.3)
    path = write(world.project / "newer.json", NEWER.encode(encoding))
    world.run("prices", "update", "--from", "newer.json")
    path.unlink()
    assert [world.json("sessions")[0]["cost_usd"], world.json("show")["cost_usd"]] == [pytest.approx(1)] * 2
    assert [each["source"].split()[0] for each in world.json("prices")["models"]] == [str(path), "genai-prices"]


def test_an_update_comes_from_a_url_whose_credentials_are_not_kept(world):
    body = json.dumps({"units": {}, "providers": json.loads(NEWER)}).encode()
    with RawServer(whole(body)) as server:
        world.run("prices", "update", "--from", f"{server.url}/prices?key=hidden")
    assert world.json("prices", "claude-next")["source"] == f"{server.url}/prices"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "<html>",
        "[]",
        '{"data": []}',
        "[1]",
        NEWER[:-9],
        NEWER.replace(": 7", ": -7"),
        NEWER.replace("match", "x"),
        NEWER.replace('"equals": "', '"regex": "(('),
    ],
)
def test_bad_data_is_refused_and_the_prices_in_force_stay(world, text):
    world.run("prices", "update", "--from", write(world.project / "good.json", NEWER))
    refusal = world.run("prices", "update", "--from", write(world.project / "bad.json", text), code=1).stderr
    assert ("bad.json" in refusal, "Nothing changed" in refusal, refusal.count("\n")) == (True, True, 1)
    assert world.json("prices", "claude-next")["rates"] == {"input": 7, "output": 35}


def test_a_source_that_cannot_be_reached_is_named(world):
    for origin in (f"{NOWHERE}/prices", "absent.json"):
        assert origin in world.run("prices", "update", "--from", origin, code=1).stderr


def test_a_package_upgraded_since_the_update_comes_before_it(world, monkeypatch):
    world.run("prices", "update", "--from", write(world.project / "p.json", NEWER.replace("next", "sonnet-4-6")))
    monkeypatch.setattr(catalogue, "package_version", lambda: "99")
    record_two_models()
    assert only_trace().calls[1].cost.total == pytest.approx(0.3)


def test_each_update_reprices_the_record_again(world):
    record_two_models()
    for rate in (7, 70):
        world.run("prices", "update", "--from", write(world.project / "p.json", NEWER.replace(": 7", f": {rate}")))
        assert world.json("usage")[0]["cost_usd"] == pytest.approx(0.3 + rate / 10)
    assert world.json("prices", "claude-next")["date"] > "2026"


def test_a_self_hosted_model_is_listed_with_no_cloud_rates(world):
    with Rig() as rig:
        rig.call({"model": "openai/gpt-oss-20b"}, "Hi")
    assert [each["rates"] for each in world.json("prices")["models"]] == [{}]


def test_an_update_that_came_in_mid_run_leaves_no_price_behind_once_it_is_deleted(world, provider):
    dear = PROVIDER | {
        "id": "openai",
        "model_match": {"contains": "gpt"},
        "models": [MODEL | {"match": {"contains": "gpt"}}],
    }
    with world.gateway(provider.url) as gateway:
        eventually(lambda: "recorded" in gateway.health())
        world.run("prices", "update", "--from", write(world.project / "dear.json", json.dumps([dear])))
        gateway.chat("Hi", "s")
    world.store.with_name("prices.jsonl").unlink()
    shown = world.json("show")["cost_usd"]
    world.store.with_name("rates.cache").unlink(missing_ok=True)
    assert shown == world.json("show")["cost_usd"] == pytest.approx(0.0027)
