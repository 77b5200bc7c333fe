"""Defines what the recorder asks of an exporter, and how far each one has got with each session.

Exporters pull events from the trace, so nothing queues for one that is down: a position is all that is kept.
"""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from relay.model.destination import Destination
from relay.model.trace import Trace
from relay.util.health import Health
from relay.util.text import inflected


class Feed(ABC):
    """Delivers one session to one destination."""

    def __init__(self, trace: Trace, delivered: int) -> None:
        self.trace = trace
        self.delivered = min(delivered, len(trace.events))  # how many of the trace's events have arrived

    @abstractmethod
    def advance(self, *, final: bool) -> None:
        """Deliver what is due; with `final`, hold nothing back. May raise, and will be called again."""

    def skip_to(self, delivered: int) -> None:  # noqa: B027
        """Pass over events that another process has delivered."""

    def state(self) -> Any:
        """Return what a checkpoint must keep of this feed, as built-in values and spans. Nothing is pending."""
        return None

    def restore(self, state: Any) -> None:  # noqa: B027
        """Go on from a checkpoint, whose `state` is None if it has none. Raise `ForgottenError` if that cannot be."""

    @property
    def pending(self) -> int:
        return len(self.trace.events) - self.delivered

    @property
    def is_in_transit(self) -> bool:
        """Tell whether some of what is pending will arrive with no further `advance`."""
        return False

    @property
    def wants_more_time(self) -> bool:
        """Tell whether advancing again could get further with no new event."""
        return self.pending > 0


class Exporter(ABC):
    """Writes to one destination, for all sessions."""

    unit = "events"
    is_remote = False
    takes_pruned_traces = False  # it needs no span from before a checkpoint
    is_down = False  # so that waiting for it, or starting on its backlog, is pointless

    def __init__(self, destination: Destination, health: Health) -> None:
        self.destination = destination
        self.health = health
        self.outputs: dict[str, None] = {}  # the latest files that it wrote

    @abstractmethod
    def feed_for(self, trace: Trace, delivered: int) -> Feed: ...

    def hurry(self) -> None:  # noqa: B027
        """Try once more now, since the process is about to exit."""

    def close(self) -> None:  # noqa: B027
        pass

    def counted(self, number: int) -> str:
        """Return a number of its units in words, such as "1 span"."""
        return f"{number} {inflected(number, self.unit.removesuffix('s'), self.unit)}"

    def note_output(self, path: Path) -> None:
        """Note that a file was written, which also ends any earlier failure."""
        self.health.recover(self.destination.key)
        self.outputs[str(path)] = None
        if len(self.outputs) > 16:
            del self.outputs[next(iter(self.outputs))]
