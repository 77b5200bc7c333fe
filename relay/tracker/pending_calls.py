"""Opens and closes the spans of model calls, whichever source tells of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from relay.model.messages import Message, Reply, Request
from relay.model.money import Pricing
from relay.model.observations import CallAnnounced, CallLogged, Decoded
from relay.model.spans import Input, ModelCall
from relay.tracker.conversations import Conversations
from relay.tracker.spans import Conversation, Prunable, SpanKey, Spans

Pricer = Callable[[ModelCall], Pricing]


class Chains:
    """Owns the replies that a later request may continue, each with the whole request that it answered."""

    def __init__(self) -> None:
        self._links: Prunable[tuple[Request, Message]] = Prunable()

    def prune(self, latest: list[Reply]) -> None:
        """Forget all replies but these."""
        self._links.keep_only(lambda link: any(link[1] is reply.message for reply in latest))

    def note(self, request: Request, reply: Reply) -> bool:
        """Keep a reply if it can be continued, and tell whether it can."""
        if can_be_continued := bool(reply.id) and (reply.can_be_continued or request.is_threaded):
            self._links[reply.id] = request, reply.message
        return can_be_continued

    def whole(self, request: Request) -> Request:
        """Return the request as the model saw it. It stays partial if the start of its chain was not seen."""
        if request.previous_response not in self._links:
            return request
        earlier, said = self._links[request.previous_response]
        system, opening = _split_system(request)
        earlier_system, earlier_opening = _split_system(earlier)
        if request.is_threaded:  # the thread also holds what the request leaves out of these
            system += earlier_system[len(system) :]
            request = replace(
                request,
                system=(*system, *opening),
                system_blocks=len(system),
                tools=request.tools or earlier.tools,
                cache_seconds=request.cache_seconds or earlier.cache_seconds,
            )
        if earlier.is_partial or earlier.incomplete:
            return request
        return replace(
            request,
            system=(*system, *earlier_opening),
            history=(*earlier.history, said, *opening, *request.history),
            previous_response="",
        )


def _split_system(request: Request) -> tuple[tuple[Message, ...], tuple[Message, ...]]:
    """Return the system prompt proper, and the system messages that open the history."""
    return request.system[: request.system_blocks], request.system[request.system_blocks :]


@dataclass(eq=False, slots=True)
class PendingCall:
    """A call that has begun."""

    conversation: Conversation
    call: ModelCall
    on_wire: bool = False
    reported: Reply | None = None  # by a hook that came before the wire's end


class CallSpans:
    """Owns no call: whoever begins one keeps it until its end."""

    def __init__(
        self,
        spans: Spans,
        conversations: Conversations,
        price: Pricer,
        on_ended: Callable[[Conversation, ModelCall], None],
    ) -> None:
        self._spans = spans
        self._conversations = conversations
        self._price = price
        self._on_ended = on_ended
        self.chains = Chains()

    def begin(
        self,
        decoded: Decoded,
        conversation: Conversation,
        request: Request,
        seen_by: tuple[str, ...],
        described: CallAnnounced | CallLogged | None,
    ) -> PendingCall:
        request = self.whole(request)
        conversation, parent, new = self._conversations.enter(decoded, conversation, request)
        call = ModelCall(
            name=request.model or "model call",
            started=decoded.at,
            parent=parent,
            number=self._spans.trace.call_count + 1,
            request=request,
            input=new,
            opening=(request, new),
            found_by=decoded.attribution.found_by,
            seen_by=seen_by,
            run=decoded.run.run or ("" if decoded.is_log else self._spans.trace.run),
            identifiers=decoded.origin.identifiers,
            request_capture=decoded.position,
        )
        if described:
            call.provider, call.upstream, call.vendor = described.provider, described.upstream, described.vendor
            call.unseen = described.unseen
        conversation.last_call = call
        return self._start(conversation, call)

    def complete(self, decoded: Decoded, earlier: PendingCall) -> PendingCall:
        """Begin the rest of a background call that an earlier run left."""
        number = self._spans.trace.call_count + 1
        call = replace(earlier.call, started=decoded.at, ended=None, number=number, children=[], tools=[])
        call.input, call.opening, call.completes = Input(), (call.request, Input()), earlier.call
        return self._start(earlier.conversation, call)

    def _start(self, conversation: Conversation, call: ModelCall) -> PendingCall:
        self._spans.trace.calls.append(self._spans.start(call, SpanKey("model call", call.started)))
        conversation.calls.append(call)
        return PendingCall(conversation, call)

    def whole(self, request: Request) -> Request:
        """Return the request with the history that its provider holds. It shares its parts with earlier calls."""
        request, intern = self.chains.whole(request), self._spans.intern
        calls = self._spans.trace.calls
        tools = calls[-1].request.tools if calls and calls[-1].request.tools == request.tools else request.tools
        return replace(request, system=intern(request.system), history=intern(request.history), tools=tools)

    def prefer(self, decoded: Decoded, pending: PendingCall, request: Request, source: str) -> None:
        """Replace the request of a call that has begun with a better source's copy."""
        call, request = pending.call, self.whole(request)
        new, tail = pending.conversation.history.advance(request)
        messages = call.input.messages if call.request.history else (*new.messages, *tail)
        call.input = Input(new.system or call.input.system, new.tools or call.input.tools, call.input.earlier, messages)
        call.request, call.seen_by, call.request_capture = request, (*call.seen_by, source), decoded.position

    def end(self, decoded: Decoded, pending: PendingCall, reply: Reply) -> None:
        call, trace = pending.call, self._spans.trace
        call.reply, call.reply_capture = reply, decoded.position
        if not decoded.is_log:  # a log's requests name no reply, and an import must be free to drop them
            self.chains.note(call.request, reply)
        call.pricing = self._price(call)
        self._spans.end(call, decoded.at, reply.error)
        self._spans.weight += reply.message.size
        trace.totals.add(call)
        if not call.speaker and call.model != "unknown":
            trace.model = call.model
        if not call.speaker and reply.own_usage.prompt is not None:
            trace.context_tokens = reply.own_usage.prompt + (reply.own_usage.completion or 0)
        pending.conversation.calls.remove(call)
        self._on_ended(pending.conversation, call)
        self._conversations.replied(decoded, pending.conversation, call)
