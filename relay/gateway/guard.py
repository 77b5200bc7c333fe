"""Keeps strangers out: web pages, DNS rebinding, and other machines without the token."""

import hmac
import ipaddress
import socket
from collections.abc import Iterable, Mapping

from relay.net import is_loopback

TOKEN_HEADER = "x-nemo-relay-token"


class Guard:
    def __init__(self, token: str = "", allowed_hosts: Iterable[str] = (), *, is_remote: bool = False) -> None:
        self._token = token
        self._is_remote = is_remote
        self._hosts = {"127.0.0.1", "localhost", *(host.lower() for host in allowed_hosts)}
        if is_remote:
            self._hosts.add(socket.gethostname().lower())

    def refusal(self, headers: Mapping[str, str]) -> tuple[int, str] | None:
        authority = headers.get("host", "").lower()
        host = authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
        if not (host in self._hosts or is_loopback(host) or (self._is_remote and _is_address(host))):
            return 403, "this Host is not the gateway's. Use 127.0.0.1, or list the name in gateway.allowed_hosts."
        if headers.get("origin", f"http://{authority}").lower() != f"http://{authority}":
            return 403, "requests from other web pages are refused (foreign Origin)."
        if self._token and not matches(headers.get(TOKEN_HEADER, ""), self._token):
            return 401, f"send the gateway's token in the {TOKEN_HEADER} header."
        return None


def matches(given: str, token: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), token.encode(errors="replace"))


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
