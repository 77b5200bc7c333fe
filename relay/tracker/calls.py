"""Model calls: one span for each attempt, whether hooks, middleware, the agent's log or the wire tell of it.

The wire's account wins, then the middleware's, then the log's. Each stands in where a better source saw nothing that
could be read.
"""

from typing import NamedTuple

from relay.model import observations as seen
from relay.model.messages import Message, Reply, Request, fingerprint_of, merged
from relay.model.observations import HOOK, LOG, MIDDLEWARE, WIRE, Decoded
from relay.model.spans import Segment
from relay.tracker.conversations import Conversations, PendingCall
from relay.tracker.spans import Conversation, Prunable, SpanKey, Spans
from relay.util.jsonio import Json
from relay.util.structs import Struct, replace

_NO_REPORT = "no hook reported how this call ended"


class _Attempts(Struct):
    """Everything under one key of a hook: a call and its retries."""

    conversation: Conversation
    announced: tuple[Decoded, seen.CallAnnounced] | None = None
    expected: bool = False  # announced, and neither on the wire nor reported yet
    pending: PendingCall | None = None
    unreported: int = 0  # attempts that a better source has seen, and no hook has reported yet
    reports: set[str] = set()
    is_final: bool = False  # no further attempt can come
    given_up: bool = False

    @property
    def is_under_way(self) -> bool:
        return self.expected or (self.pending is not None and self.pending.call.ended is None)

    @property
    def off_the_wire(self) -> PendingCall | None:
        """The attempt that is under way, if the gateway has not seen it."""
        pending = self.pending
        return pending if pending and pending.call.ended is None and WIRE not in pending.call.seen_by else None


class _Report(NamedTuple):
    conversation: Conversation
    announcement: Decoded
    report: Decoded
    reply: Reply


