"""OTLP's messages, in protobuf and in JSON.

The SDK would cap attributes, choose ids, and send the environment's headers to any endpoint, so spans are encoded
directly. Protobuf is imported with the first span, so an idle gateway does not pay for it.
"""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from relay import __version__
from relay.config.settings import MIB
from relay.exporters.openinference.spans import OtlpSpan, Value
from relay.model.owner import Owner
from relay.util.account import local_account
from relay.util.jsonio import Json, as_text, clean, dumps, obj, parse_object, present, string

if TYPE_CHECKING:
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

_PERSONAL = ("user.", "enduser.", "host.")
_ID_FIELDS = ("traceId", "spanId", "parentSpanId")
_LONGEST_VALUE = 8 * MIB
_NOTICE = "… [cut; relay's store has the rest]"


class Limits(NamedTuple):
    """How many attributes a span may have, and how long each may be."""

    length: int
    attributes: int | None

    @staticmethod
    def of(options: Json) -> "Limits":
        length = min(options.get("attribute_length_limit", _LONGEST_VALUE), _LONGEST_VALUE)
        return Limits(length, options.get("attribute_count_limit"))

    def cut(self, value: Value) -> Value:
        if isinstance(value, list):
            return [each[: self.length] for each in value]
        if not isinstance(value, str) or len(value) <= self.length:
            return value
        notice = _NOTICE if self.length > 2 * len(_NOTICE) else ""
        return value[: self.length - len(notice)] + notice

    def applied_to(self, span: OtlpSpan) -> OtlpSpan:
        """Return the span with its long values cut, and without its last attributes if it has too many."""
        kept = {key: self.cut(value) for key, value in islice(span.attributes.items(), self.attributes)}
        cut = [key for key, value in kept.items() if value != span.attributes[key]]
        return replace(span, attributes=kept, cut_attributes=cut, dropped_attributes=len(span.attributes) - len(kept))


class PartialSuccess(NamedTuple):
    rejected: int = 0
    reason: str = ""


def request_of(spans: Sequence[OtlpSpan], options: Json) -> "ExportTraceServiceRequest":
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    request, limits = ExportTraceServiceRequest(), Limits.of(options)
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
            _set_attributes(event.attributes, {"metadata": limits.cut(as_text(mark.data))})
    return request


def _resource_of(owner: Owner, configured: Json) -> Json:
    """What the user's settings say of a person or a machine holds only for the user's own spans."""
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


def as_json(request: "ExportTraceServiceRequest") -> bytes:
    """Return the request as OTLP's JSON. Unlike in protobuf's, ids are hexadecimal and enums are numbers."""
    from google.protobuf.json_format import MessageToDict

    document = MessageToDict(request, use_integers_for_enums=True)
    for resource in document["resourceSpans"]:
        for span in resource["scopeSpans"][0].get("spans", []):
            span |= {key: base64.b64decode(span[key]).hex() for key in _ID_FIELDS if key in span}
    return dumps(document)


def partial_success_in(answer: bytes) -> PartialSuccess:
    """Read an answer in either encoding, since not every backend answers in the one that it was sent."""
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

    try:
        if (document := parse_object(answer)) is not None:
            fields = obj(document.get("partialSuccess"))
            return PartialSuccess(int(fields.get("rejectedSpans", 0)), string(fields.get("errorMessage")))
        partial = ExportTraceServiceResponse.FromString(answer).partial_success
    except (DecodeError, TypeError, ValueError):
        return PartialSuccess()
    return PartialSuccess(partial.rejected_spans, partial.error_message)
