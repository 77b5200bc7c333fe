"""Names the ways in which a backend does not take a request, and makes its reasons fit to show and to store.

Any other OSError is an outage, and is retried.
"""

import base64
import contextlib
import json
import re
from collections.abc import Iterator
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from relay.model.destination import Destination

_LONGEST_REASON = 300
_SHORTEST_KEY = 8  # a shorter value is hidden only where it stands as a word


class BusyError(OSError):
    """The backend may take the same request later. `wait` is the seconds that it asked for, if it did."""

    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


class SlowError(BusyError):
    """The backend ran out of time, which a smaller request might not."""


class RefusedError(OSError):
    """The backend takes nothing until somebody mends the key, the project or the address."""


class RejectedError(OSError):
    """The backend will not take this request, for one item in it or for something that all requests share."""


class TooLargeError(RejectedError):
    """The backend might take a smaller request."""


class BrokenError(RejectedError):
    """The backend failed on this request, and may have kept a part of it."""


_KINDS: dict[int | str, type[OSError]] = {  # by HTTP's status or gRPC's code. OTLP allows a retry of no others.
    **dict.fromkeys((429, 502, 503, "CANCELLED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"), BusyError),
    **dict.fromkeys((504, "DEADLINE_EXCEEDED"), SlowError),
    **dict.fromkeys((400, 422, "INVALID_ARGUMENT"), RejectedError),
    **dict.fromkeys((500, "INTERNAL", "UNKNOWN"), BrokenError),
    413: TooLargeError,
}


def failure_of(code: int | str, message: str, wait: float | None) -> OSError:
    kind = _KINDS.get(code, RefusedError)
    return kind(message, wait) if issubclass(kind, BusyError) else kind(message)


def shown(reason: str, destination: Destination) -> str:
    """Return the reason as one short, printable line, without any credential that the backend quoted back."""
    line = _printable(reason)
    secrets = {_printable(spelling) for value in _credentials(destination) for spelling in _spellings(value)} - {""}
    if secrets:
        line = re.sub("|".join(map(_pattern, sorted(secrets, key=len, reverse=True))), "[masked]", line)
    return line if len(line) <= _LONGEST_REASON else f"{line[: _LONGEST_REASON - 1]}…"


def explained(failure: str, reason: str, destination: Destination) -> str:
    line = shown(reason, destination).rstrip(".")
    return f"{failure}: {line}" if line else failure


def _printable(text: str) -> str:
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())


def _pattern(secret: str) -> str:
    return re.escape(secret) if len(secret) >= _SHORTEST_KEY else rf"(?<!\w){re.escape(secret)}(?!\w)"


def _spellings(value: str) -> tuple[str, ...]:
    return value, quote(value, safe=""), json.dumps(value)[1:-1], repr(value.encode(errors="replace"))[2:-1]


def _credentials(destination: Destination) -> Iterator[str]:
    url = urlsplit(destination.url)
    yield from (value for _, value in parse_qsl(url.query))
    if url.username or url.password:
        login = unquote(url.username or ""), unquote(url.password or "")
        yield from login
        yield base64.b64encode(":".join(login).encode()).decode()
    for value in destination.secrets.get("headers", {}).values():
        scheme, _, token = value.partition(" ")
        yield from (value, token)
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                yield from base64.b64decode(token).decode().split(":", 1)
