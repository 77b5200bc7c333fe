"""Finds a model in the price lists: the installed genai-prices, and the data that `relay prices update` kept."""

import contextlib
import functools
import logging
import re
from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

from genai_prices import data_snapshot, data_units, types, units

from relay.prices.source import Update, kept_update, package_version, stamp_with, update_path
from relay.util.jsonio import loads

log = logging.getLogger("relay")
# A resource's path, Bedrock's ARN of a model, and Claude Code's mark of a long context.
_DECORATION = re.compile(r"^(?:.*/)?models/|^arn:.*/|\[\w+\]$")
_MAKERS = ("openai", "google")  # whose models' names do not all tell the maker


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
