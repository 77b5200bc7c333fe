"""Holds back, until `relay trust`, the settings by which a cloned repository could run a command or leak keys."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from relay.config.files import ConfigFile, Key, dotted
from relay.net.addresses import without_credentials
from relay.spec.rules import Use
from relay.util.files import data_folder, make_folder, read_or_empty, write_atomically
from relay.util.jsonio import Json, dumps, parse_object
from relay.util.locks import locked_folder
from relay.util.structs import Struct


class Risk(Struct, frozen=True):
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


def risks(file: ConfigFile, project: Path, own: Json | None = None) -> list[Risk]:
    found = []
    for key, value, rule, table in file.settings():
        if danger := rule.judge(Use(value, table, project, key, own or {})):
            found.append(Risk(key, value, danger.reason, danger.target))
    return found


def leave_out_untrusted(file: ConfigFile, project: Path, own: Json) -> list[Risk]:
    """Remove from a file's values what waits for trust, and return it."""
    found = untrusted(project, risks(file, project, own))
    # In reverse order, an entry goes before the table that holds it, and before the entries that would move it.
    for key in sorted({_key_to_remove(risk.key) for risk in found}, reverse=True):
        holder: Any = file.values
        for part in key[:-1]:
            holder = holder[part]
        del holder[key[-1]]
    return found


def _key_to_remove(key: Key) -> Key:
    """Return the key to remove for an untrusted one. An exporter goes whole, so that it cannot send elsewhere."""
    if key[0] != "observability":
        return key
    is_in_a_list = len(key) > 3 and isinstance(key[3], int)
    return key[:4] if is_in_a_list else key[:2]


def _path() -> Path:
    return data_folder() / "trusted.json"


def _read() -> Json:
    return parse_object(read_or_empty(_path())) or {}


def untrusted(project: Path, found: list[Risk]) -> list[Risk]:
    trusted = _read().get(str(project.resolve()), []) if found else []
    return [risk for risk in found if risk.digest not in trusted]


def record_trust(project: Path, trusted: Iterable[Risk]) -> None:
    """Store what the user trusts in this project, in place of what was trusted before."""
    digests = sorted({risk.digest for risk in trusted})
    if digests == _read().get(str(project.resolve()), []):
        return
    make_folder(_path().parent)
    with locked_folder(_path().parent):
        write_atomically(_path(), [dumps(_read() | {str(project.resolve()): digests}, indent=True)])
