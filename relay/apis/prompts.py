"""Reads the APIs that take a prompt and no conversation: completions, embeddings and images."""

import email.parser
import email.policy
import re
from collections.abc import Iterable

from relay.apis.base import BaseCodec, update_known
from relay.apis.chat import CHAT
from relay.apis.content import Content
from relay.apis.fields import counted, first_count, first_string, read_error, read_usage, reported_cost
from relay.apis.gemini import read_parts
from relay.apis.shapes import COMMON
from relay.model.captures import Assembly, RequestCapture
from relay.model.messages import Media, Message, Reply, Request, text_message
from relay.model.usage import Usage
from relay.spec.kept import contents, counts, labels
from relay.util.jsonio import Json, as_text, count, label, obj, objects, string, without
from relay.util.structs import replace

_PROMPTS = ("prompt", "inputText", "message")
_TEXTS = ("completion", "generation", "outputText", "text")
_CHOICES = ("results", "generations", "outputs")
_REASONS = ("stop_reason", "completionReason", "finish_reason")
_COUNTS = "inputTextTokenCount prompt_token_count tokenCount totalOutputTextTokenCount generation_token_count"
_CHOICE = contents(" ".join(_TEXTS)) | labels(" ".join((*_REASONS, _COUNTS)))
_INPUTS = ("input", "inputText", "texts", "singleEmbeddingParams", "requests", "content", "instances")
_OUTPUTS = ("data", "embedding", "embeddings", "predictions")


def _plain_request(api: str, body: Json, input_fields: tuple[str, ...]) -> Request:
    """Read a request to an API that takes a text, or several, and no conversation."""
    given = next((body[key] for key in input_fields if key in body), None)
    is_tokens = isinstance(given, list) and not any(isinstance(item, str | dict) for item in given)
    content = Content(is_data=True).add(as_text(given) if is_tokens else given)
    return Request(
        api=api,
        model=label(body.get("model")),
        history=(content.message("user"),) if given else (),
        parameters=without(body, *input_fields),
        streamed=body.get("stream") is True,
    )


class Completions(BaseCodec):
    """Reads OpenAI's and Anthropic's completions, and those of the models that Bedrock serves in their own shapes."""

    api = "completions"
    shape = CHAT.shape | contents(" ".join(_PROMPTS)) | _CHOICE | dict.fromkeys(_CHOICES, _CHOICE)
    history_field = "prompt"
    first_token = re.compile(rb'"(?:completion|generation|outputText|text)": ?"[^"]')

    def read_request(self, body: Json) -> Request:
        return replace(_plain_request(self.api, body, _PROMPTS), is_standalone=True)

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
            update_known(body, without(fields, *_TEXTS))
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
    return without(body, *_CHOICES) | first


class Embeddings(BaseCodec):
    """Reads the texts and tokens of OpenAI's, Gemini's and Vertex's calls. The vectors stay in the store."""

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
        request = _plain_request(self.api, body | {"input": texts} if texts else body, _INPUTS)
        return replace(request, side="embedding")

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


class Images(BaseCodec):
    """Reads a call that makes or edits images, by OpenAI's API or by Imagen's."""

    api = "images"
    shape = COMMON | labels("size quality output_format") | contents("prompt data instances predictions")
    first_token = re.compile(rb'"b64_json"')

    def request_of(self, capture: RequestCapture) -> Request:
        return replace(super().request_of(capture), side="image generation")

    def fields_of(self, content_type: str, text: str) -> Json | None:
        """Return the fields of a multipart form, without its files."""
        if not content_type.startswith("multipart/"):
            return None
        form = f"Content-Type: {content_type}\r\n\r\n{text}".encode("utf-8", "surrogateescape")
        parts = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(form).iter_parts()
        values = {
            str(part.get_param("name", header="content-disposition")): part.get_payload(decode=True)
            for part in parts
            if not part.get_filename()
        }
        return {name: value.decode(errors="replace") for name, value in values.items() if isinstance(value, bytes)}

    def read_request(self, body: Json) -> Request:
        prompts = [each.get("prompt") for each in objects(body.get("instances"))]
        return _plain_request(self.api, {"prompt": prompts} | body, ("prompt", "instances", "images", "mask"))

    def read_reply(self, body: Json) -> Reply | None:
        if not ("data" in body or "predictions" in body or body.get("error")):
            return None
        media_type = f"image/{label(body.get('output_format')) or 'png'}"
        media = []
        for image in objects(body.get("data") or body.get("predictions")):
            data = first_string(image, "b64_json", "bytesBase64Encoded")
            media.append(Media("image", label(image.get("mimeType")) or media_type, data, string(image.get("url"))))
        usage = read_usage(obj(body.get("usage")), None)
        return Reply(
            message=Message("assistant", media=tuple(media)),
            usage=replace(usage, units=counted({"output_image_tokens": usage.completion}) | dict(usage.units)),
            model=label(body.get("model")),
            error=read_error(body.get("error")),
        )

    def assemble_events(self, events: Iterable[Json]) -> Assembly:
        """Keep the final images, and leave out the drafts that come first."""
        final = [each for each in events if string(each.get("type")).endswith(".completed") or each.get("error")]
        body = {key: value for each in final for key, value in each.items() if key != "b64_json"}
        images = [{"b64_json": each["b64_json"]} for each in final if "b64_json" in each]
        return Assembly(body | {"data": images}, bool(final))

    def to_events(self, body: Json) -> list[Json]:
        common = {"type": "image_generation.completed"} | without(body, "data")
        return [common | image for image in objects(body.get("data"))]


COMPLETIONS = Completions()
EMBEDDINGS = Embeddings()
IMAGES = Images()
