"""Gives each span an id that stays the same when the tracker changes.

An id comes from the span's key, so no other span has a say in it. Store format 1 hashed the number of events so far
instead, and what it exported must keep its ids. So while captures of that format are fed, the events that it knew are
still counted, and those alone.
"""

import uuid
from collections import Counter
from typing import NamedTuple

from relay.model.messages import digest
from relay.model.spans import Span
from relay.model.trace import Trace

# Never add to these. Whatever the tracker newly emits, even a span of an old class, takes a kind of its own.
_FORMAT_1_KINDS = frozenset(
    (
        "segment",
        "turn",
        "subagent",
        "side task",
        "model call",
        "tool call",
        "compaction",
        "hook",
        "late report",
        "announced call not seen",
        "reply rejected",
    )
)


class SpanKey(NamedTuple):
    kind: str
    at: int  # of the capture that first told of the span
    own: str = ""  # its own id or name, if it has one


class Ids:
    """Names one trace's spans. Tell it of each event just before the event is added."""

    def __init__(self, trace: Trace) -> None:
        self.is_format_1 = False  # whether the capture being fed is
        self._trace = trace
        self._uses = Counter[SpanKey]()
        self._known_to_format_1: set[Span] = set()

    def starting(self, span: Span, key: SpanKey) -> str:
        repeat = self._uses[key]
        self._uses[key] += 1
        if not (self.is_format_1 and key.kind in _FORMAT_1_KINDS):
            return _uuid(key.at, digest(self._trace.id, *key, repeat))
        number = len(self._trace.format_1_events)
        self._known_to_format_1.add(span)
        self._count_event()
        return _uuid(span.started, digest(self._trace.id, number, span.started))

    def ending(self, span: Span) -> None:
        if self.is_format_1 and span in self._known_to_format_1:
            self._count_event()

    def _count_event(self) -> None:
        self._trace.format_1_events.append(len(self._trace.events))


def _uuid(at: int, seed: bytes) -> str:
    """Version 7, with `seed` for its random bits."""
    noise, milliseconds = int.from_bytes(seed), at // 1000 % (1 << 48)
    bits = milliseconds << 80 | 0x7 << 76 | (noise >> 116) << 64 | 2 << 62 | noise % (1 << 62)
    return str(uuid.UUID(int=bits))
