"""Answers the page's requests."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace

from relay.query import outline, requests, totals
from relay.query.diff import Diff, diff_of
from relay.query.explanation import explanation_of
from relay.query.reader import Reader
from relay.query.savings import savings_of
from relay.query.search import search
from relay.store import sessions, spans, tags
from relay.store.database import Database
from relay.store.sessions import Filter, StoredSession
from relay.util.jsonio import Json
from relay.viewer.page import nodes_view, session_view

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
    """Owns a reader, which is not for two threads at once."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.routes: dict[str, Answerer] = {
            "GET /api/sessions": self._sessions,
            "GET /api/choices": self._choices,
            "GET /api/overview": lambda query: totals.overview_of(reader, _filter(reader, query)),
            "GET /api/savings": lambda query: savings_of(reader, _filter(reader, query)),
            "GET /api/search": lambda query: search(reader.database, query["text"], int(query["limit"])),
            "GET /api/session": self._session,
            "GET /api/spans": self._spans,
            "GET /api/explain": lambda query: explanation_of(reader, self._indexed(query)),
            "GET /api/diff": self._diff,
            "GET /api/request": lambda query: requests.compared(reader, self._indexed(query), int(query["call"])),
            "GET /api/sent": self._as_sent,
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
        return {
            "sessions": rows_of(reader, chosen, int(query["limit"])),
            "total": sessions.total(reader.database, chosen),
            "stored": sessions.total(reader.database, Filter()),
            "launchers": [f"relay {agent.command}" for agent in reader.registry.agents],
            "import_offer": reader.import_offer(),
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

    def _diff(self, query: Query) -> Diff:
        return diff_of(self._reader, self._indexed({"id": query["other"]}), self._indexed(query))

    def _as_sent(self, query: Query) -> requests.AsSent:
        session = self._indexed(query)
        call = requests.call_numbered(self._reader, session, int(query["call"]))
        return requests.as_sent(self._reader, session.id, call)
