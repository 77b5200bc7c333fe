"""Makes JSON fit to keep: masked, no deeper than the limit, and with one instance of each recurring part."""

import hashlib
import hmac
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from relay.config.settings import MIB
from relay.masking.secrets import Masker
from relay.model.messages import MASK
from relay.model.shared import Histories, Shared
from relay.util.jsonio import Json, dumps_exact
from relay.util.lru import Lru

_TOO_DEEP = "[cut: nested too deeply]"
_ENVELOPE_DEPTH = 4  # how far down in a payload a message list can be
_LONG_TEXT = 200
_ID_KEY = re.compile(r"(?:^|[_.-])(?i:id|uuid)$|[a-z](?:Id|ID|Uuid)$")
_TAGGED = re.compile(r"(.+)[0-9a-f]{10}")


class Sanitizer:
    """Owns the values that it has lately made fit to keep."""

    def __init__(self, masker: Masker | None, max_nesting: int, salt: bytes) -> None:
        self.new_bytes = 0  # of the values that it had not seen before, since `begin`
        self.cuts: list[str] = []  # why each value was cut, likewise
        self._masker = masker
        self._max_nesting = max_nesting
        self._salt = salt
        self._epoch = object()  # what was cleaned in an earlier one lacked a credential
        self._known: Lru[bytes, Any] = Lru(16 * MIB)
        self._long_texts: Lru[str, str] = Lru(4 * MIB)
        self._discoveries = 0  # how many the masker had made before any of those texts
        self._histories = Histories()
        self._undoing: list[Callable[[], object]] = []  # each forgets one value that was remembered since `begin`

    def begin(self) -> None:
        """Start on a capture."""
        self.new_bytes, self.cuts, self._undoing = 0, [], []
        if self._masker and self._masker.discoveries != self._discoveries:
            self._discoveries = self._masker.discoveries
            self._long_texts.clear()

    def begin_again(self) -> None:
        """Forget what was cleaned for this capture alone. Earlier messages stay as they were stored."""
        for undo in self._undoing:
            undo()
        self._histories = Histories()
        self.begin()

    def forget(self) -> None:
        self._epoch, self._histories = object(), Histories()
        self._known.clear()
        self._long_texts.clear()

    def text(self, text: str) -> str:
        """Mask a text. A long one is remembered, since a tool's result comes by itself and then in a message."""
        if len(text) < _LONG_TEXT:
            return self._masker.mask(text) if self._masker else text
        if (masked := self._long_texts.get(text)) is None:
            masked = self._long_texts.put(text, self._masker.mask(text) if self._masker else text, len(text) + 200)
            self.new_bytes += len(text)
        return masked

    def id(self, value: str) -> str:
        """Clean the id of a session, or of a part of one."""
        self.note_ids({"id": value})
        return str(self._distinct("id", value, self.text(value)))

    def note_ids(self, fields: Json) -> None:
        if self._masker:
            for key, value in fields.items():
                if key.endswith(("id", "Id", "ID")) and isinstance(value, str) and _ID_KEY.search(key):
                    self._masker.note_id(value)

    def is_clean(self, text: str) -> bool:
        return self._masker is None or self._masker.mask(text) == text

    def would_change(self, value: object) -> bool:
        """Tell whether masking would change a text, or an item that a list or an object holds directly."""
        if self._masker is None:
            return False
        if isinstance(value, dict):
            return all(isinstance(key, str) for key in value) and self.fields(value) is not value
        if isinstance(value, list):
            return self._masker.mask_items(value) != value
        return isinstance(value, str) and self.text(value) != value

    def fields(self, fields: Json) -> Json:
        """Mask by key an object whose values were each cleaned without their keys."""
        return self._masker.mask_fields(fields) if self._masker else fields

    def envelope(self, value: Any, depth: int = 0) -> Any:
        """Clean a value that is new as a whole, though its parts may not be."""
        if isinstance(value, dict) and depth < _ENVELOPE_DEPTH:
            if not depth:
                self.note_ids(value)
            return self._clean_fields(value, self.envelope, depth + 1)
        return self.part(value)

    def part(self, value: Any) -> Any:
        """Clean a value that may come again, or a list of such objects."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list) and set(map(type, value)) <= {Shared, dict}:
            return self._histories.read(self._item, value)
        return self._once(value) if isinstance(value, (dict, list)) else value

    def _item(self, item: Json) -> tuple[Json]:
        return (self._once(item),)

    def whole(self, value: Any) -> Any:
        """Clean a value that will not come again."""
        return self._clean(value, self._max_nesting)

    def _once(self, value: Any) -> Any:
        if not isinstance(value, Shared):
            return self._once_by_content(value)
        if self._epoch not in value.cache:  # its producer says that it is the same, so it need not be compared
            value.cache[self._epoch] = self._once_by_content(value)
            self._undoing.append(partial(value.cache.pop, self._epoch, None))
        return value.cache[self._epoch]

    def _once_by_content(self, value: Any) -> Any:
        try:
            serialised = dumps_exact(value)
        except RecursionError:
            return self._once(self.whole(value))
        key = hashlib.sha256(serialised).digest()
        if (known := self._known.get(key)) is not None:
            return known
        new_bytes = self.new_bytes + len(serialised)
        cleaned, self.new_bytes = self.whole(value), new_bytes
        if isinstance(cleaned, dict):
            cleaned = Shared(cleaned, key if cleaned == value else hashlib.sha256(dumps_exact(cleaned)).digest())
        self._undoing.append(partial(self._known.pop, key))
        return self._known.put(key, cleaned, len(serialised) + 500)

    def _clean(self, value: Any, depth_left: int) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if not isinstance(value, (dict, list)):
            return value
        if not depth_left:
            self.cuts.append(f"JSON nested deeper than {self._max_nesting} levels")
            return _TOO_DEEP
        if isinstance(value, list):
            items = self._masker.mask_items(value) if self._masker else value
            return [self._clean(item, depth_left - 1) for item in items]
        return self._clean_fields(value, self._clean, depth_left - 1)

    def _clean_fields(self, fields: Json, clean: Callable[[Any, int], Any], depth: int) -> Json:
        cleaned = {}
        has_plain_keys = self._masker is None or self._masker.plain_keys.issuperset(fields)
        for key, item in (fields if has_plain_keys else self.fields(fields)).items():
            if type(item) is not str:
                item = clean(item, depth)
            elif (masked := self.text(item)) is not item:
                item = self._distinct(key, item, masked)
            cleaned[key if has_plain_keys else self.text(key)] = item
        return cleaned

    def _distinct(self, key: str, original: Any, masked: Any) -> Any:
        """Tag a masked id, since ids that look like secrets must still differ, or their sessions would merge.

        The salt keeps a reader from checking guesses at the secret against its tag.
        """
        if not (isinstance(original, str) and masked != original and _ID_KEY.search(key)):
            return masked
        if (tagged := _TAGGED.fullmatch(original)) and MASK in original and self.is_clean(tagged[1]):
            return original  # it is masked already, and a user's pattern fits its tag
        return masked + hmac.digest(self._salt, dumps_exact(original), "sha256").hex()[:10]
