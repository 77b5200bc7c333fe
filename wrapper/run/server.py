"""Builds a gateway from settings, and runs it beside an agent on a thread of its own."""

import asyncio
import contextlib
import ctypes
import gc
import resource
import socket
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from relay.config.settings import Settings
from relay.gateway.upstreams import Upstreams
from relay.net.guard import Guard
from relay.net.outbound import without_system_certificates
from relay.recorder.ingest_queue import IngestQueue
from relay.wrapper.render.terminal import Progress

# On import, aiohttp spends 50 ms on TLS contexts that the gateway never uses, since it always brings its own.
with without_system_certificates():
    from relay.gateway.server import Gateway

if TYPE_CHECKING:
    from relay.gateway.proxy_run import ProxyRun
    from relay.policy.enforcer import Enforcer
    from relay.wrapper.run.runtime import Runtime

_OPEN_FILES = 10_240  # the most that every macOS grants
_M_ARENA_MAX = -8


def _raise_file_limit() -> None:
    """Raise the limit on open files, since each call takes two sockets here. A child started later inherits this."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def gateway_for(
    settings: Settings, upstreams: Upstreams, guard: Guard, queue: IngestQueue, enforcer: "Enforcer | None"
) -> Gateway:
    _tune_interpreter()
    _raise_file_limit()
    return Gateway(settings, upstreams, guard, queue, enforcer)


def _tune_interpreter() -> None:
    # The event loop gives up the interpreter at every system call. By default it would then wait 5 ms for a busy
    # recorder thread, many times in each call.
    sys.setswitchinterval(0.0002)
    # What has loaded by now stays, and each search for cycles would walk all of it again.
    gc.freeze()
    # glibc gives each thread a heap of its own, where the room of the bodies that it has freed is lost to the others.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


class BackgroundGateway:
    def __init__(
        self,
        runtime: "Runtime",
        upstreams: Upstreams,
        listener: socket.socket,
        proxy_run: "ProxyRun | None" = None,
        token: str = "",
    ) -> None:
        self.runtime = runtime
        self.records = True
        self.on_slow_exit: Callable[[], None] = lambda: None  # each second, while it waits for calls under way
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()

        async def serve() -> None:
            guard = Guard(token, runtime.settings.allowed_hosts)
            gateway = gateway_for(runtime.settings, upstreams, guard, runtime.recorder.queue, runtime.enforcer)
            # A call that is under way when the agent ends is from a process that lives on and waits for its reply.
            async with runtime.enforcing(), gateway.serving(listener, proxy_run, finishes_calls=True):
                await self._stop.wait()

        self._serving = self._loop.create_task(serve())
        self._thread = threading.Thread(target=self._run, name="gateway", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()
        if self.records:
            self.runtime.recorder.start()

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        progress = Progress(after=3)
        self._thread.join(1)
        while self._thread.is_alive():
            self.on_slow_exit()
            progress.say("a process that the agent left running is in a model call; Ctrl-C cuts it off.")
            self._thread.join(1)
        self._loop.close()
        self.runtime.stop()

    def hurry(self) -> None:
        """Stop waiting for calls and exports. A signal's handler may call this."""
        self.runtime.recorder.hurry()
        if self._stop.is_set() and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._serving.cancel)

    def _run(self) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._serving)
