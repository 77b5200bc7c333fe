"""Finding Hermes's version and middleware from its command."""

import pytest

from relay.hooks.hermes.home import Installation
from support.agents import LAYOUTS, VERSION, install_newer_hermes
from support.rig import only_trace
from support.world import ENVS, write


def found(path):
    installed = Installation(str(path))
    return installed.version(), installed.has_middleware()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_install_scripts_hermes_is_found_and_recorded(world, provider, layout):
    install_newer_hermes(world, provider.url, layout)
    assert found(world.bin / "hermes") == (VERSION, True)
    assert world.run("hermes", "--", "-z", "Hi").stdout == "You said: Hi\n"
    assert (only_trace().version, only_trace().turns[0].answer) == (VERSION, "You said: Hi")


@pytest.mark.parametrize("provider_name", ["custom", "moa"])
def test_shell_hooks_record_its_side_calls(world, provider, provider_name):
    preset = {"reference_models": [{"model": "adviser"}], "aggregator": {"model": "aggregator"}}
    config = install_newer_hermes(world, provider.url, provider=provider_name, moa={"presets": {"mock-model": preset}})
    before = config.read_bytes()
    world.run("hermes", "--", "-z", "Hi")
    assert sorted(call.model for call in only_trace().calls) == sorted(each.model for *_, each in provider.requests)
    assert (config.read_bytes(), "titles" in only_trace().totals.unseen_calls) == (before, False)


@pytest.mark.slow
def test_a_hermes_from_pip_is_found():
    assert found(ENVS / "hermes/agent/hermes") == ("0.19.0", True)


@pytest.mark.slow
def test_the_providers_that_an_offline_replay_must_intercept_are_found(world):
    write(world.home / "plugins/model-providers/own/__init__.py", 'Profile(base_url="https://own.test/v1")')
    urls = Installation(str(ENVS / "hermes/agent/hermes")).provider_urls(world.home)
    assert {"https://own.test", "https://openrouter.ai", "https://api.anthropic.com"} <= set(urls)


def test_a_checkout_without_middleware(world):
    install_newer_hermes(world, "http://provider.test")
    next(world.home.rglob("middleware.py")).unlink()
    assert found(world.bin / "hermes") == (VERSION, False)


@pytest.mark.parametrize("text", [b"#!/bin/sh\nexec SELF\n", b"#!/bin/sh\nexec '/unclosed\n", b"\x7fELF\xff\0", b""])
def test_any_other_program_is_unknown(world, text):
    path = world.bin / "hermes"
    assert found(write(path, text.replace(b"SELF", bytes(path)), 0o755)) == ("", None)
