"""Reads the clock, and converts times, which relay holds as microseconds since the epoch."""

import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

Clock = Callable[[], int]
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def now() -> int:
    return time.time_ns() // 1000


def moment(at: int) -> datetime:
    return EPOCH + timedelta(microseconds=at)


def timestamp(at: int) -> str:
    return moment(at).isoformat(timespec="microseconds").replace("+00:00", "Z")
