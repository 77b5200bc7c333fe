"""Remembers the plain rates of the models in use from run to run, so that most runs never load the price lists."""

import contextlib
from datetime import date
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any

from relay.model.messages import digest
from relay.prices.plain import Card, Wanted
from relay.util.files import data_folder, write_atomically
from relay.util.jsonio import dumps, loads
from relay.util.lru import Lru

_MOST_CARDS = 200


class Cards:
    """Owns the cards of one state of the lists. The file is only a cache: without it, they are made again."""

    def __init__(self, stamp: str, *, saves: bool) -> None:
        self._stamp = stamp
        self._saves = saves

    def of(self, wanted: Wanted) -> Card:
        key = digest(list(wanted)).hex()  # names and hosts stay in the store, from which they can be removed
        if (card := self._known.get(key)) is None:
            from relay.prices.catalogue import has_lists_of
            from relay.prices.listed import card_for

            card = self._known.put(key, card_for(self._stamp, wanted))
            if self._saves and has_lists_of(self._stamp):
                self._save()
        return card

    @cached_property
    def _known(self) -> Lru[str, Card]:
        known: Lru[str, Card] = Lru(_MOST_CARDS)
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError, ArithmeticError):
            for key, *stored in loads(_path().read_bytes())[self._stamp]:
                known.put(key, _card_from(*stored))
        return known

    def _save(self) -> None:
        cards = [[key, card.is_listed, _storable_periods(card)] for key, card in self._known.items()]
        with contextlib.suppress(OSError):
            write_atomically(_path(), [dumps({self._stamp: cards})])


def _path() -> Path:
    return data_folder() / "rates.cache"


def _storable_periods(card: Card) -> list[Any]:
    return [
        [start.isoformat(), {name: [[above, str(rate)] for above, rate in steps] for name, steps in rates.items()}]
        for start, rates in card.periods
    ]


def _card_from(is_listed: bool, stored: list[Any]) -> Card:
    periods = []
    for start, rates in stored:
        read = {name: [(int(above), Decimal(rate)) for above, rate in steps] for name, steps in dict(rates).items()}
        periods.append((date.fromisoformat(start), read))
    return Card(is_listed, periods)
