"""Serves the proxy route. It opens the connections to hosts that serve models, and tunnels all others unread."""

import asyncio
import base64
import contextlib
import functools
import re
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Mapping

from aiohttp import web

from relay.gateway.client import Client, readable, splice_socket
from relay.gateway.proxy import UNSEEN, Proxy, describe
from relay.gateway.proxy_run import ProxyRun
from relay.gateway.upstreams import Upstreams
from relay.net.addresses import authority_of, host_and_port, is_among, origin_of
from relay.net.guard import matches
from relay.net.outbound import INNER_USER, USER
from relay.util.errors import RelayError
from relay.util.health import Health
from relay.util.structs import replace

_LONGEST_HEAD = 16_384
_PATIENCE_SECONDS = 60  # for a client that has connected and says nothing
_REMEMBERED_HOSTS = 256
_CONNECT = re.compile(rb"CONNECT ([\w.:\[\]-]+) HTTP/1\.[01]\r\n")
_CREDENTIAL = re.compile(rb"\r\nproxy-authorization:([^\r]*)", re.IGNORECASE)
_ONLY_HTTP2 = re.compile(rb"\x00\x10\x00(?:\x05\x00\x03|\x0e\x00\x0c\x08grpc-exp)\x02h2")  # in a ClientHello
_CHALLENGE = {"Proxy-Authenticate": 'Basic realm="relay"'}
_PLAIN_URL = re.compile(rb"[A-Z]+ (http://\S+) ")
_PLAIN_REQUEST = re.compile(rb"[A-Z]+ /")
_TLS_HANDSHAKE = b"\x16"


