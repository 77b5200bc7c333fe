"""Prices a call from the price lists: the installed genai-prices, and the data that `relay prices update` kept.

Loading genai-prices is slow, so this module is imported only for a call that `plain` cannot price.
"""

import contextlib
import functools
import logging
import re
from collections.abc import Iterator
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import NamedTuple

import genai_prices
from genai_prices import data_snapshot, data_units, types, units
from genai_prices.types import ModelPrice, TieredPrices, calc_unit_price

from relay.model.money import Charge
from relay.model.usage import Usage
from relay.prices.plain import ANYWHERE, PLAIN_RATES, STANDARD_TIERS, ListedRates, PlainRates, Steps, Wanted
from relay.prices.source import Update, kept_update, package_version, stamp_with, update_path
from relay.util.jsonio import loads
from relay.util.structs import Struct, replace

log = logging.getLogger("relay")
# A resource's path, Bedrock's ARN of a model, and Claude Code's mark of a long context.
_DECORATION = re.compile(r"^(?:.*/)?models/|^arn:.*/|\[\w+\]$")
_MAKERS = ("openai", "google")  # whose models' names do not all tell the maker
_FEES = {"web_searches": "web searches", "storage_searches": "file searches"}
_HALF_PRICE_TIERS = ("flex", "batch")
_NOT_PLAIN = ("requests", "text", "reasoning")  # parts of the names of rates that plain counts would meet
# These are in the providers' price lists, and not in genai-prices.
_REGIONAL_PREMIUM = 1.1  # Anthropic's inference in the US, and Claude on Vertex's regional endpoints
_NO_VERTEX_PREMIUM = re.compile(r"claude-(?:3|4-|\w+-4-[01]$)")  # it came with Sonnet 4.5
_LONG_WRITE_PREMIUM = 2  # OpenAI's twelve-hour cache writes, over the input rate
_MODALITIES = ("audio", "image", "video")


class PriceList(NamedTuple):
    snapshot: data_snapshot.DataSnapshot
    update: Update | None  # None for the installed package's


class Listing(NamedTuple):
    provider: types.Provider
    model: types.ModelInfo
    source: PriceList


def conditions_of(model: types.ModelInfo) -> list[types.StartDateConstraint | types.TimeOfDateConstraint]:
    """Return the days and times of day at which its standard price changes."""
    return [each.constraint for each in model.prices if each.constraint] if isinstance(model.prices, list) else []


def start_dates(model: types.ModelInfo) -> list[date]:
    return [each.start_date for each in conditions_of(model) if isinstance(each, types.StartDateConstraint)]


def parse_prices(data: bytes | str) -> data_snapshot.DataSnapshot:
    """Parse price data, or raise ValueError. genai-prices' public reader would fetch it, so this uses a private one."""
    payload = loads(data)
    own_units, providers = (
        (payload.get("units"), payload.get("providers")) if isinstance(payload, dict) else ({}, payload)
    )
    if not (isinstance(providers, list) and isinstance(own_units, dict | None)):
        raise ValueError('it is neither a list of providers nor an object with "providers"')
    try:
        registry = units.UnitRegistry({**data_units.unit_data, **(own_units or {})})
        return data_snapshot.DataSnapshot(types._providers_from_raw(providers, registry), True, _registry=registry)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"genai-prices {package_version()} cannot read it: {error!r}") from None


@functools.lru_cache(maxsize=1)
def price_lists(stamp: str) -> list[PriceList]:
    """Return the lists, the newer first. A model that one lacks is looked for in the other."""
    data_snapshot.set_custom_snapshot(None)
    installed, update = PriceList(data_snapshot.get_snapshot(), None), kept_update()
    if update is None:
        return [installed]
    try:
        kept = PriceList(parse_prices(update_path().read_bytes().partition(b"\n")[2]), update)
    except (OSError, ValueError) as error:
        log.warning("%s is ignored: %s. Run relay prices update again.", update_path(), str(error).partition("\n")[0])
        return [installed]
    data_snapshot.set_custom_snapshot(kept.snapshot)  # for its units
    return [kept, installed] if update.over == package_version() else [installed, kept]


