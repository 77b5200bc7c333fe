"""Reads a capture with the right codec or adapter. Ingest and every rebuild come through here."""

from collections.abc import Mapping
from dataclasses import replace

from relay.model.captures import (
    Capture,
    CloseCapture,
    GapCapture,
    HookCapture,
    LogCapture,
    RequestCapture,
    ResponseCapture,
    RunInfo,
)
from relay.model.decisions import Decision
from relay.model.observations import (
    CallAnnounced,
    CallBegan,
    CallEnded,
    CapturesLost,
    Decoded,
    Origin,
    RecordingStopped,
    ReplyFetched,
)
from relay.model.usage import Usage
from relay.spec.adapter import OWN_SESSION_HEADER
from relay.spec.registry import Registry
from relay.tracker.decode_log import read_entry
from relay.util.jsonio import Json, label, obj, parse_object

_IDENTIFIERS = ("request_id", "generation_id", "conversation_id")
_LABELS = {"profile": "x-nemo-relay-config-profile", "gateway_mode": "x-nemo-relay-gateway-mode"}


def decode_capture(capture: Capture, registry: Registry) -> Decoded:
    match capture:
        case HookCapture():
            return _hook(capture, registry)
        case RequestCapture():
            return _request(capture, registry)
        case ResponseCapture():
            reply = registry.codecs[capture.api].reply_of(capture)
            if capture.is_replayed:  # no backend may price its tokens again
                reply = replace(reply, usage=Usage(0, 0, 0), bills=(), answering_usage=None, is_replayed=True)
            if capture.is_final:
                reply = replace(reply, is_final=True)
            if capture.is_fetch:
                return Decoded(capture, [ReplyFetched(reply)])
            return Decoded(capture, [CallEnded(capture.exchange, reply, capture.first_token_at)])
        case LogCapture():
            observations, origin = read_entry(capture, registry)
            _add_labels(origin, {}, capture.gateway)
            return Decoded(capture, observations, origin)
        case CloseCapture():
            return Decoded(capture, [RecordingStopped(capture.reason)])
        case GapCapture():
            return Decoded(capture, [CapturesLost(capture.number, capture.what, capture.cause)])
    raise ValueError("a kind of capture that this version does not know")


def _hook(capture: HookCapture, registry: Registry) -> Decoded:
    adapter, payload = registry.adapters[capture.agent], capture.payload
    observations, origin = adapter.read_hook(payload, capture.gateway)
    origin.agent = capture.agent
    for observation in observations:
        if isinstance(observation, CallAnnounced):
            observation.vendor = registry.vendor_at(observation.upstream)
    if _was_stopped(capture):
        observations = [each for each in observations if not isinstance(each, CallAnnounced)]
    _add_identifiers(origin, capture.headers, [payload, *(obj(payload.get(name)) for name in adapter.nested_fields)])
    _add_labels(origin, capture.headers, capture.gateway)
    return Decoded(capture, observations, origin)


def _request(capture: RequestCapture, registry: Registry) -> Decoded:
    codec, body = registry.codecs[capture.api], capture.body or {}
    request = codec.request_of(capture)
    observations, origin = registry.adapters.read_traffic(capture.headers, request)
    origin.session = origin.session or label(body.get("session_id"))
    _add_identifiers(origin, capture.headers, codec.identifier_holders(body))
    if request.conversation:
        origin.identifiers.setdefault("conversation_id", request.conversation)
    _add_labels(origin, capture.headers, capture.gateway)
    began = CallBegan(capture.exchange, request, capture.upstream, registry.vendor_at(capture.upstream))
    began.is_withheld = _was_stopped(capture)
    return Decoded(capture, [*observations, began], origin)


def _was_stopped(capture: HookCapture | RequestCapture) -> bool:
    return any(Decision.read(each).stops for each in capture.decisions)


def _add_identifiers(origin: Origin, headers: Mapping[str, str], holders: list[Json]) -> None:
    """Those that any caller may give, as docs/programs.md lists them. Our own headers come first."""
    origin.session = label(headers.get(OWN_SESSION_HEADER)) or origin.session
    origin.subagent = label(headers.get("x-nemo-relay-subagent-id")) or origin.subagent
    for name in _IDENTIFIERS:
        values = [headers.get(f"x-nemo-relay-{name.replace('_', '-')}"), *(each.get(name) for each in holders)]
        if name == "request_id":
            values.append(headers.get("x-request-id"))
        if value := next(filter(None, map(label, values)), ""):
            origin.identifiers[name] = value


def _add_labels(origin: Origin, headers: Mapping[str, str], run: RunInfo) -> None:
    origin.project = origin.project or run.project
    origin.version = origin.version or run.version
    origin.metadata |= run.metadata
    if given := headers.get("x-nemo-relay-session-metadata"):
        origin.metadata |= parse_object(given) or {"session_metadata": given}
    origin.metadata |= {key: headers[header] for key, header in _LABELS.items() if header in headers}
