"""Reads generateContent's requests, replies and streams."""

import re
from collections.abc import Iterable

from relay.apis.base import BaseCodec
from relay.apis.content import Content, read_role
from relay.apis.fields import read_error, schema_fields
from relay.apis.gemini.code_assist import CODE_ASSIST_PATH, unwrapped_reply, unwrapped_request
from relay.apis.gemini.parts import in_camel_case, listed, read_parts
from relay.apis.gemini.shape import GEMINI_SHAPE
from relay.apis.gemini.stream import ARRAY_OPENING, fold_chunks, read_array
from relay.apis.gemini.usage import usage_of
from relay.apis.sse import Events
from relay.model.captures import Assembly, RequestCapture
from relay.model.messages import Caching, Message, Reply, Request, ToolSchema
from relay.model.sharing import once
from relay.net.addresses import path_of
from relay.util.jsonio import Json, dumps, label, obj, objects, string

_REASONS = {"1": "STOP", "2": "MAX_TOKENS", "3": "SAFETY", "4": "RECITATION"}  # older SDKs ask for enums as numbers
_REFUSALS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR")
_CONTENT_FIELDS = ("contents", "systemInstruction", "tools")


class GenerateContent(BaseCodec):
    api = "gemini"
    shape = GEMINI_SHAPE
    history_field = "contents"
    caching = Caching(("toolConfig", "cachedContent"))
    first_token = re.compile(rb'"(?:text": ?"[^"]|functionCall|inlineData|executableCode)')

    def request_of(self, capture: RequestCapture) -> Request:
        request = super().request_of(capture)
        if action := CODE_ASSIST_PATH.search(path_of(capture.target)):
            request.seller, request.streamed = "google", action[1].startswith("stream")
        return request

    def read_request(self, body: Json) -> Request:
        fields = in_camel_case(unwrapped_request(body))
        contents, instruction = fields.get("contents"), fields.get("systemInstruction")
        items = objects(contents if isinstance(contents, list) else [contents])
        system = [string(instruction)] if string(instruction) else read_parts(obj(instruction).get("parts"))[0].texts
        tools, config = fields.get("tools"), in_camel_case(fields.get("generationConfig"))
        return Request(
            api=self.api,
            model=label(fields.get("model")),
            system=tuple(Message("system", (text,)) for text in system),
            history=tuple(message for item in items for message in once(self.read_message, item)),
            tools=tuple(each for tool in objects(tools) or objects([tools]) for each in once(_read_tool, tool)),
            parameters={key: value for key, value in fields.items() if key not in _CONTENT_FIELDS},
            output_fields=schema_fields({"schema": config.get("responseJsonSchema") or config.get("responseSchema")}),
            caching=self.caching,
        )

    def read_message(self, item: Json) -> tuple[Message, ...]:
        content, results = read_parts(item.get("parts"))
        if results and content == Content():
            return tuple(results)
        role = read_role(item.get("role"))
        return (*results, content.message("user" if role == "tool" else role))

    def read_reply(self, body: Json) -> Reply | None:
        body = unwrapped_reply(body)
        if not (body.keys() & {"candidates", "promptFeedback", "usageMetadata"} or body.get("error")):
            return None
        candidates = objects(body.get("candidates"))
        candidate = candidates[0] if candidates else {}
        blocked = label(obj(body.get("promptFeedback")).get("blockReason"))
        reason = label(candidate.get("finishReason"))
        reason = _REASONS.get(reason, reason) or blocked
        return Reply(
            message=_answer(body, candidate),
            usage=usage_of(body, obj(candidate.get("groundingMetadata"))),
            model=label(body.get("modelVersion")).removeprefix("models/"),
            id=label(body.get("responseId")),
            finish_reason=reason,
            refused=bool(blocked) or reason.endswith(_REFUSALS),
            is_capped=reason == "MAX_TOKENS",
            error=read_error(body.get("error")),
            incomplete=f"the first of {len(candidates)} candidates; the store has all" if len(candidates) > 1 else "",
        )

    def is_stream(self, body: bytes) -> bool:
        return bool(ARRAY_OPENING.match(body)) or super().is_stream(body)

    def events_of(self, stream: bytes) -> Events:
        return read_array(stream) if ARRAY_OPENING.match(stream) else super().events_of(stream)

    def fold(self, events: Iterable[Json]) -> Assembly:
        return fold_chunks(map(unwrapped_reply, events))

    def stream_of(self, body: Json, target: str) -> tuple[bytes, str]:
        chunk = {"response": unwrapped_reply(body)} if CODE_ASSIST_PATH.search(path_of(target)) else body
        return super().stream_of(chunk, target) if "alt=sse" in target else (dumps([chunk]), "application/json")


def _read_tool(tool: Json) -> tuple[ToolSchema, ...]:
    """One entry declares any number of functions, or turns on tools that Google runs."""
    fields = in_camel_case(tool)
    functions = [
        ToolSchema(
            label(each.get("name")),
            string(each.get("description")),
            obj(each.get("parameters") or each.get("parametersJsonSchema")),
        )
        for each in listed(fields.pop("functionDeclarations", None))
    ]
    return (*functions, *(ToolSchema(label(name), "", obj(settings)) for name, settings in fields.items()))


def _answer(body: Json, candidate: Json) -> Message:
    content, _ = read_parts(obj(candidate.get("content")).get("parts"))
    grounding, recited = obj(candidate.get("groundingMetadata")), obj(candidate.get("citationMetadata"))
    content.cite([source for chunk in objects(grounding.get("groundingChunks")) for source in chunk.values()])
    content.cite(recited.get("citationSources") or recited.get("citations"))
    notes = {
        "webSearchQueries": grounding.get("webSearchQueries"),
        "urlContextMetadata": candidate.get("urlContextMetadata"),
        "finishMessage": candidate.get("finishMessage"),
        "blockReasonMessage": obj(body.get("promptFeedback")).get("blockReasonMessage"),
    }
    for kind, note in notes.items():
        if note:
            content.keep(kind, {kind: note})
    return content.message("assistant")


GENERATE_CONTENT = GenerateContent()
