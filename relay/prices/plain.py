"""The price of an ordinary call of plain text, found without genai-prices, which is slow to load and to ask."""

from datetime import date
from decimal import Decimal
from typing import NamedTuple

from relay.model.money import Charge
from relay.model.usage import Usage
from relay.util.structs import replace

STANDARD_TIERS = ("", "auto", "default", "standard", "on_demand")
ANYWHERE = ("", "global", "not_available")
PLAIN_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
_MILLION = 10**6
_FREE = Decimal(0)

Steps = list[tuple[int, Decimal]]  # a rate, by the size of prompt above which it applies; the lowest first
PlainRates = dict[str, Steps]


class Wanted(NamedTuple):
    """All that decides which of the lists' prices a call pays."""

    names: tuple[str, ...]  # of its model, the likeliest first
    seller: str
    upstream: str
    region: str


class ListedRates(NamedTuple):
    """What the lists say of one model, as far as plain calls go."""

    is_listed: bool
    periods: list[tuple[date, PlainRates]]  # each from its day on, the earliest first; empty if its rates are not plain


class Rate(NamedTuple):
    """Dollars a million tokens, for one call."""

    fresh: Decimal
    output: Decimal
    read: Decimal
    write: Decimal
    long_write: Decimal


def is_plain(usage: Usage) -> bool:
    has_standard_terms = usage.speed in STANDARD_TIERS and usage.service_tier in STANDARD_TIERS
    has_extras = usage.units or usage.unknown_charges or usage.cache_write_12h
    return has_standard_terms and usage.region in ANYWHERE and not has_extras


def plain_charge(line: Charge, listed: ListedRates, day: date) -> Charge | None:
    """Price an unpriced line whose usage is plain. Return None if these rates are not enough."""
    if not listed.is_listed:
        return line
    usage = line.usage
    rate = plain_rates(usage, listed, day)
    if rate is None:
        return None
    prompt, read, written_long = usage.prompt or 0, usage.cache_read or 0, usage.cache_write_1h or 0
    written = (usage.cache_write or 0) - written_long
    fresh = prompt - read - written - written_long
    of_cache = read * rate.read + written * rate.write + written_long * rate.long_write
    of_prompt = (fresh * rate.fresh + of_cache) / _MILLION
    of_completion = (usage.completion or 0) * rate.output / _MILLION
    parts = replace(line, prompt_dollars=float(of_prompt), completion_dollars=float(of_completion))
    return replace(parts, basis="catalogue", dollars=float(of_prompt + of_completion))


def plain_rates(usage: Usage, listed: ListedRates, day: date) -> Rate | None:
    """Return the rates for a prompt of this size on this day, or None if they are not enough for its usage."""
    rates = next((rates for start, rates in reversed(listed.periods) if start <= day), None)
    if rates is None or (usage.cache_write_1h and "cache_write_1h_mtok" not in rates):
        return None
    rate = {name: rate_at(steps, usage.prompt or 0) for name, steps in rates.items()}
    fresh = rate.get("input_mtok", _FREE)  # Tokens of a kind that has no rate of its own pay this one.
    cached = (rate.get(name, fresh) for name in ("cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok"))
    return Rate(fresh, rate.get("output_mtok", _FREE), *cached)


def rate_at(steps: Steps, prompt: int) -> Decimal:
    for above, rate in reversed(steps):
        if prompt > above:
            return rate
    return _FREE
