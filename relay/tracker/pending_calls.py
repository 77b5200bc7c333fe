"""Opens and closes the scopes of model calls, whichever source tells of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from relay.model.messages import Reply, Request
from relay.model.money import Pricing
from relay.model.observations import CallAnnounced, CallLogged, Decoded
from relay.model.spans import Input, ModelCall
from relay.tracker.chains import Chains
from relay.tracker.conversations import Conversations
from relay.tracker.ids import ScopeKey
from relay.tracker.spans import Lane, Scopes

Pricer = Callable[[ModelCall], Pricing]


@dataclass(eq=False, slots=True)
class Flight:
    """A call that has begun."""

    lane: Lane
    call: ModelCall
    on_wire: bool = False
    reported: Reply | None = None  # by a hook that came before the wire's end


class Flights:
    """Owns no call: whoever begins one keeps it until its end."""

    def __init__(
        self, scopes: Scopes, conversations: Conversations, price: Pricer, on_ended: Callable[[Lane, ModelCall], None]
    ) -> None:
        self._scopes = scopes
        self._conversations = conversations
        self._price = price
        self._on_ended = on_ended
        self._chains = Chains()

    def begin(
        self,
        decoded: Decoded,
        lane: Lane,
        request: Request,
        seen_by: tuple[str, ...],
        described: CallAnnounced | CallLogged | None,
    ) -> Flight:
        request = self.whole(request)
        lane, parent, new = self._conversations.enter(decoded, lane, request)
        call = ModelCall(
            name=request.model or "model call",
            started=decoded.at,
            parent=parent,
            number=len(self._scopes.record.calls) + 1,
            request=request,
            input=new,
            opening=(request, new),
            found_by=decoded.placement.found_by,
            seen_by=seen_by,
            run=decoded.run.run or ("" if decoded.is_log else self._scopes.record.run),
            identifiers=decoded.origin.identifiers,
            request_capture=decoded.position,
        )
        if described:
            call.provider, call.upstream, call.vendor = described.provider, described.upstream, described.vendor
            call.unseen = described.unseen
        lane.last_call = call
        return self._start(lane, call)

    def complete(self, decoded: Decoded, earlier: Flight) -> Flight:
        """Begins the rest of a background call that an earlier run left."""
        number = len(self._scopes.record.calls) + 1
        call = replace(earlier.call, started=decoded.at, ended=None, number=number, children=[], tools=[])
        call.input, call.opening, call.completes = Input(), (call.request, Input()), earlier.call
        return self._start(earlier.lane, call)

    def _start(self, lane: Lane, call: ModelCall) -> Flight:
        self._scopes.record.calls.append(self._scopes.start(call, ScopeKey("model call", call.started)))
        lane.calls.append(call)
        return Flight(lane, call)

    def whole(self, request: Request) -> Request:
        """Returns the request with the history that its provider holds. It shares its parts with earlier calls."""
        request, intern = self._chains.whole(request), self._scopes.intern
        calls = self._scopes.record.calls
        tools = calls[-1].request.tools if calls and calls[-1].request.tools == request.tools else request.tools
        return replace(request, system=intern(request.system), history=intern(request.history), tools=tools)

    def prefer(self, decoded: Decoded, flight: Flight, request: Request, source: str) -> None:
        """A better source has the request of a call that has begun."""
        call, request = flight.call, self.whole(request)
        new, tail = flight.lane.history.advance(request)
        messages = call.input.messages if call.request.history else (*new.messages, *tail)
        call.input = Input(new.system or call.input.system, new.tools or call.input.tools, call.input.earlier, messages)
        call.request, call.seen_by, call.request_capture = request, (*call.seen_by, source), decoded.position

    def end(self, decoded: Decoded, flight: Flight, reply: Reply) -> None:
        call, record = flight.call, self._scopes.record
        call.reply, call.reply_capture = reply, decoded.position
        if not decoded.is_log:  # a log's requests name no reply, and an import must be free to drop them
            self._chains.note(call.request, reply)
        call.pricing = self._price(call)
        self._scopes.end(call, decoded.at, reply.error)
        self._scopes.weight += reply.message.size
        record.totals.add(call)
        if not call.speaker and call.model != "unknown":
            record.model = call.model
        if not call.speaker and reply.own_usage.prompt is not None:
            record.context_tokens = reply.own_usage.prompt + (reply.own_usage.completion or 0)
        flight.lane.calls.remove(call)
        self._on_ended(flight.lane, call)
        self._conversations.replied(decoded, flight.lane, call)
