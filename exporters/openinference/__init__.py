"""OpenInference spans, over OTLP."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from relay.exporters.openinference.endpoints import DISABLED, is_disabled, otlp_destination
from relay.exporters.settings import ENDPOINT, HTTP_KEYS, backend_finding
from relay.model.destination import Destination
from relay.net.addresses import is_loopback_url
from relay.spec.agent import Check
from relay.spec.output import Export, FormatSpec, Offer, Surroundings
from relay.spec.rules import FLAG, NAME, SCALAR, URL, Choice, Danger, Unsupported, Use, harmless, judged
from relay.util.errors import RelayError
from relay.util.health import Health
from relay.util.jsonio import Json

if TYPE_CHECKING:
    from relay.exporters.openinference.otlp import Convention, OtlpEndpoint
    from relay.model.trace import Trace
    from relay.spec.exporter import Exporter


def _judge_switch(use: Use) -> Danger | None:
    """A section that names no endpoint takes the environment's."""
    inherited = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    if use.value and "endpoint" not in use.table and inherited and not is_loopback_url(inherited):
        return Danger("sends the record to the environment's OTLP endpoint")
    return None


def _require_enabled() -> None:
    if is_disabled(os.environ):
        raise RelayError(DISABLED)


_NAMES = ("project_name", "service_name", "service_namespace", "service_version", "instrumentation_scope")
_OTLP = HTTP_KEYS | {
    "endpoint": ENDPOINT,
    "transport": harmless(Choice(("http_binary", "http_json", "grpc"))),
    "resource_attributes": {"*": harmless(SCALAR)},
    **dict.fromkeys(_NAMES, harmless(NAME)),
}
_OTLP_LIST = [_OTLP | {"type": harmless(Choice(("openinference", "gen_ai"), ("full",)))}]


class OtlpFormat(FormatSpec):
    """Spans over OTLP, in any convention."""

    @abstractmethod
    def convention(self) -> "Convention": ...

    def exporter(self, destination: Destination, health: Health) -> "Exporter":
        _require_enabled()  # recovery also asks, for the destinations of earlier runs
        return self._endpoint(destination, health)

    def check(self, destination: Destination) -> Check:
        return backend_finding(destination, self._endpoint(destination, Health()).probe)

    def destination_at(self, endpoint: str | None, environment: Mapping[str, str]) -> Destination:
        return otlp_destination({"type": self.name, "endpoint": endpoint}, Surroundings("", {}, environment, []))

    def render(self, export: Export) -> Iterable[bytes]:
        exporter = self._endpoint(Destination(self.name, "", export.options), Health())
        return [exporter.as_file(export.trace, is_binary=export.suffix == ".pb")]

    def send(self, trace: "Trace", destination: Destination) -> str:
        _require_enabled()
        return self._endpoint(destination, Health()).send_whole(trace)

    def _endpoint(self, destination: Destination, health: Health) -> "OtlpEndpoint":
        from relay.exporters.openinference.otlp import OtlpEndpoint

        return OtlpEndpoint(destination, health, self.convention())


class OpenInference(OtlpFormat):
    name = "openinference"
    suffixes = (".pb",)
    kinds = ("openinference",)
    sections = {
        "openinference": _OTLP | {"enabled": judged(FLAG, _judge_switch)},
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

    def convention(self) -> "Convention":
        from relay.exporters.openinference.spans import span_of

        return span_of


SPEC = OpenInference()
