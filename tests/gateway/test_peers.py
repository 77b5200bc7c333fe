"""Whose a connection on loopback is."""

import contextlib
import os
import socket
import sys

import pytest

from relay.net.guard import is_own_user, own_process_at, socket_owner
from support.world import NOBODY, as_nobody, needs_root


@contextlib.contextmanager
def accepted(listener):
    with listener.accept()[0] as connection:
        yield connection.getpeername()[:2], connection.getsockname()[:2]


@pytest.mark.parametrize("is_own", [is_own_user, own_process_at])
def test_a_connection_is_ours_until_its_client_hangs_up(is_own):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        with accepted(listener) as ends:
            assert is_own(*ends)
            client.close()
            assert not is_own(*ends)


@needs_root
@pytest.mark.parametrize("is_own", [is_own_user, own_process_at])
def test_another_users_connection_is_not_ours(is_own):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        with as_nobody(lambda: socket.create_connection(address).recv(1)), accepted(listener) as ends:
            assert not is_own(*ends)
            if sys.platform == "linux":
                assert socket_owner(*ends) == NOBODY != os.geteuid()
