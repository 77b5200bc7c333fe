"""Google's generateContent on loopback, answering from a script. Replies are built with the types of Google's SDK."""

import json
from itertools import count

from google.genai import types

from relay.wrapper.registry import REGISTRY
from support.upstreams import RawServer, whole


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