def has_lists_of(stamp: str) -> bool:
    """Tell whether the loaded lists are the stamp's. An update may be unreadable, or have come or gone since."""
    update = next((each.update for each in price_lists(stamp) if each.update), None)
    return stamp_with(update) == stamp


@functools.lru_cache(maxsize=256)
def find_listing(stamp: str, model: str, seller: str = "", upstream: str = "") -> Listing | None:
    for name, provider_id, url in _ways(_DECORATION.sub("", model), seller, upstream):
        for source in price_lists(stamp):
            with contextlib.suppress(LookupError):
                return Listing(*source.snapshot.find_provider_model(name, None, provider_id, url), source)
    return None


def _ways(model: str, seller: str, upstream: str) -> Iterator[tuple[str, str | None, str | None]]:
    """Yield the ways to look a model up. Whoever sold the call comes before whoever made the model."""
    if upstream:
        yield model, None, upstream
    if seller:
        yield model, seller, None
    yield model, None, None
    maker, _, bare = model.rpartition("/")
    if maker:
        yield bare, maker, None
        yield model, "openrouter", None
    elif "embedding" in model or "image" in model:
        yield from ((model, each, None) for each in _MAKERS)


class Tariff(Struct):
    """The rates that a call's speed, tier and region lead to."""

    standard: ModelPrice
    rates: ModelPrice
    factor: float = 1
    unknown: list[str] = []


def listing_for(stamp: str, wanted: Wanted) -> Listing | None:
    found = (find_listing(stamp, name, wanted.seller, wanted.upstream) for name in wanted.names)
    return next(filter(None, found), None)


def rates_for(stamp: str, wanted: Wanted) -> ListedRates:
    listing = listing_for(stamp, wanted)
    return ListedRates(listing is not None, plain_periods(listing, wanted.region) if listing else [])


def plain_periods(listing: Listing, region: str) -> list[tuple[date, PlainRates]]:
    """Return the rates from each day on, or none if a plain call's price ever depends on more than counts and day."""
    starts = start_dates(listing.model)
    if len(starts) < len(conditions_of(listing.model)):
        return []
    periods = []
    for start in sorted({date.min, *starts}):
        tariff = _tariff(listing, Usage(), region, datetime.combine(start, time(), UTC))
        listed = {name: rate for name, rate in vars(tariff.rates).items() if rate is not None}
        if tariff.factor != 1 or any(part in name for name in listed for part in _NOT_PLAIN):
            return []
        periods.append((start, {name: steps_of(listed[name]) for name in PLAIN_RATES if name in listed}))
    return periods


def steps_of(rate: Decimal | TieredPrices) -> Steps:
    if isinstance(rate, TieredPrices):
        return [(-1, rate.base), *((tier.start, tier.price) for tier in rate.tiers)]
    return [(-1, rate)]


def list_charges(line: Charge, listing: Listing | None, region: str, at: datetime) -> Iterator[Charge]:
    """Price an unpriced line of tokens, and add a line for any fees."""
    usage = line.usage
    tariff = _tariff(listing, usage, region, at) if listing else Tariff(ModelPrice(), ModelPrice())
    if listing is None:
        tariff.unknown = [name for _, _, name in _variants(usage)]
    yield _priced(line, listing, tariff) if listing else line
    fees = {name: _fee(tariff.rates, unit, usage.units[unit]) for unit, name in _FEES.items() if unit in usage.units}
    missing = (*(name for name, fee in fees.items() if fee is None), *tariff.unknown, *usage.unknown_charges)
    if fees or missing:
        yield Charge(line.model, "fees", dollars=sum(filter(None, fees.values())) or None, missing=missing)


def _priced(line: Charge, listing: Listing, tariff: Tariff) -> Charge:
    try:
        priced = _at_rates(line, listing, tariff.rates, tariff.factor)
        standard = None if tariff.rates is tariff.standard else _at_rates(line, listing, tariff.standard, 1).dollars
    except ValueError:
        return replace(line, basis="uncounted")
    return replace(priced, factor=round((priced.dollars or 0) / standard, 4) if standard else tariff.factor)


