"""The time now."""

import time
from collections.abc import Callable

Clock = Callable[[], int]


def now() -> int:
    """Return the microseconds since the epoch, the unit of every time in relay."""
    return time.time_ns() // 1000
