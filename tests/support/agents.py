"""Installs agents in a world, scripts their model, and sums up what was recorded of them."""

import json
import shlex
import shutil
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml

from relay.model.spans import SideTask, Subagent, ToolCall
from relay.spec.launch import Invocation
from relay.wrapper.registry import REGISTRY
from relay.wrapper.setup.demo.provider import Answer
from support.checks import assert_coherent, spans_of
from support.grading import well_formed
from support.world import ENVS, write

GATEWAY = "http://127.0.0.1:5000"
SMALL_HOOKS_ONLY = "gateway = {max_hook_payload_bytes = 3000, max_passthrough_body_bytes = 3000}"
METADATA_ONLY = '[[components]]\nkind = "masking"\nconfig.metadata_only = true'


def plan(agent, *arguments, env=None, **more):
    invocation = Invocation([agent], list(arguments), env or {}, GATEWAY, ["/bin/relay"], **more)
    return REGISTRY.agents_by_name[agent].plan(invocation)


def install(world, *agents, folder=None):
    """Put agents that npm has installed on the world's PATH, with Node.js."""
    for agent in agents:
        prefix = folder or ENVS / ("npm" if agent in ("claude", "codex") else "npm-more")
        link_program(world, prefix / "node_modules/.bin" / agent)
    if not (world.bin / "node").exists():
        (world.bin / "node").symlink_to(shutil.which("node"))


def turns(trace):
    return [(turn.prompt.text, turn.answer, turn.error) for turn in trace.turns]


def outcomes(trace):
    return sorted((tool.name, tool.error) for tool in spans_of(trace, ToolCall))


def subagents(trace):
    """Each one's task, as the tool call above it gave it, and its answer."""
    return sorted(
        (each.parent.request.arguments["prompt"], each.answer, each.error) for each in spans_of(trace, Subagent)
    )


def side_calls(trace):
    return [each.name for each in spans_of(trace, SideTask)]


def assert_exported(world, backend):
    exports = world.exports(backend)
    assert list(well_formed(exports)) == []
    (trajectory,) = exports.trajectories
    assert_coherent(trajectory)


@contextmanager
def prepared(made):
    with ExitStack() as undo:
        made.prepare(undo)
        yield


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


def link_program(world, path):
    if not path.exists():
        pytest.fail(f"{path} is missing; `make agents` installs it")
    (world.bin / path.name).symlink_to(path)


def install_hermes(world, base_url, mode="chat", **more):
    link_program(world, ENVS / "hermes/bin/hermes")
    world.env["HERMES_DISABLE_LAZY_INSTALLS"] = "1"
    if world.is_warm:  # the probe runs pip, which is a fifth of Hermes's start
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


VERSION = "0.21.7"  # of the stand-in for a newer Hermes
LAYOUTS = ("launcher", "environment's script", "environment's Python", "link")


def install_newer_hermes(world, base_url, layout="launcher", provider="custom", **more):
    """Install the stand-in, in one of the layouts that the makers' install script has left."""
    checkout = world.home / ".hermes/hermes agent"
    shutil.copytree(Path(__file__).with_name("hermes_checkout"), checkout)
    start = f"import sys\nsys.path.insert(0, {str(checkout)!r})\nfrom hermes_cli.main import main\nmain()\n"
    if layout == "launcher":  # the newest, whose Python is outside the checkout, and whose version is in a stamp
        write(checkout / "install-stamp.json", json.dumps({"schemaVersion": 2, "baseVersion": VERSION}))
        _wrapper(world.bin / "hermes", _wrapper(checkout / ".hermes/bin/hermes", sys.executable, "-I", "-c", start))
    else:
        _install_editable(world, checkout, start, layout)
    model = {"provider": provider, "default": "mock-model", "base_url": f"{base_url}/v1"}
    return write(world.home / ".hermes/config.yaml", yaml.dump({"model": model} | more))


def _install_editable(world, checkout, start, layout):
    write(checkout / "hermes_cli/__init__.py", f'__version__ = "{VERSION}"\n')
    stale = checkout / "venv/lib/python3.11/site-packages/hermes_agent-0.20.0.dist-info/direct_url.json"
    write(stale, json.dumps({"url": checkout.as_uri(), "dir_info": {"editable": True}}))
    script = write(checkout / "venv/bin/hermes", f"#!{sys.executable}\n{start}", 0o755)
    if layout == "link":
        (world.bin / "hermes").symlink_to(script)
    elif layout == "environment's script":
        _wrapper(world.bin / "hermes", script)
    else:
        python = _wrapper(checkout / "venv/bin/python", sys.executable)
        _wrapper(world.bin / "hermes", python, write(checkout / "hermes", start))


def _wrapper(path, *command):
    return write(path, f'#!/bin/sh\nunset PYTHONPATH\nexec {shlex.join(map(str, command))} "$@"\n', 0o755)
