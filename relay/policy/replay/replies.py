"""A take's reply, as the request at hand expects it."""

import secrets

from relay.apis.replies import Words, can_say, whole_reply
from relay.model.captures import LogCapture, ResponseCapture
from relay.model.entries import Call
from relay.model.messages import Request
from relay.policy.replay.places import Places
from relay.policy.replay.recording import Take
from relay.spec.answers import Answer
from relay.spec.codec import Codec
from relay.util.jsonio import Json, dumps, parse_object


def answer_of(take: Take, request: Request, target: str, codec: Codec, places: Places) -> Answer | None:
    """The recorded bytes, where nothing in them has to change. None if the reply cannot be put in this API."""
    source = take.source
    if isinstance(source, ResponseCapture) and take.is_refusal:
        body = _bytes(source.text or source.stream or "") if source.body is None else dumps(source.body)
        return Answer(source.status or 200, body, "text/plain" if source.body is None else "application/json")
    if (recorded := _body_of(take, codec)) is None:
        return None
    moved = places.moved_json(recorded)
    if not request.streamed:
        return Answer(200, dumps(moved))
    stream, content_type = codec.stream_of(moved, target)
    if isinstance(source, ResponseCapture) and source.stream and source.api == codec.api and moved == recorded:
        is_framed_alike = stream.startswith(b"[") == source.stream.lstrip().startswith("[")
        stream = _bytes(source.stream) if is_framed_alike else stream
    return Answer(200, stream, content_type)


def answer_saying(text: str, request: Request, codec: Codec) -> Answer:
    body = whole_reply(codec.api, Words(text), request.model, f"replay{secrets.token_hex(8)}")
    return Answer(200, *codec.stream_of(body, "")) if request.streamed else Answer(200, dumps(body))


def body_in(answer: Answer, codec: Codec) -> Json:
    return codec.assemble(answer.body).body if codec.is_stream(answer.body) else parse_object(answer.body) or {}


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _body_of(take: Take, codec: Codec) -> Json | None:
    match take.source:
        case ResponseCapture() as source if source.api == codec.api:
            return assembly.body if (assembly := codec.assembled(source)) else None
        case LogCapture(entry=Call() as logged) if logged.api == codec.api:
            return logged.reply | {"id": logged.reply.get("id") or f"replay_{take.call.number}"}
    return _said_again(take, codec.api) if can_say(codec.api) else None


def _said_again(take: Take, api: str) -> Json:
    """For a reply that only hooks saw, or that came in another API. Its reasoning has no signature, and is left out."""
    said, usage = take.call.reply.message, take.call.reply.own_usage
    tools = [tool for tool in said.tool_requests if not tool.run_by_provider]
    words = Words(
        said.text,
        tools=[(tool.name, tool.arguments) for tool in tools],
        tool_ids=[tool.id for tool in tools],
        prompt_tokens=usage.prompt or 0,
        cached_tokens=usage.cache_read or 0,
        completion_tokens=usage.completion or 0,
    )
    return whole_reply(api, words, take.call.model, f"replay{take.call.number}")
