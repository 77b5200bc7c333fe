"""Lets work be done once for each distinct message."""

from collections.abc import Callable
from typing import Any, TypeVar

from relay.util.jsonio import Json

T = TypeVar("T")


class Shared(dict[str, Any]):
    """An object that recurs across captures, such as a message. One instance serves them all, so never change it."""

    __slots__ = ("cache", "digest")

    def __init__(self, value: Json, digest: bytes) -> None:
        super().__init__(value)
        self.digest = digest
        self.cache: dict[object, Any] = {}


def once(read: Callable[[Json], T], item: Json) -> T:
    """Return `read(item)`, which is worked out once for each distinct item."""
    if not isinstance(item, Shared):
        return read(item)
    if read not in item.cache:
        item.cache[read] = read(item)
    reading: T = item.cache[read]
    return reading
