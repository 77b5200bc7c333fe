"""Builds a recorder and an enforcer from settings, and runs a gateway with them on a thread of its own."""

import asyncio
import contextlib
import os
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from relay.config.settings import Settings
from relay.gateway.upstreams import Upstreams
from relay.masking.known_secrets import credentials_in
from relay.net.guard import Guard
from relay.recorder.ingest_queue import IngestQueue
from relay.recorder.recorder import Launched, Recorder
from relay.spec.policy import NO_POLICY, Policy
from relay.store.location import store_path
from relay.util.clock import Clock, now
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import summary
from relay.wrapper.render.terminal import Progress
from relay.wrapper.run.server import serving

if TYPE_CHECKING:
    from relay.gateway.proxy_run import ProxyRun
    from relay.policy.replay.playback import Playback
    from relay.wrapper.run.enforcement import Enforcement


def recorder_for(
    settings: Settings,
    launched: Launched,
    store: Path | None = None,
    queue: IngestQueue | None = None,
    clock: Clock = now,
) -> Recorder:
    queue = IngestQueue(settings.limits.max_queue_bytes) if queue is None else queue
    launched = launched._replace(credentials=[*launched.credentials, *credentials_in(os.environ)])
    return Recorder(store or store_path(), settings, REGISTRY, queue, launched, clock)


def enforcement_for(
    policy: Policy | None,
    settings: Settings,
    launched: Launched,
    recorder: Recorder,
    playback: "Playback | None" = None,
) -> "Enforcement | None":
    """Build the enforcer. With no policy, none of it is even loaded."""
    if not (policy or playback):
        return None
    from relay.wrapper.run.enforcement import Enforcement

    return Enforcement(policy or NO_POLICY, settings, launched, recorder, playback)


class BackgroundGateway:
    def __init__(
        self,
        settings: Settings,
        upstreams: Upstreams,
        listener: socket.socket,
        launched: Launched,
        store: Path | None = None,
        proxy_run: "ProxyRun | None" = None,
        policy: Policy | None = None,
        playback: "Playback | None" = None,
        token: str = "",
    ) -> None:
        self.recorder = recorder_for(settings, launched, store)
        enforcement = enforcement_for(policy, settings, launched, self.recorder, playback)
        self.enforcer = enforcement.enforcer if enforcement else None
        self.on_slow_exit: Callable[[], None] = lambda: None  # each second, while it waits for calls under way
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()

        async def serve() -> None:
            guard = Guard(token, settings.allowed_hosts)
            # A call that is under way when the agent ends is from a process that lives on and waits for its reply.
            served = serving(
                settings, upstreams, guard, self.recorder.queue, listener, proxy_run, self.enforcer, finishes_calls=True
            )
            async with enforcement.supplied() if enforcement else contextlib.nullcontext(), served:
                await self._stop.wait()

        self._serving = self._loop.create_task(serve())
        self._thread = threading.Thread(target=self._run, name="gateway", daemon=True)

    def __enter__(self) -> "BackgroundGateway":
        self._thread.start()
        self.recorder.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        progress = Progress(after=3)
        self._thread.join(1)
        while self._thread.is_alive():
            self.on_slow_exit()
            progress.say("a process that the agent left running is in a model call; Ctrl-C cuts it off.")
            self._thread.join(1)
        self._loop.close()
        summary.stop_with_progress(self.recorder)

    def hurry(self) -> None:
        """Stop waiting for calls and exports. A signal's handler may call this."""
        self.recorder.hurry()
        if self._stop.is_set() and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._serving.cancel)

    def _run(self) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._serving)
