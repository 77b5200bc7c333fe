"""Reads settings that are JSON with comments and trailing commas."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from relay.util.files import decode_text
from relay.util.jsonio import Json, obj, parse_object

_STRING = r'("(?:[^"\\]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])", re.DOTALL)


def parse_jsonc(text: str) -> Json | None:
    for pattern in (_COMMENT, _TRAILING_COMMA):
        text = pattern.sub(lambda found: found[1] or " ", text)
    return parse_object(text)


def read_jsonc(path: Path) -> Json:
    """Return a file's settings, or none if it is absent or broken, which is the agent's to complain of."""
    try:
        return (parse_jsonc(decode_text(path.read_bytes())) or {}) if path.is_file() else {}
    except (OSError, ValueError):
        return {}


def merged(layers: Iterable[Json]) -> Json:
    """Merge settings. Later layers win, key by key at every depth."""
    whole: Json = {}
    for layer in layers:
        for key, value in layer.items():
            whole[key] = merged([obj(whole.get(key)), value]) if isinstance(value, dict) else value
    return whole


def value_at(settings: Json, *keys: str) -> Any:
    value: Any = settings
    for key in keys:
        value = obj(value).get(key)
    return value
