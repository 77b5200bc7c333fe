"""Builds a recorder and a gateway from settings."""

import os
import socket
import sys
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from pathlib import Path

from relay import exporters
from relay.config.settings import Settings
from relay.gateway.guard import Guard
from relay.gateway.upstreams import Upstreams
from relay.health import Health
from relay.hooks import registry
from relay.privacy.secrets import credentials_in
from relay.recording.recorder import Origin, Recorder
from relay.store.location import store_path


def recorder_for(settings: Settings, origin: Origin, store: Path | None = None) -> Recorder:
    health = Health()
    origin = replace(origin, credentials=[*origin.credentials, *credentials_in(os.environ)])
    return Recorder(
        store or store_path(), settings, registry.adapters(), lambda each: exporters.build(each, health), health, origin
    )


def serving(
    settings: Settings, upstreams: Upstreams, guard: Guard, recorder: Recorder, listener: socket.socket, grace: float
) -> AbstractAsyncContextManager[None]:
    from relay.gateway.server import Gateway

    # The event loop gives up the interpreter at every system call. By default it would then wait 5 ms for a busy
    # recorder thread, many times in each call.
    sys.setswitchinterval(0.0002)
    routes = {name: agent.name for name, agent in registry.BY_NAME.items()}
    return Gateway(settings, upstreams, guard, recorder, routes).serving(listener, grace)
