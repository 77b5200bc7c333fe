"""How far a destination has got with a session, in terms that outlast a change to the tracker."""

from typing import NamedTuple

from relay.model.trace import Record


class Cursor(NamedTuple):
    captures: int = 0  # the events of all captures before this position have arrived
    last_event: str = ""  # and so have those of the next capture, up to this one
    format_1_events: int = 0  # format 1 counted events instead

    @staticmethod
    def after(record: Record, delivered: int) -> "Cursor":
        """Once that many of the record's events have arrived."""
        events = record.events
        capture = events[delivered].capture if delivered < len(events) else record.captures
        is_partway = delivered > 0 and events[delivered - 1].capture == capture
        return Cursor(capture, events[delivered - 1].key if is_partway else "")

    def delivered_of(self, record: Record) -> int:
        """How many of the record's events have arrived."""
        delivered = record.events_before(self.captures)
        next_keys = [event.key for event in record.events[delivered : record.events_before(self.captures + 1)]]
        if self.last_event in next_keys:
            delivered += next_keys.index(self.last_event) + 1
        if counted := record.format_1_events[: self.format_1_events]:
            return max(delivered, counted[-1] + 1)
        return delivered
