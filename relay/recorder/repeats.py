"""Parses a request without parsing again the messages and tools that earlier requests held.

An agent's request is mostly its last one, byte for byte. So at each item of a top-level list, the bytes that followed
the previous item last time are tried first: comparing them costs far less than parsing them. Items
that have come again are joined in chunks, so that a long history takes few comparisons.
"""

import hashlib
import json
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from relay.config.settings import MIB
from relay.util.jsonio import Json, loads
from relay.util.lru import Lru
from relay.util.structs import Struct

_PUNCTUATION = re.compile(rb"[ \t\r\n]*([{}\[\],:]?)[ \t\r\n]*")
_scan = json.JSONDecoder().raw_decode
_OPENING = 48
_CHUNK = 32
_FIRST_WINDOW = 8192
_LARGE_ITEM = 65_536  # of which a hash is kept, and no second copy
_ALWAYS_KEPT = 6 * MIB
_NEVER_MORE = 256 * MIB
_STALE_AFTER_REQUESTS = 100

_Place = tuple[int, bytes, int]  # the item before, how this one opens, and how many values it has


class _Item(Struct):
    """One value of a list, or a chunk of them."""

    size: int
    fingerprint: bytes  # its bytes, or their hash
    values: list[Any]
    last: int  # a hash of the last value's bytes
    used_by: int = 0  # the latest request that held it

    @property
    def weight(self) -> int:
        return self.size + 300

    @property
    def is_small_object(self) -> bool:
        return len(self.values) == 1 and self.size < _LARGE_ITEM and self.fingerprint.startswith(b"{")

    def is_at(self, body: bytes, at: int) -> bool:
        if self.size < _LARGE_ITEM or len(self.values) > 1:
            return body.startswith(self.fingerprint, at)
        return hashlib.sha256(memoryview(body)[at : at + self.size]).digest() == self.fingerprint


class _Items:
    """Remembers an item that has come twice for as long as requests go on holding it. Most others never come again.

    A cache of one size would keep nothing of a history that is larger, since each request reads it from the start.
    """

    def __init__(self) -> None:
        self._seen_once: Lru[_Place, _Item] = Lru(_NEVER_MORE)
        self._recurring: OrderedDict[_Place, _Item] = OrderedDict()
        self._recurring_weight = 0
        self._requests = 0

    def at(self, place: _Place, body: bytes, at: int) -> _Item | None:
        if (item := self._recurring.get(place)) and item.is_at(body, at):
            self._recurring.move_to_end(place)
        elif (item := self._seen_once.pop(place)) and item.is_at(body, at):
            self._drop(place)
            self._recurring[place] = item
            self._recurring_weight += item.weight
        else:
            return None
        item.used_by = self._requests
        return item

    def add(self, place: _Place, item: _Item) -> _Item:
        return self._seen_once.put(place, item, item.weight)

    def end_request(self, size: int) -> None:
        self._requests += 1
        self._seen_once.shrink_to(_ALWAYS_KEPT + 2 * size)
        while self._recurring_weight > _ALWAYS_KEPT:
            place, oldest = next(iter(self._recurring.items()))
            is_stale = self._requests - oldest.used_by > _STALE_AFTER_REQUESTS
            if not is_stale and self._recurring_weight <= _NEVER_MORE:
                return
            self._drop(place)

    def _drop(self, place: _Place) -> None:
        if item := self._recurring.pop(place, None):
            self._recurring_weight -= item.weight


class RepeatParser:
    """Owns the list items of earlier requests."""

    def __init__(self, keep: Callable[[Any], Any]) -> None:
        """`keep` turns a parsed value into the one to use, now and whenever its bytes come again."""
        self._keep = keep
        self._items = _Items()

    def forget(self) -> None:
        self._items = _Items()

    def parse(self, body: bytes) -> Json | None:
        """Return the body's JSON object, or None if it is no object or an empty one."""
        document: Json = {}
        try:
            sign, at = _step(body, 0, b"{")
            while sign != b"}":
                if not body.startswith(b'"', at):
                    return None
                end = _end_of_value(body, at)
                key = self._keep(loads(body[at:end]))
                document[key], at = self._value(body, _step(body, end, b":")[1], hash(key))
                sign, at = _step(body, at, b",}")
        except (ValueError, RecursionError):
            return None
        finally:
            self._items.end_request(len(body))
        return document if at == len(body) else None

    def _value(self, body: bytes, at: int, previous: int) -> tuple[Any, int]:
        if not (body.startswith(b"[", at) and body.startswith(b"{", first := _step(body, at, b"[")[1])):
            end = _end_of_value(body, at)
            return self._keep(loads(body[at:end])), end
        return self._list(body, first, previous)

    def _list(self, body: bytes, at: int, previous: int) -> tuple[list[Any], int]:
        """Return the items from `at` to the list's end, and the offset after that."""
        values: list[Any] = []
        repeated: list[tuple[_Place, int]] = []  # the latest objects that were known one by one, and their offsets
        sign = b""
        while sign != b"]":
            opening = body[at : at + _OPENING]
            place, chunk_place = (previous, opening, 1), (previous, opening, _CHUNK)
            item = self._items.at(chunk_place, body, at) or self._items.at(place, body, at)
            if item and item.is_small_object:
                repeated.append((chunk_place, at))
            else:
                repeated.clear()
            item = item or self._items.add(place, self._read_item(body, at))
            values += item.values
            previous = item.last
            at += item.size
            if len(repeated) == _CHUNK:
                chunk_place, start = repeated[0]
                self._items.add(chunk_place, _Item(at - start, body[start:at], values[-_CHUNK:], previous))
                repeated.clear()
            sign, at = (b",", at + 1) if body.startswith(b",{", at) else _step(body, at, b",]")
        return values, at

    def _read_item(self, body: bytes, at: int) -> _Item:
        raw = body[at : _end_of_value(body, at)]
        fingerprint = raw if len(raw) < _LARGE_ITEM else hashlib.sha256(raw).digest()
        return _Item(len(raw), fingerprint, [self._keep(loads(raw))], hash(fingerprint))


def _end_of_value(body: bytes, at: int) -> int:
    """Return where a value ends, reading little beyond it. In Latin-1, offsets are those of the bytes."""
    window = _FIRST_WINDOW
    while at + window < len(body):
        try:
            if (length := _scan(body[at : at + window].decode("latin-1"))[1]) < window - 2:  # else a number was cut
                return at + length
        except ValueError:
            pass
        window *= 8
    return at + _scan(body[at:].decode("latin-1"))[1]


def _step(body: bytes, at: int, allowed: bytes) -> tuple[bytes, int]:
    match = _PUNCTUATION.match(body, at)
    if not (match and match[1] and match[1] in allowed):
        raise ValueError(f"expected one of {allowed!r}")
    return match[1], match.end()
