"""Defines the config keys that several formats have, with their risks."""

import os
from collections.abc import Callable
from pathlib import Path

from relay.model.destination import Destination
from relay.net.addresses import is_loopback_url
from relay.spec.agent import Check
from relay.spec.output import Surroundings
from relay.spec.rules import COUNT, FLAG, NAME, PATH, TEXT, URL, Danger, Use, harmless, judged, risky
from relay.util.errors import RelayError
from relay.util.jsonio import Json


def _outside(use: Use, place: str = "") -> Danger | None:
    folder = use.project / os.path.expanduser(use.table.get("output_directory", "."))
    target, project = Path(os.path.realpath(folder / place)), use.project.resolve()
    if target.is_relative_to(project) and ".git" not in target.relative_to(project).parts:
        return None
    return Danger("writes outside the project", str(target))


def _judge_file_name(use: Use) -> Danger | None:
    name = use.value
    is_hidden = name.startswith(("/", ".")) or "/." in name
    is_plain = name.endswith((".json", ".jsonl")) and not is_hidden
    return _outside(use, name) or (None if is_plain else Danger("could write over another file"))


def _judge_switch(use: Use) -> Danger | None:
    """Judge switching on an OTLP section. One that names no endpoint takes the environment's."""
    inherited = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    if use.value and "endpoint" not in use.table and inherited and not is_loopback_url(inherited):
        return Danger("sends the record to the environment's OTLP endpoint")
    return None


OTLP_SWITCH = judged(FLAG, _judge_switch)
OUTPUT_DIRECTORY = judged(PATH, _outside)
FILE_NAME = judged(NAME, _judge_file_name)
ENDPOINT = risky(URL, "sends the record to another machine", unless=is_loopback_url)
HTTP_KEYS = {
    "headers": {"*": harmless(TEXT)},
    "header_env": {"*": risky(NAME, "sends an environment variable")},
    "timeout_millis": harmless(COUNT),
}


def headers_of(section: Json, around: Surroundings) -> dict[str, str]:
    headers = dict(section.get("headers", {}))
    for header, variable in section.get("header_env", {}).items():
        if variable in around.environment:
            headers[header] = around.environment[variable]
        else:
            around.warnings.append(f"{variable} is not set, so the header {header} is left out.")
    return {name.strip(): " ".join(value.split()) for name, value in headers.items()}


def backend_finding(destination: Destination, reach: Callable[[], str | None]) -> Check:
    """Check a backend for doctor. `reach` raises if it takes nothing, and returns an objection that may be harmless."""
    try:
        objection = reach()
    except (OSError, RelayError) as error:
        mend = "start the backend, or fix the endpoint and its headers with: relay plugins edit"
        return Check(destination.kind, "fail", f"{destination.where} does not take data: {error}", mend)
    remark = f", but turns down an empty request: {objection}" if objection else ""
    return Check(destination.kind, "ok", f"{destination.where} answers{remark}")
