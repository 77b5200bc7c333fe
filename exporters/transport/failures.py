"""The ways in which a backend does not take a request, and its reasons, made fit to show and to store.

Any other OSError is an outage, and is retried.
"""

import base64
import contextlib
import html
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from relay.model.destination import Destination
from relay.util.jsonio import parse_object

_LONGEST_REASON = 300
_SHORTEST_KEY = 8  # a shorter value is hidden only where it stands as a word
_MESSAGE_FIELDS = ("message", "error", "detail", "errors", "error_description", "msg")
_PAGE_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype|!--|\?xml|html|head|body|meta|script|form)", re.IGNORECASE)
_TAG = re.compile(rb"<[A-Za-z!]")
_TITLE = re.compile(r"<title[^<>]*>([^<]*)", re.IGNORECASE)


class BusyError(OSError):
    """It may take the same request later. `wait` is the seconds that it asked for, if it did."""

    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


class SlowError(BusyError):
    """It ran out of time, which a smaller request might not."""


class RefusedError(OSError):
    """It takes nothing until somebody mends the key, the project or the address."""


class RejectedError(OSError):
    """It will not take this request. That may be for one item in it, or for something that all requests share."""


class TooLargeError(RejectedError):
    pass


class BrokenError(RejectedError):
    """It failed on this request, and may have kept a part of it."""


def is_page(body: bytes, content_type: str) -> bool:
    """Tell whether a body is a web page. Its type is not enough, since web frameworks label a bare "OK" as HTML."""
    return bool(_PAGE_START.match(body) or ("html" in content_type and _TAG.search(body)))


def is_refusal(body: bytes) -> bool:
    """Tell whether a success's body is really a refusal. Healthy backends answer with all sorts of other words."""
    if (document := parse_object(body)) is not None:
        return bool(document.get("error"))
    return re.match(rb"[ -~]{0,100}?(?:(?:sign|log)[ -]?in|unauthori[sz]ed|forbidden)", body, re.IGNORECASE) is not None


def reason_in(body: bytes, content_type: str) -> str:
    """Return a failure's reason. OTLP asks for a Status message, but backends also send JSON, text or a page."""
    text = body.decode(errors="replace")
    if is_page(body, content_type):
        title = _TITLE.search(text)
        return html.unescape(title[1] if title else re.sub(r"<[^<>]*>", " ", text))
    if "protobuf" in content_type and (message := _status_message(body)):
        return message
    return _message_in(parse_object(text)) or text


def _status_message(body: bytes) -> str:
    from google.protobuf.message import DecodeError
    from google.rpc.status_pb2 import Status

    try:
        return str(Status.FromString(body).message)
    except DecodeError:
        return ""


def _message_in(value: Any, depth: int = 4) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        value = [value.get(field) for field in _MESSAGE_FIELDS]
    if not isinstance(value, list) or depth == 0:
        return ""
    return "; ".join(filter(None, (_message_in(each, depth - 1) for each in value)))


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
