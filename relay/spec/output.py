"""Defines the spec of an output format: its config, its live exporter, and `relay export`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from relay.model.destination import Destination
from relay.spec.agent import Check
from relay.spec.rules import NAME, Rule, Shape
from relay.util.errors import RelayError
from relay.util.files import write_fault
from relay.util.jsonio import Json

if TYPE_CHECKING:
    from relay.model.trace import Trace
    from relay.spec.exporter import Exporter
    from relay.util.health import Health


class Offer(NamedTuple):
    """Says how the wizard offers a format, and asks for its destination."""

    question: str
    is_usual: bool
    key: str
    flag: str
    default: str
    rule: Rule = NAME
    noun: str = "Folder"
    metavar: str = "FOLDER"


class Surroundings(NamedTuple):
    """The context in which a format's config sections are read."""

    folder: str  # the output directory of a section that names none
    common: Json  # options for every destination
    environment: Mapping[str, str]
    warnings: list[str]


class Export(NamedTuple):
    """The input of one `relay export`."""

    trace: "Trace"
    options: Json
    path: Path | None  # None unless it goes to a file of its own
    suffix: str
    reader: Any  # a `relay.query.reader.Reader`, which is of a layer above this one
    warn: Callable[[str], None]
    others: Sequence[str] = ()  # the ids of further sessions, for a format that holds many


class FormatSpec(ABC):
    name: str
    kinds: tuple[str, ...] = ()  # of the destinations that it makes
    sections: Mapping[str, Shape] = {}  # of the observability component; each gains `enabled` unless it has it
    offer: Offer | None = None
    suffixes: tuple[str, ...] = ()  # of an output's name, which choose this format when none is named
    reads_facts = False  # besides the trace, so the sessions are indexed before it renders them
    holds_many = False  # sessions, in one file
    is_text = True

    @abstractmethod
    def render(self, export: Export) -> Iterable[bytes]: ...

    def destinations(self, sections: Json, around: Surroundings) -> Iterable[Destination]:
        """Return the configured destinations. `sections` holds this format's sections that are switched on."""
        return ()

    def exporter(self, destination: Destination, health: "Health") -> "Exporter":
        raise RelayError(f"{self.name} is written only by relay export.")

    def check(self, destination: Destination) -> Check:
        """Check a destination for doctor. This default suits a folder."""
        if fault := write_fault(Path(destination.where)):
            return Check(destination.kind, "fail", fault, "free space, fix the folder, or run: relay plugins edit")
        return Check(destination.kind, "ok", destination.where)

    def destination_at(self, endpoint: str | None, environment: Mapping[str, str]) -> Destination:
        """Return the destination of `relay export`, before any configured options are laid over it."""
        return Destination.at_url(self.name, endpoint or "", {}, {})

    def send(self, trace: "Trace", destination: Destination) -> str:
        """Send a session, and return what was sent. Raise OSError if the backend does not take it."""
        raise RelayError(f"{self.name} cannot be sent to an endpoint. Write it to a file with --output.")

    def section_to_edit(self, config: Json) -> tuple[str, bool]:
        """Return the section that the wizard switches, and whether it may set the destination there."""
        return self.name, True
