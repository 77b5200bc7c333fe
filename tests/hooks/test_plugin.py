import asyncio
import json
import socket
import sys
import time
from types import ModuleType, SimpleNamespace

import pytest

from relay.hooks.hermes.plugin import Forwarder, SideCalls, _before_tool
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


def test_the_last_hooks_reach_a_gateway_that_is_slow_to_start(monkeypatch):
    def slowly(_, connection):
        time.sleep(0.1)
        connection.sendall(whole(b"{}"))

    monkeypatch.setattr("relay.hooks.hermes.plugin._PATIENCE_SECONDS", 0)
    with RawServer(slowly) as gateway:
        forwarder = Forwarder(gateway.url)
        forwarder.ask("pre_llm_call")
        forwarder.observe("on_session_end")
        assert len(gateway.received) == 2


def test_a_gateway_that_hangs_is_waited_for_once():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        forwarder, waits = Forwarder(f"http://127.0.0.1:{deaf.getsockname()[1]}"), []
        forwarder.observe("on_session_end")
        wait = forwarder._changed.wait
        forwarder._changed.wait = lambda timeout=None: waits.append(timeout) or wait(timeout)
        for _ in range(5):
            forwarder.observe("on_session_end")
        assert waits == []


@pytest.mark.parametrize(("manner", "action"), [("open", None), ("closed", "block")])
def test_a_gateway_that_is_gone_blocks_a_tool_only_if_the_policy_fails_closed(monkeypatch, manner, action):
    monkeypatch.setenv("NEMO_RELAY_GATE", manner)
    reply = _before_tool(Forwarder(f"http://127.0.0.1:{free_port()}"), tool_name="terminal")
    assert (reply and reply["action"]) == action


def test_a_question_is_asked_again_after_a_reply_that_says_to_wait(monkeypatch):
    monkeypatch.setenv("NEMO_RELAY_GATE", "closed")
    replies = [b'{"wait": true}', b'{"last_message": "Stop."}']
    with RawServer(lambda _, peer: peer.sendall(whole(replies.pop(0), 200, "x-nemo-relay-gate: closed"))) as gateway:
        assert Forwarder(gateway.url).reason_to_stop("middleware_request") == "Stop."


def test_a_side_calls_hook_that_hermes_skips_is_sent_all_the_same(monkeypatch):
    sent, hooks = [], SimpleNamespace()
    hooks._fire = lambda event, **fields: fields["started_at"] == 1 and side_calls.on_hook(event, **fields)
    monkeypatch.setitem(sys.modules, "agent.auxiliary_hooks", hooks)
    forwarder = SimpleNamespace(observe=lambda event, **fields: sent.append(fields["started_at"]))
    _, side_calls = (SideCalls(forwarder, has_hooks=True) for _ in ("one profile", "another"))
    for started in (1, 2):
        hooks._fire("post_auxiliary_call", started_at=started)
    assert sent == [1, 2]


def test_no_reply_can_grant_anything(monkeypatch):
    monkeypatch.setenv("NEMO_RELAY_GATE", "open")
    with RawServer(whole(b'{"action": "approve"}', 200, "x-nemo-relay-gate: open")) as gateway:
        assert (_before_tool(Forwarder(gateway.url), tool_name="terminal"), len(gateway.received)) == (None, 1)


def hermes_module(monkeypatch, name, **functions):
    module = ModuleType(f"agent.{name}")
    vars(module).update(functions)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def side_calls_of(monkeypatch, reply, request):
    """Return a Hermes's client for side calls, which gives this reply or raises it."""

    def call_llm(task, *, messages):
        assert client._build_call_kwargs("custom") is request
        if isinstance(reply, BaseException):
            raise reply
        return reply

    async def async_call_llm(task, *, messages):
        return call_llm(task, messages=messages)

    functions = {"call_llm": call_llm, "async_call_llm": async_call_llm, "_build_call_kwargs": lambda _: request}
    client = hermes_module(monkeypatch, "auxiliary_client", **functions)
    return client


def events_at(gateway, forwarder):
    """Return the events that arrived, and how many were counted as lost."""
    forwarder.observe("on_session_end")
    lost = sum(int(each.header("x-nemo-relay-dropped-hooks") or 0) for each in gateway.received)
    return [json.loads(each.body)["hook_event_name"] for each in gateway.received[:-1]], lost


def test_a_side_call_is_reported_once_however_often_it_was_wrapped(monkeypatch):
    client = side_calls_of(monkeypatch, reply := SimpleNamespace(), {"model": "m"})
    with RawServer(whole(b"{}")) as gateway:
        forwarder = Forwarder(gateway.url)
        for _ in ("one profile", "another"):
            SideCalls(forwarder, has_hooks=False).watch()
        assert client.call_llm("vision", messages=[]) is reply
        assert asyncio.run(client.async_call_llm("vision", messages=[])) is reply
        assert events_at(gateway, forwarder) == (["pre_auxiliary_call", "post_auxiliary_call"] * 2, 0)


def test_a_hermes_with_auxiliary_hooks_keeps_its_own_function(monkeypatch):
    client = side_calls_of(monkeypatch, None, {})
    own = client.call_llm
    SideCalls(Forwarder("http://127.0.0.1:9"), has_hooks=True).watch()
    assert client.call_llm is own


def test_a_side_call_waits_for_no_gateway(monkeypatch):
    client = side_calls_of(monkeypatch, "Done", {"model": "m"})
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        forwarder = Forwarder(f"http://127.0.0.1:{deaf.getsockname()[1]}")
        forwarder.flush = forwarder.finish = lambda *_: pytest.fail("it waited")
        SideCalls(forwarder, has_hooks=False).watch()
        assert client.call_llm("vision", messages=[]) == "Done"


def test_a_side_call_of_an_unknown_form_goes_on_and_is_counted_as_lost(monkeypatch):
    class OddError(Unprintable, Exception):
        pass

    client = side_calls_of(monkeypatch, error := OddError(), request=["no mapping"])
    with RawServer(whole(b"{}")) as gateway:
        SideCalls(forwarder := Forwarder(gateway.url), has_hooks=False).watch()
        with pytest.raises(OddError) as raised:
            client.call_llm("vision", messages=[])
        assert (raised.value is error, events_at(gateway, forwarder)) == (True, ([], 2))


def test_a_summary_of_an_unknown_form_goes_on_and_is_counted_as_lost(monkeypatch):
    helpers = hermes_module(monkeypatch, "chat_completion_helpers", handle_max_iterations=lambda *, state: state)
    with RawServer(whole(b"{}")) as gateway:
        SideCalls(forwarder := Forwarder(gateway.url), has_hooks=False).watch()
        assert helpers.handle_max_iterations(state="So far.") == "So far."
        assert events_at(gateway, forwarder) == (["before_summary"], 1)
