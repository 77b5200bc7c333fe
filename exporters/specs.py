"""Describes the output formats. Every command loads this module, so the code that writes them is deferred."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from relay.exporters import settings
from relay.exporters.otlp.destination import DISABLED, is_disabled, otlp_destination
from relay.model.destination import Destination
from relay.net.addresses import host_and_port
from relay.sources import BUNDLE_SUFFIX
from relay.spec.agent import Check, deferred
from relay.spec.output import Export, FormatSpec, Offer, Surroundings
from relay.spec.rules import NAME, SCALAR, TABLE, TEXT, URL, Choice, Rule, Unsupported, harmless
from relay.util.errors import RelayError
from relay.util.health import Health
from relay.util.jsonio import Json

if TYPE_CHECKING:
    from relay.exporters.otlp.exporter import OtlpEndpoint
    from relay.model.trace import Trace
_TEMPLATE = Rule(
    "a file name that contains {session_id}",
    lambda value: NAME.accepts(value) and "{session_id}" in value,
    settings.FILE_NAME.judge,
)
_ATIF_OPTIONS = {
    "filename_template": _TEMPLATE,
    **dict.fromkeys(("agent_name", "agent_version", "model_name"), harmless(NAME)),
    "tool_definitions": [harmless(TABLE)],
    "extra": harmless(TABLE),
}
_STORAGE = Unsupported("trajectories are written to output_directory")

_ATOF_FILE = {
    "output_directory": settings.OUTPUT_DIRECTORY,
    "filename": settings.FILE_NAME,
    "mode": harmless(Choice(("append", "overwrite"))),
}
_ATOF_STREAM = settings.HTTP_KEYS | {
    "url": settings.ENDPOINT,
    "transport": harmless(Choice(("http_post",), ("websocket", "ndjson"))),
    "name": harmless(TEXT),
}
_ATOF_SINK = _ATOF_FILE | _ATOF_STREAM | {"type": harmless(Choice(("file", "stream")))}

_NAMES = ("project_name", "service_name", "service_namespace", "service_version", "instrumentation_scope")
_OTLP = settings.HTTP_KEYS | {
    "endpoint": settings.ENDPOINT,
    "transport": harmless(Choice(("http_binary", "http_json", "grpc"))),
    "resource_attributes": {"*": harmless(SCALAR)},
    **dict.fromkeys(_NAMES, harmless(NAME)),
}
_OTLP_LIST = [_OTLP | {"type": harmless(Choice(("openinference", "gen_ai"), ("full",)))}]


class Atif(FormatSpec):
    """ATIF trajectories: one JSON file for each session."""

    name = "atif"
    suffixes = (".json", ".atif")
    kinds = ("atif",)
    sections = {"atif": _ATIF_OPTIONS | {"output_directory": settings.OUTPUT_DIRECTORY, "storage": _STORAGE}}
    offer = Offer("Write ATIF trajectories", True, "output_directory", "atif_dir", ".nemo-relay/atif")

    exporter = deferred("relay.exporters.atif:AtifFiles")
    render = deferred("relay.exporters.atif:render")
    send = deferred("relay.exporters.atif:send")

    def destinations(self, sections: Json, around: Surroundings) -> Iterator[Destination]:
        section = sections["atif"]
        options = around.common | _picked(section, *_ATIF_OPTIONS)
        yield Destination("atif", section.get("output_directory", around.folder), options)


class Atof(FormatSpec):
    """ATOF event streams, to files and to HTTP endpoints."""

    name = "atof"
    suffixes = (".jsonl", ".ndjson", ".atof")
    kinds = ("atof", "atof-http")
    sections = {"atof": _ATOF_FILE | {"endpoints": [_ATOF_STREAM], "sinks": [_ATOF_SINK]}}
    offer = Offer("Write ATOF event streams", True, "output_directory", "atof_dir", ".nemo-relay/atof")

    exporter = deferred("relay.exporters.atof:exporter_for")
    render = deferred("relay.exporters.atof:render")
    send = deferred("relay.exporters.atof:send")

    def destinations(self, sections: Json, around: Surroundings) -> Iterator[Destination]:
        section = sections["atof"]
        if "sinks" not in section or "output_directory" in section:
            yield _atof_file(section, around)
        for sink in section.get("sinks", []):
            is_stream = "url" in sink or sink.get("type") == "stream"
            yield _atof_stream(sink, around) if is_stream else _atof_file(sink, around)
        for endpoint in section.get("endpoints", []):
            yield _atof_stream(endpoint, around)

    def section_to_edit(self, config: Json) -> tuple[str, bool]:
        return "atof", "sinks" not in config.get("atof", {})

    def check(self, destination: Destination) -> Check:
        if destination.kind == "atof":
            return super().check(destination)
        address = host_and_port(destination.where) or ("", 0)
        return settings.backend_finding(destination, lambda: socket.create_connection(address, timeout=3).close())


def _atof_file(sink: Json, around: Surroundings) -> Destination:
    options = around.common | _picked(sink, "filename", "mode")
    return Destination("atof", sink.get("output_directory", around.folder), options)


def _atof_stream(sink: Json, around: Surroundings) -> Destination:
    if "url" not in sink:
        raise RelayError("an ATOF endpoint in plugins.toml has no url. Add one, or remove the entry.")
    options = around.common | _picked(sink, "timeout_millis")
    return Destination.at_url("atof-http", sink["url"], options, settings.headers_of(sink, around))


class _Otlp(FormatSpec):
    """Spans over OTLP. The format's name is that of a convention for their attributes."""

    _endpoint: "Callable[..., OtlpEndpoint]" = deferred("relay.exporters.otlp.exporter:OtlpEndpoint")

    def exporter(self, destination: Destination, health: Health) -> "OtlpEndpoint":
        if is_disabled(os.environ):  # recovery also asks, for the destinations of earlier runs
            raise RelayError(DISABLED)
        return self._endpoint(destination, health)

    def check(self, destination: Destination) -> Check:
        return settings.backend_finding(destination, self._endpoint(destination, Health()).probe)

    def destination_at(self, endpoint: str | None, environment: Mapping[str, str]) -> Destination:
        return otlp_destination({"type": self.name, "endpoint": endpoint}, Surroundings("", {}, environment, []))

    def render(self, export: Export) -> Iterable[bytes]:
        endpoint = self._endpoint(Destination(self.name, "", export.options), Health())
        return [endpoint.as_file(export.trace, is_binary=export.suffix == ".pb")]

    def send(self, trace: "Trace", destination: Destination) -> str:
        return self.exporter(destination, Health()).send_whole(trace)


