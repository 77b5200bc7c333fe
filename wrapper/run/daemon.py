"""Runs the standalone gateway."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING

from relay.config.settings import DEFAULT_BIND, Settings
from relay.net.addresses import is_loopback, listen, url_of
from relay.net.guard import RUN_TOKEN_PREFIX, TOKEN_VARIABLE, Guard
from relay.recorder.ingest_queue import IngestQueue
from relay.util.errors import RelayError
from relay.wrapper.run.preflight import checked_upstreams
from relay.wrapper.run.server import gateway_for

if TYPE_CHECKING:
    from relay.wrapper.run.runtime import Runtime

log = logging.getLogger("relay")
_SHORTEST_TOKEN = 16


def serve(
    settings: Settings, bind: str | None, following_logs: AbstractContextManager[None], *, allow_remote: bool
) -> None:
    bind, token = bind or DEFAULT_BIND, os.environ.get(TOKEN_VARIABLE, "")
    token = "" if token.startswith(RUN_TOKEN_PREFIX) else token
    host = bind.rpartition(":")[0].strip("[]")
    is_remote = bool(host) and not is_loopback(host)
    if is_remote and not (allow_remote and len(token) >= _SHORTEST_TOKEN):
        raise RelayError(
            f"{bind} is beyond loopback, where others could reach the gateway. Use 127.0.0.1, or pass --allow-remote "
            f"and set NEMO_RELAY_GATEWAY_TOKEN to a secret of {_SHORTEST_TOKEN} characters or more."
        )
    listener = listen(bind)
    upstreams = checked_upstreams(settings.upstream, listener)
    queue = IngestQueue(settings.limits.max_queue_bytes)
    guard = Guard(token, settings.allowed_hosts, is_remote=is_remote, admits_owner=not token)
    stops = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        stops.append(signal.SIGHUP)

    async def run() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        for number in stops:
            loop.add_signal_handler(number, stop.set)
        start = partial(_start_recording, settings, queue, listener.getsockname()[1])
        early = start() if settings.daemon_policy else None  # No call may pass before the enforcer is there.
        gateway = gateway_for(settings, upstreams, guard, queue, early.enforcer if early else None)
        async with early.enforcing() if early else contextlib.nullcontext(), gateway.serving(listener):
            log.info("listening on %s", url_of(listener))
            runtime = early or await asyncio.to_thread(start)
            await stop.wait()
        for number in stops:
            loop.add_signal_handler(number, runtime.recorder.hurry)
        await asyncio.to_thread(_stop_recording, runtime)

    with following_logs:
        asyncio.run(run())


def _start_recording(settings: Settings, queue: IngestQueue, port: int) -> "Runtime":
    """Start the recorder, and any enforcer. With no policy, the gateway already serves while this loads."""
    from relay.model.captures import RunInfo
    from relay.recorder.recorder import Launched
    from relay.wrapper.render import summary
    from relay.wrapper.run.runtime import Runtime

    runtime = Runtime(settings, Launched(RunInfo(port=port)), settings.daemon_policy, queue=queue)
    if runtime.enforcer:
        runtime.enforcer.outcome.on_first = summary.tell
        log.info("policy: %s", "; ".join(summary.policy_lines(settings.daemon_policy)))
    gc.freeze()  # The gateway did so before the recorder had loaded.
    runtime.recorder.start()
    return runtime


def _stop_recording(runtime: "Runtime") -> None:
    from relay.wrapper.render import summary

    runtime.stop()
    summary.report(runtime.recorder.runner, runtime.enforcer)
