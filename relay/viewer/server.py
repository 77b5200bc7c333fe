"""Serves the page and its data on loopback, to whoever has the token."""

import asyncio
import contextlib
import secrets
import socket
import sqlite3
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from aiohttp import web

from relay.net.addresses import url_of
from relay.net.guard import TOKEN_HEADER, Guard, matches
from relay.query import outline, requests, totals
from relay.query.diff import diff_of
from relay.query.explanation import explanation_of
from relay.query.reader import Reader
from relay.query.savings import savings_of
from relay.query.search import search
from relay.store import sessions, spans, tags
from relay.store.database import Database
from relay.store.sessions import Filter, StoredSession
from relay.util.errors import RelayError
from relay.util.jsonio import Json, dumps
from relay.util.structs import replace
from relay.viewer.page import nodes_view, page, policy, session_view

Query = Mapping[str, str]
Answerer = Callable[[Query], object]
_RUNS_OFFERED = 30
_WINDOW = 100  # spans, which fill several screens


def _filter(reader: Reader, query: Query) -> Filter:
    since, until = (int(query[name]) if query.get(name) else None for name in ("since", "until"))
    agent, project, run, tag = (query.get(name) or None for name in ("agent", "project", "run", "tag"))
    typed = Filter(agent, project, since, until=until, run=run, tag=tag, failed=bool(query.get("failed")))
    return reader.resolve_filter(typed)


class Queries:
    """Answers the page's requests. It owns a reader, which is not for two threads at once."""

    def __init__(self, reader: Reader, lacking: Callable[[Database], str]) -> None:
        self._reader = reader
        self._lacking = cache(lambda: lacking(reader.database))  # The page asks every second.
        self.routes: dict[str, Answerer] = {
            "GET /api/sessions": self._sessions,
            "GET /api/choices": self._choices,
            "GET /api/overview": lambda query: totals.overview_of(reader, _filter(reader, query)),
            "GET /api/savings": lambda query: savings_of(reader, _filter(reader, query)),
            "GET /api/search": lambda query: search(reader.database, query["text"], int(query["limit"])),
            "GET /api/session": self._session,
            "GET /api/spans": self._spans,
            "GET /api/explain": lambda query: explanation_of(reader, self._indexed(query)),
            "GET /api/diff": lambda query: diff_of(reader, self._indexed({"id": query["other"]}), self._indexed(query)),
            "GET /api/request": lambda query: requests.compared(reader, self._indexed(query), int(query["call"])),
            "GET /api/sent": lambda query: requests.as_sent(reader, self._indexed(query), int(query["call"])),
            "POST /api/tag": self._tag,
        }

    def _tag(self, query: Query) -> Json:
        session = self._id(query)
        with contextlib.closing(Database(self._reader.database.path)) as writable:
            tags.change(writable, session, [query["tag"]], removes=bool(query.get("remove")))
        return {}

    def _id(self, query: Query) -> str:
        """Return the session's id. The page's own links hold whole ids, but a person may shorten one."""
        name = query["id"]
        return self._reader.resolve(name) if self._reader.database.number_of(name) is None else name

    def _indexed(self, query: Query) -> StoredSession:
        return self._reader.indexed(self._id(query))

    def _session(self, query: Query) -> Json:
        reader, session = self._reader, self._reader.session(self._id(query))
        rows = totals.session_rows(reader, Filter(session=session.id))
        listed = {"status": row.status, "tags": row.tags} if (row := next(iter(rows), None)) else {}
        if "after" in query:
            return session_view(reader, session, after=int(query["after"])) | listed
        centre = spans.index_of(reader.database, session.number, query.get("around", "")) or 0
        start = max(0, min(centre - _WINDOW // 2, session.summary.spans - _WINDOW))
        return session_view(reader, session, range(start, min(start + _WINDOW, session.summary.spans))) | listed

    def _spans(self, query: Query) -> list[Json]:
        session, among = self._reader.session(self._id(query)), range(int(query["start"]), int(query["stop"]))
        return nodes_view(outline.with_ancestors(self._reader, session, among))

    def _sessions(self, query: Query) -> Json:
        reader = self._reader
        chosen = replace(_filter(reader, query), matching=query.get("text") or None)
        rows_of = totals.costliest_rows if query.get("sort") == "cost" else totals.session_rows
        stored = sessions.total(reader.database, Filter())
        return {
            "sessions": rows_of(reader, chosen, int(query["limit"])),
            "total": sessions.total(reader.database, chosen),
            "stored": stored,
            "launchers": [f"relay {agent.command}" for agent in reader.registry.agents],
            "lacking": "" if stored else self._lacking(),
        }

    def _choices(self, _: Query) -> Json:
        database = self._reader.database
        latest = sessions.newest_first(database, Filter(), 10 * _RUNS_OFFERED)
        return {
            "agent": sessions.distinct(database, "agent"),
            "project": sessions.distinct(database, "project"),
            "run": sorted({run for each in latest for run in each.summary.runs}, reverse=True)[:_RUNS_OFFERED],
            "tag": sorted({tag for each in tags.by_session(database).values() for tag in each}),
        }


class Viewer:
    """Checks each request, and has it answered on the one thread that may read."""

    def __init__(
        self,
        reader: Reader,
        listener: socket.socket,
        reopen: Callable[[sqlite3.Error], Database],
        lacking: Callable[[Database], str],
    ) -> None:
        """`reopen` gives a sound store after the error, or raises if it cannot. `lacking` tells of unimported logs."""
        self._reader, self._reopen = reader, reopen
        self._listener = listener
        self._token = secrets.token_urlsafe(24)
        self.url = f"{url_of(listener)}/?token={self._token}"
        self._routes = Queries(reader, lacking).routes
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
