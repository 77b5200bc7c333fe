"""The whole requests and replies that relay's plugin sends from Hermes's middleware."""

from relay.apis.chat.codec import CHAT
from relay.apis.converse.codec import CONVERSE
from relay.hooks.hermes.calls import CODECS, announcement, is_routed, key_of
from relay.hooks.hermes.side_calls import MIXTURE
from relay.model.captures import RunInfo
from relay.model.messages import Reply, Request
from relay.model.observations import MIDDLEWARE, CallAnnounced, CallReported
from relay.util.jsonio import Json, label, obj

_BEDROCK = "bedrock_converse"
_MADE_UP_ID = "stream-"  # Hermes's own, for a Chat Completions stream
_BROKEN_STREAM_ID = "partial-stream-stub"


def requested(fields: Json, run: RunInfo) -> CallAnnounced:
    announced = announcement(fields, _request(fields), run)
    announced.source, announced.whole_history = MIDDLEWARE, True
    if "request" not in fields:
        announced.request.model = label(fields.get("model"))
        announced.request.incomplete, announced.whole_history = "the request was too large to keep", False
    announced.offers_tools = bool(announced.request.tools)
    announced.unseen = () if fields.get("has_auxiliary_hooks") else ("titles", "compactions", "other side calls")
    announced.makes_other_calls = announced.provider == MIXTURE
    announced.can_wait = fields.get("can_wait") is True
    return announced


def _request(fields: Json) -> Request:
    mode, body = label(fields.get("api_mode")), obj(obj(fields.get("request")).get("body"))
    if mode != _BEDROCK:
        return CODECS.get(mode, CHAT).read_request(body)
    in_the_url = ("modelId", "__bedrock_region__")
    request = CONVERSE.read_request({key: value for key, value in body.items() if key not in in_the_url})
    request.model, request.region = (label(body.get(key)) for key in in_the_url)
    request.seller = "aws"
    return request


def replied(fields: Json, run: RunInfo) -> CallReported:
    """Hermes has made Bedrock's reply into one of Chat Completions by now."""
    codec = CODECS.get(label(fields.get("api_mode")), CHAT)
    reply = codec.read_reply(obj(fields.get("response"))) or Reply(error="the reply was of no known form")
    if reply.id == _BROKEN_STREAM_ID:
        reply.id, reply.finish_reason, reply.is_capped = "", "", False
        reply.error = "the stream ended before its last event"
    elif reply.id.startswith(_MADE_UP_ID):
        reply.id = ""
    return CallReported(key_of(fields), reply, routed=is_routed(fields, run), source=MIDDLEWARE)
