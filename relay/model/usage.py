"""Describes what a provider says that a call used."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from relay.util.structs import Struct, replace

N = TypeVar("N", int, float)


def known_sum(first: N | None, second: N | None) -> N | None:
    if first is None:
        return second
    return first if second is None else first + second


class Usage(Struct, frozen=True):
    """Counts a call's tokens.

    None is unknown, not zero. `prompt` includes the cache; `completion` includes reasoning.
    """

    prompt: int | None = None
    completion: int | None = None
    cache_read: int | None = None
    cache_write: int | None = None
    cache_write_5m: int | None = None
    cache_write_1h: int | None = None
    cache_write_12h: int | None = None
    reasoning: int | None = None
    web_searches: int | None = None
    reported_cost: float | None = None
    service_tier: str = ""
    speed: str = ""
    region: str = ""
    units: Mapping[str, int] = {}  # what else is billed, by genai-prices' names for it
    unknown_charges: tuple[str, ...] = ()  # what was used, and is billed by something that the reply does not say
    is_output_partial: bool = False  # `completion` was counted before the reply had ended
    is_waived: bool = False  # the provider counts it, and charges nothing

    @property
    def long_cache_write(self) -> int:
        return (self.cache_write_1h or 0) + (self.cache_write_12h or 0)

    def negated(self) -> "Usage":
        tokens: dict[str, Any] = {name: -value for name in _TOKENS if (value := getattr(self, name))}
        return replace(self, **tokens)


class Bill(Struct, frozen=True):
    """One of several passes within a call, each billed at the rates of its own model."""

    purpose: str
    model: str  # empty for the call's own
    usage: Usage


NO_USAGE = Usage()
_TOKENS = ("prompt", "completion", "cache_read", "cache_write", "cache_write_5m", "cache_write_1h", "cache_write_12h")


def with_tokens_of(usage: Usage, bills: Iterable[Bill]) -> Usage:
    """Return `usage`, with the tokens of all these bills in place of its own."""
    sums: dict[str, Any] = dict.fromkeys(_TOKENS)
    for bill in bills:
        sums = {name: known_sum(total, getattr(bill.usage, name)) for name, total in sums.items()}
    return replace(usage, **sums)
