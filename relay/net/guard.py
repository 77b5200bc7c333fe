"""Keeps strangers out: web pages, DNS rebinding, and other users and machines without the token."""

import hmac
import ipaddress
import socket
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING
from weakref import WeakSet

from relay.net.addresses import is_loopback
from relay.net.peers import is_own_user

if TYPE_CHECKING:
    from asyncio import BaseTransport

TOKEN_HEADER = "x-nemo-relay-token"
TOKEN_VARIABLE = "NEMO_RELAY_GATEWAY_TOKEN"
RUN_TOKEN_PREFIX = "one-run-"  # of a token that a wrapper made up, which a daemon must not take for the user's
_ANOTHER_USER = (
    "the caller is not the user who started this gateway, or hung up before that could be checked. To let other users "
    f"in, start it with {TOKEN_VARIABLE} set, and have them send that in the {TOKEN_HEADER} header."
)


class Guard:
    def __init__(
        self, token: str = "", allowed_hosts: Iterable[str] = (), *, is_remote: bool = False, admits_owner: bool = True
    ) -> None:
        """With `admits_owner`, this user's own processes need no token."""
        self._token = token
        self._admits_owner = admits_owner
        self._own_connections: WeakSet[BaseTransport] = WeakSet()
        self._is_remote = is_remote
        self._hosts = {"127.0.0.1", "localhost", *(host.lower() for host in allowed_hosts)}
        if is_remote:
            self._hosts.add(socket.gethostname().lower())

    def refusal(self, headers: Mapping[str, str]) -> tuple[int, str] | None:
        """Refuse a request that a web page made."""
        authority = headers.get("host", "").lower()
        host = authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
        if not (host in self._hosts or is_loopback(host) or (self._is_remote and _is_address(host))):
            return 403, "this Host is not the gateway's. Use 127.0.0.1, or list the name in gateway.allowed_hosts."
        if headers.get("origin", f"http://{authority}").lower() != f"http://{authority}":
            return 403, "requests from other web pages are refused (foreign Origin)."
        if not (self._admits_owner or self._has_token(headers)):
            return 401, f"send the gateway's token in the {TOKEN_HEADER} header."
        return None

    def refusal_of_caller(
        self, headers: Mapping[str, str], connection: "BaseTransport | None"
    ) -> tuple[int, str] | None:
        """Refuse a request from another user too."""
        if refusal := self.refusal(headers):
            return refusal
        return None if self._has_token(headers) or self._is_owners(connection) else (403, _ANOTHER_USER)

    def _has_token(self, headers: Mapping[str, str]) -> bool:
        return bool(self._token) and matches(headers.get(TOKEN_HEADER, ""), self._token)

    def _is_owners(self, connection: "BaseTransport | None") -> bool:
        if connection is None:
            return False
        if connection not in self._own_connections:
            peer, local = connection.get_extra_info("peername"), connection.get_extra_info("sockname")
            if not (peer and is_own_user(peer[:2], local[:2])):
                return False
            self._own_connections.add(connection)
        return True


def matches(given: str, token: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), token.encode(errors="replace"))


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
