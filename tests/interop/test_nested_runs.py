"""A real agent's run inside another run, whose gateway or proxy its traffic passes through."""

import pytest

from support.agents import install, install_hermes

pytestmark = pytest.mark.interop


@pytest.fixture(autouse=True)
def behind_a_proxy(world, outside, provider):
    outside.serve(provider, "llm.corp.test")
    del world.env["NEMO_RELAY_OPENAI_BASE_URL"], world.env["NEMO_RELAY_ANTHROPIC_BASE_URL"]
    world.env |= outside.variables | {"ANTHROPIC_BASE_URL": "https://llm.corp.test"}


def counted(world):
    return sum(row["model_calls"] for row in world.json("usage"))


@pytest.mark.parametrize("outer", ["base-url", "proxy"])
@pytest.mark.parametrize("inner", ["base-url", "off"])
def test_claude_codes_calls_count_once(world, provider, outer, inner):
    install(world, "claude")
    world.env |= {"ANTHROPIC_API_KEY": "fake", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    world.run("run", "--route", outer, "--", world.relay, "claude", "--route", inner, "--", "-p", "Hi")
    assert counted(world) == len(provider.requests) > 0


def test_hermess_calls_count_once_inside_the_proxy_route(world, provider):
    install_hermes(world, "https://llm.corp.test")
    world.run("run", "--route", "proxy", "--", world.relay, "hermes", "--", "-z", "Hi")
    assert counted(world) == len(provider.requests) > 0


@pytest.mark.parametrize("name", ["anthropic", "openai-api"])
def test_hermess_calls_count_once_where_it_inherits_a_base_url(world, provider, name):
    install_hermes(world, "").write_text(f"model: {{provider: {name}, default: mock-model}}")
    world.env |= {"ANTHROPIC_API_KEY": "fake", "OPENAI_API_KEY": "fake", "OPENAI_BASE_URL": "https://llm.corp.test/v1"}
    world.run("run", "--", world.relay, "hermes", "--", "-z", "Hi")
    assert counted(world) == len(provider.requests) > 0
