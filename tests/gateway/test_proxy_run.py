"""What one run on the proxy route holds."""

import socket

from relay.gateway.proxy_run import ProxyRun


def test_its_password_is_not_in_its_repr():
    with socket.socket() as listener:
        assert "hunter2" not in repr(ProxyRun(listener, "hunter2", ()))
