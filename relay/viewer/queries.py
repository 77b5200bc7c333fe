"""What the page may ask."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace

from relay.model.trace import Trace
from relay.query import listing, requests
from relay.query.comparison import Comparisons
from relay.query.diff import Diff, diff_of
from relay.query.explanation import explanation_of
from relay.query.filters import Choice
from relay.query.overview import overview_of
from relay.query.reader import Reader
from relay.query.savings import Adviser, Savings
from relay.query.search import search
from relay.store import sessions, tags
from relay.store.database import Database
from relay.store.sessions import Filter
from relay.util.jsonio import Json
from relay.viewer.page import session_view

Query = Mapping[str, str]
Answerer = Callable[[Query], object]
_RUNS_OFFERED = 30


def _filter(reader: Reader, query: Query) -> Filter:
    since, until = (int(query[name]) if query.get(name) else None for name in ("since", "until"))
    agent, project, run, tag = (query.get(name) or None for name in ("agent", "project", "run", "tag"))
    return Choice(agent, project, since, until, run, tag, bool(query.get("failed"))).as_filter(reader)


class Queries:
    """Owns a reader, which is not for two threads at once."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.reading: dict[str, Answerer] = {
            "/api/sessions": self._sessions,
            "/api/choices": self._choices,
            "/api/overview": lambda query: overview_of(reader, _filter(reader, query)),
            "/api/search": lambda query: search(reader.database, query["text"], int(query["limit"])),
            "/api/session": self._session,
            "/api/explain": lambda query: explanation_of(reader, self._trace(query)),
            "/api/diff": self._diff,
            "/api/request": self._request,
            "/api/sent": self._as_sent,
        }

    def tag(self, query: Query) -> Json:
        session = self._id(query)
        with contextlib.closing(Database(self._reader.database.path)) as writable:
            tags.change(writable, session, [query["tag"]], removes=bool(query.get("remove")))
        return {}

    def _id(self, query: Query) -> str:
        """The page's own links hold whole ids, but a person may shorten one."""
        name = query["id"]
        return self._reader.resolve(name) if self._reader.database.number_of(name) is None else name

    def _trace(self, query: Query) -> Trace:
        return self._reader.trace(self._id(query))

    def _session(self, query: Query) -> Json:
        """With `most`, a long session comes a part at a time, and `share_read` says how far it has got."""
        reader, session, most = self._reader, self._id(query), int(query.get("most") or 0)
        stored = sessions.captures_in(reader.database, session)
        trace = reader.rebuild(session, most).trace
        progress = {"share_read": trace.captures / stored} if most and trace.captures < stored else {}
        rows = listing.session_rows(reader.database, reader.prices, Filter(session=trace.id))
        listed = {"status": row.status, "tags": row.tags} if (row := next(iter(rows), None)) else {}
        return session_view(trace, int(query["after"])) | listed | progress

    def _sessions(self, query: Query) -> Json:
        reader = self._reader
        chosen = replace(_filter(reader, query), matching=query.get("text") or None)
        rows_of = listing.dearest_rows if query.get("sort") == "cost" else listing.session_rows
        return {
            "sessions": rows_of(reader.database, reader.prices, chosen, int(query["limit"])),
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
        return diff_of(self._trace({"id": query["other"]}), self._trace(query), self._reader.registry.adapters)

    def _request(self, query: Query) -> Json:
        trace = self._trace(query)
        wanted, comparisons = requests.call_numbered(trace, int(query["call"])), Comparisons(trace)
        before = next(before for before, call in requests.with_predecessors(trace) if call is wanted)
        return vars(comparisons.compare(before, wanted)) | {"parts": comparisons.parts}

    def _as_sent(self, query: Query) -> requests.AsSent:
        trace = self._trace(query)
        return requests.as_sent(self._reader, trace, requests.call_numbered(trace, int(query["call"])))


class SlowQueries:
    """Owns a reader of its own, so that reading many sessions holds up no other view."""

    def __init__(self, like: Reader) -> None:
        self._like = like
        self._own: tuple[Reader, Adviser] | None = None

    def savings(self, query: Query) -> Savings:
        if self._own is None:
            reader = self._like.reopened()
            self._own = reader, Adviser(reader)
        return self._own[1].savings(_filter(self._own[0], query))
