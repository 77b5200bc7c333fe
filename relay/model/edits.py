"""Describes a change that a tool call makes to a file."""

from typing import NamedTuple


class Edit(NamedTuple):
    """A change to a file: either the text before and after, or the lines of a patch."""

    path: str
    before: str = ""
    after: str = ""
    patch: str = ""
    moved_to: str = ""
    is_deletion: bool = False
