"""Turns the observability component, in any of NeMo Relay's layouts, into a list of destinations."""

import contextlib
import getpass
import socket
from collections.abc import Iterator, Mapping
from urllib.parse import unquote, urlsplit

from relay.config.settings import Destination
from relay.errors import RelayError
from relay.jsonio import Json, present
from relay.net import host_and_port, without_credentials

_ATIF_OPTIONS = ("filename_template", "agent_name", "agent_version", "model_name", "tool_definitions", "extra")
_RESOURCE_KEYS = {
    "project_name": "openinference.project.name",
    "service_name": "service.name",
    "service_namespace": "service.namespace",
    "service_version": "service.version",
}


def destinations(
    config: Json, folder: str, environment: Mapping[str, str], warnings: list[str]
) -> Iterator[Destination]:
    """`folder` is the output directory of a section that names none."""
    if not config.get("enabled", True):
        return
    common = present({"full_payloads": config.get("enable_full_payloads") or None})
    sections: dict[str, Json] = {
        name: config.get(name, {}) for name in ("atif", "atof", "openinference", "opentelemetry")
    }
    for name, section in sections.items():
        if section and "enabled" not in section:
            warnings.append(f"{name} has settings, but stays off until it has enabled = true.")
    atif, atof, openinference, opentelemetry = (each if each.get("enabled") else Json() for each in sections.values())
    if atif:
        yield Destination("atif", atif.get("output_directory", folder), common | _pick(atif, *_ATIF_OPTIONS))
    has_own_file = atof and ("sinks" not in atof or "output_directory" in atof)
    for sink in [atof] * bool(has_own_file) + atof.get("sinks", []) + atof.get("endpoints", []):
        if "url" in sink:
            yield remote_destination(
                "atof-http", sink["url"], common | _pick(sink, "timeout_millis"), _headers(sink, environment, warnings)
            )
        elif sink.get("type") == "stream" or sink in atof.get("endpoints", []):
            raise RelayError("an ATOF endpoint in plugins.toml has no url. Add one, or remove the entry.")
        else:
            yield Destination("atof", sink.get("output_directory", folder), common | _pick(sink, "filename", "mode"))
    for section in filter(None, [openinference, *opentelemetry.get("endpoints", []), *opentelemetry.get("traces", [])]):
        yield otlp_destination(section, common, environment, warnings)


def _pick(section: Json, *keys: str) -> Json:
    return {key: section[key] for key in keys if key in section}


def _headers(section: Json, environment: Mapping[str, str], warnings: list[str]) -> dict[str, str]:
    headers = dict(section.get("headers", {}))
    for header, variable in section.get("header_env", {}).items():
        if variable in environment:
            headers[header] = environment[variable]
        else:
            warnings.append(f"{variable} is not set, so the header {header} is left out.")
    return {name.strip(): " ".join(value.split()) for name, value in headers.items()}


def remote_destination(kind: str, url: str, options: Json, headers: dict[str, str]) -> Destination:
    where = without_credentials(url)
    return Destination(kind, where, options, present({"headers": headers, "url": url if url != where else None}))


def _pairs(text: str) -> dict[str, str]:
    pairs = (item.partition("=") for item in text.split(","))
    return {unquote(key).strip(): unquote(value).strip() for key, equals, value in pairs if equals}


def traces_url(url: str) -> str:
    parts = urlsplit(url)
    path = parts.path.rstrip("/")
    if "trace" not in path.rpartition("/")[2] and "span" not in path.rpartition("/")[2]:
        path = f"{path.removesuffix('/v1')}/v1/traces"
    return parts._replace(path=path).geturl()


def otlp_destination(section: Json, common: Json, environment: Mapping[str, str], warnings: list[str]) -> Destination:
    def standard(name: str) -> str:
        return environment.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or environment.get(f"OTEL_EXPORTER_OTLP_{name}", "")

    is_grpc = section.get("transport", standard("PROTOCOL")) == "grpc"
    if (inherited := standard("ENDPOINT")) and is_grpc and "://" not in inherited:
        inherited = f"{'http' if standard('INSECURE').lower() == 'true' else 'https'}://{inherited}"
    url = section.get("endpoint") or inherited or f"http://127.0.0.1:{4317 if is_grpc else 4318}"
    if not host_and_port(url):
        raise RelayError(f"the OTLP endpoint {without_credentials(url)} must start with http:// or https://.")
    if not is_grpc and (section.get("endpoint") or not environment.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        url = traces_url(url)
    # The environment's headers are credentials for the environment's endpoint, and for no other.
    is_same_backend = not inherited or host_and_port(inherited) == host_and_port(url)
    headers = (_pairs(standard("HEADERS")) if is_same_backend else {}) | _headers(section, environment, warnings)
    options = {
        "transport": "grpc" if is_grpc else None,
        "timeout_millis": section.get("timeout_millis")
        or (int(standard("TIMEOUT")) if standard("TIMEOUT").isdecimal() else None),
        "instrumentation_scope": section.get("instrumentation_scope"),
        "resource": _resource(section, environment),
    } | {name.lower(): standard(name) for name in ("COMPRESSION", "CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")}
    return remote_destination("openinference", url, common | present(options), headers)


def _resource(section: Json, environment: Mapping[str, str]) -> Json:
    resource: Json = {"service.name": "relay", "host.name": socket.gethostname()}
    resource["openinference.project.name"] = environment.get("PHOENIX_PROJECT_NAME", "relay")
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        resource["user.name"] = getpass.getuser()
    resource |= _pairs(environment.get("OTEL_RESOURCE_ATTRIBUTES", ""))
    resource |= present({"service.name": environment.get("OTEL_SERVICE_NAME")})
    resource |= section.get("resource_attributes", {})
    return resource | {name: section[key] for key, name in _RESOURCE_KEYS.items() if key in section}
