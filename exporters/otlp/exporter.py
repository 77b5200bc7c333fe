"""Sends spans over OTLP, by HTTP or gRPC.

The SDK would cap attributes, choose ids, and send the environment's headers to any endpoint, so spans are encoded
directly. Protobuf is imported with the first span, so an idle gateway does not pay for it.
"""

import base64
import gzip
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from relay import __version__
from relay.config.settings import MIB
from relay.exporters.otlp import gen_ai, openinference
from relay.exporters.otlp.channel import Channel
from relay.exporters.otlp.spans import OtlpSpan, Value, is_span
from relay.exporters.transport.failures import BrokenError, RejectedError, shown
from relay.exporters.transport.remote import Remote, RemoteFeed
from relay.model.destination import Destination
from relay.model.spans import Owner
from relay.model.trace import Event, Trace
from relay.util.account import local_account
from relay.util.health import Health
from relay.util.jsonio import Json, as_text, clean, dumps, obj, parse_object, present, string
from relay.util.structs import replace

if TYPE_CHECKING:
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

_CONVENTIONS = {"openinference": openinference.span_of, "gen_ai": gen_ai.span_of}  # by a destination's kind
_PERSONAL = ("user.", "enduser.", "host.")
_ID_FIELDS = ("traceId", "spanId", "parentSpanId")
_LONGEST_VALUE = 8 * MIB
_NOTICE = "… [cut; relay's store has the rest]"


class OtlpEndpoint(Remote[OtlpSpan]):
    unit = "spans"
    takes_pruned_traces = True

    def __init__(self, destination: Destination, health: Health) -> None:
        super().__init__(destination, health)
        self._options = destination.options
        self._longest: int = min(self._options.get("attribute_length_limit", _LONGEST_VALUE), _LONGEST_VALUE)
        self._most_attributes: int | None = self._options.get("attribute_count_limit")
        self._channel = Channel(destination)

    def feed_for(self, trace: Trace, delivered: int) -> RemoteFeed[OtlpSpan]:
        return RemoteFeed(self, trace, delivered, partial(self._render, trace))

    def _render(self, trace: Trace, event: Event) -> list[OtlpSpan]:
        """Return the event's span, with its long values cut, and without its last attributes if it has too many."""
        if not is_span(event):
            return []
        span_of = _CONVENTIONS[self.destination.kind]
        span = span_of(trace, event.span, full_payloads=self._options.get("full_payloads", False))
        kept = {key: self._cut(value) for key, value in islice(span.attributes.items(), self._most_attributes)}
        cut = [key for key, value in kept.items() if value != span.attributes[key]]
        return [replace(span, attributes=kept, cut_attributes=cut, dropped_attributes=len(span.attributes) - len(kept))]

    def _cut(self, value: Value) -> Value:
        if isinstance(value, list):
            return [each[: self._longest] for each in value]
        if not isinstance(value, str) or len(value) <= self._longest:
            return value
        notice = _NOTICE if self._longest > 2 * len(_NOTICE) else ""
        return value[: self._longest - len(notice)] + notice

    def counts(self, event: Event) -> bool:
        return is_span(event)

    def size(self, item: OtlpSpan) -> int:
        size = 0
        for key, value in item.attributes.items():
            size += len(key) + 16
            if isinstance(value, str):
                size += len(value) if value.isascii() else 3 * len(value)
        return size

    def as_file(self, trace: Trace, *, is_binary: bool) -> bytes:
        request = self._request_of(self.items_of(trace))
        return request.SerializeToString() if is_binary else _as_json(request) + b"\n"

    def probe(self) -> str:
        """Send no spans. Some backends reject that, which is no failure, so their reason is returned."""
        try:
            self.send([])
        except BrokenError:
            raise
        except RejectedError as error:
            return str(error)
        return ""

    def send(self, items: Sequence[OtlpSpan]) -> None:
        rejected, reason = _rejected_in(self._export(items))
        if rejected > 0:
            self.count_rejected(shown(reason, self.destination) or "it gave no reason", rejected)
        for span in items:
            self._count_losses(span)

    def _export(self, spans: Sequence[OtlpSpan]) -> bytes:
        request, transport = self._request_of(spans), self._options.get("transport")
        if transport == "grpc":
            return self._channel.export(request.SerializeToString())
        if transport == "http_json":
            body, headers = _as_json(request), {"Content-Type": "application/json"}
        else:
            body, headers = request.SerializeToString(), {"Content-Type": "application/x-protobuf"}
        if self._options.get("compression") == "gzip":
            return self.poster.post(gzip.compress(body, 3), headers | {"Content-Encoding": "gzip"})
        return self.poster.post(body, headers)

    def _count_losses(self, span: OtlpSpan) -> None:
        for key in span.cut_attributes:
            self.health.count("cut attributes", f"{key} was longer than {self._longest} characters")
        if span.dropped_attributes:
            cause = f"a span had more than {self._most_attributes}"
            self.health.count("dropped attributes", cause, span.dropped_attributes)

    def _request_of(self, spans: Sequence[OtlpSpan]) -> "ExportTraceServiceRequest":
        from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

        request, options = ExportTraceServiceRequest(), self._options
        scopes = {}
        for owner in dict.fromkeys(span.owner for span in spans) or [Owner()]:
            resource_spans = request.resource_spans.add()
            _set_attributes(resource_spans.resource.attributes, _resource_of(owner, options.get("resource", {})))
            scopes[owner] = added = resource_spans.scope_spans.add()
            added.scope.name, added.scope.version = options.get("instrumentation_scope", "relay"), __version__
        for span in spans:
            encoded = scopes[span.owner].spans.add(
                trace_id=span.trace_id,
                span_id=span.span_id,
                parent_span_id=span.parent_id,
                name=clean(span.name),
                kind="SPAN_KIND_CLIENT" if span.is_client else "SPAN_KIND_INTERNAL",
                start_time_unix_nano=span.started * 1000,
                end_time_unix_nano=span.ended * 1000,
                dropped_attributes_count=span.dropped_attributes,
            )
            encoded.status.code = encoded.status.STATUS_CODE_ERROR if span.error else encoded.status.STATUS_CODE_OK
            encoded.status.message = clean(span.error)
            _set_attributes(encoded.attributes, span.attributes)
            for mark in span.marks:
                event = encoded.events.add(name=clean(mark.name), time_unix_nano=mark.started * 1000)
                _set_attributes(event.attributes, {"metadata": self._cut(as_text(mark.data))})
        return request


