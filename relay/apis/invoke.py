"""Reads Bedrock's `invoke` and Vertex's `rawPredict`, by the codec of whichever API a body is in."""

import re
from collections.abc import Iterable

from relay.apis import eventstream
from relay.apis.base import BaseCodec, is_only_words
from relay.apis.chat import CHAT
from relay.apis.converse import CONVERSE, BedrockCodec
from relay.apis.messages import MESSAGES
from relay.apis.prompts import COMPLETIONS, EMBEDDINGS
from relay.model.captures import Assembly, RequestCapture, ResponseCapture
from relay.model.messages import Reply, Request
from relay.spec.kept import counts, either
from relay.util.jsonio import Json, count, obj, objects, string, without
from relay.util.structs import replace

_METRICS = "amazon-bedrock-invocationMetrics"  # in a stream's last event. An unstreamed reply has them as headers.
_COUNTS = {
    "inputTokenCount": "x-amzn-bedrock-input-token-count",
    "outputTokenCount": "x-amzn-bedrock-output-token-count",
    "cacheReadInputTokenCount": "x-amzn-bedrock-cache-read-input-token-count",
    "cacheWriteInputTokenCount": "x-amzn-bedrock-cache-write-input-token-count",
}
_CONVERSE_EVENTS = ("messageStart", "contentBlockStart", "contentBlockDelta")


class Invoke(BedrockCodec):
    api = "invoke"
    shape = either(counts(_METRICS), *(each.shape for each in (EMBEDDINGS, COMPLETIONS, CONVERSE, MESSAGES)))
    first_token = re.compile(b"|".join(each.first_token.pattern for each in (MESSAGES, CONVERSE, CHAT, COMPLETIONS)))

    def request_of(self, capture: RequestCapture) -> Request:
        if "embed" in capture.target:
            return EMBEDDINGS.request_of(capture)
        return super().request_of(capture)

    def read_request(self, body: Json) -> Request:
        if "messages" not in body:
            return COMPLETIONS.read_request(body)
        if "anthropic_version" in body:
            return MESSAGES.read_request(body)
        blocks = (block for message in objects(body["messages"]) for block in objects(message.get("content")))
        return (CONVERSE if any("type" not in block for block in blocks) else CHAT).read_request(body)

    def read_reply(self, body: Json) -> Reply | None:
        readers = (CONVERSE, MESSAGES, EMBEDDINGS, COMPLETIONS)
        reply = next(filter(None, (each.read_reply(body) for each in readers)), None)
        if reply is None and is_only_words(body):
            return None
        reply = reply or Reply(incomplete="relay does not read this model's replies; the store has it")
        return _with_counts(reply, obj(body.get(_METRICS)))

    def reply_of(self, capture: ResponseCapture) -> Reply:
        headers = {key: capture.headers.get(name, "") for key, name in _COUNTS.items()}
        counts = {key: int(value) for key, value in headers.items() if re.fullmatch("[0-9]{1,12}", value)}
        return _with_counts(super().reply_of(capture), counts)

    def assemble_events(self, events: Iterable[Json]) -> Assembly:
        chunks = list(events)
        assembly = _codec_of(chunks[0] if chunks else {}).assemble_events(chunks)
        if metrics := next((each[_METRICS] for each in reversed(chunks) if _METRICS in each), None):
            assembly.body[_METRICS], assembly.finished = metrics, True
        return assembly

    def stream_of(self, body: Json, target: str) -> tuple[bytes, str]:
        own = without(body, _METRICS)
        if "output" in body or "content" in body:
            events = (CONVERSE if "output" in body else MESSAGES).to_events(own)
        else:
            events = (CHAT if "choices" in body else COMPLETIONS).to_events(own)
        if events and _METRICS in body:
            events[-1] = events[-1] | {_METRICS: body[_METRICS]}
        return b"".join(map(eventstream.chunk_of, events)), eventstream.CONTENT_TYPE


def _codec_of(first_event: Json) -> BaseCodec:
    if string(first_event.get("type")).startswith(("message_", "content_block_", "ping")):
        return MESSAGES
    return CONVERSE if first_event.keys() & _CONVERSE_EVENTS else COMPLETIONS


def _with_counts(reply: Reply, counts: Json) -> Reply:
    """Bedrock's own output count is the one in AWS's usage records, so it wins over the one in the model's events."""
    fresh, made, read, written = (count(counts.get(key)) for key in _COUNTS)
    usage = reply.usage
    lacks_cache_counts = (read or written) and usage.cache_read is None and usage.cache_write is None
    if fresh is not None and (usage.prompt is None or usage.completion is None or lacks_cache_counts):
        prompt = fresh + (read or 0) + (written or 0)
        usage = replace(usage, prompt=prompt, completion=usage.completion or 0, cache_read=read, cache_write=written)
    if not reply.bills:  # Bedrock does not divide its counts among a reply's passes
        reply.usage = usage if made is None else replace(usage, completion=made)
    return reply


INVOKE = Invoke()
