"""The rates in force for a model, with their source and date."""

from datetime import datetime

from genai_prices.types import ModelPrice

from relay.prices.catalogue import PriceList, find_listing, price_lists, start_dates, steps_of
from relay.prices.plain import rate_at
from relay.prices.pricing import Prices
from relay.prices.source import package_version
from relay.util.clock import moment
from relay.util.structs import Struct

_MILLION_TOKENS = "_mtok"


class Source(Struct):
    name: str
    date: str  # when it was fetched, or else the last change of a price that it knows
    models: int


class Quote(Struct):
    """Rates are dollars a million tokens, unless their names end in another unit."""

    model: str
    source: str | None = None
    date: str | None = None
    listed_as: str | None = None
    rates: dict[str, float] = {}
    variants: dict[str, dict[str, float]] = {}  # the rates that differ, by when they apply


def sources(prices: Prices, at: datetime) -> list[Source]:
    return [_source(each, at) for each in price_lists(prices.stamp)]


def quote(prices: Prices, model: str, at: datetime) -> Quote:
    if configured := prices.configured_rates(model):
        return Quote(model, "[prices] in config.toml", rates=dict(configured))
    listing = find_listing(prices.stamp, model) or find_listing(prices.stamp, model, "aws")
    if listing is None:
        return Quote(model)
    info, source = listing.model, _source(listing.source, at)
    standard = info.get_prices(at)
    rates, variants = _rates(standard, 0), {}
    for start in sorted({tier.start for rate in vars(standard).values() for tier in getattr(rate, "tiers", ())}):
        variants[f"prompt over {start:,} tokens"] = _rates(standard, start + 1)
    for variant in info.price_variants or ():
        variants[", ".join(f"{key} {value}" for key, value in variant.when.items())] = _rates(
            info.get_prices(at, variant.when), 0
        )
    differing = {
        when: {key: rate for key, rate in own.items() if rate != rates.get(key)} for when, own in variants.items()
    }
    variants = {when: own for when, own in differing.items() if own}
    return Quote(model, source.name, source.date, f"{listing.provider.id}/{info.id}", rates, variants)


def _source(price_list: PriceList, at: datetime) -> Source:
    models = [model for provider in price_list.snapshot.providers for model in provider.models]
    if update := price_list.update:
        return Source(update.origin, moment(update.at).date().isoformat(), len(models))
    latest = max((day for model in models for day in start_dates(model) if day <= at.date()), default=None)
    return Source(f"genai-prices {package_version()}", latest.isoformat() if latest else "", len(models))


def _rates(price: ModelPrice, prompt: int) -> dict[str, float]:
    listed = {key: rate for key, rate in vars(price).items() if rate is not None}
    return {key.removesuffix(_MILLION_TOKENS): float(rate_at(steps_of(rate), prompt)) for key, rate in listed.items()}
