"""ATOF event streams, to files and to HTTP endpoints."""

import socket
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from relay.exporters.settings import (
    ENDPOINT,
    FILE_NAME,
    HTTP_KEYS,
    OUTPUT_DIRECTORY,
    backend_finding,
    headers_of,
    picked,
)
from relay.model.destination import Destination
from relay.net.addresses import host_and_port
from relay.spec.agent import Check
from relay.spec.output import Export, FormatSpec, Offer, Surroundings
from relay.spec.rules import TEXT, Choice, harmless
from relay.util.errors import RelayError
from relay.util.jsonio import Json, dumps

if TYPE_CHECKING:
    from relay.model.trace import Trace
    from relay.spec.exporter import Exporter
    from relay.util.health import Health

_FILE = {
    "output_directory": OUTPUT_DIRECTORY,
    "filename": FILE_NAME,
    "mode": harmless(Choice(("append", "overwrite"))),
}
_STREAM = HTTP_KEYS | {
    "url": ENDPOINT,
    "transport": harmless(Choice(("http_post",), ("websocket", "ndjson"))),
    "name": harmless(TEXT),
}
_SINK = _FILE | _STREAM | {"type": harmless(Choice(("file", "stream")))}


class Atof(FormatSpec):
    name = "atof"
    suffixes = (".jsonl", ".ndjson", ".atof")
    kinds = ("atof", "atof-http")
    sections = {"atof": _FILE | {"endpoints": [_STREAM], "sinks": [_SINK]}}
    offer = Offer("Write ATOF event streams", True, "output_directory", "atof_dir", ".nemo-relay/atof")

    def destinations(self, sections: Json, around: Surroundings) -> Iterator[Destination]:
        section = sections["atof"]
        if "sinks" not in section or "output_directory" in section:
            yield _file(section, around)
        for sink in section.get("sinks", []):
            is_stream = "url" in sink or sink.get("type") == "stream"
            yield _stream(sink, around) if is_stream else _file(sink, around)
        for endpoint in section.get("endpoints", []):
            yield _stream(endpoint, around)

    def section_to_edit(self, config: Json) -> tuple[str, bool]:
        return "atof", "sinks" not in config.get("atof", {})

    def exporter(self, destination: Destination, health: "Health") -> "Exporter":
        from relay.exporters.atof.sinks import AtofEndpoint, AtofFiles

        return AtofFiles(destination, health) if destination.kind == "atof" else AtofEndpoint(destination, health)

    def check(self, destination: Destination) -> Check:
        if destination.kind == "atof":
            return super().check(destination)
        address = host_and_port(destination.where) or ("", 0)
        return backend_finding(destination, lambda: socket.create_connection(address, timeout=3).close())

    def render(self, export: Export) -> Iterable[bytes]:
        from relay.exporters.atof.events import Stream

        stream = Stream(export.trace, full_payloads=export.options.get("full_payloads", False))
        return (dumps(line) + b"\n" for event in export.trace.events for line in stream.render(event))

    def send(self, trace: "Trace", destination: Destination) -> str:
        from relay.exporters.atof.sinks import AtofEndpoint
        from relay.util.health import Health

        return AtofEndpoint(destination, Health()).send_whole(trace)


def _file(sink: Json, around: Surroundings) -> Destination:
    options = around.common | picked(sink, "filename", "mode")
    return Destination("atof", sink.get("output_directory", around.folder), options)


def _stream(sink: Json, around: Surroundings) -> Destination:
    if "url" not in sink:
        raise RelayError("an ATOF endpoint in plugins.toml has no url. Add one, or remove the entry.")
    options = around.common | picked(sink, "timeout_millis")
    return Destination.at_url("atof-http", sink["url"], options, headers_of(sink, around))


SPEC = Atof()
