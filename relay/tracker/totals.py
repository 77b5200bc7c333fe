"""The agent's own totals: tokens that no call has, and dollars for a model that has no list price.

A total runs from the session's start, so only what the trace lacks of it is added. That is spread over the calls
that it stands for, so that each day gets its part, and no sum is priced as one very long prompt.
"""

from collections import Counter, defaultdict

from relay.model.entries import Total
from relay.model.messages import Reply, Request
from relay.model.money import Pricing
from relay.model.observations import LOG, Decoded
from relay.model.spans import NO_INPUT, AgentTotal, Correction, ModelCall
from relay.model.trace import ForgottenError, Totals
from relay.model.usage import Usage
from relay.tracker.spans import Conversation, SpanKey, Spans
from relay.util.jsonio import Json, present
from relay.util.structs import Struct, field, replace

# Roughly what each kind of token costs, against a fresh one. They only ever split a figure among calls.
_WEIGHTS = {"fresh": 1, "read": 0.1, "written": 1.25, "completion": 5}
_CALLS = "calls"
_MOST_MADE_UP_CALLS = 1000


class _Counted(Struct):
    uncounted: list[ModelCall] = []  # whose tokens are in a total
    counted: Counter[str] = field(default_factory=Counter)  # by other calls, and not yet set against a total
    totalled: dict[str, Counter[str]] = {}  # by model


class _Unlisted(Struct):
    """A model with no list price."""

    unpriced: list[ModelCall] = []
    priced_weight: float = 0
    priced_dollars: float = 0
    has_pruned_calls: bool = False


class AgentTotals:
    """Owns what the trace has counted of each conversation and model."""

    def __init__(self, spans: Spans) -> None:
        self._spans = spans
        self._conversations: defaultdict[str | None, _Counted] = defaultdict(_Counted)  # None: side calls
        self._unlisted: defaultdict[str, _Unlisted] = defaultdict(_Unlisted)

    def note_call(self, conversation: Conversation, call: ModelCall) -> None:
        counted = self._conversations[None if call.side else conversation.agent_id]
        if call.reply.is_in_a_total:
            counted.uncounted.append(call)
        elif call.reply.usage.prompt is not None:
            counted.counted.update(_tokens(call.reply.usage) | {_CALLS: 1})
        if [each.basis for each in call.pricing.listed] == ["unpriced"]:
            self._unlisted[call.request.model or call.model].unpriced.append(call)

    def prune(self) -> None:
        """Forget the unpriced calls. Of those that wait for their tokens, keep copies with no content."""
        for model in self._unlisted.values():
            model.has_pruned_calls |= bool(model.unpriced)
            model.unpriced = []
        request, reply = Request(), Reply()
        for counted in self._conversations.values():
            counted.uncounted = [
                replace(call, request=request, input=NO_INPUT, opening=(request, NO_INPUT), reply=reply, tools=[])
                for call in counted.uncounted
            ]

    def take(self, decoded: Decoded, conversation: Conversation, total: Total) -> None:
        usage = Usage(total.prompt_tokens, total.completion_tokens, total.cache_read, total.cache_write)
        if total.counts_tokens:
            corrections = self._count_tokens(decoded, conversation, total, usage)
        else:
            corrections = self._price_unlisted(total, usage)
        if not corrections:
            return
        mark = AgentTotal(name="the agent's own total", started=decoded.at, data={}, corrections=corrections)
        added = Totals()
        added.add_total(mark)
        mark.data = _described(total, added)
        mark.side_calls = added.model_calls if total.is_of_side_calls else 0
        self._spans.add_mark(conversation, mark, SpanKey("agent total", decoded.at, total.model))
        self._spans.trace.totals.add_total(mark)

    def _count_tokens(
        self, decoded: Decoded, conversation: Conversation, total: Total, usage: Usage
    ) -> list[Correction]:
        counted = self._conversations[None if total.is_of_side_calls else conversation.agent_id]
        whole = Counter(_tokens(usage) | {_CALLS: total.calls})
        grown = whole - counted.totalled.setdefault(total.model, Counter())
        counted.totalled[total.model] |= whole
        lacking = grown - counted.counted
        counted.counted -= grown
        number = lacking.pop(_CALLS, 0) or len(counted.uncounted) or 1
        if not lacking:
            return []
        calls, counted.uncounted = counted.uncounted[:number], counted.uncounted[number:]
        unseen = ModelCall(name="", started=decoded.at, owner=self._spans.trace.owner, seen_by=(LOG,))
        calls += [unseen] * min(number - len(calls), _MOST_MADE_UP_CALLS)
        rate = None if total.dollars is None else total.dollars / _weight(whole)
        corrections = []
        for place, call in enumerate(calls):
            share = {kind: (amount + place) // len(calls) for kind, amount in lacking.items()}
            request, reply = Request(model=total.model), Reply(usage=_usage(share), model=total.model)
            revised = replace(call, request=request, reply=reply, upstream=total.upstream, provider=total.provider)
            corrections.append(self._correction(call, revised, None if rate is None else rate * _weight(share)))
        return corrections

    def _price_unlisted(self, total: Total, usage: Usage) -> list[Correction]:
        """Spread the agent's figure over the unpriced calls. It may cover more, such as the original of a fork."""
        model, covered = self._unlisted[total.model], _weight(_tokens(usage))
        if model.has_pruned_calls and total.dollars is not None:
            raise ForgottenError(f"the calls of {total.model}")
        weights = [_weight(_tokens(call.reply.usage)) for call in model.unpriced]
        due = sum(weights)
        if total.dollars is None or not 0 < due <= covered * (1 + 1e-9):
            return []
        if model.priced_weight + due > covered * (1 + 1e-9):  # the agent began to count again
            model.priced_weight = model.priced_dollars = 0
        model.priced_weight += due
        dollars = max(0, total.dollars * min(1, model.priced_weight / covered) - model.priced_dollars)
        model.priced_dollars += dollars
        calls, model.unpriced = model.unpriced, []
        for call, weight in zip(calls, weights, strict=True):
            call.agent_cost = dollars * weight / due
            self._spans.revise(call)
        return [self._correction(call, call, call.agent_cost) for call in calls]

    def _correction(self, call: ModelCall, revised: ModelCall, agent_cost: float | None) -> Correction:
        revised = replace(revised, agent_cost=agent_cost)
        old, new = call.pricing, self._spans.price(revised)
        listed = (*new.listed, *(each.taken_back() for each in old.listed))
        charges = (*new.charges, *(each.taken_back() for each in old.charges))
        return Correction(revised, Pricing(listed, charges))


def _described(total: Total, added: Totals) -> Json:
    described: Json = {"model": total.model, "cost_usd": added.cost_usd, "cost_by_agent_usd": added.cost_by_agent_usd}
    if total.counts_tokens:
        described |= {"prompt_tokens": added.prompt_tokens, "completion_tokens": added.completion_tokens}
    return present(described | {"side_calls": added.model_calls if total.is_of_side_calls else None})


def _tokens(usage: Usage) -> dict[str, int]:
    read, written = usage.cache_read or 0, usage.cache_write or 0
    fresh = max(0, (usage.prompt or 0) - read - written)
    return {"fresh": fresh, "read": read, "written": written, "completion": usage.completion or 0}


def _usage(tokens: dict[str, int]) -> Usage:
    fresh, read, written, completion = (tokens.get(kind, 0) for kind in _WEIGHTS)
    return Usage(fresh + read + written, completion, read, written)


def _weight(tokens: dict[str, int]) -> float:
    return sum(weight * tokens.get(kind, 0) for kind, weight in _WEIGHTS.items())
