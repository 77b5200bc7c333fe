"""Serves the gateway's paths: hooks, the health check, and all else to be forwarded."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler

from relay.config.settings import Settings
from relay.gateway.client import MAX_HEADER_BYTES, Client
from relay.gateway.proxy import Proxy, drop_default_headers, error_response, read_body
from relay.gateway.upstreams import Upstreams
from relay.model.raw import RawHook, loss_of
from relay.net.guard import Guard
from relay.recorder.ingest_queue import IngestQueue
from relay.spec.agent import AgentSpec
from relay.util.clock import now
from relay.util.files import decode_text
from relay.util.jsonio import Json, count, dumps, loads
from relay.util.structs import replace

if TYPE_CHECKING:
    from relay.gateway.interception import Interceptor
    from relay.gateway.proxy_run import ProxyRun
    from relay.policy.enforcer import Enforcer

_HOOKS = "/hooks/"
_FAILURE_MODE_HEADER = "x-nemo-relay-gate"
_LONGEST_LABEL = 200
_ACCEPTING_SECONDS = 1  # at exit, for an agent's last hooks
_DRAINING_SECONDS = 1
# aiohttp's own complaints quote request lines, credentials included, and would print over an agent's screen.
_SILENT = logging.Logger("relay.silent", logging.CRITICAL)


def parse_hook(body: bytes, agent: AgentSpec) -> Json:
    """Parse a hook's payload, or raise ValueError with the cause."""
    is_plain = body.startswith(b'{"')
    payload = loads(body if is_plain else decode_text(body).strip() or "{}")
    if not isinstance(payload, dict):
        raise ValueError("it must be a JSON object")
    for name, rule in agent.hook_fields.items():
        if payload.get(name) is not None and not rule.accepts(payload[name]):
            raise ValueError(f"{name} must be {rule.wanted}")
    return payload


def _labels_in(payload: Json) -> Json:
    """Keep the short texts that say which session, turn and call a hook is about. Some agents nest them once."""

    def short_texts(table: Json) -> Json:
        return {key: value for key, value in table.items() if isinstance(value, str) and len(value) < _LONGEST_LABEL}

    return short_texts(payload) | {key: short_texts(value) for key, value in payload.items() if isinstance(value, dict)}


