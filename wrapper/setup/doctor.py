"""The checks of `relay doctor`: the config, the agents, their way to the gateway, the store and the logs."""

import contextlib
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from relay.config.settings import Settings
from relay.gateway.upstreams import Upstreams
from relay.hooks.forward import DEFAULT_URL
from relay.net.addresses import listen, url_of
from relay.net.guard import TOKEN_HEADER, TOKEN_VARIABLE
from relay.spec.agent import AgentSpec, Check, Checkup
from relay.store.database import unchanged
from relay.store.location import check_sqlite, is_corruption, network_disk_of, refuse_unusable, store_path
from relay.store.problems import Inspection, inspect
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.files import write_fault
from relay.util.jsonio import Json, dumps
from relay.util.structs import replace
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render.summary import policy_lines
from relay.wrapper.render.terminal import plural
from relay.wrapper.run.launch import Launch
from relay.wrapper.run.preflight import relay_command
from relay.wrapper.setup.log_checks import log_checks

_RECENT = 7 * 86_400_000_000


def checks(settings: Settings, config_fault: str, name: str | None) -> Iterator[Check]:
    """Yield every check, of one agent if it is named. None changes anything."""
    if config_fault:
        yield Check("config", "fail", config_fault, "fix that setting; the other checks ran with no config")
    else:
        yield from _check_config(settings)
    agents = [REGISTRY.agents_by_name[name]] if name else REGISTRY.agents
    for agent in agents:
        yield from _check_agent(agent, settings, is_wanted=bool(name))
    yield _check_round_trip(settings)
    yield from (REGISTRY.format_of(each.kind).check(each) for each in settings.destinations)
    yield from _check_store()
    faults_told_above = contextlib.suppress(RelayError, OSError, sqlite3.Error)
    with faults_told_above, unchanged(store_path()) as database:
        yield from log_checks(database, settings, agents)


def _check_config(settings: Settings) -> Iterator[Check]:
    read = ", ".join(map(str, settings.files))
    yield Check("config", "ok", read or "none; sessions go to the store only (relay config adds exporters)")
    limits = tuple(dict.fromkeys([*settings.policy.limits, *settings.daemon_policy.limits]))
    yield Check("policy", "ok", "; ".join(policy_lines(replace(settings.policy, limits=limits))) or "none")
    yield from (Check("config", "warn", warning, "fix or remove it") for warning in settings.warnings)
    yield from (Check("trust", "warn", f"ignored: {risk}", "run: relay trust") for risk in settings.untrusted)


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


def _check_agent(agent: AgentSpec, settings: Settings, *, is_wanted: bool) -> Iterator[Check]:
    found = describe(agent, settings)
    if not (found["path"] or is_wanted or agent.name in settings.agents):
        yield Check(agent.command, "ok", "not installed")
        return
    if not found["path"]:
        mend = f"{agent.install}, or set agents.{agent.command}.command"
        yield Check(agent.command, "fail", f"{found['command']} is not on PATH", mend)
    elif found["version"]:
        yield Check(agent.command, "ok", f"{found['version']} at {found['path']}")
    else:
        yield Check(agent.command, "warn", f"{found['path']} does not report its version", "check that it runs")
    launch = Launch(settings, agent, [], [])
    checkup = Checkup(launch.agent_settings, lambda: launch.plan(DEFAULT_URL).notices, _answers_as_gateway)
    try:
        yield from agent.checks(checkup)
    except RelayError as error:
        yield Check(f"{agent.command} hooks", "fail", str(error), "fix that file")


def _answers_as_gateway(url: str) -> bool:
    import httpx2

    token = {TOKEN_HEADER: os.environ.get(TOKEN_VARIABLE, "")}
    try:
        answer = httpx2.get(httpx2.URL(url).join("/healthz"), headers=token, timeout=2, trust_env=False)
    except (httpx2.HTTPError, httpx2.InvalidURL):
        return False
    return b'"queued_bytes"' in answer.content


def _check_round_trip(settings: Settings) -> Check:
    """Send a hook by the command that an agent would run, to a gateway with a store of its own."""
    from relay.recorder.recorder import Launched
    from relay.wrapper.run.runtime import Runtime
    from relay.wrapper.run.server import BackgroundGateway

    agent = next(each for each in REGISTRY.agents if each.sample_hook)
    command = agent.lasting_forwarder() or [*relay_command(), "hook-forward", agent.command]
    listener, payload = listen("127.0.0.1:0"), dumps(agent.sample_hook)
    environment = os.environ | {"NEMO_RELAY_GATEWAY_URL": url_of(listener)}
    with tempfile.TemporaryDirectory() as folder:
        runtime = Runtime(replace(settings, destinations=()), Launched(), store=Path(folder) / "relay.db")
        with BackgroundGateway(runtime, Upstreams(REGISTRY, settings.upstream), listener):
            try:
                argv = [*command, "--fail-closed"]
                done = subprocess.run(argv, input=payload, capture_output=True, env=environment, timeout=10)
                complaint = done.stderr.decode(errors="replace").strip()[-300:]
            except (OSError, subprocess.TimeoutExpired) as error:
                complaint = str(error)
    if runtime.recorder.tally.sessions:
        return Check("round trip", "ok", "a hook sent by hook-forward was recorded")
    detail = f"a hook sent by {shlex.join(command)} did not arrive: {complaint or 'it gave no reason'}"
    return Check("round trip", "fail", detail, f"reinstall relay, then run: relay config {agent.command}")


def _check_store() -> Iterator[Check]:
    path = store_path()
    try:
        check_sqlite()
        if kind := network_disk_of(path):
            detail = f"it is on a network disk ({kind}), which is slower, and safe only where locks work"
            yield Check("store", "warn", detail, "set NEMO_RELAY_DATA_DIR to a local folder")
        if fault := write_fault(path.parent):
            yield Check("store", "fail", fault, "free space, fix the folder, or set NEMO_RELAY_DATA_DIR")
        elif not path.exists():
            yield Check("store", "ok", f"{path} will be made by the first recording")
        else:
            refuse_unusable(path)
            yield from _findings(path, inspect(path, now() - _RECENT))
    except RelayError as error:
        yield Check("store", "fail", str(error), "see docs/reliability.md")
    except sqlite3.Error as error:
        if is_corruption(error):
            yield Check("store", "fail", f"{path} is damaged: {error}", "to repair it, run: relay recover")
        else:
            yield Check("store", "fail", f"{path}: {error}", "if it is locked, stop what holds it")


def _findings(path: Path, found: Inspection | None) -> Iterator[Check]:
    if found is None:
        yield Check("store", "ok", f"{path} is empty")
        return
    yield Check("store", "ok", f"{path}: {plural(found.sessions, 'session')}, {path.stat().st_size / 1e6:.1f} MB")
    for problem in found.problems:
        detail = f"{problem.kind}, {plural(problem.times, 'time')} this week: {problem.cause}"
        yield Check("losses", "warn", detail, "see docs/reliability.md")
    if not found.problems:
        yield Check("losses", "ok", "none this week")
    for destination, pending in found.pending.items():
        yield Check("pending exports", "warn", f"{pending} for {destination}", "once it works, run: relay recover")
    if not found.pending:
        yield Check("pending exports", "ok", "none")
    if found.dead_runs:
        detail = f"{plural(len(found.dead_runs), 'run')} did not finish"
        yield Check("killed runs", "warn", detail, "run: relay recover")
    else:
        yield Check("killed runs", "ok", "none")
