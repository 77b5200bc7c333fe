"""Reads a call for embeddings: its texts and its tokens. The vectors stay in the store."""

import re
from collections.abc import Iterable

from relay.apis.base import BaseCodec, plain_request
from relay.apis.fields import COMMON, first_count, read_error, reported_cost
from relay.apis.gemini.codec import read_parts
from relay.model.captures import Assembly
from relay.model.messages import Reply, Request
from relay.model.usage import Usage
from relay.spec.kept import contents, counts
from relay.util.jsonio import Json, count, label, obj, objects

_INPUTS = ("input", "inputText", "texts", "singleEmbeddingParams", "requests", "content", "instances")
_OUTPUTS = ("data", "embedding", "embeddings", "predictions")


class Embeddings(BaseCodec):
    api = "embeddings"
    shape = {
        **COMMON,
        **contents(" ".join((*_INPUTS, *_OUTPUTS))),
        **counts("usageMetadata inputTextTokenCount"),
        "predictions": {"embeddings": counts("statistics")},
    }
    first_token = re.compile(rb'"embedding')

    def read_request(self, body: Json) -> Request:
        contents = [each.get("content") for each in objects(body.get("requests") or body.get("instances") or [body])]
        texts = [text for each in contents for text in read_parts(obj(each).get("parts") or {"text": each})[0].texts]
        request = plain_request(self.api, body | {"input": texts} if texts else body, _INPUTS)
        request.side = "embedding"
        return request

    def read_reply(self, body: Json) -> Reply | None:
        if not (body.keys() & _OUTPUTS or body.get("error")):
            return None
        usage, google = obj(body.get("usage")), obj(body.get("usageMetadata"))
        statistics = [obj(obj(each.get("embeddings")).get("statistics")) for each in objects(body.get("predictions"))]
        prompt = first_count(
            usage.get("prompt_tokens"),
            usage.get("total_tokens"),
            google.get("promptTokenCount"),
            body.get("inputTextTokenCount"),
            sum(count(each.get("token_count")) or 0 for each in statistics) or None,
        )
        return Reply(
            usage=Usage(prompt, None if prompt is None else 0, reported_cost=reported_cost(usage)),
            model=label(body.get("model")),
            error=read_error(body.get("error")),
        )

    def assemble_events(self, events: Iterable[Json]) -> Assembly:
        return Assembly({key: value for event in events for key, value in event.items()}, finished=True)


EMBEDDINGS = Embeddings()
