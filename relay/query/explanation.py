"""What went wrong in a session, where its tokens went, and why its cache missed."""

from dataclasses import dataclass

from relay.model.spans import ModelCall
from relay.model.trace import Trace
from relay.query.cache import CacheMiss, MissCause, by_cause, cache_misses
from relay.query.findings import Finding, findings_of
from relay.query.reader import Reader
from relay.query.token_breakdown import TokenShares, token_shares


@dataclass
class Explanation:
    session: str
    findings: list[Finding]
    tokens: TokenShares
    cache_miss_causes: list[MissCause]
    cache_misses: list[CacheMiss]
    calls_without_cache_counts: int
    lost_captures: int


def explanation_of(reader: Reader, trace: Trace) -> Explanation:
    adapter = reader.registry.adapters[trace.agent]
    answered = [call for call in trace.calls if call.ended and not (call.error or call.request.side)]
    has_counts = any(call.reply.usage.cache_read or call.reply.usage.cache_write for call in answered)
    misses = cache_misses(trace, reader.prices, adapter.uncached_prefixes)
    return Explanation(
        session=trace.id,
        tokens=token_shares(trace, adapter),
        findings=findings_of(trace, adapter),
        cache_miss_causes=by_cause(misses),
        cache_misses=misses,
        calls_without_cache_counts=len([call for call in answered if _lacks_cache_counts(call, has_counts)]),
        lost_captures=trace.lost_captures,
    )


def _lacks_cache_counts(call: ModelCall, session_has_some: bool) -> bool:
    return call.reply.usage.cache_read is None or not (session_has_some or call.has_providers_counts)