class OpenInference(_Otlp):
    name = "openinference"
    suffixes = (".pb",)
    kinds = ("openinference",)
    sections = {
        "openinference": _OTLP | {"enabled": settings.OTLP_SWITCH},
        "opentelemetry": {  # NeMo Relay's later layout
            "endpoints": _OTLP_LIST,
            "traces": _OTLP_LIST,
            "endpoint": Unsupported("list it under opentelemetry.endpoints, with the type openinference or gen_ai"),
            "logs": Unsupported(),
            "metrics": Unsupported(),
        },
    }
    offer = Offer(
        "Send OpenInference traces to Phoenix or a collector",
        is_usual=False,
        key="endpoint",
        flag="endpoint",
        default="http://127.0.0.1:6006/v1/traces",
        rule=URL,
        noun="Endpoint",
        metavar="URL",
    )

    def destinations(self, sections: Json, around: Surroundings) -> Iterator[Destination]:
        if is_disabled(around.environment):
            around.warnings.append(DISABLED)
            return
        later = sections.get("opentelemetry", {})
        for section in (sections.get("openinference"), *later.get("endpoints", []), *later.get("traces", [])):
            if section:
                yield otlp_destination(section, around)

    def section_to_edit(self, config: Json) -> tuple[str, bool]:
        if "opentelemetry" in config and "openinference" not in config:
            return "opentelemetry", False
        return "openinference", True


class GenAi(_Otlp):
    """Its endpoints are configured in a list that it shares with OpenInference, whose spec reads it."""

    name = "gen_ai"
    kinds = ("gen_ai",)


class Chat(FormatSpec):
    """A line for each conversation, with `messages` and `tools` as fine-tuning tools read them."""

    name = "chat"
    holds_many = True
    render = deferred("relay.exporters.chat:render")


class Html(FormatSpec):
    """The page for one session, as one file."""

    name = "html"
    suffixes = (".html", ".htm")
    reads_facts = True
    render = deferred("relay.viewer.page:render")


class Bundle(FormatSpec):
    """Sessions' masked captures, as one file that `relay import` opens."""

    name = "bundle"
    suffixes = (BUNDLE_SUFFIX,)
    holds_many = True
    is_text = False
    render = deferred("relay.sources.bundles:render")


def _picked(section: Json, *keys: str) -> Json:
    return {key: section[key] for key in keys if key in section}


SPECS = [Atif(), Atof(), OpenInference(), GenAi(), Chat(), Html(), Bundle()]  # the first is the default
