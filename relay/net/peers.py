"""Tells whether a connection on loopback comes from this user. TCP does not say, so the system is asked."""

import contextlib
import os
import socket
import struct
import sys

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


def is_own_user(peer: Address, local: Address) -> bool:
    """Root counts too where the system names it, since root can read the store anyway."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # gVisor and WSL 1 have no sock_diag
            return socket_owner(peer, local) in (os.geteuid(), _ROOT)
    return is_held_by_own_process(peer, local)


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


def is_held_by_own_process(peer: Address, local: Address) -> bool:
    """Search this user's processes, which is all that macOS lets a user do."""
    import psutil

    user = psutil.Process().username()
    for process in reversed(list(psutil.process_iter())):  # the newest is the likeliest
        with contextlib.suppress(psutil.Error):
            connections = process.net_connections("tcp") if process.username() == user else []
            if any((_plain(each.laddr), _plain(each.raddr)) == (peer, local) for each in connections):
                return True
    return False


def _plain(address: Address | tuple[()]) -> Address | None:
    """Java reaches an IPv4 address from an IPv6 socket."""
    return (address[0].removeprefix("::ffff:"), address[1]) if address else None