def _resource_of(owner: Owner, configured: Json) -> Json:
    """Return the resource. Settings that name a person or a machine hold only for the user's own spans."""
    if not owner.is_own:
        configured = {key: value for key, value in configured.items() if not key.startswith(_PERSONAL)}
    elif not owner.host:  # it was recorded here, by a release that did not note the user
        account = local_account()
        owner = Owner(account.user, account.host)
    return present({"host.name": owner.host, "user.name": owner.user}) | configured


def _set_attributes(target: Any, attributes: Mapping[str, Value]) -> None:
    for key, value in attributes.items():
        _set_value(target.add(key=key).value, value)


def _set_value(slot: Any, value: Value) -> None:
    if isinstance(value, str):
        slot.string_value = clean(value)  # one lone surrogate would fail the whole batch
    elif isinstance(value, bool):
        slot.bool_value = value
    elif isinstance(value, float):
        slot.double_value = value
    elif isinstance(value, list):
        for each in value:
            _set_value(slot.array_value.values.add(), each)
    else:
        slot.int_value = value


def _as_json(request: "ExportTraceServiceRequest") -> bytes:
    """Return the request as OTLP's JSON. Unlike in protobuf's, ids are hexadecimal and enums are numbers."""
    from google.protobuf.json_format import MessageToDict

    document = MessageToDict(request, use_integers_for_enums=True)
    for resource in document["resourceSpans"]:
        for span in resource["scopeSpans"][0].get("spans", []):
            span |= {key: base64.b64decode(span[key]).hex() for key in _ID_FIELDS if key in span}
    return dumps(document)


def _rejected_in(answer: bytes) -> tuple[int, str]:
    """Return how many spans were rejected, and why. Not every backend answers in the encoding that it was sent."""
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

    try:
        if (document := parse_object(answer)) is not None:
            fields = obj(document.get("partialSuccess"))
            return int(fields.get("rejectedSpans", 0)), string(fields.get("errorMessage"))
        success = ExportTraceServiceResponse.FromString(answer).partial_success
    except (DecodeError, TypeError, ValueError):
        return 0, ""
    return success.rejected_spans, success.error_message
