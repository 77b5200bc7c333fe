"""Reads raw traffic for the enforcer, without the masking and sharing that a capture needs."""

from relay.model.captures import RequestCapture, ResponseCapture, RunInfo
from relay.model.messages import Reply, Request
from relay.model.raw import Headers, RawRequest, RawResponse
from relay.model.spans import Input, ModelCall
from relay.spec.codec import Codec
from relay.util import compression
from relay.util.jsonio import parse_object

_LARGEST_BODY = 256 << 20


def lowered(headers: Headers) -> dict[str, str]:
    return {name.lower(): value for name, value in headers}


def decoded(body: bytes, headers: Headers) -> tuple[bytes, str]:
    return compression.decode(body, lowered(headers).get("content-encoding", ""), _LARGEST_BODY)


def request_in(raw: RawRequest, codec: Codec, *, with_history: bool) -> Request:
    data, _ = decoded(raw.body, raw.headers)
    capture = RequestCapture(
        at=raw.at, exchange="", api=raw.api, headers=lowered(raw.headers), gateway=RunInfo(), target=raw.target
    )
    if (body := parse_object(data)) is None:
        capture.text = data.decode(errors="replace")
    else:
        left_out = () if with_history else (codec.history_field, codec.system_field, "tools")
        capture.body = {key: value for key, value in body.items() if key not in left_out}
    return codec.request_of(capture)


def reply_in(raw: RawResponse, codec: Codec) -> Reply:
    data, cut = decoded(b"".join(raw.chunks), raw.headers)
    capture = ResponseCapture(
        at=raw.at, exchange="", api=raw.api, headers={}, status=raw.status, broken=raw.broken, cut=raw.cut or cut
    )
    if codec.is_stream(data):
        capture.assembly = codec.assemble(data)
    else:
        capture.body = parse_object(data)
    return codec.reply_of(capture)


def call_of(request: Request, reply: Reply, at: int, upstream: str) -> ModelCall:
    return ModelCall(
        name=request.model,
        started=at,
        number=0,
        request=request,
        input=Input(),
        opening=(request, Input()),
        found_by="",
        seen_by=(),
        upstream=upstream,
        reply=reply,
    )


def continues(request: Request) -> tuple[str, str]:
    """Return the key of the history that the provider keeps for a request. Nothing is kept under an empty id."""
    return ("reply", request.previous_response) if request.previous_response else ("conversation", request.conversation)


def continued_by(request: Request, reply: Reply) -> list[tuple[str, str]]:
    """Return the keys by which a later request may go on from this call."""
    return [key for key in (("reply", reply.id), ("conversation", request.conversation)) if key[1]]
