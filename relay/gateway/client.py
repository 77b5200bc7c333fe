"""The gateway's connections to providers."""

import contextvars
import socket
import time
from functools import cached_property
from ssl import SSLContext

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from relay.gateway.upstreams import Route
from relay.net import proxy_for, tls_context

MAX_HEADER_BYTES = 1 << 17
_STALE_WITHIN_SECONDS = 2  # a connection that was already dead fails within a round trip
_new_sockets: contextvars.ContextVar[list[socket.socket]] = contextvars.ContextVar("new_sockets")


def _open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a model may think for longer than a NAT remembers
    _new_sockets.get().append(opened)
    return opened


class Client:
    def __init__(self, ca_file: str | None, connect_timeout: float) -> None:
        self._ca_file = ca_file
        self._timeout = aiohttp.ClientTimeout(total=None, sock_connect=connect_timeout)
        self._proxies: dict[str, str | None] = {}
        self._pooled, self._fresh = self._session(pooled=True), self._session(pooled=False)

    def _session(self, *, pooled: bool) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=not pooled, socket_factory=_open_socket),
            timeout=self._timeout,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )

    @cached_property
    def _tls(self) -> SSLContext:
        return tls_context(self._ca_file)

    async def send(self, method: str, route: Route, headers: CIMultiDict[str], body: bytes) -> aiohttp.ClientResponse:
        """Returns once the response's headers are in."""
        opened: list[socket.socket] = []
        _new_sockets.set(opened)
        began = time.monotonic()
        try:
            return await self._send(self._pooled, method, route, headers, body)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError) as error:
            is_new = opened or isinstance(error, aiohttp.ClientConnectorError)
            if is_new or time.monotonic() - began > _STALE_WITHIN_SECONDS:
                raise
            return await self._send(self._fresh, method, route, headers, body)

    async def _send(
        self, session: aiohttp.ClientSession, method: str, route: Route, headers: CIMultiDict[str], body: bytes
    ) -> aiohttp.ClientResponse:
        if route.base not in self._proxies:
            self._proxies[route.base] = proxy_for(route.base)
        url = URL(route.url, encoded=True)
        return await session.request(
            method,
            url.with_user(None) if "@" in route.base and "authorization" in headers else url,
            headers=headers,
            data=body or None,
            allow_redirects=False,
            proxy=self._proxies[route.base],
            ssl=self._tls if url.scheme == "https" else True,
        )

    async def close(self) -> None:
        await self._pooled.close()
        await self._fresh.close()