class Gateway:
    """Owns the server, and its connections to providers."""

    def __init__(
        self, settings: Settings, upstreams: Upstreams, guard: Guard, queue: IngestQueue, enforcer: "Enforcer | None"
    ) -> None:
        self._enforcer = enforcer
        self._limit = settings.limits.max_hook_payload_bytes
        # A hook may carry a whole model request, so the enforcer reads as much as it would of a routed one.
        self._most_read = max(self._limit, settings.limits.max_passthrough_body_bytes if enforcer else 0)
        self._too_large = f"the hook is larger than {self._limit} bytes; raise gateway.max_hook_payload_bytes."
        self._guard = guard
        self._upstreams = upstreams
        self._queue = queue
        self._agents = upstreams.registry.agents_by_name
        self._error = partial(error_response, provider=upstreams.registry.providers[0])
        self._client = Client(settings.upstream, settings.limits.connect_timeout_seconds, upstreams.relay_ports)
        self._proxy = Proxy(upstreams, self._client, settings.limits, queue, enforcer)
        self._handlers: set[asyncio.Task[object] | None] = set()
        self._is_draining = False

    @contextlib.asynccontextmanager
    async def serving(
        self, listener: socket.socket, proxy_run: "ProxyRun | None" = None, *, finishes_calls: bool = False
    ) -> AsyncIterator[None]:
        """With `finishes_calls`, the exit waits for each model call for as long as its client does."""
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._client.close)
            runner = await self._start(self._handle, stack)
            await (site := web.SockSite(runner, listener, backlog=512)).start()
            interceptor = await self._intercept(proxy_run, stack) if proxy_run else None
            try:
                yield
            finally:
                stack.callback(setattr, self._proxy, "is_stopping", True)  # even if the wait is cancelled
                await self._await_handlers(_ACCEPTING_SECONDS)
                if self._handlers:  # a busy client would otherwise keep us here with one call after another
                    self._is_draining = True
                    await site.stop()
                    if interceptor:
                        interceptor.stop_accepting()
                    await self._await_handlers(_DRAINING_SECONDS)
                    while finishes_calls and self._proxy.calls_under_way:
                        await self._await_handlers(_DRAINING_SECONDS)

    async def _start(self, handler: Handler, stack: contextlib.AsyncExitStack) -> web.AppRunner:
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handler)
        app.on_response_prepare.extend([drop_default_headers, self._close_if_draining])
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=_SILENT,
            shutdown_timeout=0.1,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        return runner

    async def _close_if_draining(self, _: web.Request, response: web.StreamResponse) -> None:
        if self._is_draining:
            response.force_close()
            response.headers["Connection"] = "close"

    async def _await_handlers(self, seconds: float) -> None:
        for _ in range(round(seconds / 0.01)):
            await asyncio.sleep(0.01)  # at least once, for requests that wait in the listener's backlog
            if not self._handlers:
                break

    async def _intercept(self, proxy_run: "ProxyRun", stack: contextlib.AsyncExitStack) -> "Interceptor":
        from relay.gateway.interception import Interceptor

        interceptor = Interceptor(proxy_run, self._upstreams, self._proxy, self._client, self._queue.health)
        runner = await self._start(partial(self._tracked, interceptor.handle), stack)
        assert runner.server
        await stack.enter_async_context(interceptor.serving(runner.server))
        return interceptor

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if refusal := self._guard.refusal_of_caller(request.headers, request.transport):
            self._queue.health.count("requests refused", refusal[1])
            return self._error(*refusal)
        if request.path == "/healthz":
            return web.Response(body=dumps(self._queue.status()), content_type="application/json")
        return await self._tracked(self._hook if request.path.startswith(_HOOKS) else self._proxy.forward, request)

    async def _tracked(self, handler: Handler, request: web.Request) -> web.StreamResponse:
        self._handlers.add(task := asyncio.current_task())
        try:
            return await handler(request)
        finally:
            self._handlers.discard(task)

    async def _hook(self, request: web.Request) -> web.Response:
        agent = self._agents.get(request.path.removeprefix(_HOOKS))
        if agent is None or request.method != "POST":
            paths = ", ".join(_HOOKS + name for name in self._agents)
            return self._error(405 if agent else 404, f"POST hooks to one of {paths}.")
        if (body := await read_body(request, self._most_read)) is None:
            return self._refuse(413, self._too_large)
        try:
            payload = parse_hook(body, agent)
        except ValueError as error:
            return self._refuse(400, f"malformed hook payload: {error}")
        hook = RawHook(now(), agent.name, list(request.headers.items()), payload or {}, len(body))
        reply = self._enforcer.on_hook(hook) if self._enforcer and payload else {}
        if payload and not reply.get("wait"):  # else the agent sends it again
            self._record(hook)
        dropped = request.headers.get("x-nemo-relay-dropped-hooks", "")
        if number := dropped.isdecimal() and count(int(dropped[:9])):
            self._queue.health.count("hooks lost", cause := "the agent could not send them", number)
            self._queue.submit(loss_of(hook, cause, number))
        # A plugin waits for our replies only if they may matter.
        failure_mode = self._enforcer.failure_mode if self._enforcer else ""
        headers = {_FAILURE_MODE_HEADER: failure_mode} if failure_mode else None
        return web.Response(body=dumps(reply), content_type="application/json", headers=headers)

    def _record(self, hook: RawHook) -> None:
        """Submit a hook. If it is too large to keep, record the loss and what the enforcer decided."""
        if hook.size <= self._limit:
            self._queue.submit(hook)
            return
        self._queue.health.count("hooks lost", self._too_large)
        self._queue.submit(loss_of(hook, self._too_large))
        if hook.decisions:
            labels = _labels_in(hook.payload)
            self._queue.submit(replace(hook, payload=labels, size=len(dumps(labels))))

    def _refuse(self, status: int, cause: str) -> web.Response:
        self._queue.health.count("hooks refused", cause)
        return self._error(status, cause)
