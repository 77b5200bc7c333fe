"""Refuses a run that cannot start, and tells hooks and inner runs how to find us."""

import os
import socket
import sys

from relay.gateway.upstreams import Upstreams
from relay.net.addresses import loopback_port
from relay.net.outbound import USER, Upstream
from relay.store.liveness import live_runs
from relay.store.location import refuse_unusable, store_path
from relay.wrapper.registry import REGISTRY

STORE_VARIABLE = "NEMO_RELAY_OUTER_STORE"  # tells a relay inside a wrapped run where that run records


def relay_ports() -> frozenset[int]:
    """Return the ports of the other relays that record to our store."""
    ports = [run["port"] for run in live_runs(store_path()).values()]
    if _is_inside_a_run():  # A wrapper starts its program first, so the store may not know of it yet.
        ports += filter(None, map(loopback_port, [os.environ.get("NEMO_RELAY_GATEWAY_URL", ""), outer_proxy()]))
    return frozenset(ports)


def outer_proxy() -> str:
    """Return the URL of the proxy of a run that we are inside, if that run records to our store."""
    proxy = os.environ.get("HTTPS_PROXY", "")
    return proxy if _is_inside_a_run() and proxy.startswith(f"http://{USER}:") else ""


def _is_inside_a_run() -> bool:
    return os.environ.get(STORE_VARIABLE) == str(store_path())


def checked_upstreams(upstream: Upstream, listener: socket.socket, only: str = "") -> Upstreams:
    refuse_unusable(store_path())
    if upstream.ca_file or upstream.network.client_certificate:
        upstream.network.tls_context(upstream.ca_file)
    upstreams = Upstreams(REGISTRY, upstream, only, relay_ports())
    upstreams.refuse_loops(listener)
    return upstreams


def relay_command() -> list[str]:
    """Return the command that runs relay, by absolute path, since agents run hooks with a PATH of their own."""
    script = os.path.abspath(sys.argv[0])
    is_script = os.path.basename(script) == "relay" and os.access(script, os.X_OK)
    return [script] if is_script else [sys.executable, "-P", "-m", "relay.wrapper"]
