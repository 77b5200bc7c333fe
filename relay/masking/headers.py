"""Prepares headers and URLs for recording. Only values known to be harmless are kept."""

import base64
import re
from collections.abc import Iterator
from urllib.parse import parse_qsl, urlsplit

from relay.model.raw import Headers
from relay.spec.kept import Kept

_OMITTED = "[omitted]"

_HARMLESS = (
    "accept",
    "content-encoding",
    "content-type",
    "request-id",
    "retry-after",
    "user-agent",
    "x-nemo-relay-",
    "x-ratelimit-",
    "x-request-id",
)
_TRANSPORT = frozenset(("host", "connection", "content-length", "transfer-encoding", "keep-alive", "date"))
_CREDENTIAL_NAME = re.compile(r"auth|key|token(?!s|-count)|secret|passw|credential|cookie|signature|^sig$|jwt")
_NOT_CREDENTIALS = ("idempotency-key", "cache-key", "sec-websocket-key")


def recordable_headers(headers: Headers, kept: Kept) -> dict[str, str]:
    recorded, harmless = {}, (*_HARMLESS, *kept.headers)
    for original, value in headers:
        name = original.lower()
        if name not in _TRANSPORT:
            is_harmless = name.startswith(harmless) and not _CREDENTIAL_NAME.search(name)
            recorded[name] = value if is_harmless else _OMITTED
    return recorded


def recordable_target(target: str, kept: Kept) -> str:
    path, _, query = target.partition("?")
    pairs = parse_qsl(query, keep_blank_values=True)
    shown = (f"{name}={value if name in kept.query else _OMITTED}" if value else _OMITTED for name, value in pairs)
    return f"{path}?{'&'.join(shown)}" if pairs else path


def credentials(headers: Headers, *urls: str) -> Iterator[str]:
    named = [(name.lower(), value) for name, value in headers]
    for url in urls:
        if "?" in url or "@" in url:
            parts = urlsplit(url)
            named += [*parse_qsl(parts.query), ("password", parts.password or "")]
    for name, value in named:
        if not _CREDENTIAL_NAME.search(name.lower()) or name.endswith(_NOT_CREDENTIALS):
            continue
        scheme, _, token = value.strip().rpartition(" ")
        if name == "cookie":
            values = (cookie.partition("=")[2].strip() for cookie in value.split(";"))
            yield from (each for each in values if len(each) >= 16)
        elif scheme.startswith("AWS4-"):  # a signature is of one request, and each would empty what has been masked
            continue
        elif scheme.lower() == "basic":
            yield from (token, _basic_password(token))
        else:
            yield token


def _basic_password(token: str) -> str:
    try:
        return base64.b64decode(token).decode(errors="replace").partition(":")[2]
    except ValueError:
        return ""
