"""Makes an OTLP destination from a config section and OpenTelemetry's standard variables."""

import sys
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from relay.exporters.settings import headers_of
from relay.model.destination import Destination
from relay.net.addresses import host_and_port, without_credentials
from relay.spec.output import Surroundings
from relay.util.errors import RelayError
from relay.util.jsonio import Json, present

_RESOURCE_KEYS = {
    "project_name": "openinference.project.name",
    "service_name": "service.name",
    "service_namespace": "service.namespace",
    "service_version": "service.version",
}
_TRANSPORTS = {"grpc": "grpc", "http/json": "http_json"}  # by OpenTelemetry's names for them
DISABLED = "OTEL_SDK_DISABLED is true, so no spans are sent. Unset it to send them."


def is_disabled(environment: Mapping[str, str]) -> bool:
    return environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def _span_limit(name: str, environment: Mapping[str, str]) -> int | None:
    """Read a limit from the variable for spans, or else from the one for all signals."""
    values = (environment.get(f"OTEL_{scope}ATTRIBUTE_{name}_LIMIT", "").strip() for scope in ("SPAN_", ""))
    return next((min(int(value), sys.maxsize) for value in values if value.isdecimal()), None)


def _pairs(text: str) -> dict[str, str]:
    pairs = (item.partition("=") for item in text.split(","))
    return {unquote(key).strip(): unquote(value).strip() for key, equals, value in pairs if equals}


def traces_url(url: str) -> str:
    parts = urlsplit(url)
    path = parts.path.rstrip("/")
    if "trace" not in path.rpartition("/")[2] and "span" not in path.rpartition("/")[2]:
        path = f"{path.removesuffix('/v1')}/v1/traces"
    return parts._replace(path=path).geturl()


def otlp_destination(section: Json, around: Surroundings) -> Destination:
    environment = around.environment

    def standard(name: str) -> str:
        return environment.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or environment.get(f"OTEL_EXPORTER_OTLP_{name}", "")

    transport = section.get("transport") or _TRANSPORTS.get(standard("PROTOCOL").strip().lower())
    is_grpc = transport == "grpc"
    if (inherited := standard("ENDPOINT")) and is_grpc and "://" not in inherited:
        inherited = f"{'http' if standard('INSECURE').lower() == 'true' else 'https'}://{inherited}"
    url = section.get("endpoint") or inherited or f"http://127.0.0.1:{4317 if is_grpc else 4318}"
    if not host_and_port(url):
        raise RelayError(f"the OTLP endpoint {without_credentials(url)} must start with http:// or https://.")
    if not is_grpc and (section.get("endpoint") or not environment.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        url = traces_url(url)
    # The environment's headers are credentials for the environment's endpoint, and for no other.
    is_same_backend = not inherited or host_and_port(inherited) == host_and_port(url)
    headers = (_pairs(standard("HEADERS")) if is_same_backend else {}) | headers_of(section, around)
    options = {
        "transport": None if transport == "http_binary" else transport,
        "attribute_length_limit": _span_limit("VALUE_LENGTH", environment),
        "attribute_count_limit": _span_limit("COUNT", environment),
        "timeout_millis": section.get("timeout_millis")
        or (int(standard("TIMEOUT")) if standard("TIMEOUT").isdecimal() else None),
        "instrumentation_scope": section.get("instrumentation_scope"),
        "resource": _resource(section, environment),
    } | {name.lower(): standard(name) for name in ("COMPRESSION", "CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")}
    return Destination.at_url(section.get("type", "openinference"), url, around.common | present(options), headers)


def _resource(section: Json, environment: Mapping[str, str]) -> Json:
    resource: Json = {"service.name": "relay"}
    resource["openinference.project.name"] = environment.get("PHOENIX_PROJECT_NAME", "relay")
    resource |= _pairs(environment.get("OTEL_RESOURCE_ATTRIBUTES", ""))
    resource |= present({"service.name": environment.get("OTEL_SERVICE_NAME")})
    resource |= section.get("resource_attributes", {})
    return resource | {name: section[key] for key, name in _RESOURCE_KEYS.items() if key in section}
