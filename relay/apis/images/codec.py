"""Reads a call that makes or edits images."""

import email.parser
import email.policy
import re
from collections.abc import Iterable
from dataclasses import replace

from relay.apis.base import BaseCodec, plain_request
from relay.apis.chat.codec import read_usage
from relay.apis.fields import COMMON, counted, first_string, read_error
from relay.model.captures import Assembly, RequestCapture
from relay.model.messages import Media, Message, Reply, Request
from relay.spec.kept import contents, labels
from relay.util.jsonio import Json, label, obj, objects, string


class Images(BaseCodec):
    api = "images"
    shape = COMMON | labels("size quality output_format") | contents("prompt data instances predictions")
    first_token = re.compile(rb'"b64_json"')

    def request_of(self, capture: RequestCapture) -> Request:
        request = super().request_of(capture)
        request.side = "image generation"
        return request

    def fields_of(self, content_type: str, text: str) -> Json | None:
        return _form_fields(content_type, text) if content_type.startswith("multipart/") else None

    def read_request(self, body: Json) -> Request:
        prompts = [each.get("prompt") for each in objects(body.get("instances"))]
        return plain_request(self.api, {"prompt": prompts} | body, ("prompt", "instances", "images", "mask"))

    def read_reply(self, body: Json) -> Reply | None:
        if not ("data" in body or "predictions" in body or body.get("error")):
            return None
        media_type = f"image/{label(body.get('output_format')) or 'png'}"
        media = [
            Media(
                "image",
                label(each.get("mimeType")) or media_type,
                first_string(each, "b64_json", "bytesBase64Encoded"),
                string(each.get("url")),
            )
            for each in objects(body.get("data") or body.get("predictions"))
        ]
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
        return Assembly(
            body | {"data": [{"b64_json": each["b64_json"]} for each in final if "b64_json" in each]}, bool(final)
        )

    def to_events(self, body: Json) -> list[Json]:
        common = {"type": "image_generation.completed"} | {key: value for key, value in body.items() if key != "data"}
        return [common | image for image in objects(body.get("data"))]


def _form_fields(content_type: str, body: str) -> Json:
    """Return the fields of a multipart form, without its files."""
    form = f"Content-Type: {content_type}\r\n\r\n{body}".encode("utf-8", "surrogateescape")
    parts = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(form).iter_parts()
    values = {
        str(part.get_param("name", header="content-disposition")): part.get_payload(decode=True)
        for part in parts
        if not part.get_filename()
    }
    return {name: value.decode(errors="replace") for name, value in values.items() if isinstance(value, bytes)}


IMAGES = Images()
