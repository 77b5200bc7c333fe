"""Checks that a capture from elsewhere has the types which the rest of relay trusts it to have."""

import re
from collections.abc import Sequence
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from relay.model.captures import Capture
from relay.util.jsonio import clean

_LARGEST_NUMBER = 1 << 57  # as a time, about the year 6500
_LONGEST_ID = 1024
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_hints_of = cache(get_type_hints)


def check(capture: Capture) -> None:
    """Raises ValueError."""
    if wrong := _wrong_field(capture):
        raise ValueError(f'its field "{wrong}" has the wrong type')
    session = capture.attribution.session
    if not 0 < len(session) <= _LONGEST_ID or session != clean(session):
        raise ValueError("it names no session")
    if not all(map(_UUID.fullmatch, (capture.attribution.kept_ids or {}).values())):
        raise ValueError("it gives a span an id that is no UUID")


def _wrong_field(value: Any) -> str:
    hints = _hints_of(type(value))  # type: ignore[arg-type]
    return next((name for name in value.__dataclass_fields__ if not _fits(getattr(value, name), hints[name])), "")


def _fits(value: Any, hint: Any) -> bool:
    origin, inner = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return any(_fits(value, each) for each in inner)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(each, inner[1]) for each in value.values())
    if origin is Sequence:
        return isinstance(value, list | tuple) and all(_fits(each, inner[0]) for each in value)
    if hint in (int, float):
        return type(value) in (int, hint) and 0 <= value < _LARGEST_NUMBER
    if hint is Any or origin is not None:
        return True
    return isinstance(value, hint) and not (is_dataclass(value) and _wrong_field(value))
