"""Remembers the plain rates of the models in use from run to run, so that most runs never load the price lists."""

import contextlib
import json
from functools import cached_property, lru_cache

from relay.model.messages import digest
from relay.prices.plain import ListedRates, Wanted
from relay.util.files import data_folder, write_atomically
from relay.util.jsonio import loads
from relay.util.lru import Lru
from relay.util.structs import convert

_MOST_MODELS = 200


class RateCache:
    """Owns the rates of one state of the lists. The file is only a cache: without it, they are made again."""

    def __init__(self, stamp: str, *, saves: bool) -> None:
        self._stamp = stamp
        self._saves = saves
        self._path = data_folder() / "rates.cache"
        self.of = lru_cache(_MOST_MODELS)(self._look_up)

    def _look_up(self, wanted: Wanted) -> ListedRates:
        key = digest(list(wanted)).hex()  # names and hosts stay in the store, from which they can be removed
        if (listed := self._known.get(key)) is None:
            from relay.prices.catalogue import has_lists_of, rates_for

            listed = self._known.put(key, rates_for(self._stamp, wanted))
            if self._saves and has_lists_of(self._stamp):
                self._save()
        return listed

    @cached_property
    def _known(self) -> Lru[str, ListedRates]:
        known: Lru[str, ListedRates] = Lru(_MOST_MODELS)
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
            for key, listed in convert(loads(self._path.read_bytes())[self._stamp], dict[str, ListedRates]).items():
                known.put(key, listed)
        return known

    def _save(self) -> None:
        with contextlib.suppress(OSError):
            write_atomically(self._path, [json.dumps({self._stamp: dict(self._known.items())}, default=str).encode()])
