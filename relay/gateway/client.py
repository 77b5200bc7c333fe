"""Makes the gateway's connections to providers."""

import functools
import socket
from collections.abc import AsyncIterator, Container
from functools import cached_property
from ssl import SSLContext

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from relay.gateway.tunnels import Dialler
from relay.gateway.upstreams import Route
from relay.net.addresses import loopback_port
from relay.net.outbound import Upstream
from relay.spec.launch import INNER_USER

MAX_HEADER_BYTES = 1 << 17
# Servers close an idle connection after 5 s at the earliest. A request that met that close could not be sent again:
# nothing tells it from one that the provider has read, and will bill (RFC 9110, 9.2.2).
_IDLE_SECONDS = 4
_SLICE_BYTES = 1 << 20


def _open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a model may think for longer than a NAT remembers
    return opened


async def _slices(body: bytes) -> AsyncIterator[memoryview]:
    """Yield a body in slices. If it were written at once, all that the socket cannot take would be copied twice."""
    for start in range(0, len(body), _SLICE_BYTES):
        yield memoryview(body)[start : start + _SLICE_BYTES]


class Client:
    def __init__(self, upstream: Upstream, connect_timeout: float, relay_ports: Container[int] = ()) -> None:
        """`relay_ports` are those of other relays that record to our store."""
        self._relay_ports = relay_ports
        self._upstream = upstream
        self._proxy_for = functools.lru_cache(maxsize=256)(self._find_proxy)
        self.dialler = Dialler(upstream.network, lambda: self._tls, connect_timeout)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, socket_factory=_open_socket),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=connect_timeout),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )

    @cached_property
    def _tls(self) -> SSLContext:
        return self._upstream.network.tls_context(self._upstream.ca_file)

    def _find_proxy(self, base: str) -> str | None:
        """Return the proxy to use.

        Its login tells an outer relay not to record again; a header could reach the provider.
        """
        proxy = self._upstream.network.proxy_for(base)
        return str(URL(proxy).with_user(INNER_USER)) if proxy and loopback_port(proxy) in self._relay_ports else proxy

    async def send(self, method: str, route: Route, headers: CIMultiDict[str], body: bytes) -> aiohttp.ClientResponse:
        """Send a request, and return once the response's headers are in."""
        proxy = self._proxy_for(route.base)
        url = URL(route.url, encoded=True)
        is_large = len(body) > _SLICE_BYTES
        if is_large:
            headers.setdefault("Content-Length", str(len(body)))
        return await self._session.request(
            method,
            url.with_user(None) if "@" in route.base and "authorization" in headers else url,
            headers=headers,
            data=_slices(body) if is_large else body or None,
            allow_redirects=False,
            proxy=proxy,
            ssl=self._tls if "https" in (url.scheme, (proxy or "")[:5]) else True,
        )

    async def close(self) -> None:
        await self._session.close()
