"""Remembers the credentials that a run has seen, which are secret wherever they turn up."""

import re
from collections.abc import Mapping
from itertools import chain
from urllib.parse import quote

from relay.masking.shapes import Literals, TextRange, continues_a_word
from relay.masking.values import Holds, held_by, is_secret
from relay.util.jsonio import dumps_exact

_CREDENTIAL_VARIABLE = re.compile(r"(?:API_?KEY|_TOKEN|_SECRET|ACCESS_KEY|PASSWORD)$")
_PLACEHOLDERS = ("no-key-required", "sk-no-key-required", "your-api-key", "dummy-api-key")
_FEW = 32  # so few credentials are indexed again in a moment
_NO_WORD_IS_LONGER = 20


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
        self._latest: list[str] = []  # the spellings that are indexed apart, since an index can only be made whole
        self._of_earlier, self._of_latest = Literals(()), Literals(())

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
        self._known[credential] = spellings
        if len(self._known) > self._capacity:
            del self._known[next(iter(self._known))]
        self._latest += spellings
        if len(self._latest) > _FEW * len(spellings):
            self._of_earlier, self._latest = Literals(chain.from_iterable(self._known.values())), []
        self._of_latest = Literals(self._latest)
        return True

    def find(self, text: str, data: bytes) -> list[TextRange]:
        """Return each place of a credential in a text, whose `ascii_of` is `data`."""
        found = []
        for spelling, start in self._of_earlier.find(data) + self._of_latest.find(data) if self._known else ():
            end = start + len(spelling)
            is_whole = len(spelling) > _NO_WORD_IS_LONGER or not _is_part_of_a_word(text, start, end)
            if is_whole and text.startswith(spelling, start):
                found.append((start, end))
        return found


def _is_part_of_a_word(text: str, start: int, end: int) -> bool:
    """Tell whether a match is only part of a longer word, as postgres1 is of postgres15."""
    is_option_value = text[max(0, start - 3) : start - 1] == " -"  # joined to its option's letter
    joins_before = text[start].isalnum() and continues_a_word(text, start) and not is_option_value
    following = text[end : end + 1]
    return joins_before or (text[end - 1].isalnum() and following.isascii() and following.isalnum())
