"""Scripts for the model, and Hermes set up to talk to it."""

import pytest
import yaml

from relay.wrapper.setup.demo.provider import Answer
from support.fork_server import RARE_COLLECTIONS
from support.world import ENVS, write


def by_prompt(steps):
    """Answers with the next step listed under the latest prompt that the conversation holds."""

    def script(request):
        replies = 0
        for message, later in zip(reversed(request.history), (None, *reversed(request.history)), strict=False):
            if (
                request.tools
                and message.role == "user"
                and (prompt := next((each for each in steps if each in message.text), None))
            ):
                return steps[prompt][min(replies, len(steps[prompt]) - 1)]
            replies += message.role == "assistant" and not (later and later.role == "assistant")
        return Answer("A title")

    return script


def link_program(world, path, target):
    if not path.exists():
        pytest.fail(f"{path} is missing; `make {target}` installs it")
    (world.bin / path.name).symlink_to(path)


def install_hermes(world, base_url, mode="chat", **more):
    link_program(world, ENVS / "hermes/bin/hermes", "interop")
    world.env["HERMES_DISABLE_LAZY_INSTALLS"] = "1"
    if world.is_warm:  # each of these saves a fifth of Hermes's start
        world.env |= RARE_COLLECTIONS
        more["agent"] = {"environment_probe": False} | more.get("agent", {})
    access = {"base_url": base_url + "/v1" * (mode != "messages"), "api_key": "sk-fake"}
    model = {"provider": "custom", "default": "mock-model", "context_length": 200_000}
    config = {
        "chat": {"model": model | access},
        "messages": {"model": model | access | {"api_mode": "anthropic_messages"}},
        "responses": {
            "model": model | {"provider": "custom:local"},
            "custom_providers": [access | {"name": "local", "api_mode": "codex_responses"}],
        },
    }[mode]
    return write(world.home / ".hermes/config.yaml", yaml.dump(config | more))
