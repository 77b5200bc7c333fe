"""Estimates what a call will use, from its request and from the calls before it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from relay.apis.fields import output_cap
from relay.model.messages import BYTES_A_TOKEN, Message, Reply, Request, history_key
from relay.model.spans import ModelCall
from relay.model.usage import Usage
from relay.policy.ledgers import Amount, amount_of
from relay.policy.traffic import continued_by, continues
from relay.prices.pricing import Prices
from relay.spec.policy import COST, TOKENS
from relay.util.lru import Lru

_USUAL_OUTPUT = 1000
_LONGEST_FIRST_OUTPUT = 16_384  # A higher cap is mostly the model's own, and tells nothing of the reply.
_UNKNOWN_HISTORY = 30_000  # This stands for a history that the provider has kept since before the run.
_UNKNOWN_COST = 10**15  # A million dollars leave no room for another call.
_USUAL_IMAGE_COST = 250_000_000  # An image is billed by what its request need not say.
_CACHE_LIFETIME = 300_000_000


@dataclass(slots=True)
class Prompt:
    """A call that has no reply yet."""

    call: ModelCall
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
    """Owns what this run's calls have shown."""

    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._precedents: Lru[_Kind, _Precedent] = Lru(256)
        self._histories: Lru[tuple[str, str], Usage] = Lru(10_000)  # those that providers keep
        self._cached: Lru[tuple[str, bytes], tuple[int, int]] = Lru(4096)  # tokens and time, by a prompt's opening

    def of_call(self, prompt: Prompt, so_far: Usage) -> Amount:
        """Return all that a call in flight may use. `so_far` is what its stream has told."""
        kind = self._kind_of(prompt.call.request)
        precedent = self._precedents.get(kind)
        hidden = precedent.hidden_tokens if precedent else _UNKNOWN_HISTORY * kind.has_unknown_history
        usage = so_far if so_far.prompt else self._input(prompt, hidden)
        output = max(_expected_output(prompt.call.request, precedent), 2 * (so_far.completion or 0))
        usage = replace(usage, completion=min(output, kind.output_cap or output))
        return Amount({COST: self._cost(prompt.call, usage, precedent), TOKENS: _tokens(usage)})

    def of_uncounted(self, prompt: Prompt, reply: Reply) -> Usage:
        """Fill in the counts that a call has ended without. They become spend, so nothing is added for doubt.

        Some streams open with counts, and tell their true output only at their end.
        """
        told = self._input(prompt, 0) if reply.usage.prompt is None else reply.usage
        return replace(told, completion=max(reply.usage.completion or 0, reply.message.weight // BYTES_A_TOKEN))

    def usual_output(self, request: Request) -> int:
        if request.side == "embedding":
            return 0
        precedent = self._precedents.get(kind := self._kind_of(request))
        return precedent.longest_output if precedent else min(kind.output_cap or _USUAL_OUTPUT, _USUAL_OUTPUT)

    def learn(self, prompt: Prompt, call: ModelCall) -> None:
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

    def _cost(self, call: ModelCall, usage: Usage, precedent: _Precedent | None) -> int:
        charges = self._prices.of_call(replace(call, reply=replace(call.reply, usage=usage))).charges
        if any(each.is_unpriced for each in charges):  # Its reply may name a priced model, or report the cost.
            rate = precedent.cost_a_token if precedent else None
            return _UNKNOWN_COST if rate is None else min(round(rate * _tokens(usage)), _UNKNOWN_COST)
        fees = precedent.fees if precedent else _USUAL_IMAGE_COST * (call.request.side == "image generation")
        return amount_of(charges)[COST] + fees

    def _input(self, prompt: Prompt, hidden_tokens: int) -> Usage:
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


def _expected_output(request: Request, precedent: _Precedent | None) -> int:
    if request.side == "embedding":
        return 0
    if precedent:
        return max(2 * precedent.longest_output, _USUAL_OUTPUT)
    return min(output_cap(request.parameters) or _USUAL_OUTPUT, _LONGEST_FIRST_OUTPUT)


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
