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


def is_plain(usage: Usage) -> bool:
    has_standard_terms = usage.speed in STANDARD_TIERS and usage.service_tier in STANDARD_TIERS
    has_extras = usage.units or usage.unknown_charges or usage.cache_write_12h
    return has_standard_terms and usage.region in ANYWHERE and not has_extras


def plain_charge(line: Charge, listed: ListedRates, day: date) -> Charge | None:
    """Price an unpriced line whose usage is plain. Return None if these rates are not enough."""
    if not listed.is_listed:
        return line
    usage = line.usage
    rates = next((rates for start, rates in reversed(listed.periods) if start <= day), None)
    if rates is None or (usage.cache_write_1h and "cache_write_1h_mtok" not in rates):
        return None
    prompt = usage.prompt or 0
    of_prompt = sum(_dollars(rates.get(name, []), number, prompt) for name, number in _prompt_parts(usage, rates))
    of_completion = _dollars(rates.get("output_mtok", []), usage.completion or 0, prompt)
    parts = replace(line, prompt_dollars=float(of_prompt), completion_dollars=float(of_completion))
    return replace(parts, basis="catalogue", dollars=float(of_prompt + of_completion))


def _prompt_parts(usage: Usage, rates: PlainRates) -> list[tuple[str, int]]:
    """Tokens of a kind that has no rate of its own count as fresh input."""
    written_long = usage.cache_write_1h or 0
    cached = {
        "cache_read_mtok": usage.cache_read or 0,
        "cache_write_mtok": (usage.cache_write or 0) - written_long,
        "cache_write_1h_mtok": written_long,
    }
    parts = [(name, number) for name, number in cached.items() if name in rates]
    return [*parts, ("input_mtok", (usage.prompt or 0) - sum(number for _, number in parts))]


def _dollars(steps: Steps, tokens: int, prompt: int) -> Decimal:
    return rate_at(steps, prompt) * tokens / _MILLION


def rate_at(steps: Steps, prompt: int) -> Decimal:
    return next((rate for above, rate in reversed(steps) if prompt > above), Decimal(0))
