"""What a period cost, and where."""

from dataclasses import dataclass

from relay.query import listing
from relay.query.reader import Reader
from relay.store.sessions import Filter

_COSTLIEST = 6


@dataclass
class Overview:
    total: listing.UsageRow
    days: list[listing.UsageRow]
    projects: list[listing.UsageRow]
    models: list[listing.UsageRow]
    dearest: list[listing.SessionRow]


def overview_of(reader: Reader, chosen: Filter) -> Overview:
    database, prices = reader.database, reader.prices
    days, total = listing.usage_rows(database, prices, "day", chosen)
    projects, models = (listing.usage_rows(database, prices, by, chosen)[0] for by in ("project", "model"))
    return Overview(total, days, projects, models, listing.costliest_rows(database, prices, chosen, _COSTLIEST))
