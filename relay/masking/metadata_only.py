"""Applies `metadata_only`: the structure, names, ids and counts that a spec lists stay, and all else goes."""

import hmac
import re
from typing import Any

from relay.model.messages import STAND_IN, digest
from relay.model.shared import Shared
from relay.spec.adapter import Adapters
from relay.spec.kept import Keep, Kept, Layout
from relay.util.jsonio import Json, as_text, parse_object

_LABEL = re.compile(r"\S{1,512}")


class Omitter:
    """Replaces content with stand-ins. Equal texts get equal ones, so that calls can still be matched.

    The salt keeps the texts from being guessed.
    """

    def __init__(self, salt: bytes, kept: Kept, adapters: Adapters) -> None:
        self._salt = salt
        self._kept = kept
        self._adapters = adapters.known
        self._markers = adapters.unknown.injected_prefixes + adapters.unknown.compaction_prefixes

    def omit(self, value: Any, shape: Layout) -> Any:
        """Keep only what `shape` lists. A text or a number where it has no label is content."""
        if isinstance(value, Shared):  # a message that every later request will hold too
            if (key := (self, id(shape))) not in value.cache:
                value.cache[key] = Shared(fields := self._omit_fields(value, shape), digest(fields))
            return value.cache[key]
        if isinstance(value, dict):
            return self._omit_fields(value, shape)
        if isinstance(value, list):
            is_structure = shape is not Keep.STAND_IN and not any(isinstance(item, int | float) for item in value)
            return [self.omit(item, shape) for item in value] if is_structure else self._whole(value)
        if isinstance(value, str):
            return value if not value or _is_kept(value, shape) else self._stand_in(value)
        is_label = shape in (Keep.LABEL, Keep.COUNTS, Keep.VERBATIM)
        return value if is_label or value is None else self._stand_in(as_text(value))

    def _omit_fields(self, value: Json, shape: Layout) -> Json:
        if shape is Keep.COUNTS:
            return {key: self.omit(item, shape) for key, item in value.items() if _LABEL.fullmatch(key)}
        if not isinstance(shape, dict):
            return self._whole(value)
        return {key: self.omit(item, shape[key]) for key, item in value.items() if key in shape} or self._whole(value)

    def _whole(self, value: Any) -> Json:
        if isinstance(value, dict) and value.keys() == {"omitted"} and isinstance(value["omitted"], str):
            return {"omitted": self._stand_in(value["omitted"])}
        return {"omitted": self._stand_in(as_text(value))} if value else {}

    def _stand_in(self, text: str) -> str:
        """A text that holds stand-ins and nothing but what would be kept has been omitted before, and stays."""
        stand_in = self._new_stand_in(text)
        is_omitted = "[omitted " in text and STAND_IN.sub("", text) == STAND_IN.sub("", stand_in)
        return text if is_omitted else stand_in

    def _new_stand_in(self, text: str) -> str:
        for adapter in self._adapters:
            if outline := adapter.outline(text, self._plain_stand_in):
                return outline
        return self._plain_stand_in(text)

    def _plain_stand_in(self, text: str) -> str:
        tag = hmac.digest(self._salt, text.encode("utf-8", "surrogatepass"), "sha256").hex()[:12]
        stand_in = f"[omitted {len(text)} characters {tag}]"
        result = (parse_object(text) if text.startswith("{") else None) or {}
        if outcome := {key: result[key] for key in self._kept.outcomes if isinstance(result.get(key), int)}:
            return as_text(outcome | {"omitted": stand_in})
        # The harness's own markers say who wrote a text, and nothing of what it says.
        return next((marker for marker in self._markers if text.startswith(marker)), "") + stand_in


def _is_kept(text: str, shape: Layout) -> bool:
    if isinstance(shape, frozenset):
        return text in shape
    return shape is Keep.VERBATIM or (shape in (Keep.LABEL, Keep.COUNTS) and _LABEL.fullmatch(text) is not None)
