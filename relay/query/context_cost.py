"""What it cost to send each part of a session's requests, call after call."""

from dataclasses import dataclass, replace

from relay.model.spans import ModelCall
from relay.model.trace import Trace
from relay.prices.pricing import Prices
from relay.query.findings import dollars_of
from relay.query.requests import Part
from relay.query.weights import weighed_calls


@dataclass(slots=True)
class Carried:
    part: Part
    calls: int = 0
    tokens: float = 0
    dollars: float = 0


def carried_parts(trace: Trace, prices: Prices, period: range) -> list[Carried]:
    """A request's cached tokens are its first, so a part's place decides its rate."""
    carried: dict[bytes, Carried] = {}
    for call, sent in weighed_calls(trace):
        usage = call.reply.own_usage
        if call.started not in period or not (usage.prompt and sent.parts):
            continue
        scale = usage.prompt / (sum(weight for _, weight in sent.parts) + sent.rest)
        cached_rate, fresh_rate = _rates(call, prices)
        cached_left: float = usage.cache_read or 0
        for part, weight in sent.parts:
            tokens = weight * scale
            cached = min(tokens, cached_left)
            cached_left -= cached
            each = carried.get(part.key) or carried.setdefault(part.key, Carried(part))
            each.calls += 1
            each.tokens += tokens
            each.dollars += cached * cached_rate + (tokens - cached) * fresh_rate
    return list(carried.values())


def _rates(call: ModelCall, prices: Prices) -> tuple[float, float]:
    """Dollars a token. With only the provider's or the agent's sum to go by, every token has the same."""
    usage = replace(call.reply.own_usage, completion=0, reasoning=0, units={}, reported_cost=None)
    prompt, read = usage.prompt or 0, usage.cache_read or 0
    whole = prices.of_usage(call, usage)
    all_cached = prices.of_usage(call, replace(usage, cache_read=prompt, cache_write=0)) if read else whole
    if not (whole and all_cached):
        rate = dollars_of(call) / (prompt + (call.reply.own_usage.completion or 0))
        return rate, rate
    cached_rate = all_cached.total / prompt
    return cached_rate, (whole.total - read * cached_rate) / max(1, prompt - read)