class Interceptor:
    """Owns the proxy's connections."""

    def __init__(self, run: ProxyRun, upstreams: Upstreams, proxy: Proxy, outside: Client, health: Health) -> None:
        self._run = run
        self._upstreams = upstreams
        self._proxy = proxy
        self._outside = outside
        self._health = health
        self._context_for = functools.lru_cache(_REMEMBERED_HOSTS)(run.authority.context_for)
        # What CONNECT named and as which user, by the client's address; so there is at most one for each port.
        self._origins: dict[object, tuple[str, str]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self.stop_accepting: Callable[[], object] = lambda: None

    @contextlib.asynccontextmanager
    async def serving(self, server: web.Server) -> AsyncIterator[None]:
        """`server` speaks HTTP on the opened connections, and calls `handle`."""
        self._run.listener.setblocking(False)
        accepting = asyncio.create_task(self._accept(server))
        self.stop_accepting = accepting.cancel
        try:
            yield
        finally:
            for task in (accepting, *self._tasks):
                task.cancel()
            await asyncio.gather(accepting, *self._tasks, return_exceptions=True)

    async def _accept(self, server: web.Server) -> None:
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(self._run.listener)
            except OSError:  # out of files, or the client has already gone
                await asyncio.sleep(0.05)
                continue
            self._tasks.add(task := asyncio.create_task(self._serve(client, server)))
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, client: socket.socket, server: web.Server) -> None:
        with contextlib.suppress(OSError), client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._origins.pop(client.getpeername(), None)
            opening = await _peek(client)
            plain = _PLAIN_URL.match(opening)
            address = host_and_port(plain[1].decode("latin-1")) if plain else None
            is_connect = opening.startswith(b"C")
            if not is_connect and (not address or is_among(self._run.hosts, *address)):  # each request names its host
                await asyncio.get_running_loop().connect_accepted_socket(server, client.dup())
                return
            head = await _read_head(client)
            credential = _CREDENTIAL.search(head)
            if not (user := credential and self._user_of(credential[1].decode("latin-1"))):
                await _answer(client, "407 Proxy Authentication Required", _CHALLENGE)
            elif address and not is_connect:
                await self._tunnel_plain(client, head, *address)
            else:
                await self._connect(client, head, server, user)

    async def _tunnel_plain(self, client: socket.socket, head: bytes, host: str, port: int) -> None:
        """Tunnel one request, since the next may be for another host. If the host is down, no answer comes."""
        _remember(self._run.tunnelled, origin_of("http", host, port))
        first, *headers = head.strip().split(b"\r\n")
        method, url, *_ = first.split()
        headers = [each for each in headers if not each.lower().startswith(b"proxy-")]
        if b"\r\nupgrade:" not in head.lower():
            headers = [*(each for each in headers if not each.lower().startswith(b"connection:")), b"Connection: close"]
        with contextlib.suppress(RelayError, UnicodeError):
            upstream = await self._outside.send_plain(method, url.decode("latin-1"), headers)
            with contextlib.closing(upstream.writer):
                await splice_socket(client, upstream)

    async def _connect(self, client: socket.socket, head: bytes, server: web.Server, user: str) -> None:
        target = _CONNECT.match(head)
        address = host_and_port(f"https://{target[1].decode()}") if target else None
        if address is None:
            await _answer(client, "400 Bad Request")
        elif is_among(self._run.hosts, *address):
            await self._open(client, server, user, *address)
        else:
            _remember(self._run.tunnelled, authority_of(*address).removesuffix(":443"))
            await self._tunnel(client, *address)

    def _user_of(self, header: str) -> str:
        """Return the user of a Proxy-Authorization header, or nothing if its password is not the run's."""
        scheme, _, given = header.strip().partition(" ")
        for user in (USER, INNER_USER):
            login = base64.b64encode(f"{user}:{self._run.password}".encode()).decode()
            if scheme.lower() == "basic" and matches(given, login):
                return user
        return ""

    async def _tunnel(self, client: socket.socket, host: str, port: int, *, is_answered: bool = False) -> None:
        try:
            upstream = await self._outside.dial(host, port)
        except (OSError, RelayError, UnicodeError) as error:
            if not is_answered:
                await _answer(client, f"502 relay cannot reach {host}: {describe(error)}")
            return
        with contextlib.closing(upstream.writer):
            if not is_answered:
                await _answer(client, "200 Connection established")
            await splice_socket(client, upstream)

    async def _open(self, client: socket.socket, server: web.Server, user: str, host: str, port: int) -> None:
        await _answer(client, "200 Connection established")
        if not (hello := await _peek(client)):
            return
        is_plain = _PLAIN_REQUEST.match(hello) is not None  # Node tunnels plain HTTP too
        if not is_plain and (_ONLY_HTTP2.search(hello) or not hello.startswith(_TLS_HANDSHAKE)):
            if self._proxy.refuses_unread:
                self._health.count("connections refused", f"one to {host} spoke no HTTP/1.1, {UNSEEN}")
            else:
                self._health.count(f"unrecorded connection to {host}", "it speaks no HTTP/1.1, as gRPC does not")
                await self._tunnel(client, host, port, is_answered=True)
            return
        _remember(self._run.opened, host)
        self._origins[client.getpeername()] = origin_of("http" if is_plain else "https", host, port), user
        tls = None if is_plain else self._context_for(host)
        try:
            await asyncio.get_running_loop().connect_accepted_socket(server, client.dup(), ssl=tls)
        except ssl.SSLError as error:
            cause = f"a client would not take this run's CA for {host} ({error.reason}). Use another --route for it."
            self._health.count("connections refused", cause)

    async def handle(self, request: web.Request) -> web.StreamResponse:
        peer = request.transport.get_extra_info("peername") if request.transport else None
        origin, user = self._origins.get(peer, ("", ""))
        if not origin:
            if not (user := self._user_of(request.headers.get("proxy-authorization", ""))):
                return web.Response(status=407, headers=_CHALLENGE)
            if not request.raw_path.startswith("http://") or not (address := host_and_port(request.raw_path)):
                return web.Response(status=400, text="relay: this port is a proxy. Name the whole URL.")
            origin = origin_of("http", *address)
        host, port = host_and_port(origin) or ("", 0)
        route = self._upstreams.route_at(origin, request.method, request.rel_url.raw_path_qs, request.headers)
        if is_among(self._run.hosts, host, port):
            self._run.requests += 1
        else:
            _remember(self._run.tunnelled, origin)
            route = replace(route, api="", is_fetch=False, may_be_billed=False, serves_models=False)
        if user == INNER_USER:
            route = replace(route, is_recorded_elsewhere=True)
        if "upgrade" in request.headers and request.method == "GET":
            return await self._proxy.upgrade(request, route)
        return await self._proxy.forward(request, route)


def _remember(hosts: set[str], host: str) -> None:
    if len(hosts) < _REMEMBERED_HOSTS:
        hosts.add(host)


async def _peek(client: socket.socket) -> bytes:
    """Return what has come so far without consuming it, or nothing if the client has hung up."""
    async with asyncio.timeout(_PATIENCE_SECONDS):
        await readable(client)
    return client.recv(_LONGEST_HEAD, socket.MSG_PEEK)


async def _read_head(client: socket.socket) -> bytes:
    """Read a request's head and not a byte more, since what follows it is the tunnel's."""
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if len(head) > _LONGEST_HEAD or not (waiting := await _peek(client)):
            raise ConnectionError("no whole request came")
        before, end, _ = (head + waiting).partition(b"\r\n\r\n")
        head += client.recv(len(before + end) - len(head))
    return head


async def _answer(client: socket.socket, status: str, headers: Mapping[str, str] | None = None) -> None:
    closing = {} if status.startswith("200") else {"Content-Length": "0", "Connection": "close"}
    lines = [f"HTTP/1.1 {' '.join(status.split())}", *map(": ".join, {**closing, **(headers or {})}.items())]
    await asyncio.get_running_loop().sock_sendall(client, "\r\n".join([*lines, "", ""]).encode("ascii", "replace"))
