"""Masks secrets in text, in time linear in its length: by shape, by the name or place they have, and by memory."""

import functools
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any
from urllib.parse import unquote

from relay.masking import assignments, shapes
from relay.masking.assignments import is_secret_field, placed_secrets
from relay.masking.known_secrets import Credentials
from relay.masking.shapes import KeyLines, Literals, TextRange, ascii_of, is_media, shaped_secrets
from relay.masking.values import Holds, held_by, is_distinctive
from relay.model.messages import MASK, STAND_IN
from relay.util.jsonio import Json, dumps_exact, loads
from relay.util.lru import Lru

_OPENINGS = Literals((*shapes.OPENINGS, *assignments.OPENINGS), is_lasting=True)
MOST_NAMED = 32
_SHORT = 64
_MOST_KEYS = 4096
_LONGEST_DISCOVERY = 4096
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,32}[mK]")
_JSON_SCALAR = re.compile(r'("(?:[^"\\]++|\\.)*+"|-?\d[\d.eE+-]*+)(\s*+[:,])?')
_NO_SCALAR = re.compile(r"\s*[\[{tfn]")
_NAMING_KEYS = ("name", "key", "parameterkey")
_VALUE_KEYS = ("value", "parametervalue")


class Masker:
    """Owns the user's patterns, the credentials that it was told of, and the values that it has masked."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self.discoveries = 0  # how many values it has begun to mask since it found them by a name or a place
        self.named: set[str] = set()  # the values that it has found so since `forget_named`, up to a limit
        self._credentials = Credentials(256)
        self._discovered = Credentials(4096)  # apart, so that a dump of passwords cannot push out the run's own key
        self._ids: Lru[str, bool] = Lru(4096)
        self.plain_keys: set[str] = set()  # the keys that are no secret, and say nothing of their values
        self._mask_short = functools.lru_cache(maxsize=4096)(self._mask_text)  # keys, roles and types recur

    def learn(self, credential: str) -> bool:
        """Mask this value from now on, and tell whether it is new."""
        if is_new := self._credentials.learn(credential):
            self._forget_results()
        return is_new

    def _forget_results(self) -> None:
        self._mask_short.cache_clear()
        self.plain_keys.clear()

    def forget_named(self) -> None:
        """Start a new list of named values. The earlier ones are still masked."""
        self.named.clear()
        self._mask_short.cache_clear()

    def note_id(self, value: str) -> None:
        """A session's id may be given to a name like SESSION_KEY. Masking it everywhere would split the session."""
        self._ids.put(value, True)

    def mask(self, text: str) -> str:
        return self._mask_short(text) if len(text) <= _SHORT else self._mask_text(text)

    def study(self, text: str) -> bool:
        """Learn the values that a text names, and tell whether any is new."""
        discoveries = self.discoveries
        self._mask_text(text)
        return self.discoveries > discoveries

    def mask_fields(self, fields: Json) -> Json:
        """Mask the values that their keys give away. What is within the others is left to `mask`."""
        if self.plain_keys.issuperset(fields):
            return fields
        self.plain_keys.update(filter(self._is_plain, fields) if len(self.plain_keys) < _MOST_KEYS else ())
        secret = [key for key, value in fields.items() if self._is_secret(_name_of(key, fields), value)]
        return fields | dict.fromkeys(secret, MASK) if secret else fields

    def _is_plain(self, key: str) -> bool:
        return len(key) <= _SHORT and not held_by(key) and key.lower() not in _VALUE_KEYS and self.mask(key) == key

    def mask_items(self, items: list[Any]) -> list[Any]:
        """Mask the items that earlier ones give away: an option's value, or the lines of a private key."""
        if str not in map(type, items):
            return items
        masked, key_lines, option = [], KeyLines(), ""
        for item in items:
            text = item if isinstance(item, str) else ""
            is_secret = text and (key_lines.is_key_line(text) or self._is_secret(option, text))
            masked.append(MASK if is_secret else item)
            option = text if text.startswith("--") else ""
        return masked

    def _is_secret(self, name: str, value: Any) -> bool:
        if is_secret := _is_secret_scalar(name, value):
            self._discover(str(value), held_by(name))
        return is_secret

    def _discover(self, value: str, holds: Holds) -> None:
        if len(value) > _LONGEST_DISCOVERY or MASK in value or self._ids.get(value) or not is_distinctive(value, holds):
            return
        self.discover(value)

    def discover(self, value: str) -> None:
        """Mask from now on a value that was found by its name or place."""
        if len(self.named) < MOST_NAMED:
            self.named.add(value)
        for spelling in (value, unquote(value)):
            if self._discovered.learn(spelling):
                self.discoveries += 1
                self._forget_results()

    def _mask_text(self, text: str) -> str:
        if _is_json(text):
            text = self._mask_json(text)
        else:
            text = _replace(text, self._find_beside_colours(text) if "\x1b[" in text else self._find(text))
        for pattern in self._patterns:
            text = _mask_matches(pattern, text)
        return text

    def _find(self, text: str) -> list[TextRange]:
        """Find every rule's opening in one pass, and try only the rules whose openings are there."""
        data = ascii_of(text)
        found = self._credentials.find(text, data)
        if len(text) < 8 or is_media(text):
            return found
        lowered_data = data.lower()
        openings = _OPENINGS.present_in(lowered_data)
        lowered = lowered_data.decode() if openings else ""
        for opening in openings:
            if opening in shapes.OPENINGS:
                found += shaped_secrets(text, opening)
            for (start, end), holds in placed_secrets(text, lowered, opening):
                self._discover(text[start:end], holds)
                found.append((start, end))
        return found + self._discovered.find(text, data)

    def _find_beside_colours(self, text: str) -> Iterator[TextRange]:
        """grep --color puts its codes in the middle of a secret, or between a name and its value."""
        offsets, removed = [0], [0]
        for code in _COLOUR.finditer(text):
            offsets.append(code.start() - removed[-1])
            removed.append(removed[-1] + len(code[0]))
        for start, end in self._find(_COLOUR.sub("", text)):
            yield start + removed[bisect_right(offsets, start) - 1], end + removed[bisect_right(offsets, end - 1) - 1]
        yield from (span for opening in shapes.OPENINGS for span in shaped_secrets(text, opening))

    def _mask_json(self, text: str) -> str:
        """Mask JSON, such as a tool's arguments, so that it stays valid and keeps its layout. Escapes hide nothing."""
        key_lines = KeyLines()
        key = option = named = ""

        def mask_scalar(match: re.Match[str]) -> str:
            nonlocal key, option, named
            literal, sign = match[1], match[2] or ""
            value = loads(literal) if "\\" in literal else literal.strip('"')
            is_key = sign.endswith(":")
            name = "" if is_key else option or (named if key.lower() in _VALUE_KEYS else key)
            masked = MASK if key_lines.is_key_line(value) or self._is_secret(name, value) else self.mask(value)
            if not is_key:
                named = value if key.lower() in _NAMING_KEYS else named
            is_given_directly = is_key and not _NO_SCALAR.match(text, match.end())
            key, option = value if is_given_directly else "", value if sign and value.startswith("--") else ""
            return match[0] if masked == value else dumps_exact(masked).decode() + sign

        return _JSON_SCALAR.sub(mask_scalar, text)


