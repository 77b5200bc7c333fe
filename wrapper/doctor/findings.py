"""What a check reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warn", "fail"]  # "warn": recording works, but something deserves a look
    detail: str
    mend: str = ""
