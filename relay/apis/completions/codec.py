"""Reads OpenAI's and Anthropic's completions, and those of the models that Bedrock serves in their own shapes."""

import re
from collections.abc import Iterable

from relay.apis.base import BaseCodec, plain_request
from relay.apis.chat.codec import CHAT
from relay.apis.fields import first_count, first_string, read_error, update_known
from relay.model.captures import Assembly
from relay.model.messages import Reply, Request, text_message
from relay.model.usage import Usage
from relay.spec.kept import contents, labels
from relay.util.jsonio import Json, label, obj, objects

_PROMPTS = ("prompt", "inputText", "message")
_TEXTS = ("completion", "generation", "outputText", "text")
_CHOICES = ("results", "generations", "outputs")
_REASONS = ("stop_reason", "completionReason", "finish_reason")
_COUNTS = "inputTextTokenCount prompt_token_count tokenCount totalOutputTextTokenCount generation_token_count"
_CHOICE = contents(" ".join(_TEXTS)) | labels(" ".join((*_REASONS, _COUNTS)))


class Completions(BaseCodec):
    api = "completions"
    shape = CHAT.shape | contents(" ".join(_PROMPTS)) | _CHOICE | dict.fromkeys(_CHOICES, _CHOICE)
    history_field = "prompt"
    first_token = re.compile(rb'"(?:completion|generation|outputText|text)": ?"[^"]')

    def read_request(self, body: Json) -> Request:
        request = plain_request(self.api, body, _PROMPTS)
        request.is_standalone = True
        return request

    def read_reply(self, body: Json) -> Reply | None:
        if "choices" in body:
            return CHAT.read_reply(body)
        fields = _flattened(body)
        if not (fields.keys() & _TEXTS or body.get("error")):
            return None
        reason = first_string(fields, *_REASONS)
        prompt = first_count(fields.get("inputTextTokenCount"), fields.get("prompt_token_count"))
        made = (fields.get(key) for key in ("tokenCount", "totalOutputTextTokenCount", "generation_token_count"))
        return Reply(
            message=text_message("assistant", first_string(fields, *_TEXTS)),
            usage=Usage(prompt, first_count(*made)),
            model=label(body.get("model")),
            id=label(body.get("id")),
            finish_reason=reason,
            is_capped=reason.lower() in ("length", "max_tokens"),
            error=read_error(body.get("error")),
        )

    def assemble_events(self, events: Iterable[Json]) -> Assembly:
        chunks = list(events)
        if any("choices" in chunk for chunk in chunks):
            return CHAT.assemble_events(chunks)
        body: Json = {}
        texts = []
        for fields in map(_flattened, chunks):
            texts.append(first_string(fields, *_TEXTS))
            update_known(body, {key: value for key, value in fields.items() if key not in _TEXTS})
        return Assembly(body | {"text": "".join(texts)}, bool(first_string(body, *_REASONS)))

    def to_events(self, body: Json) -> list[Json]:
        if "choices" not in body:  # assembly has lost the model's own name for its text
            return [body | dict.fromkeys(_TEXTS, first_string(_flattened(body), *_TEXTS))]
        choices = [
            {"index": index, "text": each.get("text") or obj(each.get("message")).get("content", "")}
            | {"finish_reason": each.get("finish_reason")}
            for index, each in enumerate(objects(body["choices"]))
        ]
        return [body | {"choices": choices}]


def _flattened(body: Json) -> Json:
    """Return a body with the fields of its first choice at the top."""
    first = next((choice for key in _CHOICES for choice in objects(body.get(key))), {})
    return {key: value for key, value in body.items() if key not in _CHOICES} | first


COMPLETIONS = Completions()
