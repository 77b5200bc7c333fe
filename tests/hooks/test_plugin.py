import json
import socket

from relay.hooks.hermes.plugin import Forwarder
from support.upstreams import RawServer, whole
from support.world import eventually, free_port


class Unprintable:
    def __str__(self):
        raise RuntimeError


def test_hooks_arrive_in_order_before_a_routed_request_is_made(monkeypatch):
    monkeypatch.setattr("relay.hooks.hermes.plugin._PATIENCE_SECONDS", 60)  # however busy this machine is
    with RawServer(whole(b"{}")) as gateway:
        forwarder = Forwarder(gateway.url)
        answers = [forwarder.observe("post_tool_call", session_id="s", args={"n": number}) for number in range(20)]
        forwarder.observe("pre_api_request", session_id="s", base_url=f"{gateway.url}/v1")
        payloads = [json.loads(request.body) for request in gateway.received]
    assert answers == [None] * 20
    assert [each["tool_input"] for each in payloads] == [*({"n": number} for number in range(20)), None]


def test_it_never_raises_and_reports_what_it_dropped():
    port = free_port()
    forwarder = Forwarder(f"http://127.0.0.1:{port}")
    forwarder.observe("pre_llm_call", odd=Unprintable())
    forwarder.observe("on_session_end", event="a field of that name")
    with RawServer(whole(b"{}"), port) as gateway:
        forwarder.observe("on_session_start")
        assert eventually(lambda: gateway.received)[0].header("x-nemo-relay-dropped-hooks") == "2"


def test_a_gateway_that_hangs_is_waited_for_once():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        forwarder, waits = Forwarder(f"http://127.0.0.1:{deaf.getsockname()[1]}"), []
        forwarder.observe("on_session_end")
        wait = forwarder._changed.wait
        forwarder._changed.wait = lambda timeout=None: waits.append(timeout) or wait(timeout)
        for _ in range(5):
            forwarder.observe("on_session_end")
        assert waits == []
