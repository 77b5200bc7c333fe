"""OpenTelemetry's standard variables."""

import json

import pytest

from relay.config.load import load
from relay.wrapper.registry import REGISTRY
from support.otlp import pending, record_calls, send_to, spans_in


@pytest.mark.parametrize(("protocol", "key"), [("http/json", ""), ("grpc", ', transport = "http_json"')])
def test_json_is_sent_when_it_is_asked_for(world, backend, monkeypatch, protocol, key):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    send_to(world, backend.url, key)
    record_calls()
    assert backend.received[0].header("content-type") == "application/json"
    span = json.loads(backend.traces[0])["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
    assert [len(bytes.fromhex(span[key])) for key in ("traceId", "spanId", "parentSpanId")] == [16, 8, 8]
    assert (span["kind"], span["status"], span["startTimeUnixNano"].isdecimal()) == (1, {"code": 1}, True)


def test_a_disabled_sdk_sends_nothing_and_what_was_owed_stays_owed(world, backend, monkeypatch):
    send_to(world, backend.url)
    backend.status = 401
    assert pending(record_calls()) == 2
    backend.status, posts = 200, len(backend.received)
    monkeypatch.setenv("OTEL_SDK_DISABLED", "TRUE")
    assert ["OTEL_SDK_DISABLED" in warning for warning in load(REGISTRY).warnings] == [True]
    record_calls(text="Unsent")
    command = "export", "last", "--format", "openinference", "--endpoint", backend.url
    assert "OTEL_SDK_DISABLED" in world.run(*command, env={"OTEL_SDK_DISABLED": "true"}, code=1).stderr
    assert len(backend.received) == posts
    monkeypatch.setenv("OTEL_SDK_DISABLED", "false")
    record_calls(0)
    assert len(spans_in(*backend.traces)) == 2


@pytest.mark.parametrize(
    ("general", "for_spans", "longest", "ending"),
    [("200", "", 200, "has the rest]"), ("200", "30", 30, "x"), ("200", "-1", 200, "has the rest]"), ("0", "", 0, "")],
)
def test_values_are_cut_to_the_length_limit_and_counted(
    world, backend, monkeypatch, general, for_spans, longest, ending
):
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", general)
    monkeypatch.setenv("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", for_spans)
    send_to(world, backend.url)
    rig = record_calls(text="x" * 500)
    call = {each.key: each.value.string_value for each in spans_in(*backend.traces)[0].attributes}
    assert max(map(len, call.values())) == longest
    assert call["llm.input_messages.0.message.content"].endswith(ending)
    assert list(rig.problems) == ["cut attributes"]


def test_attributes_past_the_count_limit_are_dropped_and_counted(world, backend, monkeypatch):
    monkeypatch.setenv("OTEL_ATTRIBUTE_COUNT_LIMIT", "3")
    send_to(world, backend.url)
    rig = record_calls()
    spans = spans_in(*backend.traces)
    assert [each.key for each in spans[0].attributes] == ["session.id", "openinference.span.kind", "llm.model_name"]
    assert rig.problems["dropped attributes"]["count"] == sum(span.dropped_attributes_count for span in spans)
