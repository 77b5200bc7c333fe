"""Finds a log's calls in the sessions that relay recorded from traffic that named no session."""

from collections.abc import Iterable

from relay.indexer.session import SessionIndex
from relay.model.captures import RequestCapture
from relay.model.entries import Call, Entry
from relay.model.messages import Message, Request, digest
from relay.prices.pricing import Prices
from relay.spec.logs import Log
from relay.spec.registry import Registry
from relay.store import sessions
from relay.store.captures import pages_of
from relay.store.database import Database
from relay.store.sessions import Filter, StoredSession

_SLACK = 60_000_000  # an agent may log a turn only at its end


def unnamed_during(database: Database, log: Log) -> list[StoredSession]:
    """List the stored sessions that were active while the log was, and that opened with a call that named none."""
    during = Filter(since=(log.opened_at() or 0) - _SLACK, until=log.active_at() + _SLACK)
    unnamed = []
    for session in sessions.newest_first(database, during):
        first = pages_of(database, session.id)(0, 1)
        if first and isinstance(first[0], RequestCapture) and first[0].attribution.found_by == "none":
            unnamed.append(session)
    return unnamed


def recorded_calls(
    database: Database, candidates: list[StoredSession], entries: Iterable[Entry], registry: Registry, prices: Prices
) -> dict[str, str]:
    """Return the session that holds each logged call, by the entry's key, if one of the candidates holds it."""
    holders: dict[bytes, list[StoredSession]] = {}
    for session in candidates:
        identities: dict[int, bytes] = {}
        for _, calls in SessionIndex(database, session.id, registry, prices, writes=False).read_stored():
            identities |= {call.index: _identity(call.request, call.reply.message) for call in calls}
        for identity in identities.values():
            holders.setdefault(identity, []).append(session)
    found = {}
    for entry in entries:
        if isinstance(entry, Call) and (reply := registry.codecs[entry.api].read_reply(entry.reply)):
            request = registry.codecs[entry.api].read_request(entry.request)
            for session in holders.get(_identity(request, reply.message), ()):
                if session.started_at - _SLACK <= entry.at <= session.updated_at + _SLACK:
                    found[entry.key] = session.id
    return found


def _identity(request: Request, said: Message) -> bytes:
    """Return what is the same of a call in traffic and in a log: its tools' ids, or else its question and answer."""
    if tools := [(tool.id, tool.name) for tool in said.tool_requests]:
        return digest(tools)
    return digest([message.tool_id or message.text.strip() for message in request.history[-1:]], said.text.strip())