def _tariff(listing: Listing, usage: Usage, region: str, at: datetime) -> Tariff:
    standard = listing.model.get_prices(at)
    tariff, context = Tariff(standard, standard), {}
    for key, value, name in _variants(usage):
        if listing.model.get_prices(at, {key: value}) != standard:
            context[key] = value
        else:
            tariff.unknown.append(name)
            tariff.factor *= 0.5 if value in _HALF_PRICE_TIERS else 1  # so that it stays a floor
    tariff.rates = listing.model.get_prices(at, context)
    is_vertex_claude = listing.provider.id == "google" and listing.model.id.startswith("claude")
    has_vertex_premium = is_vertex_claude and not _NO_VERTEX_PREMIUM.match(listing.model.id)
    if usage.region == "us" or (has_vertex_premium and region not in ANYWHERE):
        tariff.factor *= _REGIONAL_PREMIUM
    elif usage.region not in ANYWHERE:
        tariff.unknown.append(f"the region {usage.region}")
    return tariff


def _variants(usage: Usage) -> Iterator[tuple[str, str, str]]:
    if usage.speed not in STANDARD_TIERS:
        yield "speed", usage.speed, f"{usage.speed} mode"
    if (tier := usage.service_tier) not in STANDARD_TIERS:
        yield "processing" if tier == "batch" else "service_tier", tier, f"the {tier} tier"


def _at_rates(line: Charge, listing: Listing, rates: ModelPrice, factor: float) -> Charge:
    """Price a line's counts, or raise ValueError if they contradict each other."""
    usage = line.usage
    counts, missing = _counts(usage), []
    for direction in ("input", "output"):
        # Google lists an audio rate only where it differs. Elsewhere audio costs many times what text does.
        has_rate = getattr(rates, f"{direction}_audio_mtok") is not None or listing.provider.id == "google"
        if not has_rate and (audio := counts.pop(f"{direction}_audio_tokens", 0)):
            counts[f"{direction}_tokens"] -= audio
            missing.append("audio tokens")
    if usage.cache_write_1h and rates.cache_write_1h_mtok is None:
        missing.append("the longer lifetime of its cache writes")
    price = rates.calc_price(genai_prices.Usage(**counts))
    long_writes = usage.cache_write_12h or 0  # counted as fresh input so far
    premium = _dollars(rates.input_mtok, long_writes, usage.prompt or 0, 10**6) * (_LONG_WRITE_PREMIUM - 1)
    total, prompt = float(price["total_price"]) + premium, float(price["input_price"]) + premium
    parts = replace(line, prompt_dollars=prompt * factor, completion_dollars=float(price["output_price"]) * factor)
    return replace(parts, basis="catalogue", dollars=total * factor, missing=tuple(dict.fromkeys(missing)))


def _counts(usage: Usage) -> dict[str, int]:
    prompt, completion, read = usage.prompt or 0, usage.completion or 0, usage.cache_read or 0
    counts = {
        "input_tokens": prompt,
        "output_tokens": completion,
        "cache_read_tokens": read,
        "cache_write_tokens": (usage.cache_write or 0) - (usage.cache_write_12h or 0),
        "cache_write_1h_tokens": usage.cache_write_1h or 0,
        "output_reasoning_tokens": min(usage.reasoning or 0, completion),
    }
    for modality in _MODALITIES:  # where it is not said how much of it was cached, as little as the counts allow
        overlap = usage.units.get(f"input_{modality}_tokens", 0) + read - prompt
        counts[f"cache_{modality}_read_tokens"] = max(0, overlap)
    return counts | {unit: number for unit, number in usage.units.items() if unit not in _FEES}


def _fee(rates: ModelPrice, unit: str, number: int) -> float | None:
    rate = getattr(rates, f"{unit}_kcount")
    return None if rate is None else _dollars(rate, number, 0, 1000)


def _dollars(rate: Decimal | TieredPrices | None, number: int, prompt: int, per: int) -> float:
    return float(calc_unit_price(rate, number, prompt, per))
