"""Lets work be done once for each distinct message."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain
from typing import Any, TypeVar

from relay.util.jsonio import Json

T = TypeVar("T")
MAY_CHANGE = 4  # An agent moves its cache markers among the last few messages, which changes them.
_WORTH_REMEMBERING = 12  # items
_LISTS_REMEMBERED = 24


class Shared(dict[str, Any]):
    """An object that recurs across captures, such as a message. One instance serves them all, so never change it."""

    __slots__ = ("cache", "digest")

    def __init__(self, value: Json, digest: bytes) -> None:
        super().__init__(value)
        self.digest = digest
        self.cache: dict[object, Any] = {}

    def __deepcopy__(self, _: object) -> "Shared":
        return self


def once(read: Callable[[Json], T], item: Json) -> T:
    """Return `read(item)`, which is worked out once for each distinct item."""
    if not isinstance(item, Shared):
        return read(item)
    if read not in item.cache:
        item.cache[read] = read(item)
    reading: T = item.cache[read]
    return reading


class Histories:
    """Remembers the latest histories that it has read, since the next request's is one of them and a little more."""

    def __init__(self) -> None:
        # Threads share it, and take an entry out to use it.
        self._latest: dict[object, tuple[list[Any], list[Any]]] = {}

    def read(self, read: Callable[[Any], Iterable[T]], items: list[Any]) -> list[T]:
        """Return all that `read` gives for each item, in order."""
        if len(items) < _WORTH_REMEMBERING or not isinstance(items[0], Shared):
            return list(chain.from_iterable(map(read, items)))
        key = read, id(items[0])
        known, results = self._latest.pop(key, ([], []))
        if items[: len(known)] != known:
            known, results = [], []
        lasting = max(len(known), len(items) - MAY_CHANGE)
        results += chain.from_iterable(map(read, items[len(known) : lasting]))
        whole = [*results, *chain.from_iterable(map(read, items[lasting:]))]
        self._latest[key] = items[:lasting], results
        for oldest in list(self._latest)[:-_LISTS_REMEMBERED]:
            self._latest.pop(oldest, None)
        return whole


_histories = Histories()


def once_each(read: Callable[[Json], Iterable[T]], items: Any) -> list[T]:
    """Return all that `read` gives for each object in a list. Any other value has none."""
    return _histories.read(_for_objects(read), items) if isinstance(items, list) else []


@cache
def _for_objects(read: Callable[[Json], Iterable[T]]) -> Callable[[Any], Iterable[T]]:
    return lambda item: once(read, item) if isinstance(item, dict) else ()
