"""Passes a request to its provider and the response back, byte for byte, keeping a copy of model calls."""

import asyncio
import contextlib
import io
import uuid
from typing import TYPE_CHECKING
from urllib.parse import urljoin

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from relay.apis.urls import path_without_ids, place_of
from relay.config.settings import Limits
from relay.gateway.client import Client, login_in, splice, taken_over
from relay.gateway.upstreams import Route, Upstreams, keys_in
from relay.model.raw import RawRequest, RawResponse
from relay.net.addresses import without_credentials
from relay.recorder.ingest_queue import IngestQueue
from relay.spec.api import Provider
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.jsonio import dumps
from relay.util.structs import replace

if TYPE_CHECKING:
    from relay.policy.enforcer import Enforcer
    from relay.spec.adapter import LocalResponse

_NAMED_PATHS = 20
_REFUSAL_LASTS_SECONDS = 60  # A client may retry at once, but the cause may pass.
_CAUSE = "relay does not read this API, so any tokens and cost are in no total"
_USE_HTTP = "WebSockets are not recorded; use HTTP."
UNSEEN = "so a policy or replay could not see its calls. Have the client use plain HTTP requests."

_HOP_BY_HOP = frozenset(
    (
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    )
)
_RECORDED = "x-nemo-relay-recorded"  # tells another relay on our store not to count the call again
_REDIRECTS = (301, 302, 303, 307, 308)
_REDIRECT_REFUSED = (
    "the upstream redirects model calls to another place, where no budget or loop guard would see them. "
    "Make that place the base URL."
)
_ADDED_BY_AIOHTTP = ("Content-Type", "Date", "Server")


class _Relayed(web.StreamResponse):
    absent: tuple[str, ...] = ()


async def drop_default_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name in response.absent if isinstance(response, _Relayed) else ():
        response.headers.popall(name, None)


def error_response(status: int, cause: str, provider: Provider) -> web.Response:
    body = dumps(provider.error_body(status, f"relay: {cause}"))
    return web.Response(status=status, body=body, content_type="application/json")


async def read_body(request: web.Request, limit: int) -> bytes | None:
    """Read a request's body, or return None as soon as it is known to be too large."""
    if (request.content_length or 0) > limit:
        return None
    body = io.BytesIO()  # joining chunks would hold a large body twice
    while chunk := await request.content.readany():
        body.write(chunk)
        if body.tell() > limit:
            return None
    return body.getvalue()


def _end_to_end(message: web.Request | aiohttp.ClientResponse, *also_dropped: str) -> CIMultiDict[str]:
    listed = (name.strip().lower() for value in message.headers.getall("connection", ()) for name in value.split(","))
    return _headers_without(message, _HOP_BY_HOP.union(listed, also_dropped))


def _headers_without(message: web.Request | aiohttp.ClientResponse, dropped: frozenset[str]) -> CIMultiDict[str]:
    """Return the headers to pass on. They are taken raw, since aiohttp respells the names that it knows."""
    headers = ((name.decode("latin-1"), value.decode(errors="surrogateescape")) for name, value in message.raw_headers)
    return CIMultiDict(
        (name, value)
        for name, value in headers
        if (lowered := name.lower()) not in dropped and not lowered.startswith("x-nemo-relay-")
    )


