"""ATIF trajectories: one JSON file for each session."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from relay.exporters.settings import FILE_NAME, OUTPUT_DIRECTORY, picked
from relay.model.destination import Destination
from relay.spec.output import Export, FormatSpec, Offer, Surroundings
from relay.spec.rules import NAME, TABLE, Rule, Unsupported, harmless
from relay.util.jsonio import Json

if TYPE_CHECKING:
    from relay.model.trace import Trace
    from relay.spec.exporter import Exporter
    from relay.util.health import Health

_TEMPLATE = Rule(
    "a file name that contains {session_id}",
    lambda value: NAME.accepts(value) and "{session_id}" in value,
    FILE_NAME.judge,
)
_OPTIONS = {
    "filename_template": _TEMPLATE,
    **dict.fromkeys(("agent_name", "agent_version", "model_name"), harmless(NAME)),
    "tool_definitions": [harmless(TABLE)],
    "extra": harmless(TABLE),
}
_STORAGE = Unsupported("trajectories are written to output_directory")


class Atif(FormatSpec):
    name = "atif"
    suffixes = (".json", ".atif")
    kinds = ("atif",)
    sections = {"atif": _OPTIONS | {"output_directory": OUTPUT_DIRECTORY, "storage": _STORAGE}}
    offer = Offer("Write ATIF trajectories", True, "output_directory", "atif_dir", ".nemo-relay/atif")

    def destinations(self, sections: Json, around: Surroundings) -> Iterator[Destination]:
        section = sections["atif"]
        options = around.common | picked(section, *_OPTIONS)
        yield Destination("atif", section.get("output_directory", around.folder), options)

    def exporter(self, destination: Destination, health: "Health") -> "Exporter":
        from relay.exporters.atif.files import AtifFiles

        return AtifFiles(destination, health)

    def render(self, export: Export) -> Iterable[bytes]:
        from relay.exporters.atif.document import Document
        from relay.exporters.atif.files import write_images

        document = Document(export.trace, export.options)
        if export.path:
            write_images(document, export.path.parent)
        elif document.images:
            export.warn("this session has images, which only --output writes.")
        return document.chunks()

    def send(self, trace: "Trace", destination: Destination) -> str:
        from relay.exporters.atif.document import Document
        from relay.exporters.transport.http import Poster

        body = b"".join(Document(trace, destination.options).chunks())
        Poster(destination).post(body, {"Content-Type": "application/json"})
        return "the trajectory"


SPEC = Atif()
