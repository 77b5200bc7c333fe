"""What doctor gives a spec's checks, and what they report."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple


class Finding(NamedTuple):
    name: str
    status: Literal["ok", "warn", "fail"]  # "warn": recording works, but something deserves a look
    detail: str
    mend: str = ""


class Checkup(NamedTuple):
    settings: Mapping[str, Any]  # the agent's own
    launch_notices: Callable[[], list[str]]  # what a launch would warn of
    is_gateway: Callable[[str], bool]  # whether a relay answers at this URL
