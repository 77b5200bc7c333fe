"""Which price data is in force. Nothing here loads it, since every report asks."""

import contextlib
import importlib.util
from pathlib import Path
from typing import NamedTuple

from relay.util.files import data_folder
from relay.util.jsonio import parse_object, string

# Raise this when the same lists would give a call another price. Every session's charges are then made anew.
_PRICING_VERSION = 1


class Update(NamedTuple):
    """What the first line of the kept file says of the data after it."""

    origin: str
    at: int
    over: str  # the package's version at the time


def update_path() -> Path:
    return data_folder() / "prices.jsonl"


def package_version() -> str:
    """Read genai-prices' version from a folder's name. Importing it, or importlib.metadata, would slow every report."""
    spec = importlib.util.find_spec("genai_prices")
    packages = Path(spec.origin if spec and spec.origin else "").parent.parent
    return next((path.stem.partition("-")[2] for path in packages.glob("genai_prices-*.dist-info")), "")


def kept_update() -> Update | None:
    with contextlib.suppress(OSError), update_path().open("rb") as file:
        about = parse_object(file.readline(10_000)) or {}
        at = about.get("at")
        return Update(string(about.get("origin")), at if isinstance(at, int) else 0, string(about.get("over")))
    return None


def price_stamp() -> str:
    """Return a text that changes whenever the list prices may have."""
    return stamp_with(kept_update())


def stamp_with(update: Update | None) -> str:
    return f"prices-{_PRICING_VERSION}-{package_version()}" + (f"+{update.at}" if update else "")