class Calls:
    """Owns the calls that are announced or in flight, and the hooks' reports that wait for the log's copy."""

    def __init__(self, spans: Spans, conversations: Conversations) -> None:
        self._spans = spans
        self._conversations = conversations
        self._attempts: Prunable[_Attempts] = Prunable()
        self._expected: dict[Conversation, _Attempts] = {}
        self._unfetched: dict[str, PendingCall] = {}
        self._traffic_in: Segment | None = None
        self.in_flight: dict[str, PendingCall] = {}
        self.in_background: dict[str, tuple[PendingCall, Reply]] = {}  # by the reply's id, as are these three:
        self.awaiting_log: dict[str, _Report] = {}
        self._logged: set[str] = set()
        self._left_to_hooks: set[str] = set()

    def expects(self, conversation: Conversation) -> bool:
        return conversation in self._expected

    def prune(self) -> set[Conversation]:
        """Forget the attempts that are over, but for the latest. Return the conversations that calls still refer to."""
        attempts = self._attempts.data
        latest = [attempts.get(""), *list(attempts.values())[-1:]]
        self._attempts.keep_only(lambda each: each.is_under_way or any(each is kept for kept in latest))
        pending = {each.conversation for each in self._unfetched.values()}
        return pending | {each.conversation for each in self._attempts.values()}

    def _withdraw(self, conversation: Conversation) -> Decoded | None:
        """Leave the conversation's call to a better source, if its hook adds nothing to one. Return that hook."""
        attempts = self._expected.get(conversation)
        if not (attempts and attempts.announced and attempts.announced[1].only_without_wire):
            return None
        self._stop_expecting(attempts)
        return attempts.announced[0]

    def announced(self, decoded: Decoded, conversation: Conversation, told: seen.CallAnnounced) -> None:
        if told.only_without_wire and self._has_traffic():
            return
        if not told.key and not self.expects(conversation):  # with no id, each announcement is a new call
            self._attempts.pop("", None)
        attempts = self._attempts.setdefault(told.key, _Attempts(conversation))
        is_whole = told.source == MIDDLEWARE
        if attempts.is_final or (attempts.expected and not is_whole):
            return
        if not attempts.expected:
            self.give_up(decoded, conversation, "", told.request)
        attempts.announced, attempts.expected = (decoded.without_payload(), told), True
        self._expected[conversation] = attempts
        if is_whole and not told.routed:
            attempts.unreported = 0
        if is_whole and (pending := attempts.off_the_wire):
            self._conversations.prefer(decoded, pending, told.request, MIDDLEWARE)
            pending.call.unseen = told.unseen
        elif not (told.routed or attempts.unreported):  # else wait for the better copy
            attempts.pending = self._begin_from_hook(attempts)

    def reported(self, decoded: Decoded, conversation: Conversation, told: seen.CallReported) -> None:
        if decoded.is_beside_log and told.only_without_wire and told.reply.id and not told.reply.error:
            self._leave_to_the_log(decoded, conversation, told.reply)  # which has no failed attempt
            return
        if told.only_without_wire and self._has_traffic():
            return
        attempts = self._attempts.setdefault(told.key, _Attempts(conversation))
        if told.source == MIDDLEWARE:
            self._reported_by_middleware(decoded, attempts, told.reply)
            return
        report = f"failure {told.attempt}" if told.reply.error else "success"
        if report in attempts.reports:
            return
        attempts.reports.add(report)
        attempts.is_final |= told.final
        self._stop_expecting(attempts)
        if attempts.unreported:
            attempts.unreported = 0
            self._confirm(decoded, attempts, told.reply)
        elif pending := attempts.off_the_wire:
            self._conversations.end(decoded, pending, told.reply)
        elif attempts.given_up:  # its span has ended, and must not be counted again
            attempts.given_up = False
            usage = {"prompt_tokens": told.reply.usage.prompt, "completion_tokens": told.reply.usage.completion}
            self._mark(decoded, conversation, "late report", {"key": told.key, "error": told.reply.error} | usage)
        elif not decoded.attribution.repeats_wire:
            bare = Request(model=told.reply.model, incomplete="no hook described the request")
            attempts.announced = attempts.announced or (decoded, seen.CallAnnounced(told.key, bare, routed=False))
            self._conversations.end(decoded, self._begin_from_hook(attempts), told.reply)

    def _reported_by_middleware(self, decoded: Decoded, attempts: _Attempts, reply: Reply) -> None:
        """Take middleware's report.

        It is not final: the agent may reject the reply and try again under the same key.
        """
        if pending := attempts.off_the_wire:
            self._stop_expecting(attempts)
            self._conversations.end(decoded, pending, reply)
            attempts.unreported += 1
        elif attempts.pending and attempts.pending.call.ended is None:
            attempts.pending.reported = reply

    def quoted(self, conversation: Conversation, message: Message) -> None:
        if (call := conversation.last_call) and message.reasoning and call.reply.fingerprint == fingerprint_of(message):
            call.later_reasoning = message.reasoning
            self._spans.revise(call)

    def began(self, decoded: Decoded, conversation: Conversation, told: seen.CallBegan) -> None:
        self._traffic_in = self._spans.trace.segments[-1]
        self._withdraw(conversation)
        joins = decoded.attribution.joins
        attempts = None if joins is None else self._attempts.get(joins)
        if pending := attempts.off_the_wire if attempts else None:
            self._conversations.prefer(decoded, pending, told.request, WIRE)
        else:
            pending = self._begin(decoded, attempts.conversation if attempts else conversation, told.request, attempts)
        pending.call.upstream, pending.call.vendor, pending.call.unseen = told.upstream, told.vendor, ()
        self.in_flight[told.exchange] = pending
        if attempts:
            self._stop_expecting(attempts)
            attempts.pending = pending
            attempts.unreported += 1

    def ended(self, decoded: Decoded, told: seen.CallEnded) -> None:
        if pending := self.in_flight.pop(told.exchange, None):
            pending.call.first_token_at = told.first_token_at
            reply, reported = told.reply, pending.reported
            if reply.is_pending and reply.id and not reply.is_final:
                self._leave_background(decoded, reply.id)
                self.in_background[reply.id] = pending, reply
                return
            if reported and not reported.error and (reply.error or reply.incomplete) and (reply.status or 0) < 300:
                reply = replace(reported, status=reply.status)
            self._conversations.end(decoded, pending, reply)

    def fetched(self, decoded: Decoded, conversation: Conversation, reply: Reply) -> None:
        if waiting := self.in_background.pop(reply.id, None):
            self._conversations.end(decoded, waiting[0], reply)
        elif earlier := self._unfetched.pop(reply.id, None):  # it ended with the run that made it, and was exported
            self._conversations.end(decoded, self._conversations.complete(decoded, earlier), reply)
        else:
            request = Request(model=reply.model, incomplete="the result of an earlier call that ran in the background")
            self._conversations.end(decoded, self._begin(decoded, conversation, request, None), reply)

    def _leave_background(self, decoded: Decoded, reply_id: str) -> None:
        if waiting := self.in_background.pop(reply_id, None):
            pending, reply = waiting
            self._unfetched[reply_id] = pending
            unfetched = replace(reply, incomplete="it ran in the background, and this run did not fetch it")
            self._conversations.end(decoded, pending, unfetched)

    def logged(self, decoded: Decoded, conversation: Conversation, told: seen.CallLogged) -> None:
        reply, started = told.reply, told.started
        is_routed_by_the_user = bool(decoded.run.run) and self._has_traffic()
        if reply.id in self._left_to_hooks or is_routed_by_the_user:
            return
        self._logged.add(reply.id)
        reported = self.awaiting_log.pop(reply.id or next(iter(self.awaiting_log), ""), None)
        if announcement := reported.announcement if reported else self._withdraw(conversation):
            started = min(announcement.at, decoded.at)
        seen_by = (HOOK, LOG) if announcement else (LOG,)
        pending = self._conversations.begin(decoded.as_of(started), conversation, told.request, seen_by, told)
        self._conversations.end(decoded, pending, reply)

    def _leave_to_the_log(self, decoded: Decoded, conversation: Conversation, reply: Reply) -> None:
        announcement = self._withdraw(conversation) or decoded
        if self._logged.isdisjoint((reply.id, "")):  # a log with no ids is taken to have every call
            self.awaiting_log[reply.id] = _Report(conversation, announcement, decoded.without_payload(), reply)

    def give_up_on_the_log(self) -> None:
        """Record the calls that the log never had, as their hooks reported them."""
        for conversation, announcement, report, reply in self.awaiting_log.values():
            self._left_to_hooks.add(reply.id)
            request = Request(model=reply.model, incomplete="the agent's log lacks this call")
            pending = self._conversations.begin(announcement, conversation, request, (HOOK,), None)
            self._conversations.end(report, pending, reply)
        self.awaiting_log.clear()

    def give_up(
        self, decoded: Decoded, conversation: Conversation, error: str, next_request: Request | None = None
    ) -> None:
        """End the announced call of which nothing more was heard. The next request may still quote its reply."""
        if (attempts := self._expected.get(conversation)) is None or attempts.announced is None:
            return
        self._stop_expecting(attempts)
        if (pending := attempts.off_the_wire) is None:
            told = attempts.announced[1]
            if told.routed or attempts.unreported:  # had it been made, the gateway would have recorded it
                if not (attempts.pending or told.only_without_wire):
                    self._mark(decoded, conversation, "announced call not seen", {"key": told.key})
                return
            pending = self._begin_from_hook(attempts)
        attempts.is_final = attempts.given_up = True
        reply = Reply(error=error, incomplete=_NO_REPORT)
        if next_request and pending.call.request.history:
            added = next_request.history[len(pending.call.request.history) :]
            reply.message = merged("assistant", [each for each in added if each.role == "assistant"])
        self._conversations.end(decoded, pending, reply)

    def call_off(self, decoded: Decoded, conversation: Conversation, error: str) -> None:
        """End the announced call that a policy has stopped."""
        if attempts := self._expected.get(conversation):
            self._stop_expecting(attempts)
            if pending := attempts.off_the_wire:
                self._conversations.end(decoded, pending, Reply(error=error, was_turned_down=True))

    def cut_off(self, decoded: Decoded, error: str) -> None:
        for reply_id in list(self.in_background):
            self._leave_background(decoded, reply_id)
        for exchange in list(self.in_flight):
            self.ended(decoded, seen.CallEnded(exchange, Reply(error=error, incomplete="the reply was not recorded")))

    def _stop_expecting(self, attempts: _Attempts) -> None:
        attempts.expected = False
        if self._expected.get(attempts.conversation) is attempts:
            del self._expected[attempts.conversation]

    def _confirm(self, decoded: Decoded, attempts: _Attempts, reported: Reply) -> None:
        pending = attempts.pending
        if pending and pending.call.ended is None:
            pending.reported = pending.reported or reported
        elif pending and reported.error and not pending.call.error:
            rejection = {"call": pending.call.number, "error": reported.error}
            self._mark(decoded, attempts.conversation, "reply rejected", rejection)

    def _mark(self, decoded: Decoded, conversation: Conversation, name: str, data: Json) -> None:
        self._spans.mark(conversation, SpanKey(name, decoded.at), data)

    def _has_traffic(self) -> bool:
        return self._traffic_in is self._spans.trace.segments[-1]

    def _begin_from_hook(self, attempts: _Attempts) -> PendingCall:
        assert attempts.announced
        decoded, told = attempts.announced
        return self._begin(decoded, attempts.conversation, told.request, attempts)

    def _begin(
        self, decoded: Decoded, conversation: Conversation, request: Request, attempts: _Attempts | None
    ) -> PendingCall:
        announced = attempts.announced[1] if attempts and attempts.announced else None
        sources = (HOOK if attempts else "", announced.source if announced else "", HOOK if decoded.is_hook else WIRE)
        seen_by = tuple(dict.fromkeys(filter(None, sources)))
        return self._conversations.begin(decoded, conversation, request, seen_by, announced)
