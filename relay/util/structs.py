"""Gathers what relay uses of msgspec, whose structs are far quicker than dataclasses to define, make and copy."""

from typing import Any, cast

from msgspec import Struct, convert, field, to_builtins
from msgspec.structs import asdict, astuple, fields, replace

__all__ = ["Struct", "asdict", "astuple", "convert", "field", "fields", "replace", "to_json"]


def to_json(struct: Struct) -> dict[str, Any]:
    """Return a struct as a dictionary. Unlike `asdict`, this converts the structs within it too."""
    return cast(dict[str, Any], to_builtins(struct))
