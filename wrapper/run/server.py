"""Builds a gateway from settings."""

import resource
import socket
import sys
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from relay.config.settings import Settings
from relay.gateway.upstreams import Upstreams
from relay.net.guard import Guard
from relay.net.outbound import without_system_certificates
from relay.recorder.ingest_queue import IngestQueue
from relay.wrapper.registry import REGISTRY

# On import, aiohttp spends 50 ms on TLS contexts that the gateway never uses, since it always brings its own.
with without_system_certificates():
    from relay.gateway.server import Gateway

if TYPE_CHECKING:
    from relay.gateway.proxy_run import ProxyRun
    from relay.policy.enforcer import Enforcer

_OPEN_FILES = 10_240  # the most that every macOS grants


def raise_file_limit() -> None:
    """Raise the limit on open files, since each call takes two sockets here. A child started later inherits this."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def serving(
    settings: Settings,
    upstreams: Upstreams,
    guard: Guard,
    queue: IngestQueue,
    listener: socket.socket,
    proxy_run: "ProxyRun | None" = None,
    enforcer: "Enforcer | None" = None,
    *,
    finishes_calls: bool = False,
) -> AbstractAsyncContextManager[None]:
    # The event loop gives up the interpreter at every system call. By default it would then wait 5 ms for a busy
    # recorder thread, many times in each call.
    sys.setswitchinterval(0.0002)
    gateway = Gateway(settings, upstreams, guard, queue, REGISTRY, enforcer)
    return gateway.serving(listener, proxy_run, finishes_calls=finishes_calls)
