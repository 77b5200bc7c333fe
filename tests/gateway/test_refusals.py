"""What the gateway refuses: strangers, bodies past a limit, and malformed hooks."""

import contextlib
import http.client

from relay.util.compression import zstd
from support.calls import ASK, CHAT, FINE
from support.rig import only_trace, traces
from support.upstreams import RawServer


def test_a_foreign_origin_or_host_is_refused_on_every_route(world):
    with RawServer(FINE) as upstream, world.gateway(upstream.url) as gateway:
        for route in (("GET", "/healthz"), ("POST", "/hooks/hermes"), ("POST", CHAT), ("OPTIONS", "/v1/models")):
            for headers in (
                {"Origin": "https://evil.example"},
                {"Origin": "null"},
                {"Host": "evil.example"},
                {"Host": "127.0.0.1.evil.example"},
            ):
                assert gateway.request(*route, headers=headers).status == 403
        assert gateway.request("GET", "/healthz", headers={"Host": f"localhost:{gateway.port}"}).status == 200
    assert upstream.received == []


def test_binding_beyond_loopback_needs_a_flag_and_a_token(world):
    token = {"NEMO_RELAY_GATEWAY_TOKEN": "0123456789abcdef"}
    assert "--allow-remote" in world.run("--bind", "0.0.0.0:0", code=1, env=token).stderr
    assert "NEMO_RELAY_GATEWAY_TOKEN" in world.run("--bind", "0.0.0.0:0", "--allow-remote", code=1).stderr
    with (
        RawServer(FINE) as upstream,
        world.gateway(upstream.url, "--allow-remote", host="0.0.0.0", env=token) as gateway,
    ):
        assert gateway.request("POST", CHAT, ASK).status == 401
        gateway.chat("Hi", headers={"x-nemo-relay-token": "0123456789abcdef"})
        world.run("hook-forward", "hermes", "--fail-closed", "--gateway-url", gateway.url, env=token)
    assert [request.header("x-nemo-relay-token") for request in upstream.received] == [None]


def test_limits_give_a_quick_413_or_a_marked_cut(world):
    world.user_config("[gateway]\nmax_decompressed_bytes = 100000")
    with RawServer(FINE) as upstream, world.gateway(upstream.url) as gateway:
        for path, size in (("/hooks/hermes", 20 << 20), (CHAT, 100 << 20)):  # refused before any of the body is sent
            response = gateway.request("POST", path, headers={"Content-Length": str(size + 1)})
            assert (response.status, str(size).encode() in response.body) == (413, True)
        assert (
            gateway.request("POST", CHAT, zstd.compress(b" " * 200_000_000), {"Content-Encoding": "zstd"}).status == 200
        )
    assert only_trace().calls[0].request.incomplete == "cut at 100000 decompressed bytes"
    with world.gateway(upstream.url, "--max-hook-payload-bytes", 10) as gateway:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", gateway.port)) as connection:
            connection.request("POST", "/hooks/hermes", iter([b"{" * 11]))  # chunked, so with no length
            assert connection.getresponse().status == 413
        assert gateway.health()["problems"]["hooks refused"]["count"] == 1


def test_a_malformed_hook_gets_a_400_that_names_the_cause(world):
    causes = {
        b'{"a":': "line 1",
        b"[]": "JSON object",
        b'{"session_id":[]}': "session_id",
        b'{"extra":1}': "extra",
        b'{"a":"\xff"}': "utf-8",
    }
    with world.gateway() as gateway:
        for body, cause in causes.items():
            response = gateway.request("POST", "/hooks/hermes", body)
            assert (response.status, cause in response.body.decode()) == (400, True), response.body
        assert gateway.request("POST", "/hooks/cursor", b"{}").status == 404
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
            gateway.hook(
                f'{{\r\n"hook_event_name":"on_session_start","session_id":"é{encoding}"}}\r\n'.encode(encoding)
            )
    assert set(traces()) == {"éutf-8-sig", "éutf-16", "éutf-16-le", "éutf-16-be"}
