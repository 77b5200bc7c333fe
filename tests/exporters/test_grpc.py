import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc.error_details_pb2 import BadRequest, RetryInfo
from google.rpc.status_pb2 import Status

from relay.exporters.otlp.channel import Channel
from relay.exporters.transport.failures import (
    BrokenError,
    BusyError,
    RefusedError,
    RejectedError,
    SlowError,
    TooLargeError,
)
from relay.model.destination import Destination
from support.otlp import cause_of, send_to
from support.rig import Rig, user
from support.world import eventually, free_port


@contextlib.contextmanager
def collector(export, port=0):
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    handler = grpc.method_handlers_generic_handler(service, {"Export": grpc.unary_unary_rpc_method_handler(export)})
    server = grpc.server(ThreadPoolExecutor(1), [handler], options=[("grpc.max_receive_message_length", 1 << 16)])
    port = server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


def abort(context, code, *details):
    status = Status()
    for detail in details:
        status.details.add().Pack(detail)
    context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
    context.abort(grpc.StatusCode[code], "no such key as fake-key-1")


def failure_of(url, body=b"", key="fake-key-1"):
    with pytest.raises(OSError) as raised:
        Channel(Destination.at_url("any", url, {}, {"key": key})).export(body)
    return raised.value


def test_only_the_codes_that_otlp_lists_are_retried():
    codes = [code.name for code in grpc.StatusCode if code.name != "OK"]
    with collector(lambda body, context: abort(context, body.decode())) as url:
        failures = {code: failure_of(url, code.encode()) for code in codes}
    assert {code: type(each) for code, each in failures.items() if type(each) is not RefusedError} == {
        **dict.fromkeys(("CANCELLED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"), BusyError),
        "DEADLINE_EXCEEDED": SlowError,
        "INVALID_ARGUMENT": RejectedError,
        "INTERNAL": BrokenError,
        "UNKNOWN": BrokenError,
    }
    assert str(failures["UNAUTHENTICATED"]) == "UNAUTHENTICATED: no such key as [masked]"


@pytest.mark.parametrize("code", ["UNAVAILABLE", "RESOURCE_EXHAUSTED"])
def test_retry_info_gives_the_wait(code):
    info = RetryInfo(retry_delay={"seconds": 30, "nanos": 500_000_000})
    with collector(lambda _, context: abort(context, code, BadRequest(), info)) as url:
        failure = failure_of(url)
    assert (type(failure), failure.wait) == (BusyError, 30.5)


def test_the_limit_on_a_message_asks_for_a_smaller_one():
    with collector(lambda *_: b"") as url:
        assert type(failure_of(url, b"x" * (1 << 17))) is TooLargeError


def test_a_header_that_cannot_be_sent_is_not_quoted():
    with collector(lambda *_: b"") as url:
        failure = failure_of(url, key="fake-kéy-1")
    assert (type(failure), "fake-k" in str(failure)) == (RefusedError, False)


def test_a_collector_that_returns_is_reached_at_the_next_try_and_told_who_calls():
    port = free_port()
    channel = Channel(Destination("any", f"http://127.0.0.1:{port}"))
    with pytest.raises(BusyError, match="UNAVAILABLE"):
        channel.export(b"")
    with collector(lambda _, context: dict(context.invocation_metadata())["user-agent"].encode(), port):
        assert channel.export(b"").startswith(b"relay/")


def test_a_wait_is_kept_at_exit_too(world):
    calls = []

    def throttle(body, context):
        calls.append(body)
        abort(context, "RESOURCE_EXHAUSTED", RetryInfo(retry_delay={"seconds": 3600}))

    with collector(throttle) as url:
        send_to(world, url, ', transport = "grpc"')
        with Rig() as rig:
            rig.call([user("Hi")], "Hello")
            eventually(lambda: rig.recorder.runner.exporters[0].is_down)
    assert (len(calls), "3600 s" in cause_of(rig)) == (1, True)
