"""Parses a request without parsing again the messages and tools that earlier requests held.

An agent's request is mostly its last one, byte for byte. So at each item of a top-level list, the bytes that followed
the previous item last time are tried first: comparing them costs far less than parsing them.
"""

import hashlib
import json
import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from relay.config.settings import MIB
from relay.util.jsonio import Json, loads
from relay.util.lru import Lru

_PUNCTUATION = re.compile(rb"[ \t\r\n]*([{}\[\],:]?)[ \t\r\n]*")
_scan = json.JSONDecoder().raw_decode
_OPENING = 48
_FIRST_WINDOW = 8192
_LARGE_ITEM = 65_536  # of which a hash is kept, and no second copy
_ALWAYS_KEPT = 6 * MIB
_NEVER_MORE = 256 * MIB
_STALE_AFTER_REQUESTS = 100

_Place = tuple[int, bytes]  # the item before, and how this one opens


@dataclass(slots=True)
class _Item:
    size: int
    witness: bytes  # its bytes, or their hash
    value: Any
    used_by: int = 0  # the latest request that held it

    @property
    def weight(self) -> int:
        return self.size + 300

    def is_at(self, body: bytes, at: int) -> bool:
        if self.size < _LARGE_ITEM:
            return body.startswith(self.witness, at)
        return hashlib.sha256(memoryview(body)[at : at + self.size]).digest() == self.witness


class _Items:
    """A cache of one size would keep nothing of a history that is larger, since each request reads it from the start.

    So an item that has come twice stays for as long as requests go on holding it. Most others never come again.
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
    def __init__(self, keep: Callable[[Any], Any]) -> None:
        """`keep` turns a parsed value into the one to use, now and whenever its bytes come again."""
        self._keep = keep
        self._items = _Items()

    def forget(self) -> None:
        self._items = _Items()

    def parse(self, body: bytes) -> Json | None:
        """None unless the body is a JSON object with something in it."""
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
        values, sign, at = [], b"", first
        while sign != b"]":
            place = previous, body[at : at + _OPENING]
            item = self._items.at(place, body, at) or self._items.add(place, self._read_item(body, at))
            values.append(item.value)
            previous = hash(item.witness)
            at += item.size
            sign, at = (b",", at + 1) if body.startswith(b",{", at) else _step(body, at, b",]")
        return values, at

    def _read_item(self, body: bytes, at: int) -> _Item:
        raw = body[at : _end_of_value(body, at)]
        witness = raw if len(raw) < _LARGE_ITEM else hashlib.sha256(raw).digest()
        return _Item(len(raw), witness, self._keep(loads(raw)))


def _end_of_value(body: bytes, at: int) -> int:
    """Looks at little more than the value, however long the body is. In Latin-1, offsets are those of the bytes."""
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
