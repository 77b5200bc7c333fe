"""Serves the page and its data on loopback, to whoever has the token."""

import asyncio
import secrets
import socket
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from relay.net.addresses import url_of
from relay.net.guard import TOKEN_HEADER, Guard, matches
from relay.query.reader import Reader
from relay.store.database import Database
from relay.util.errors import RelayError
from relay.util.jsonio import dumps
from relay.viewer.page import page, policy
from relay.viewer.queries import Answerer, Queries, Query


class Viewer:
    def __init__(self, reader: Reader, listener: socket.socket, reopen: Callable[[sqlite3.Error], Database]) -> None:
        """`reopen` gives a sound store after the error, or raises if it cannot."""
        self._reader, self._reopen = reader, reopen
        self._listener = listener
        self._token = secrets.token_urlsafe(24)
        self.url = f"{url_of(listener)}/?token={self._token}"
        self._routes = Queries(reader).routes
        self._thread = ThreadPoolExecutor(1)

    def serve(self) -> None:
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        web.run_app(app, sock=self._listener, print=None, access_log=None, shutdown_timeout=0.5)

    def _ask(self, answerer: Answerer, query: Query) -> object:
        try:
            self._reader.database.check_current()
            return answerer(query)
        except sqlite3.Error as error:
            self._reader.database = self._reopen(error)
        return answerer(query)

    async def _handle(self, request: web.Request) -> web.Response:
        status, content_type, body = await self._answer(request)
        headers = {
            "Content-Security-Policy": f"{policy(may_connect=True)}; frame-ancestors 'none'",
            "Cache-Control": "no-store",
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
            "Cross-Origin-Resource-Policy": "same-origin",
        }
        return web.Response(status=status, body=body, content_type=content_type, charset="utf-8", headers=headers)

    async def _answer(self, request: web.Request) -> tuple[int, str, bytes]:
        if refusal := Guard().refusal(request.headers):
            return refusal[0], "text/plain", refusal[1].encode()
        if not matches(request.headers.get(TOKEN_HEADER) or request.query.get("token", ""), self._token):
            return 401, "text/plain", b"Open the whole address that relay ui printed: it holds the token."
        route = f"{request.method} {request.path}"
        if route == "GET /":
            return 200, "text/html", page()
        if (answerer := self._routes.get(route)) is None:
            return 404, "text/plain", b"There is no such page."
        try:
            found = await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, answerer, request.query)
        except (RelayError, KeyError, ValueError, OverflowError, sqlite3.Error) as error:
            return 404 if isinstance(error, RelayError) else 400, "text/plain", str(error).encode(errors="replace")
        return 200, "application/json", dumps(found)
