"""Which hosts the proxy route opens."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from relay.net.addresses import host_and_port

_HOST = re.compile(r"(?P<host>[\w*-]+(?:\.[\w*-]+)*|\[[0-9a-f:]+\])\.?(?::(?P<port>\d{1,5}))?", re.ASCII)


def authority_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def origin_of(scheme: str, host: str, port: int) -> str:
    usual = {"http": ":80", "https": ":443"}[scheme]
    return f"{scheme}://{authority_of(host, port).removesuffix(usual)}"


def pattern_of(given: str) -> str | None:
    """From a URL or a host, which may have a port and wildcards. None if it is neither, or would open everything."""
    given = given.strip().lower()
    if "://" in given:
        address = host_and_port(given)
        given = authority_of(*address) if address else ""
    found = _HOST.fullmatch(given)
    if not (found and re.search(r"\w", found["host"])):
        return None
    return found["host"] + (f":{found['port']}" if found["port"] else "")


def split(pattern: str) -> tuple[str, int]:
    """The port is 0 where any will do."""
    found = _HOST.fullmatch(pattern)
    return (found["host"].strip("[]"), int(found["port"] or 0)) if found else ("", 0)


def is_among(patterns: Iterable[str], host: str, port: int) -> bool:
    host = host.lower().rstrip(".")
    return any(only in (0, port) and fnmatchcase(host, name) for name, only in map(split, patterns))
