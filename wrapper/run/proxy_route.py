"""Prepares the proxy route's port, credential and certificates, and explains why it saw nothing."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from relay.net.addresses import listen
from relay.spec.launch import USER, Proxying, ProxyOffer
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render.terminal import first_few

if TYPE_CHECKING:
    from relay.gateway.proxy_run import ProxyRun

_NAMED_HOSTS = 8


class ProxyRoute:
    """Owns one run's port and credential. Without `listens`, it only stands in for them."""

    def __init__(self, listed: Sequence[str], *, listens: bool) -> None:
        self.password = os.urandom(24).hex()
        self._listener = listen("127.0.0.1:0") if listens else None
        port = self._listener.getsockname()[1] if self._listener else "PORT"
        folder = Path(tempfile.gettempdir()) / f"relay-{os.urandom(8).hex()}"
        url = f"http://{USER}:{self.password}@127.0.0.1:{port}"
        self.offer = ProxyOffer(url, folder, [*listed, *REGISTRY.known_hosts], REGISTRY.url_variables)

    def prepare(self, proxying: Proxying, undo: ExitStack) -> "ProxyRun":
        """Make the run's CA, and write the files of certificates."""
        from relay.gateway.proxy_run import ProxyRun

        assert self._listener
        run = ProxyRun(self._listener, self.password, proxying.hosts)
        self.offer.folder.mkdir(mode=0o700)
        undo.callback(shutil.rmtree, self.offer.folder, ignore_errors=True)
        run.authority.write_bundles(proxying.bundles)
        return run


def cause_of_silence(run: "ProxyRun") -> str:
    """Explain why no model call came through the proxy."""
    if run.opened and not run.requests:
        return (
            f"a client connected to {some_of(run.opened)} and asked nothing, so it probably does not trust this run's "
            "CA. It may bring certificates of its own, as Java does; try --route base-url."
        )
    if run.tunnelled:
        return f"{some_of(run.tunnelled)} passed unread. If models are served there, name it with --record-host."
    if run.requests:
        return "requests passed to the hosts that are recorded, but none was a call in an API that relay reads."
    return (
        "nothing came to the proxy. The program made no call, or it ignores HTTPS_PROXY, as Node's fetch does unless "
        "NODE_USE_ENV_PROXY=1 is set (Node 22.21 or 24). A server on this machine, or on plain HTTP, needs "
        "--record-host with its URL."
    )


def some_of(hosts: set[str]) -> str:
    return first_few(sorted(hosts), _NAMED_HOSTS)
