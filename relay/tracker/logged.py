"""Model calls from the agent's own log, joined by their replies' ids with the hooks that report them too."""

from typing import NamedTuple

from relay.model.messages import Reply, Request
from relay.model.observations import HOOK, LOG, CallLogged, Decoded
from relay.tracker.calls import Calls
from relay.tracker.pending_calls import Flights
from relay.tracker.spans import Lane


class _Report(NamedTuple):
    lane: Lane
    announcement: Decoded
    report: Decoded
    reply: Reply


class LoggedCalls:
    """Owns the hooks' reports that wait for the log's better copy."""

    def __init__(self, calls: Calls, flights: Flights) -> None:
        self._calls = calls
        self._flights = flights
        self._waiting: dict[str, _Report] = {}
        self._logged: set[str] = set()
        self._left_to_hooks: set[str] = set()

    @property
    def any_waiting(self) -> bool:
        return bool(self._waiting)

    def logged(self, decoded: Decoded, lane: Lane, seen: CallLogged) -> None:
        reply, started = seen.reply, seen.started
        is_routed_by_the_user = bool(decoded.run.run) and self._calls.has_traffic()
        if reply.id in self._left_to_hooks or is_routed_by_the_user:
            return
        self._logged.add(reply.id)
        reported = self._waiting.pop(reply.id or next(iter(self._waiting), ""), None)
        if announcement := reported.announcement if reported else self._calls.withdraw(lane):
            started = min(announcement.at, decoded.at)
        seen_by = (HOOK, LOG) if announcement else (LOG,)
        flight = self._flights.begin(decoded.as_of(started), lane, seen.request, seen_by, seen)
        self._flights.end(decoded, flight, reply)

    def reported(self, decoded: Decoded, lane: Lane, reply: Reply) -> None:
        announcement = self._calls.withdraw(lane) or decoded
        if self._logged.isdisjoint((reply.id, "")):  # a log with no ids is taken to have every call
            self._waiting[reply.id] = _Report(lane, announcement, decoded.without_payload(), reply)

    def give_up(self) -> None:
        """The log never had these calls, so the hooks' word for them stands."""
        for lane, announcement, report, reply in self._waiting.values():
            self._left_to_hooks.add(reply.id)
            request = Request(model=reply.model, incomplete="the agent's log lacks this call")
            self._flights.end(report, self._flights.begin(announcement, lane, request, (HOOK,), None), reply)
        self._waiting.clear()
