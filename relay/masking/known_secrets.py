"""Remembers the credentials that a run has seen, which are secret wherever they turn up."""

import re
from collections.abc import Iterator, Mapping
from itertools import compress, count
from urllib.parse import quote

from relay.masking.shapes import TextRange, continues_a_word
from relay.masking.values import Holds, held_by, is_secret
from relay.util.jsonio import dumps_exact

_CREDENTIAL_VARIABLE = re.compile(r"(?:API_?KEY|_TOKEN|_SECRET|ACCESS_KEY|PASSWORD)$")
_PLACEHOLDERS = ("no-key-required", "sk-no-key-required", "your-api-key", "dummy-api-key")
_FEW = 16  # so few values are found sooner one by one
_BLOCK = 4
_NO_WORD_IS_LONGER = 20

_Place = tuple[str, int]  # a spelling, and the offset of a block in it


def credentials_in(environment: Mapping[str, str]) -> list[str]:
    return [value for name, value in environment.items() if _is_credential(name, value)]


def _is_credential(name: str, value: str) -> bool:
    if _CREDENTIAL_VARIABLE.search(name):
        return True
    holds = Holds.NOTHING if name == "PWD" else held_by(name)
    return is_secret(value, holds, may_be_a_word=False)


class Credentials:
    """Owns some secret values, and finds them in a time that does not grow with their number."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._known: dict[str, tuple[str, ...]] = {}  # each with its spellings, the least recently seen first
        self._by_block: dict[int, set[_Place]] = {}
        self._indexed: dict[str, list[tuple[int, _Place]]] = {}  # what `_by_block` has of each

    def learn(self, credential: str) -> bool:
        """Remember a credential, and tell whether it is new."""
        if spellings := self._known.pop(credential, None):
            self._known[credential] = spellings
            return False
        long_enough = len(credential) >= (8 if any(map(str.isdigit, credential)) else 12)
        if not long_enough or credential in _PLACEHOLDERS:
            return False
        escaped = dumps_exact(credential).decode()[1:-1]
        spellings = (credential, escaped, escaped.replace("/", "\\/"), quote(credential, safe="", errors="replace"))
        self._known[credential] = spellings = tuple(dict.fromkeys(spellings))
        self._indexed[credential] = [self._index(each, shift) for each in spellings for shift in range(_BLOCK)]
        if len(self._known) > self._capacity:
            self._forget(next(iter(self._known)))
        return True

    def _index(self, spelling: str, shift: int) -> tuple[int, _Place]:
        """Index a spelling by its least used block, since many keys open alike or end alike."""
        blocks = _blocks(spelling[shift:])
        number = min(range(len(blocks)), key=lambda each: len(self._by_block.get(blocks[each], ())))
        place = spelling, shift + number * _BLOCK
        self._by_block.setdefault(blocks[number], set()).add(place)
        return blocks[number], place

    def _forget(self, credential: str) -> None:
        del self._known[credential]
        for block, place in self._indexed.pop(credential):
            places = self._by_block.pop(block, set())
            places.discard(place)
            if places:
                self._by_block[block] = places

    def find(self, text: str) -> Iterator[TextRange]:
        search = self._search_each if len(self._known) <= _FEW else self._search_by_block
        for start, end in search(text):
            if end - start > _NO_WORD_IS_LONGER or not _is_part_of_a_word(text, start, end):
                yield start, end

    def _search_each(self, text: str) -> Iterator[TextRange]:
        for spellings in self._known.values():
            for spelling in spellings:
                start = text.find(spelling)
                while start >= 0:
                    yield start, start + len(spelling)
                    start = text.find(spelling, start + len(spelling))

    def _search_by_block(self, text: str) -> Iterator[TextRange]:
        """Search by the index. Wherever a value stands, one of its four indexed blocks starts at a multiple of four."""
        blocks = _blocks(text)
        for number in compress(count(), map(self._by_block.__contains__, blocks)):
            for spelling, offset in self._by_block[blocks[number]]:
                start = number * _BLOCK - offset
                if start >= 0 and text.startswith(spelling, start):
                    yield start, start + len(spelling)


def _blocks(text: str) -> memoryview:
    """Give each four characters as one number."""
    whole = len(text) - len(text) % _BLOCK
    return memoryview(text.encode("ascii", "replace"))[:whole].cast("I")


def _is_part_of_a_word(text: str, start: int, end: int) -> bool:
    """Tell whether a match is only part of a longer word, as postgres1 is of postgres15."""
    is_option_value = text[max(0, start - 3) : start - 1] == " -"  # joined to its option's letter
    joins_before = text[start].isalnum() and continues_a_word(text, start) and not is_option_value
    following = text[end : end + 1]
    return joins_before or (text[end - 1].isalnum() and following.isascii() and following.isalnum())
