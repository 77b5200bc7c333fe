"""Checks of the agents, and of their way to the gateway."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from relay.config.settings import Settings
from relay.gateway.upstreams import Upstreams
from relay.hooks.forward import DEFAULT_URL
from relay.net.addresses import listen, url_of
from relay.net.guard import TOKEN_HEADER
from relay.spec.agent import AgentSpec, Checkup, Finding
from relay.util.errors import RelayError
from relay.util.jsonio import Json, dumps
from relay.wrapper.registry import REGISTRY
from relay.wrapper.run.launch import Launch
from relay.wrapper.run.preflight import relay_command


def describe(agent: AgentSpec, settings: Settings) -> Json:
    command = Launch(settings, agent, [], []).full_command()
    path = shutil.which(command[0])
    version = path and (agent.installed_version(path) or _asked_version(command))
    return {"name": agent.name, "command": shlex.join(command), "path": path, "version": version or None}


def _asked_version(command: list[str]) -> str:
    try:
        done = subprocess.run([*command, "--version"], capture_output=True, stdin=subprocess.DEVNULL, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    found = re.search(rb"\d+\.\d+[\w.+-]*", done.stdout)
    return found[0].decode() if found and not done.returncode else ""


def check_agent(agent: AgentSpec, settings: Settings, *, is_wanted: bool) -> Iterator[Finding]:
    found = describe(agent, settings)
    if not (found["path"] or is_wanted or agent.name in settings.agents):
        yield Finding(agent.command, "ok", "not installed")
        return
    if not found["path"]:
        mend = f"{agent.install}, or set agents.{agent.command}.command"
        yield Finding(agent.command, "fail", f"{found['command']} is not on PATH", mend)
    elif found["version"]:
        yield Finding(agent.command, "ok", f"{found['version']} at {found['path']}")
    else:
        yield Finding(agent.command, "warn", f"{found['path']} does not report its version", "check that it runs")
    launch = Launch(settings, agent, [], [])
    checkup = Checkup(launch.agent_settings, lambda: launch.plan(DEFAULT_URL).notices, _answers_as_gateway)
    try:
        yield from agent.checks(checkup)
    except RelayError as error:
        yield Finding(f"{agent.command} hooks", "fail", str(error), "fix that file")


def _answers_as_gateway(url: str) -> bool:
    import httpx

    token = {TOKEN_HEADER: os.environ.get("NEMO_RELAY_GATEWAY_TOKEN", "")}
    try:
        answer = httpx.get(httpx.URL(url).join("/healthz"), headers=token, timeout=2, trust_env=False)
    except (httpx.HTTPError, httpx.InvalidURL):
        return False
    return b'"queued_bytes"' in answer.content


def check_round_trip(settings: Settings) -> Finding:
    """Sends a hook by the command that an agent would run, to a gateway with a store of its own."""
    from relay.recorder.recorder import Launched
    from relay.wrapper.run.wiring import BackgroundGateway

    agent = next(each for each in REGISTRY.agents if each.sample_hook)
    command = agent.lasting_forwarder() or [*relay_command(), "hook-forward", agent.command]
    listener, private = listen("127.0.0.1:0"), replace(settings, destinations=())
    payload = dumps(agent.sample_hook)
    with (
        tempfile.TemporaryDirectory() as folder,
        BackgroundGateway(
            private, Upstreams(REGISTRY, private.upstream), listener, Launched(), Path(folder) / "relay.db"
        ) as gateway,
    ):
        environment = os.environ | {"NEMO_RELAY_GATEWAY_URL": url_of(listener)}
        try:
            done = subprocess.run(
                [*command, "--fail-closed"], input=payload, capture_output=True, env=environment, timeout=10
            )
            complaint = done.stderr.decode(errors="replace").strip()[-300:]
        except (OSError, subprocess.TimeoutExpired) as error:
            complaint = str(error)
    if gateway.recorder.tally.sessions:
        return Finding("round trip", "ok", "a hook sent by hook-forward was recorded")
    detail = f"a hook sent by {shlex.join(command)} did not arrive: {complaint or 'it gave no reason'}"
    return Finding("round trip", "fail", detail, f"reinstall relay, then run: relay config {agent.command}")
