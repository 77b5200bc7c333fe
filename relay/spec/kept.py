"""Lets a spec list the fields and headers that the recorder may keep."""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple, Union


class Keep(Enum):
    """Says what `metadata_only` keeps of the value at one place."""

    LABEL = auto()  # a number, a flag, or a short text with no space, such as a name or an id
    VERBATIM = auto()
    COUNTS = auto()  # an object of labels, at any depth
    STAND_IN = auto()  # content: only its size, and whether it equals another


# An object's known keys, which holds for each item of a list too; or else the few texts that a place may keep.
Layout = Union[Keep, frozenset[str], dict[str, "Layout"]]  # noqa: UP007  (it refers to itself)
Fields = dict[str, Layout]


def labels(names: str) -> Fields:
    return dict.fromkeys(names.split(), Keep.LABEL)


def contents(names: str) -> Fields:
    return dict.fromkeys(names.split(), Keep.STAND_IN)


def counts(names: str) -> Fields:
    return dict.fromkeys(names.split(), Keep.COUNTS)


def one_of(names: str) -> Layout:
    return frozenset(names.split())


def either(*alternatives: Fields) -> Fields:
    """Unite several layouts, for a place that may hold any of them."""
    fields: Fields = {}
    for alternative in alternatives:
        for key, shape in alternative.items():
            known = fields.get(key)
            if isinstance(known, dict):
                fields[key] = either(known, shape) if isinstance(shape, dict) else known
            else:
                fields[key] = shape
    return fields


IDENTIFIERS = labels("session_id request_id generation_id conversation_id")  # which any caller may give
ERROR: Fields = {"error": labels("type code status") | contents("message")}


class Kept(NamedTuple):
    headers: Collection[str] = ()  # prefixes of the headers whose values are harmless
    query: Collection[str] = ()  # the parameters whose values are harmless
    outcomes: Collection[str] = ()  # a number in a tool's JSON result that says how the tool ended
