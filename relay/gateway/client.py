"""Makes the gateway's connections to the outside: HTTP requests to providers, and raw tunnels that pass unread."""

import asyncio
import base64
import contextlib
import functools
import socket
from collections.abc import AsyncIterator, Container, Coroutine
from functools import cached_property
from ssl import SSLContext
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from relay.gateway.upstreams import Route
from relay.net.addresses import authority_of, host_and_port, loopback_port, without_credentials
from relay.net.outbound import INNER_USER, Upstream

_BUFFER_BYTES = 1 << 20
_LAST_WORDS_SECONDS = 1  # for the other pump to pass on what a side said before it hung up
MAX_HEADER_BYTES = 1 << 17
# Servers close an idle connection after 5 s at the earliest. A request that met that close could not be sent again:
# nothing tells it from one that the provider has read, and will bill (RFC 9110, 9.2.2).
_IDLE_SECONDS = 4
_SLICE_BYTES = 1 << 20


class Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


def login_in(url: str) -> str:
    """Return the login in a URL as a header's value, or "" if it has none."""
    parts = urlsplit(url)
    if parts.username is None:
        return ""
    login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def _login_for(proxy: str) -> str:
    return f"Proxy-Authorization: {login}\r\n" if (login := login_in(proxy)) else ""


async def _connect(host: str, port: int, tls: SSLContext | None = None) -> Connection:
    streams = await asyncio.open_connection(host, port, ssl=tls, limit=_BUFFER_BYTES, happy_eyeballs_delay=0.25)
    return Connection(*streams)


def taken_over(transport: asyncio.Transport) -> Connection:
    """Take a connection over from whatever protocol has had it so far."""
    reader = asyncio.StreamReader(_BUFFER_BYTES)
    protocol = asyncio.StreamReaderProtocol(reader)
    transport.set_protocol(protocol)
    protocol.connection_made(transport)
    return Connection(reader, asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop()))


async def splice(one: Connection, other: Connection) -> None:
    """Pass bytes both ways, unread, until both sides have finished or either breaks."""
    with contextlib.closing(one.writer), contextlib.closing(other.writer):
        await _both(_pump(one.reader, other.writer), _pump(other.reader, one.writer))


async def splice_socket(client: socket.socket, upstream: Connection) -> None:
    """Splice bare sockets where TLS allows, for under half the CPU of streams. The caller closes `client`."""
    if upstream.writer.get_extra_info("sslcontext"):
        await splice(Connection(*await asyncio.open_connection(sock=client.dup(), limit=_BUFFER_BYTES)), upstream)
        return
    with upstream.writer.get_extra_info("socket").dup() as server:
        upstream.writer.close()  # the connection lives on in its duplicate
        await upstream.writer.wait_closed()
        already_read = await upstream.reader.read()
        await _both(_pump_socket(client, server), _pump_socket(server, client, already_read))


async def _both(*pumps: Coroutine[None, None, None]) -> None:
    """Run both pumps. Neither may outlive this call, since the sockets are then closed and their numbers reused."""
    try:
        async with asyncio.TaskGroup() as group:
            for pump in pumps:
                group.create_task(pump)
    except* OSError:
        pass


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(_BUFFER_BYTES):
        writer.write(data)
        await writer.drain()
    if writer.can_write_eof():
        writer.write_eof()
    else:
        writer.close()


async def _pump_socket(source: socket.socket, sink: socket.socket, already_read: bytes = b"") -> None:
    data = already_read or await _receive(source)
    while data:
        try:
            await asyncio.get_running_loop().sock_sendall(sink, data)
        except ConnectionError:
            await asyncio.sleep(_LAST_WORDS_SECONDS)
            raise
        data = await _receive(source)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


async def _receive(source: socket.socket) -> bytes:
    await readable(source)  # sock_recv alone would let nothing else run while data keeps coming
    return await asyncio.get_running_loop().sock_recv(source, _BUFFER_BYTES)


async def readable(connection: socket.socket) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(connection)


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
        self._network, self._ca_file = upstream.network, upstream.ca_file
        self._proxy_for = functools.lru_cache(maxsize=256)(self._find_proxy)
        self._timeout = connect_timeout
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
        return self._network.tls_context(self._ca_file)

    def _find_proxy(self, base: str) -> str | None:
        """Return a base URL's proxy. Its login tells an outer relay not to record: a header could reach a provider."""
        proxy = self._network.proxy_for(base)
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

    async def dial(self, host: str, port: int, *, scheme: str = "https", speaks_tls: bool = False) -> Connection:
        """Connect to a host. Raise OSError, or RelayError for a proxy that cannot be used."""
        network = self._network if speaks_tls else self._network.of_tools or self._network
        proxy = network.proxy_for(f"{scheme}://{authority_of(host, port)}")
        async with asyncio.timeout(self._timeout):
            stream = await (self._through(proxy, authority_of(host, port)) if proxy else _connect(host, port))
            if speaks_tls:
                await stream.writer.start_tls(self._tls, server_hostname=host)
        return stream

    async def send_plain(self, method: bytes, url: str, headers: list[bytes]) -> Connection:
        """Open one request in plain HTTP, whose body is still to come."""
        proxy, parts = (self._network.of_tools or self._network).proxy_for(url), urlsplit(url)
        async with asyncio.timeout(self._timeout):
            stream = await (self._to_proxy(proxy) if proxy else _connect(*host_and_port(url) or ("", 0)))
        target = url if proxy else url.partition(parts.netloc)[2] or "/"
        login = _login_for(proxy).encode() if proxy else b""
        stream.writer.write(b"%s %s HTTP/1.1\r\n%s" % (method, target.encode("latin-1"), login))
        stream.writer.write(b"\r\n".join([*headers, b"", b""]))
        return stream

    async def _to_proxy(self, proxy: str) -> Connection:
        tls = self._tls if proxy.lower().startswith("https:") else None
        return await _connect(*host_and_port(proxy) or ("", 0), tls)

    async def _through(self, proxy: str, authority: str) -> Connection:
        stream = await self._to_proxy(proxy)
        head = f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{_login_for(proxy)}"
        with contextlib.ExitStack() as undo:
            undo.callback(stream.writer.close)
            stream.writer.write(f"{head}\r\n".encode())
            try:
                status = (await stream.reader.readuntil(b"\r\n\r\n")).decode("latin-1").partition("\r\n")[0]
            except (EOFError, asyncio.LimitOverrunError):
                status = "with no HTTP"
            if not status.partition(" ")[2].startswith("2"):
                raise ConnectionError(0, f"the proxy {without_credentials(proxy)} answered {status[:100]}")
            undo.pop_all()
        return stream

    async def close(self) -> None:
        await self._session.close()
