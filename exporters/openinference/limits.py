"""How many attributes a span may have, and how long each may be."""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from relay.config.settings import MIB
from relay.exporters.openinference.spans import OtlpSpan, Value
from relay.util.jsonio import Json

_LONGEST_VALUE = 8 * MIB
_NOTICE = "… [cut; relay's store has the rest]"


class Limits(NamedTuple):
    length: int
    attributes: int | None

    @staticmethod
    def of(options: Json) -> "Limits":
        length = min(options.get("attribute_length_limit", _LONGEST_VALUE), _LONGEST_VALUE)
        return Limits(length, options.get("attribute_count_limit"))

    def cut(self, value: Value) -> Value:
        if isinstance(value, list):
            return [each[: self.length] for each in value]
        if not isinstance(value, str) or len(value) <= self.length:
            return value
        notice = _NOTICE if self.length > 2 * len(_NOTICE) else ""
        return value[: self.length - len(notice)] + notice

    def applied_to(self, span: OtlpSpan) -> OtlpSpan:
        """The last attributes are the first to go."""
        kept = {key: self.cut(value) for key, value in islice(span.attributes.items(), self.attributes)}
        cut = [key for key, value in kept.items() if value != span.attributes[key]]
        return replace(span, attributes=kept, cut_attributes=cut, dropped_attributes=len(span.attributes) - len(kept))
