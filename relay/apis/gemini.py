"""Reads and writes generateContent's requests, replies and streams.

Code Assist, which serves Gemini CLI's Google logins, has the same bodies inside envelopes of its own.
"""

import functools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from relay.apis.base import BaseCodec, update_known
from relay.apis.content import Content, read_role
from relay.apis.fields import counted, read_arguments, read_error, schema_fields, tool_request, tool_schema
from relay.apis.shapes import COMMON
from relay.apis.sse import Events
from relay.model.captures import Assembly, RequestCapture
from relay.model.messages import Caching, Media, Message, Reply, Request, ToolRequest, ToolSchema
from relay.model.shared import once
from relay.model.usage import NO_USAGE, Usage, known_sum
from relay.net.addresses import path_of
from relay.spec.kept import Fields, contents, counts, labels
from relay.util.jsonio import Json, as_text, count, dumps, label, obj, objects, parse_object, present, string, without

_ARRAY_OPENING = re.compile(rb"\s*\[\s*\{")
_BETWEEN_ITEMS = re.compile(r"[\s,\[]*")
_VALUES = ("stringValue", "numberValue", "boolValue", "nullValue")
_BESIDE_A_PART = ("thought", "thoughtSignature", "videoMetadata", "mediaResolution", "partMetadata")
_CODE_ASSIST_PATH = re.compile(r"/v1internal:(\w+)$")

