"""Connections to an upstream: their time limits, their loss, their proxy and their certificates."""

import json
import select
import socket
import ssl
import time

import openai
import pytest
import trustme

from support.calls import ASK, CHAT, FINE
from support.rig import traces
from support.upstreams import RawServer
from support.world import eventually, free_port

pytestmark = pytest.mark.slow


def test_only_connecting_has_a_time_limit(world):
    world.user_config("[gateway]\nconnect_timeout_seconds = 1")
    with (
        RawServer(lambda _, out: time.sleep(2.5) or out.sendall(FINE)) as upstream,
        world.gateway(upstream.url) as gateway,
    ):
        gateway.chat("Take your time.")
    with socket.create_server(("127.0.0.1", 0), backlog=0) as deaf, socket.create_connection(deaf.getsockname()):
        with world.gateway(f"http://127.0.0.1:{deaf.getsockname()[1]}") as gateway:
            response = gateway.request("POST", "/v1/messages", ASK)
        assert (response.status, json.loads(response.body)["error"]["type"]) == (504, "timeout_error")


def test_our_own_failure_is_a_502_in_the_providers_shape(world):
    with world.gateway(f"http://127.0.0.1:{free_port()}") as gateway:
        with pytest.raises(openai.InternalServerError, match=r"relay: no answer from http://127\.0\.0\.1") as failure:
            openai.OpenAI(base_url=gateway.url, api_key="fake", max_retries=0).responses.create(model="m", input="Hi")
        assert (failure.value.status_code, failure.value.type) == (502, "api_error")
        assert json.loads(gateway.request("POST", "/v1/messages", ASK).body)["type"] == "error"
    assert ["HTTP 502" in call.error for trace in traces().values() for call in trace.calls] == [True, True]


def test_a_request_that_a_pooled_connection_lost_is_not_sent_twice(world):
    used = set()
    with (
        RawServer(lambda _, out: out in used or used.add(out) or out.sendall(FINE)) as upstream,
        world.gateway(upstream.url) as gateway,
    ):
        statuses = [gateway.request("POST", CHAT, ASK).status for _ in range(3)]
    assert (statuses, len(upstream.received)) == ([200, 502, 200], 3)


def test_an_idle_connection_is_retired_before_a_server_would_close_it(world):
    connections = []
    with (
        RawServer(lambda _, out: connections.append(out) or out.sendall(FINE)) as upstream,
        world.gateway(upstream.url) as gateway,
    ):
        gateway.chat("One", "s")
        time.sleep(4.5)
        gateway.chat("Two", "s")
    assert len(set(connections)) == 2


def test_a_request_that_a_new_connection_lost_is_not_sent_twice(world):
    with RawServer(lambda *_: True) as upstream, world.gateway(upstream.url) as gateway:
        assert gateway.request("POST", CHAT, ASK).status == 502
    assert len(upstream.received) == 1


def test_a_proxy_and_a_custom_authority(world):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("provider.invalid", "127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(pem := str(world.root / "ca.pem"))

    def tunnel(_, near):
        near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        with socket.create_connection(("127.0.0.1", upstream.port)) as far:
            while data := (ready := select.select([near, far], [], [])[0][0]).recv(65536):
                (far if ready is near else near).sendall(data)
        return True

    def status(base, **env):
        with world.gateway(base, env={"HTTPS_PROXY": proxy.url} | env) as gateway:
            return gateway.request("POST", CHAT, ASK).status, len(proxy.received)

    with RawServer(FINE, tls=tls) as upstream, RawServer(tunnel) as proxy:
        assert status("https://provider.invalid", SSL_CERT_FILE=pem) == (200, 1)
        assert proxy.received[0].line.startswith("CONNECT provider.invalid:443")
        assert status("https://provider.invalid", SSL_CERT_FILE=pem, NO_PROXY=".invalid") == (502, 1)
        assert status(upstream.url) == (502, 1)
        assert status(upstream.url, NODE_EXTRA_CA_CERTS=pem) == (200, 1)
        world.user_config(f'[upstream]\nca_file = "{pem}"')
        assert status(upstream.url) == (200, 1)


def test_a_socks_proxy_is_refused_by_name(world):
    spans = 'config.openinference = {enabled = true, endpoint = "https://spans.test"}'
    world.user_config(f'[[components]]\nkind = "observability"\n{spans}', "plugins.toml")
    with world.gateway("https://llm.test", env={"ALL_PROXY": "socks5://127.0.0.1:9"}) as gateway:
        assert b"ALL_PROXY names a SOCKS proxy" in gateway.request("POST", CHAT, ASK).body
        eventually(lambda: "SOCKS" in str(gateway.health()["problems"]))
