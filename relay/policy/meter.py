"""Estimates and reserves each model call's spend while it is in flight, and counts it as soon as its reply tells."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from relay.apis.base import is_blank
from relay.apis.fields import output_cap
from relay.model.messages import BYTES_A_TOKEN, Message, Reply, Request, history_key
from relay.model.observations import CallAnnounced
from relay.model.raw import RawRequest, RawResponse, lowered
from relay.model.spans import ModelCall
from relay.model.usage import NO_USAGE, Usage
from relay.net.addresses import without_credentials
from relay.policy.budgets import Budgets
from relay.policy.ledgers import LONGEST_CALL, UNKNOWN_COST, Amount, amount_of, one_call
from relay.policy.traffic import Caller, call_of, continued_by, continues, reply_in, request_in
from relay.prices.pricing import Prices
from relay.spec.codec import Codec
from relay.spec.policy import COST, TOKENS
from relay.util.clock import now
from relay.util.lru import Lru
from relay.util.structs import Struct, field, replace

_USUAL_OUTPUT = 1000
_LONGEST_FIRST_OUTPUT = 16_384  # A higher cap is mostly the model's own, and tells nothing of the reply.
_UNKNOWN_HISTORY = 30_000  # This stands for a history that the provider has kept since before the run.
_USUAL_IMAGE_COST = 250_000_000  # An image is billed by what its request need not say.
_CACHE_LIFETIME = 300_000_000
_SMALL_BODY = 16_384
_MOST_IN_BACKGROUND = 4096
_PATIENCE_FOR_A_FETCH = 30_000_000

Listener = Callable[[Caller, ModelCall], None]  # hears once of each priced call, with its caller


class UnansweredCall(Struct):
    """A call that has no reply yet."""

    call: ModelCall
    caller: Caller
    unread_bytes: int = 0  # of text that its request was read without

    @property
    def own_tokens(self) -> int:
        request = self.call.request
        return (_fixed_bytes(request) + _weight(request.history) + self.unread_bytes) // BYTES_A_TOKEN


class _Kind(NamedTuple):
    model: str
    output_cap: int | None
    has_unknown_history: bool


class _Precedent(NamedTuple):
    """Remembers what the calls of one kind have used."""

    longest_output: int
    hidden_tokens: int  # The latest prompt had this many more than its request showed, as a file's or a search's.
    cost_a_token: float | None
    fees: int  # of the latest call, as for its searches


class Estimates:
    """Estimates a call's usage and cost from what this run's earlier calls have used."""

    def __init__(self, prices_of: Callable[[Caller], Prices]) -> None:
        self._prices_of = prices_of
        self._precedents: Lru[_Kind, _Precedent] = Lru(256)
        self._histories: Lru[tuple[str, str], Usage] = Lru(10_000)  # those that providers keep
        self._cached: Lru[tuple[str, bytes], tuple[int, int]] = Lru(4096)  # tokens and time, by a prompt's opening

    def of_call(self, prompt: UnansweredCall, so_far: Usage = NO_USAGE) -> Amount:
        """Return all that a call in flight may use. `so_far` is what its stream has told."""
        kind = self._kind_of(prompt.call.request)
        precedent = self._precedents.get(kind)
        hidden = precedent.hidden_tokens if precedent else _UNKNOWN_HISTORY * kind.has_unknown_history
        usage = so_far if so_far.prompt else self._input(prompt, hidden)
        if prompt.call.request.side == "embedding":
            expected = 0
        elif precedent:
            expected = max(2 * precedent.longest_output, _USUAL_OUTPUT)
        else:
            expected = _LONGEST_FIRST_OUTPUT
        output = max(expected, 2 * (so_far.completion or 0))
        usage = replace(usage, completion=min(output, kind.output_cap or output))
        return Amount({COST: self._cost(prompt, usage, precedent), TOKENS: _tokens(usage)})

    def of_uncounted(self, prompt: UnansweredCall, reply: Reply) -> ModelCall:
        """Fill in the counts that a call has ended without. They become spend, so nothing is added for doubt.

        Some streams open with counts, and tell their true output only at their end.
        """
        told = self._input(prompt, 0) if reply.usage.prompt is None else reply.usage
        usage = replace(told, completion=max(reply.usage.completion or 0, reply.message.weight // BYTES_A_TOKEN))
        return replace(prompt.call, reply=replace(reply, usage=usage))

    def usual_output(self, request: Request) -> int:
        if request.side == "embedding":
            return 0
        precedent = self._precedents.get(kind := self._kind_of(request))
        return precedent.longest_output if precedent else min(kind.output_cap or _USUAL_OUTPUT, _USUAL_OUTPUT)

    def learn(self, prompt: UnansweredCall, call: ModelCall) -> None:
        request, usage = prompt.call.request, call.reply.usage
        if usage.prompt is None:
            return
        earlier = self._precedents.get(kind := self._kind_of(request))
        longest = max(usage.completion or 0, earlier.longest_output if earlier else 0)
        hidden = max(0, usage.prompt - prompt.own_tokens - _tokens(self._history_of(request)))
        rate = amount_of(call.pricing.charges)[COST] / max(1, _tokens(usage)) if call.pricing.cost else None
        fees = amount_of(each for each in call.pricing.charges if each.basis == "fees" or not _tokens(each.usage))
        self._precedents.put(kind, _Precedent(longest, hidden, rate, fees[COST]))
        for key in continued_by(request, call.reply):
            self._histories.put(key, call.reply.own_usage)
        if usage.cache_read and request.history:
            whole, fixed = _openings(request)
            self._cached.put(whole, (usage.cache_read, call.started))
            self._cached.put(fixed, (min(usage.cache_read, _fixed_bytes(request) // BYTES_A_TOKEN), call.started))

    def _kind_of(self, request: Request) -> _Kind:
        is_unknown = request.is_partial and not self._history_of(request).prompt
        return _Kind(request.model, output_cap(request.parameters), is_unknown)

    def _cost(self, prompt: UnansweredCall, usage: Usage, precedent: _Precedent | None) -> int:
        call = prompt.call
        charges = self._prices_of(prompt.caller).of_call(replace(call, reply=replace(call.reply, usage=usage))).charges
        if any(each.is_unpriced for each in charges):  # Its reply may name a priced model, or report the cost.
            rate = precedent.cost_a_token if precedent else None
            return UNKNOWN_COST if rate is None else min(round(rate * _tokens(usage)), UNKNOWN_COST)
        fees = precedent.fees if precedent else _USUAL_IMAGE_COST * (call.request.side == "image generation")
        return amount_of(charges)[COST] + fees

    def _input(self, prompt: UnansweredCall, hidden_tokens: int) -> Usage:
        request = prompt.call.request
        history = self._history_of(request)
        tokens = prompt.own_tokens + _tokens(history) + hidden_tokens
        read = min(tokens, history.cache_read or self._cached_tokens(prompt.call))
        is_written = request.caching.counts_writes and request.cache_seconds
        return Usage(tokens, cache_read=read, cache_write=tokens - read if is_written else None)

    def _history_of(self, request: Request) -> Usage:
        return self._histories.get(continues(request)) or Usage()

    def _cached_tokens(self, call: ModelCall) -> int:
        """Guess that as much is cached as the provider lately read for a prompt that opens alike."""
        found = filter(None, map(self._cached.get, _openings(call.request)))
        return next((tokens for tokens, at in found if call.started - at < _CACHE_LIFETIME), 0)


def _openings(request: Request) -> list[tuple[str, bytes]]:
    """Return two keys of a prompt's opening: its conversation's, and that of its tools and system prompt."""
    fixed = b"".join(tool.key for tool in request.tools) + history_key(request.system)
    return [(request.model, fixed + history_key(request.history[:1])), (request.model, fixed)]


def _fixed_bytes(request: Request) -> int:
    return sum(tool.size for tool in request.tools if not tool.is_deferred) + _weight(request.system)


def _weight(messages: tuple[Message, ...]) -> int:
    return sum(each.weight for each in messages)


def _tokens(usage: Usage) -> int:
    return (usage.prompt or 0) + (usage.completion or 0)


class _MeteredCall(Struct):
    caller: Caller
    request: RawRequest
    response: RawResponse
    awaits_estimate: bool
    prompt: UnansweredCall | None = None
    counted: Amount = field(default_factory=one_call)
    told: Usage = NO_USAGE  # by its stream so far
    read_up_to: int = 0
    chunks_estimated: int = 0
    has_ended: bool = False
    is_final: bool = False
    fetched_at: int = 0


class Meter:
    """Owns the calls whose spend is not yet wholly counted."""

    def __init__(
        self, codecs: dict[str, Codec], prices_of: Callable[[Caller], Prices], budgets: Budgets, listener: Listener
    ) -> None:
        self._codecs = codecs
        self._prices_of = prices_of
        self._budgets = budgets
        self._listener = listener
        self._estimates = Estimates(prices_of)
        self._metered: dict[str, _MeteredCall] = {}
        self._latest_estimate: Amount | None = None
        self._reserved_at: dict[Hashable, int] = {}  # for the calls that do not pass through the gateway
        self._in_background: dict[str, _MeteredCall] = {}  # by the id of the reply that is to be fetched
        self._fetches: list[RawResponse] = []

    def reserve(self, key: Hashable, caller: Caller, call: RawRequest | CallAnnounced) -> bool:
        """Make a call's reservation. Return False if it must wait, since the calls in flight may use up a limit."""
        self.release(key)
        if not self._budgets.limits_spend:
            return True
        if not self._budgets.has_room(caller):
            self._release_overdue()
            return False
        if isinstance(call, CallAnnounced):
            self._reserved_at[key] = now()
            return self._budgets.reserve(key, caller, self._estimates.of_call(self._announced(caller, call, now())))
        # Reading the request would delay it, and only later calls are judged by its estimate. So the estimate of the
        # call before stands in until `catch_up`, which precedes every judgement in this process.
        if self._latest_estimate is None:
            self._latest_estimate = self._estimates.of_call(self._prompt_in(call, caller))
        return self._budgets.reserve(key, caller, self._latest_estimate)

    def release(self, key: Hashable) -> None:
        self._reserved_at.pop(key, None)
        self._budgets.release(key)

    def began(self, caller: Caller, request: RawRequest | None = None, response: RawResponse | None = None) -> None:
        """Count a call at once, so that calls which start together cannot pass a limit on calls."""
        self._budgets.add(caller, one_call())
        if request and response:
            self._metered[request.exchange] = _MeteredCall(caller, request, response, self._budgets.limits_spend)

    def ended(self, response: RawResponse) -> None:
        if metered := self._metered.get(response.exchange):
            metered.has_ended = True
        elif response.is_fetch:
            self._fetches.append(response)

    def reported(
        self, caller: Caller, announced: CallAnnounced, reply: Reply, at: int, *, estimates: bool = False
    ) -> None:
        """Count a call that did not pass through the gateway. With `estimates`, missing counts are no fault."""
        prompt = self._announced(caller, announced, at)
        call = replace(prompt.call, reply=reply)
        if estimates and _lacks_counts(reply):
            call = self._estimates.of_uncounted(prompt, reply)
        self._count(prompt, call, one_call(), has_ended=True)
        if reply.usage.prompt and announced.whole_history:
            self._estimates.learn(prompt, call)
        self._listener(caller, call)

    def catch_up(self) -> None:
        """Count what has come so far, since a client may act on a stream's last event before its connection ends."""
        for exchange, metered in list(self._metered.items()):
            if metered.has_ended:
                del self._metered[exchange]
            else:
                self._estimate(metered)
            if metered.has_ended or self._may_be_whole(metered):
                self._read(metered)
            elif len(metered.response.chunks) > max(2 * metered.chunks_estimated, 256):
                self._estimate_anew(metered)
        while self._fetches:
            response = self._fetches.pop()
            reply = reply_in(response, self._codecs[response.api])
            if waiting := self._in_background.pop(reply.id, None):
                waiting.response = response
                self._read(waiting)

    def count_unfetched(self) -> None:
        """Count the calls that are still in the background, since a day's limit outlasts the run."""
        for metered in self._in_background.values():
            self._count_as_estimated(metered)

    def _estimate(self, metered: _MeteredCall) -> None:
        """Put a call's own estimate in place of the one that stood in for it."""
        if metered.awaits_estimate:
            metered.awaits_estimate = False
            metered.prompt = self._prompt_in(metered.request, metered.caller)
            self._latest_estimate = self._estimates.of_call(metered.prompt)
            self._budgets.set_reservation(metered.request.exchange, metered.caller, self._latest_estimate)

    def _release_overdue(self) -> None:
        """Release the calls whose end no connection tells of, since a wait for them might never end."""
        at = now()
        for key in [key for key, since in self._reserved_at.items() if at - since > LONGEST_CALL]:
            self.release(key)
        for metered in self._in_background.values():
            if at - metered.fetched_at > _PATIENCE_FOR_A_FETCH:
                self._count_as_estimated(metered)

    def _count_as_estimated(self, metered: _MeteredCall) -> None:
        """Turn a background call's reservation into spend, since it is billed whether it is fetched or not."""
        estimate = self._budgets.reservation(metered.request.exchange)
        metered.counted += estimate
        self._budgets.add(metered.caller, estimate)
        self._budgets.release(metered.request.exchange)

    def _prompt_in(self, raw: RawRequest, caller: Caller) -> UnansweredCall:
        """Read a request. A long history would hold up the gateway, so its size stands in while limits are far off."""
        if raw.size > _SMALL_BODY and "content-encoding" not in lowered(raw.headers):
            rough = self._prompt(raw, caller, with_history=False)
            estimate = self._estimates.of_call(rough)
            if not rough.call.request.is_partial and self._budgets.is_negligible(caller, estimate):
                return rough
        return self._prompt(raw, caller, with_history=True)

    def _prompt(self, raw: RawRequest, caller: Caller, *, with_history: bool) -> UnansweredCall:
        request = request_in(raw, self._codecs[raw.api], with_history=with_history)
        call = call_of(request, Reply(), raw.at, without_credentials(raw.upstream))
        return UnansweredCall(call, caller, 0 if with_history or request.history else raw.size)

    def _announced(self, caller: Caller, announced: CallAnnounced, at: int) -> UnansweredCall:
        call = call_of(announced.request, Reply(), at, announced.upstream)
        return UnansweredCall(replace(call, provider=announced.provider), caller)

    def _may_be_whole(self, metered: _MeteredCall) -> bool:
        response = metered.response
        if response.size == metered.read_up_to:
            return False
        is_compressed = "content-encoding" in lowered(response.headers)
        return is_compressed or self._codecs[response.api].may_end_with(b"".join(response.chunks[-2:]))

    def _read(self, metered: _MeteredCall) -> None:
        is_over = True
        try:
            metered.read_up_to = metered.response.size
            reply = reply_in(metered.response, self._codecs[metered.request.api])
            if reply.is_pending:
                self._estimate(metered)
                metered.fetched_at, is_over = now(), False
                self._await_fetch(reply.id, metered)
            else:
                self._count_reply(metered, reply)
                is_over = metered.is_final
        finally:  # A fault in counting must not leave other calls waiting.
            if is_over:
                self._budgets.release(metered.request.exchange)

    def _await_fetch(self, reply_id: str, metered: _MeteredCall) -> None:
        if (former := self._in_background.get(reply_id, metered)) is not metered:
            self._count_as_estimated(former)
        self._in_background[reply_id] = metered
        if len(self._in_background) > _MOST_IN_BACKGROUND:
            oldest = next(iter(self._in_background))
            self._count_as_estimated(self._in_background.pop(oldest))

    def _count_reply(self, metered: _MeteredCall, reply: Reply) -> None:
        prompt = metered.prompt or self._prompt(metered.request, metered.caller, with_history=False)
        request = prompt.call.request
        is_cut_short = _is_cut_short(metered, request, reply)
        is_uncounted = metered.has_ended and _lacks_counts(reply)
        # The history's markers give the lifetime of a cache write.
        if prompt.unread_bytes and (is_cut_short or is_uncounted or request.is_partial or reply.usage.cache_write):
            prompt = self._prompt(metered.request, metered.caller, with_history=True)
        if is_cut_short and not request.streamed and is_blank(reply):  # The provider wrote a reply that nobody read.
            reply = replace(reply, usage=Usage(completion=self._estimates.usual_output(request)))
        call = self._estimates.of_uncounted(prompt, reply) if is_cut_short else replace(prompt.call, reply=reply)
        metered.counted = self._count(prompt, call, metered.counted, has_ended=metered.has_ended)
        if metered.is_final:
            return
        # A stream that seems finished may be in the middle of the event that has its counts.
        has_told_all = reply.usage.prompt is not None or b"".join(metered.response.chunks[-1:]).endswith(b"\n")
        if metered.has_ended or (has_told_all and not (reply.error or reply.incomplete)):
            metered.is_final = True
            if not reply.error:
                self._estimates.learn(prompt, call)
            self._listener(metered.caller, call)
        else:
            metered.told = reply.usage
            self._estimate_anew(metered)

    def _estimate_anew(self, metered: _MeteredCall) -> None:
        """Raise a stream's reservation. Few tell their output before their end, but each chunk holds about a token."""
        metered.chunks_estimated = len(metered.response.chunks)
        if metered.prompt and not metered.is_final:
            so_far = replace(metered.told, completion=max(metered.told.completion or 0, metered.chunks_estimated))
            rest = self._estimates.of_call(metered.prompt, so_far) - metered.counted
            self._budgets.set_reservation(metered.request.exchange, metered.caller, rest)

    def _count(self, prompt: UnansweredCall, call: ModelCall, counted: Amount, *, has_ended: bool) -> Amount:
        """Add what is new in a call's spend, and return all that is now counted of it."""
        prices = self._prices_of(prompt.caller)
        call.pricing = prices.of_call(call)
        whole = amount_of(call.pricing.charges) | counted
        if has_ended and _lacks_counts(call.reply):
            whole |= amount_of(prices.of_call(self._estimates.of_uncounted(prompt, call.reply)).charges)
        self._budgets.add(prompt.caller, whole - counted)
        return whole


def _lacks_counts(reply: Reply) -> bool:
    return reply.usage.prompt is None and not (reply.error or reply.is_in_a_total) and reply.usage.reported_cost is None


def _is_cut_short(metered: _MeteredCall, request: Request, reply: Reply) -> bool:
    """Tell whether a call was given up, or failed in mid-reply. It is billed for what it had used by then."""
    if metered.has_ended and reply.status == 200 and reply.error and not is_blank(reply):
        return True
    was_taken = reply.status == 200 or (reply.status is None and not request.streamed)  # Only a stream tells early.
    return bool(metered.response.broken) and was_taken and reply.usage.prompt is None


def warm_up(prices: Prices) -> None:
    """Load the price lists, which takes half a second that no call should wait for."""
    prices.of_call(call_of(Request(model="gpt-4o"), Reply(usage=Usage(1, 1)), now(), ""))
