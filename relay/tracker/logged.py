"""Model calls from the agent's own log, joined by their replies' ids with the hooks that report them too."""

from typing import NamedTuple

from relay.model.messages import Reply, Request
from relay.model.observations import HOOK, LOG, CallLogged, Decoded
from relay.tracker.calls import Calls
from relay.tracker.pending_calls import CallSpans
from relay.tracker.spans import Conversation


class _Report(NamedTuple):
    conversation: Conversation
    announcement: Decoded
    report: Decoded
    reply: Reply


class LoggedCalls:
    """Owns the hooks' reports that wait for the log's better copy."""

    def __init__(self, calls: Calls, call_spans: CallSpans) -> None:
        self._calls = calls
        self._call_spans = call_spans
        self._waiting: dict[str, _Report] = {}
        self._logged: set[str] = set()
        self._left_to_hooks: set[str] = set()

    @property
    def any_waiting(self) -> bool:
        return bool(self._waiting)

    def logged(self, decoded: Decoded, conversation: Conversation, seen: CallLogged) -> None:
        reply, started = seen.reply, seen.started
        is_routed_by_the_user = bool(decoded.run.run) and self._calls.has_traffic()
        if reply.id in self._left_to_hooks or is_routed_by_the_user:
            return
        self._logged.add(reply.id)
        reported = self._waiting.pop(reply.id or next(iter(self._waiting), ""), None)
        if announcement := reported.announcement if reported else self._calls.withdraw(conversation):
            started = min(announcement.at, decoded.at)
        seen_by = (HOOK, LOG) if announcement else (LOG,)
        pending = self._call_spans.begin(decoded.as_of(started), conversation, seen.request, seen_by, seen)
        self._call_spans.end(decoded, pending, reply)

    def reported(self, decoded: Decoded, conversation: Conversation, reply: Reply) -> None:
        announcement = self._calls.withdraw(conversation) or decoded
        if self._logged.isdisjoint((reply.id, "")):  # a log with no ids is taken to have every call
            self._waiting[reply.id] = _Report(conversation, announcement, decoded.without_payload(), reply)

    def give_up(self) -> None:
        """The log never had these calls, so the hooks' word for them stands."""
        for conversation, announcement, report, reply in self._waiting.values():
            self._left_to_hooks.add(reply.id)
            request = Request(model=reply.model, incomplete="the agent's log lacks this call")
            self._call_spans.end(
                report, self._call_spans.begin(announcement, conversation, request, (HOOK,), None), reply
            )
        self._waiting.clear()
