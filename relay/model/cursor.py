"""How far a destination has got with a session, in terms that outlast a change to the tracker."""

from typing import NamedTuple

from relay.model.trace import Trace


class Cursor(NamedTuple):
    captures: int = 0  # the events of all captures before this position have arrived
    last_event: str = ""  # and so have those of the next capture, up to this one

    @staticmethod
    def after(trace: Trace, delivered: int) -> "Cursor":
        """Return the cursor of a destination that has had that many of the trace's events."""
        events = trace.events
        capture = events[delivered].capture if delivered < len(events) else trace.captures
        is_partway = delivered > 0 and events[delivered - 1].capture == capture
        return Cursor(capture, events[delivered - 1].key if is_partway else "")

    def delivered_of(self, trace: Trace) -> int:
        """Return how many of the trace's events have arrived."""
        delivered = trace.events_before(self.captures)
        next_keys = [event.key for event in trace.events[delivered : trace.events_before(self.captures + 1)]]
        if self.last_event in next_keys:
            delivered += next_keys.index(self.last_event) + 1
        return delivered