class Proxy:
    """Forwards one gateway's traffic, and submits a copy of each model call."""

    def __init__(
        self, upstreams: Upstreams, client: Client, limits: Limits, queue: IngestQueue, enforcer: "Enforcer | None"
    ) -> None:
        self._enforcer = enforcer
        self._upstreams = upstreams
        self._client = client
        self._limits = limits
        self._submit = queue.submit
        self._health = queue.health
        self._unrecorded_paths: set[str] = set()
        self._checks: dict[tuple[str, ...], asyncio.Future[str]] = {}  # of clients, by their keys
        self.is_stopping = False
        self.calls_under_way = 0
        self.is_offline = bool(enforcer and enforcer.playback and enforcer.playback.replay.is_offline)
        # Neither a replay nor a budget can see into a WebSocket or a gRPC connection to a model's host.
        self.refuses_unread = self.is_offline or bool(enforcer and enforcer.refuses_unread)

    async def forward(self, request: web.Request, route: Route | None = None) -> web.StreamResponse:
        """Forward a request. With no `route`, it came to one of our base URLs."""
        target = request.rel_url.raw_path_qs
        route = route or self._upstreams.route(request.method, target, request.headers)
        if "websocket" in request.headers.get("upgrade", "").lower():
            return await self.upgrade(request, route)
        limit = self._limits.max_passthrough_body_bytes
        if (body := await read_body(request, limit)) is None:
            cause = f"the request is larger than {limit} bytes; raise gateway.max_passthrough_body_bytes."
            return self._refuse(413, cause, route)
        if self.is_offline and route.serves_models and (route.is_fetch or not route.api):
            return error_response(404, "this is a replay, which holds only model calls.", route.provider)
        if not self.is_offline and (refusal := await self._refusal(request, route, body)):
            return self._refuse(400, refusal, route)
        is_ours = not (route.is_recorded_elsewhere or _RECORDED in request.headers)
        raw = RawRequest(now(), str(uuid.uuid4()), route.api, target, route.base, list(request.headers.items()), body)
        copy = RawResponse("", route.api, is_fetch=route.is_fetch)
        answer = None
        is_call = bool(route.api or route.may_be_billed)
        if self._enforcer and is_call and not route.is_fetch:
            answer = await self._enforcer.on_request(raw, copy, route.provider, is_ours=is_ours)
        if route.api:
            is_submitted = is_ours and (route.is_fetch or self._submit(raw))
            if is_submitted or self._enforcer:  # the enforcer counts even a call that is not recorded here
                copy.exchange, body = raw.exchange, raw.body
        if answer and not answer.turn:
            return web.Response(status=answer.status, body=answer.body, content_type=answer.content_type)
        if raw.target != target:  # a fork has named another model
            route = replace(route, url=route.url.replace(place_of(target).model, place_of(raw.target).model))
        self.calls_under_way += is_call
        self._health.calls_recorded_elsewhere += is_call and not is_ours
        try:
            return await (self._play(answer, copy) if answer else self._relay(request, route, body, copy))
        except (asyncio.CancelledError, ConnectionError):
            copy.broken = "cut off: relay was stopped" if self.is_stopping else "cancelled: the client disconnected"
            raise
        finally:
            self.calls_under_way -= is_call
            if copy.exchange:
                copy.at = now()
                if is_ours:
                    self._submit(copy)
                if self._enforcer:
                    self._enforcer.on_response(copy)
                    asyncio.get_running_loop().call_soon(self._enforcer.catch_up)  # once the response's end has left
            elif is_ours and route.may_be_billed and copy.status in range(200, 300):
                self._count_unrecorded(path_without_ids(target))
            elif is_ours and route.may_be_billed:
                self._health.failed_posts += 1

    async def upgrade(self, request: web.Request, route: Route) -> web.StreamResponse:
        """Pass a WebSocket unread, unless its client would as soon use HTTP, or a guard could not see into it."""
        url = URL(route.url, encoded=True)
        if route.serves_models:
            if self._upstreams.falls_back(request.headers):
                return error_response(426, _USE_HTTP, route.provider)
            if self.refuses_unread:
                self._health.count("WebSockets refused", f"relay does not read one to {url.host}, {UNSEEN}")
                return error_response(426, _USE_HTTP, route.provider)
            if refusal := await self._refusal(request, route, b""):
                return self._refuse(400, refusal, route)
            self._health.count(f"unrecorded WebSocket to {url.host}", "it passed unread, so its tokens are in no total")
        try:
            is_secure = url.scheme == "https"
            upstream = await self._client.dial(url.host or "", url.port or 0, scheme=url.scheme, speaks_tls=is_secure)
        except (OSError, RelayError) as error:
            return error_response(502, f"no answer from {url.host}: {describe(error)}", route.provider)
        # The connection itself is handed on, so the server needs the headers about it, such as h2c's HTTP2-Settings.
        headers = _headers_without(request, _HOP_BY_HOP - {"connection", "upgrade"})
        if not route.keeps_host:
            headers["Host"] = url.host_port_subcomponent or ""
        if login := login_in(route.base):
            headers.setdefault("Authorization", login)
        lines = [f"GET {url.raw_path_qs} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
        upstream.writer.write("\r\n".join(lines).encode(errors="surrogateescape"))
        with contextlib.closing(upstream.writer):
            if request.transport:
                await splice(taken_over(request.transport), upstream)
        request.protocol.connection_lost(None)  # which it no longer hears of, and which cancels this handler
        return web.Response()

    async def _refusal(self, request: web.Request, route: Route, body: bytes) -> str:
        """Return why the request may not go on. The key is checked before its client, whose check may send the key."""
        headers, checks = request.headers, self._upstreams.client_checks
        check = next((checks[start] for start in checks if headers.get("user-agent", "").startswith(start)), None)
        if (refusal := self._upstreams.refusal(route, headers, body)) or not check:
            return refusal
        keys, loop = keys_in(route.url, headers), asyncio.get_running_loop()
        if keys not in self._checks:
            ends = (request.get_extra_info(end, ())[:2] for end in ("peername", "sockname"))
            self._checks[keys] = loop.run_in_executor(None, check, headers, *ends)
        if refusal := await asyncio.shield(self._checks[keys]):
            loop.call_later(_REFUSAL_LASTS_SECONDS, self._checks.pop, keys, None)
        return refusal

    def _refuse(self, status: int, cause: str, route: Route) -> web.Response:
        self._health.count("requests refused", cause)
        return error_response(status, cause, route.provider)

    async def _play(self, answer: "LocalResponse", copy: RawResponse) -> web.Response:
        copy.is_replayed = True
        if answer.turn:
            await answer.turn()
        headers = {"Content-Type": answer.content_type} | ({"Retry-After-Ms": "1"} if answer.status >= 400 else {})
        copy.status, copy.headers = answer.status, list(headers.items())
        self._keep(copy, answer.body)
        return web.Response(status=answer.status, body=answer.body, headers=headers)

    def _count_unrecorded(self, path: str) -> None:
        if len(self._unrecorded_paths) < _NAMED_PATHS:
            self._unrecorded_paths.add(path)
        self._health.count(f"unrecorded POST {path if path in self._unrecorded_paths else 'to other paths'}", _CAUSE)

    async def _relay(self, request: web.Request, route: Route, body: bytes, copy: RawResponse) -> web.StreamResponse:
        try:
            headers = _end_to_end(request, "expect", *(() if route.keeps_host else ("host",)))
            if request.content_length not in (None, len(body)):  # the enforcer has rewritten it
                headers["Content-Length"] = str(len(body))
            if route.base in self._upstreams.relays:
                headers[_RECORDED] = "1"
            upstream = await self._client.send(request.method, route, headers, body)
        except (aiohttp.ClientError, OSError, ValueError, RelayError) as error:
            # Never 400 or 403: some agents answer those by trying other models.
            copy.status = 504 if isinstance(error, TimeoutError) else 502
            cause = f"no answer from {without_credentials(route.base)}: {describe(error)}"
            response = error_response(copy.status, cause, route.provider)
            self._keep(copy, response.body if isinstance(response.body, bytes) else b"")
            return response
        try:
            copy.status, copy.headers = upstream.status, list(upstream.headers.items())
            headers = _end_to_end(upstream)
            if upstream.status in _REDIRECTS and "location" in headers and not route.keeps_host:
                if (location := self._redirected(request, route, headers["location"])) is None:
                    return self._refuse(400, _REDIRECT_REFUSED, route)
                headers["Location"] = location
            return await self._stream(request, upstream, headers, copy)
        finally:
            upstream.release() if upstream.content.at_eof() else upstream.close()

    def _redirected(self, request: web.Request, route: Route, location: str) -> str | None:
        """Return where the client would have gone without us, or None if a guard could not follow it there."""
        if target := self._upstreams.way_back(route, request.method, location, request.headers):
            return target
        if route.api and self.refuses_unread:
            return None
        if route.api:
            self._health.count("calls redirected", "to a place beyond the upstream, so they went on unrecorded")
        return urljoin(without_credentials(route.url), location)

    async def _stream(
        self, request: web.Request, upstream: aiohttp.ClientResponse, headers: CIMultiDict[str], copy: RawResponse
    ) -> _Relayed:
        response = _Relayed(status=upstream.status, reason=upstream.reason, headers=headers)
        response.absent = tuple(name for name in _ADDED_BY_AIOHTTP if name not in upstream.headers)
        await response.prepare(request)
        content = upstream.content
        while not content.at_eof():
            try:
                chunk = await content.readany()
            except (aiohttp.ClientError, OSError) as error:
                copy.broken = f"the provider's connection broke: {describe(error)}"
                chunk = b"".join(getattr(content, "_buffer", ()))  # aiohttp raises before it hands these over
            self._keep(copy, chunk)
            await response.write(chunk)  # waits for a slow client, which in turn slows the provider
            if copy.broken:
                if request.transport:
                    request.transport.close()  # with no last chunk, so the client sees the break too
                break
        return response

    def _keep(self, copy: RawResponse, chunk: bytes) -> None:
        if not copy.exchange or copy.cut:
            return
        limit = self._limits.max_recorded_response_bytes
        if copy.size + len(chunk) > limit:
            chunk, copy.cut = chunk[: limit - copy.size], f"cut at {limit} bytes; see max_recorded_response_bytes"
        copy.chunks.append(chunk)
        copy.arrivals.append(now())
        copy.size += len(chunk)


def describe(error: Exception) -> str:
    """Describe an error without the URL that some of aiohttp's messages hold, whose query may be a key."""
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"your proxy answered {error.status} {error.message}"
    if isinstance(error, aiohttp.ClientResponseError):
        return f"{error.status} {error.message}"
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ClientPayloadError | RelayError):
        return str(error)
    return (error.strerror if isinstance(error, OSError) else None) or type(error).__name__
