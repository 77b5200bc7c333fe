"""Keeps strangers out: web pages, DNS rebinding, and other users and machines without the token."""

import contextlib
import hmac
import os
import socket
import struct
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING
from weakref import WeakSet

from relay.net.addresses import ip_address_of, is_loopback

if TYPE_CHECKING:
    from asyncio import BaseTransport

    from psutil import Process


Address = tuple[str, int]

# From Linux's sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ALL = 0xFFFFFFFF  # as a mask, every state; as a cookie, none
_TCP_LISTEN = 10
_HEADER = struct.Struct("=IHHII")
_ANSWER = struct.Struct("=xB62xII")  # the state, the user and the inode
_ROOT = 0

TOKEN_HEADER = "x-nemo-relay-token"
TOKEN_VARIABLE = "NEMO_RELAY_GATEWAY_TOKEN"
RUN_TOKEN_PREFIX = "one-run-"  # of a token that a wrapper made up, which a daemon must not take for the user's
_ANOTHER_USER = (
    "the caller is not the user who started this gateway, or hung up before that could be checked. To let other users "
    f"in, start it with {TOKEN_VARIABLE} set, and have them send that in the {TOKEN_HEADER} header."
)


def is_own_user(peer: Address, local: Address) -> bool:
    """Tell whether a connection on loopback is this user's. TCP does not say, so the system is asked.

    Root counts too where the system names it, since root can read the store anyway.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # gVisor and WSL 1 have no sock_diag
            return socket_owner(peer, local) in (os.geteuid(), _ROOT)
    return own_process_at(peer, local) is not None


def socket_owner(peer: Address, local: Address) -> int | None:
    """Ask Linux for the user of the socket at `peer`. Return None if no process here holds that socket."""
    family = socket.AF_INET6 if ":" in peer[0] else socket.AF_INET
    hosts = (socket.inet_pton(family, host) for host, _ in (peer, local))
    question = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ALL)
    question += struct.pack("!HH16s16sIII", peer[1], local[1], *hosts, 0, _ALL, _ALL)
    header = _HEADER.pack(_HEADER.size + len(question), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + question)
        answer = kernel.recv(4096)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError("the kernel gave no socket")
    state, user, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # A socket that was closed has no inode, and is shown as root's.
    return int(user) if inode and state != _TCP_LISTEN else None


def own_process_at(peer: Address, local: Address) -> "Process | None":
    """Search this user's processes, which is all that macOS lets a user do."""
    import psutil

    user = psutil.Process().username()
    for process in reversed(list(psutil.process_iter())):  # the newest is the likeliest
        with contextlib.suppress(psutil.Error):
            connections = process.net_connections("tcp") if process.username() == user else []
            if any((_plain(each.laddr), _plain(each.raddr)) == (peer, local) for each in connections):
                return process
    return None


def _plain(address: Address | tuple[()]) -> Address | None:
    """Drop the IPv6 prefix with which Java reaches an IPv4 address."""
    return (address[0].removeprefix("::ffff:"), address[1]) if address else None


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
        if not (host in self._hosts or is_loopback(host) or (self._is_remote and ip_address_of(host))):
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
