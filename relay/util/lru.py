"""A mapping that forgets what was least recently used, once its entries weigh too much."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Lru(Generic[K, V]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._weight = 0
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def get(self, key: K) -> V | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: K, value: V, weight: int = 1) -> V:
        self.pop(key)
        self._entries[key] = value, weight
        self._weight += weight
        self.shrink_to(self._capacity)
        return value

    def shrink_to(self, weight: int) -> None:
        while self._weight > weight:
            self._weight -= self._entries.popitem(last=False)[1][1]

    def pop(self, key: K) -> V | None:
        if (entry := self._entries.pop(key, None)) is None:
            return None
        self._weight -= entry[1]
        return entry[0]

    def clear(self) -> None:
        self._entries.clear()
        self._weight = 0

    def newest_first(self) -> Iterator[V]:
        return (value for value, _ in reversed(self._entries.values()))

    def items(self) -> Iterator[tuple[K, V]]:
        return ((key, value) for key, (value, _) in self._entries.items())