def _mask_matches(pattern: re.Pattern[str], text: str) -> str:
    """Mask what a user's pattern matches. A stand-in stays whole, though the pattern may fit its digits."""
    pieces = [pattern.sub(_mask_match, piece) for piece in STAND_IN.split(text)]
    return "".join(chain.from_iterable(zip(pieces, [*STAND_IN.findall(text), ""], strict=True)))


def _mask_match(match: re.Match[str]) -> str:
    """A text may be masked again on its way out, and a user's pattern may fit the mask itself."""
    is_in_a_mask = MASK in match.string[max(0, match.end() - len(MASK)) : match.start() + len(MASK)]
    return MASK if match[0] and not is_in_a_mask else match[0]


def _is_json(text: str) -> bool:
    if not text.startswith(("{", "[")):
        return False
    try:
        loads(text)
    except ValueError:
        return False
    return True


def _name_of(key: str, fields: Json) -> str:
    """Return the name of a field's value. In {"name": "DB_PASSWORD", "value": ...}, a neighbour has it."""
    if key.lower() not in _VALUE_KEYS:
        return key
    names = (value for each, value in fields.items() if each.lower() in _NAMING_KEYS and isinstance(value, str))
    return next(names, key)


def _is_secret_scalar(name: str, value: Any) -> bool:
    is_scalar = type(value) in (str, int)
    return is_scalar and len(name) <= _SHORT and bool(held_by(name)) and is_secret_field(name, str(value))


def _replace(text: str, spans: Iterable[TextRange]) -> str:
    parts, at = [], 0
    for start, end in sorted(spans):
        if start >= at:
            parts += [text[at:start], MASK]
        at = max(at, end)
    return "".join([*parts, text[at:]]) if parts else text
