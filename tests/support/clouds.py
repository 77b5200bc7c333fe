"""Google's and AWS's APIs: their replies, a scripted Gemini, and the official SDKs as clients."""

import base64
import json
import struct
import zlib
from itertools import count

import boto3
from botocore.config import Config
from google import genai
from google.genai import types

from relay.wrapper.registry import REGISTRY
from support.upstreams import RawServer, whole


def as_json(body, status=200, *headers):
    return whole(json.dumps(body).encode(), status, "Content-Type: application/json", *headers)


def as_sse(*events):
    body = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events)
    return whole(body.encode(), 200, "Content-Type: text/event-stream")


def frame(kind, payload, message_type="event"):
    named = {f":{message_type}-type": kind, ":content-type": "application/json", ":message-type": message_type}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in named.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


def model_chunk(event):
    return frame("chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()})


def as_event_stream(*frames):
    return whole(b"".join(frames), 200, "Content-Type: application/vnd.amazon.eventstream")


def in_turn(*replies):
    """A `RawServer`'s answer that gives each reply once."""
    waiting = list(replies)
    return lambda _, connection: connection.sendall(waiting.pop(0))


def bedrock(url):
    keys = {"aws_access_key_id": "fake", "aws_secret_access_key": "fake-secret"}
    config = Config(retries={"total_max_attempts": 1}, defaults_mode="legacy")
    return boto3.Session(region_name="us-east-1", **keys).client("bedrock-runtime", endpoint_url=url, config=config)


def gemini(url, **options):
    return genai.Client(api_key="fake-gemini-key", http_options={"base_url": url}, **options)


class ScriptedGemini(RawServer):
    """Takes the same scripts as the demo's provider, and keeps `requests` as that does."""

    def __init__(self, script):
        self.script, self.requests, self._numbers = script, [], count(1)
        super().__init__(self._answer)

    def _answer(self, received, connection):
        path = received.line.split()[1]
        if ":countTokens" in path:
            return connection.sendall(whole(b'{"totalTokens": 1000}', 200, "Content-Type: application/json"))
        if "enerateContent" not in path:  # Code Assist's questions about the account
            account = {"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "shop"}
            return connection.sendall(whole(json.dumps(account).encode(), 200, "Content-Type: application/json"))
        request = REGISTRY.codecs["gemini"].read_request(json.loads(received.body))
        self.requests.append((path, {name.lower(): value for name, value in received.headers}, request))
        model = path.partition("/models/")[2].partition(":")[0] or request.model
        body = _reply(self.script(request), model, next(self._numbers))
        if path.startswith("/v1internal:"):
            body = b'{"response": %s, "traceId": "trace"}' % body
        if ":stream" in path:
            return connection.sendall(whole(b"data: %s\r\n\r\n" % body, 200, "Content-Type: text/event-stream"))
        return connection.sendall(whole(body, 200, "Content-Type: application/json"))


def _reply(answer, model, number):
    parts = [types.Part.from_text(text=answer.text)] if answer.text else []
    parts += [types.Part.from_function_call(name=name, args=arguments) for name, arguments in answer.tools]
    reply = types.GenerateContentResponse(
        candidates=[types.Candidate(content=types.Content(role="model", parts=parts), finish_reason="STOP", index=0)],
        usage_metadata=types.GenerateContentResponseUsageMetadata(
            prompt_token_count=answer.prompt_tokens,
            candidates_token_count=answer.completion_tokens,
            total_token_count=answer.prompt_tokens + answer.completion_tokens,
        ),
        model_version=model,
        response_id=f"reply-{number}",
    )
    return reply.model_dump_json(by_alias=True, exclude_none=True).encode()