_MODALITIES = {"IMAGE": "image", "VIDEO": "video", "AUDIO": "audio", "2": "image", "3": "video", "4": "audio"}
_DETAILS = {
    "promptTokensDetails": "input_{}_tokens",
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
_SEARCH_BILLED_BY_PROMPT = re.compile(r"gemini-[12]\b")  # later models are billed for each query

_CALL = labels("id name toolType") | contents("args response code output")
_PART: Fields = {
    **labels("thought"),
    **contents("text"),
    **dict.fromkeys(("functionCall", "functionResponse", "function_call", "function_response"), _CALL),
    **dict.fromkeys(("toolCall", "toolResponse", "executableCode", "codeExecutionResult"), _CALL),
    **dict.fromkeys(("inlineData", "fileData", "inline_data", "file_data"), labels("mimeType mime_type")),
}
_MESSAGE: Fields = labels("role") | {"parts": _PART}
_FUNCTION = labels("name") | contents("description parameters parametersJsonSchema parameters_json_schema")
_BODY: Fields = {
    **COMMON,
    **labels("modelVersion responseId"),
    **contents("toolConfig cachedContent"),
    **counts("usageMetadata"),
    **dict.fromkeys(("contents", "systemInstruction", "system_instruction"), _MESSAGE),
    "tools": dict.fromkeys(("functionDeclarations", "function_declarations"), _FUNCTION),
    "promptFeedback": labels("blockReason"),
    "candidates": {**labels("index finishReason"), "content": _MESSAGE, "groundingMetadata": {"webSearchQueries": {}}},
}
_GEMINI_SHAPE: Fields = {**_BODY, **labels("traceId"), "request": _BODY, "response": _BODY}  # as Code Assist wraps them

_REASONS = {"1": "STOP", "2": "MAX_TOKENS", "3": "SAFETY", "4": "RECITATION"}  # older SDKs ask for enums as numbers
_REFUSALS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR")


def _read_array(stream: bytes) -> Events:
    """Read a stream without alt=sse. Its chunks are the items of one JSON array, which may have been cut short."""
    text, scan, events, at = stream.decode(errors="replace"), json.JSONDecoder().raw_decode, Events(), 0
    while gap := _BETWEEN_ITEMS.match(text, at):
        try:
            at = scan(text, gap.end())[1]
        except (ValueError, RecursionError):
            break
        events.read += objects([parse_object(text[gap.end() : at])])
    return events


def _joined(parts: list[Json]) -> list[Json]:
    joined: list[Json] = []
    for (is_text, _), group in groupby(parts, lambda part: ("text" in part, bool(part.get("thought")))):
        run = list(group)
        if is_text:
            fields = {key: value for part in run for key, value in part.items()}
            joined.append(fields | {"text": "".join(string(part["text"]) for part in run)})
        else:
            joined += _with_whole_calls(run)
    return joined


def _with_whole_calls(parts: list[Json]) -> list[Json]:
    """Vertex can stream a call's arguments: a part with its name, then parts that each set a path in them."""
    whole: list[Json] = []
    arguments: Json | None = None
    for part in parts:
        call = obj(part.get("functionCall"))
        if call.get("name") and (call.get("willContinue") or "partialArgs" in call):
            arguments = {}
            whole.append(part | {"functionCall": {"id": call.get("id"), "name": call["name"], "args": arguments}})
        elif arguments is None or "functionCall" not in part or call.get("name"):
            whole.append(part)
        for fragment in objects(call.get("partialArgs")) if arguments is not None else ():
            _set_path(arguments, fragment)
    return whole


def _set_path(holder: Any, fragment: Json) -> None:
    steps = re.findall(r"\[(\d{1,9})\]|\.([^.\[]+)", string(fragment.get("jsonPath")))[:32]
    keys: list[Any] = [int(index) if index else name for index, name in steps]
    value = next((fragment[key] for key in _VALUES if key in fragment), None)
    for key, inner in zip(keys, [*keys[1:], None], strict=False):
        if isinstance(holder, list) and isinstance(key, int) and key <= len(holder):
            holder += [None] * (key + 1 - len(holder))
        elif isinstance(holder, dict) and isinstance(key, str):
            holder.setdefault(key, None)
        else:
            return
        known: Any = holder[key]
        if inner is None:
            known = string(known) + value if isinstance(value, str) else value
        elif known is None:
            known = [] if isinstance(inner, int) else {}
        holder[key] = known
        holder = known


def _in_camel_case(value: Any) -> Json:
    """Respell keys in camel case. Google takes either spelling of its own keys, and its SDKs send both."""
    return {_camel(key): item for key, item in obj(value).items() if item is not None}


@functools.lru_cache(maxsize=256)
def _camel(key: str) -> str:
    return re.sub(r"_([a-z])", lambda found: found[1].upper(), key)


def _listed(value: Any) -> list[Json]:
    """Return a list of objects. Where a list is wanted, Google also takes its one item."""
    return [_in_camel_case(each) for each in objects(value if isinstance(value, list) else [value])]


def read_parts(value: Any) -> tuple[Content, list[Message]]:
    """Return what the parts say, and the results of the client's tools among them."""
    content, results, outcomes = Content(), [], {}
    for number, part in enumerate(_listed(value)):
        if "text" in part:
            (content.thoughts if part.get("thought") else content.texts).append(string(part["text"]))
        elif media := _media_of(part):
            content.media.append(media)
        elif call := obj(part.get("functionCall")):
            content.tools.append(tool_request(call.get("id"), call.get("name"), call.get("args")))
        elif response := obj(part.get("functionResponse")):
            results.append(_result(response))
        elif hosted := _hosted_call(part, number):
            content.tools.append(hosted)
        elif outcome := obj(part.get("codeExecutionResult") or part.get("toolResponse")):
            latest = content.tools[-1].id if content.tools else ""
            said = outcome.get("output") or outcome.get("response") or outcome.get("outcome")
            outcomes[label(outcome.get("id")) or latest] = as_text(said)
        elif kind := next((key for key in part if key not in _BESIDE_A_PART), ""):
            content.keep(kind, part)
    content.texts = list(filter(None, content.texts))
    content.give_results(outcomes)
    return content, results


def _media_of(part: Json) -> Media | None:
    source = _in_camel_case(part.get("inlineData") or part.get("fileData"))
    if not source:
        return None
    media_type = label(source.get("mimeType"))
    data = string(source.get("data")).replace("-", "+").replace("_", "/")  # its SDK sends URL-safe base64
    kind = media_type.partition("/")[0]
    return Media(
        kind if kind in ("image", "audio", "video") else "document", media_type, data, string(source.get("fileUri"))
    )


def _result(response: Json) -> Message:
    value = response.get("response")
    content = Content(texts=[as_text(value)], media=read_parts(response.get("parts"))[0].media)
    tool_id, name = label(response.get("id")), label(response.get("name"))
    return content.message("tool", tool_id=tool_id, tool_name=name, failed=bool(obj(value).get("error")))


def _hosted_call(part: Json, number: int) -> ToolRequest | None:
    if code := obj(part.get("executableCode")):
        name, arguments = "code_execution", without(code, "id")
    elif code := _in_camel_case(part.get("toolCall")):
        name, arguments = label(code.get("toolType")).lower(), read_arguments(code.get("args"))
    else:
        return None
    return ToolRequest(label(code.get("id")) or f"{name}_{number}", name, arguments, run_by_provider=True)


def _unwrapped_request(body: Json) -> Json:
    inner = obj(body.get("request"))
    return inner | present({"model": body.get("model")}) if inner else body


def _unwrapped_reply(body: Json) -> Json:
    inner = obj(body.get("response"))
    return present({"responseId": body.get("traceId")}) | inner if inner else body


def _usage_of(body: Json, grounding: Json) -> Usage:
    """Read a reply's usage. Google leaves out a count that is zero."""
    counts = obj(body.get("usageMetadata"))
    prompt, thoughts = count(counts.get("promptTokenCount")), count(counts.get("thoughtsTokenCount"))
    if prompt is None:
        return NO_USAGE
    queries = grounding.get("webSearchQueries")
    searches = len(list(filter(None, queries))) if isinstance(queries, list) else 0
    billed = min(searches, 1) if _SEARCH_BILLED_BY_PROMPT.search(label(body.get("modelVersion"))) else searches
    used_maps = any("maps" in chunk for chunk in objects(grounding.get("groundingChunks")))
    return Usage(
        prompt=known_sum(prompt, count(counts.get("toolUsePromptTokenCount"))),
        completion=(count(counts.get("candidatesTokenCount")) or 0) + (thoughts or 0),
        cache_read=count(counts.get("cachedContentTokenCount")) or 0,
        reasoning=thoughts,
        web_searches=searches or None,
        service_tier=_tier(counts),
        units=counted(_by_modality(counts) | {"web_searches": billed}),
        unknown_charges=("grounding with maps",) if used_maps else (),
    )


def _tier(counts: Json) -> str:
    """Return the service tier. Vertex's are ON_DEMAND, ON_DEMAND_FLEX and so on, or their numbers."""
    said = label(counts.get("serviceTier") or counts.get("trafficType")).lower()
    return next((tier for tier in ("flex", "priority", "provisioned") if tier in said), "")


def _by_modality(counts: Json) -> dict[str, int]:
    units = Counter[str]()
    for key, unit in _DETAILS.items():
        for detail in objects(counts.get(key)):
            if modality := _MODALITIES.get(label(detail.get("modality"))):
                units[unit.format(modality)] += count(detail.get("tokenCount")) or 0
    return dict(units)


class GenerateContent(BaseCodec):
    api = "gemini"
    shape = _GEMINI_SHAPE
    history_field = "contents"
    caching = Caching(("toolConfig", "cachedContent"))
    first_token = re.compile(rb'"(?:text": ?"[^"]|functionCall|inlineData|executableCode)')

    def request_of(self, capture: RequestCapture) -> Request:
        request = super().request_of(capture)
        if action := _CODE_ASSIST_PATH.search(path_of(capture.target)):
            request.seller, request.streamed = "google", action[1].startswith("stream")
        return request

    def read_request(self, body: Json) -> Request:
        fields = _in_camel_case(_unwrapped_request(body))
        contents, instruction = fields.get("contents"), fields.get("systemInstruction")
        items = objects(contents if isinstance(contents, list) else [contents])
        system = [string(instruction)] if string(instruction) else read_parts(obj(instruction).get("parts"))[0].texts
        tools, config = fields.get("tools"), _in_camel_case(fields.get("generationConfig"))
        return Request(
            api=self.api,
            model=label(fields.get("model")),
            system=tuple(Message("system", (text,)) for text in system),
            history=tuple(message for item in items for message in once(self.read_message, item)),
            tools=tuple(each for tool in objects(tools) or objects([tools]) for each in once(_read_tool, tool)),
            parameters=without(fields, "contents", "systemInstruction", "tools"),
            output_fields=schema_fields({"schema": config.get("responseJsonSchema") or config.get("responseSchema")}),
            caching=self.caching,
        )

    def read_message(self, item: Json) -> tuple[Message, ...]:
        content, results = read_parts(item.get("parts"))
        role = read_role(item.get("role"))
        return content.after(results, "user" if role == "tool" else role)

    def read_reply(self, body: Json) -> Reply | None:
        body = _unwrapped_reply(body)
        if not (body.keys() & {"candidates", "promptFeedback", "usageMetadata"} or body.get("error")):
            return None
        candidates = objects(body.get("candidates"))
        candidate = candidates[0] if candidates else {}
        blocked = label(obj(body.get("promptFeedback")).get("blockReason"))
        reason = label(candidate.get("finishReason"))
        reason = _REASONS.get(reason, reason) or blocked
        return Reply(
            message=_answer(body, candidate),
            usage=_usage_of(body, obj(candidate.get("groundingMetadata"))),
            model=label(body.get("modelVersion")).removeprefix("models/"),
            id=label(body.get("responseId")),
            finish_reason=reason,
            refused=bool(blocked) or reason.endswith(_REFUSALS),
            is_capped=reason == "MAX_TOKENS",
            error=read_error(body.get("error")),
            incomplete=f"the first of {len(candidates)} candidates; the store has all" if len(candidates) > 1 else "",
        )

    def is_stream(self, body: bytes) -> bool:
        return bool(_ARRAY_OPENING.match(body)) or super().is_stream(body)

    def events_of(self, stream: bytes) -> Events:
        return _read_array(stream) if _ARRAY_OPENING.match(stream) else super().events_of(stream)

    def assemble_events(self, events: Iterable[Json]) -> Assembly:
        body: Json = {}
        usage: Json = {}
        candidates: defaultdict[int, Json] = defaultdict(dict)
        parts: defaultdict[int, list[Json]] = defaultdict(list)
        for event in map(_unwrapped_reply, events):
            update_known(body, event)
            if "promptTokenCount" in obj(event.get("usageMetadata")):  # each is whole, and leaves out what is zero
                usage = event["usageMetadata"]
            for candidate in objects(event.get("candidates")):
                index = count(candidate.get("index")) or 0
                candidates[index] |= {key: value for key, value in candidate.items() if value}
                parts[index] += objects(obj(candidate.get("content")).get("parts"))
        for index, candidate in candidates.items():
            candidate["content"] = {"role": "model", "parts": _joined(parts[index])}
        whole = [candidates[index] for index in sorted(candidates)]
        is_blocked = bool(obj(body.get("promptFeedback")).get("blockReason"))
        is_finished = is_blocked or any(each.get("finishReason") for each in whole)
        return Assembly(body | {"candidates": whole, "usageMetadata": usage}, is_finished)

    def stream_of(self, body: Json, target: str) -> tuple[bytes, str]:
        chunk = {"response": _unwrapped_reply(body)} if _CODE_ASSIST_PATH.search(path_of(target)) else body
        return super().stream_of(chunk, target) if "alt=sse" in target else (dumps([chunk]), "application/json")


def _read_tool(tool: Json) -> tuple[ToolSchema, ...]:
    """Read one entry of `tools`, which declares any number of functions, or turns on tools that Google runs."""
    fields = _in_camel_case(tool)
    declared = _listed(fields.pop("functionDeclarations", None))
    functions = [tool_schema(each, each.get("parameters") or each.get("parametersJsonSchema")) for each in declared]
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
