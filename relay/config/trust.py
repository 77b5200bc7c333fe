"""A cloned repository's settings could run a command, or send keys and prompts away. Those wait for `relay trust`."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relay.config.files import Key, dotted
from relay.files import data_folder, locked_folder, make_folder, write_atomically
from relay.jsonio import Json, dumps, parse_object
from relay.net import is_loopback_url, without_credentials

_PLACES = ("output_directory", "filename", "filename_template")
_OTLP_SWITCH = ("observability", "openinference", "enabled")
_USUAL_COMMANDS = {"hermes": "hermes", "claude": "claude", "claude-code": "claude", "codex": "codex"}


@dataclass(frozen=True)
class Risk:
    key: Key
    value: Any
    reason: str
    target: str = ""  # where a path really leads

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.key, self.value, self.target], sort_keys=True).encode()).hexdigest()

    def __str__(self) -> str:
        is_url = str(self.key[-1]).endswith(("url", "endpoint"))
        value = json.dumps(without_credentials(self.value) if is_url and isinstance(self.value, str) else self.value)
        return f"{dotted(self.key)} = {value} ({self.reason})"


def leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, (*key, name))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield from leaves(item, (*key, index))
    else:
        yield key, value


def risks(values: Json, project: Path) -> list[Risk]:
    found, settings = [], dict(leaves(values))
    for key, value in settings.items():
        if key[:2] == ("observability", "atif") and key[2:3] in (("extra",), ("tool_definitions",)):
            continue
        if key[0] == "observability" and key[-1] in _PLACES and isinstance(value, str):
            folder = project / os.path.expanduser(settings.get((*key[:-1], "output_directory"), "."))
            target = Path(os.path.realpath(folder if key[-1] == "output_directory" else folder / value))
            inside = project.resolve()
            if not target.is_relative_to(inside) or ".git" in target.relative_to(inside).parts:
                found.append(Risk(key, value, "writes outside the project", str(target)))
                continue
        if key == _OTLP_SWITCH and value and (*key[:-1], "endpoint") not in settings:
            inherited = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or os.environ.get(
                "OTEL_EXPORTER_OTLP_ENDPOINT"
            )
            if inherited and not is_loopback_url(inherited):
                found.append(Risk(key, value, "sends the record to the environment's OTLP endpoint"))
        elif reason := _reason(key, value):
            found.append(Risk(key, value, reason))
    return found


def _reason(key: Key, value: Any) -> str:
    match key:
        case ("agents", str(agent), "command"):
            return "" if value == _USUAL_COMMANDS[agent] else "runs a command"
        case ("agents", _, "hooks_path"):
            return "edits a file"
        case ("upstream", _):
            return "decides where keys and prompts go"
        case ("gateway", _):
            return "changes what the gateway accepts"
        case ("masking", "enabled" | "metadata_only"):
            return "" if value else "weakens masking"
        case ("observability", *_, "header_env", _):
            return "sends an environment variable"
        case ("observability", *_, "endpoint" | "url"):
            return "" if isinstance(value, str) and is_loopback_url(value) else "sends the record to another machine"
        case ("observability", *_, "filename" | "filename_template") if isinstance(value, str):
            is_plain = not (value.startswith(("/", ".")) or "/." in value)
            return "" if is_plain and value.endswith((".json", ".jsonl")) else "could write over another file"
    return ""


def without(values: Json, untrusted: Iterable[Risk]) -> Json:
    """An exporter that loses its destination is left out whole, rather than sent somewhere else."""
    kept: Json = json.loads(json.dumps(values))
    keys = {risk.key for risk in untrusted}
    doomed = {
        key[: 4 if isinstance(key[3:4] and key[3], int) else 2] if key[0] == "observability" else key for key in keys
    }
    for key in sorted(doomed, key=lambda each: (len(each), [str(part).zfill(9) for part in each]), reverse=True):
        holder: Any = kept
        for part in key[:-1]:
            holder = holder[part]
        del holder[key[-1]]
    return kept


def _path() -> Path:
    return data_folder() / "trusted.json"


def _read() -> Json:
    try:
        return parse_object(_path().read_bytes()) or {}
    except OSError:
        return {}


def untrusted(project: Path, found: list[Risk]) -> list[Risk]:
    trusted = _read().get(str(project.resolve()), []) if found else []
    return [risk for risk in found if risk.digest not in trusted]


def record_trust(project: Path, trusted: Iterable[Risk]) -> None:
    """Replaces what was trusted in this project before."""
    digests = sorted({risk.digest for risk in trusted})
    if digests == _read().get(str(project.resolve()), []):
        return
    make_folder(_path().parent)
    with locked_folder(_path().parent):
        write_atomically(_path(), [dumps(_read() | {str(project.resolve()): digests}, indent=True)])
