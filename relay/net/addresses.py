"""Parses, joins and matches URLs and hosts, and opens listening sockets."""

import ipaddress
import os
import re
import socket
from collections.abc import Iterable
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from relay.util.errors import RelayError

_VERSION = re.compile(r"/v\d+(?:(?:alpha|beta)\d*)?(?=/|$)")
_V1 = re.compile(r"/v1(?=[/?]|$)")
# Clients that probe for a local server cut the version off their base URL first.
_SERVER_PROBE = re.compile(r"/(?:api/|(?:props|version|health|metrics)(?:$|\?))")

_HOST = re.compile(r"(?P<host>[\w*-]+(?:\.[\w*-]+)*|\[[0-9a-f:]+\])\.?(?::(?P<port>\d{1,5}))?", re.ASCII)


def ip_address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return None if the host is a name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    return address.is_loopback if (address := ip_address_of(host)) else host.lower().rstrip(".") == "localhost"


def host_and_port(url: str) -> tuple[str, int] | None:
    """Return None unless `url` is a well-formed HTTP or HTTPS URL."""
    try:
        parts = urlsplit(url)
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    except ValueError:
        return None
    return (parts.hostname, port) if parts.hostname and port and parts.scheme in ("http", "https") else None


def host_of(url: str) -> str:
    """Return the host, or "" unless `url` is a well-formed HTTP or HTTPS URL."""
    return address[0] if (address := host_and_port(url)) else ""


def loopback_port(url: str) -> int | None:
    host, port = host_and_port(url) or ("", 0)
    return port if is_loopback(host) else None


def is_loopback_url(url: str) -> bool:
    return loopback_port(url) is not None


def without_credentials(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return "(a malformed URL)"
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


def listen(address: str) -> socket.socket:
    host, colon, port = address.rpartition(":")
    host = host.strip("[]")
    if not (colon and host and port.isdecimal() and int(port) < 65536):
        raise RelayError(f"cannot listen on {address!r}: write HOST:PORT, such as 127.0.0.1:4040.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, int(port)), family=family, backlog=512)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise RelayError(
            f"cannot listen on {address}: {cause}. Stop what uses that port, or choose another address."
        ) from None


def url_of(listener: socket.socket) -> str:
    return f"http://{authority_of(*listener.getsockname()[:2])}"


def has_version(url: str) -> bool:
    return _VERSION.search(urlsplit(url).path) is not None


def join(base: str, target: str, *, replaces_v1: bool = False) -> str:
    """Join two parts of a URL.

    A base that ends in a version replaces the target's /v1, as any does with `replaces_v1`.
    """
    base, _, base_query = base.partition("?")
    base = base.rstrip("/")
    versions = list(_VERSION.finditer(base, base.index("//") + 2))
    ends_in_version = bool(versions) and versions[-1].end() == len(base)
    if _V1.match(target) and (ends_in_version or replaces_v1):
        target = target.removeprefix("/v1")
    elif ends_in_version and (_SERVER_PROBE.match(target) or target.startswith(f"{versions[-1][0]}/")):
        base = base[: versions[-1].start()]
    if base_query:
        target += ("&" if "?" in target else "?") + base_query
    return base + target


def path_of(target: str) -> str:
    return target.partition("?")[0].rstrip("/")


def authority_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def origin_of(scheme: str, host: str, port: int) -> str:
    usual = {"http": ":80", "https": ":443"}[scheme]
    return f"{scheme}://{authority_of(host, port).removesuffix(usual)}"


def pattern_of(given: str) -> str | None:
    """Make a pattern of a URL or a host with wildcards. Return None if it is neither, or would match everything."""
    given = given.strip().lower()
    if "://" in given:
        address = host_and_port(given)
        given = authority_of(*address) if address else ""
    found = _HOST.fullmatch(given)
    if not (found and re.search(r"\w", found["host"])):
        return None
    return found["host"] + (f":{found['port']}" if found["port"] else "")


def split(pattern: str) -> tuple[str, int]:
    """Return a pattern's host and port. The port is 0 where any will do."""
    found = _HOST.fullmatch(pattern)
    return (found["host"].strip("[]"), int(found["port"] or 0)) if found else ("", 0)


def is_among(patterns: Iterable[str], host: str, port: int) -> bool:
    host = host.lower().rstrip(".")
    return any(only in (0, port) and fnmatchcase(host, name) for name, only in map(split, patterns))
