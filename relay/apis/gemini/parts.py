"""The parts of a Gemini message."""

import functools
import re
from typing import Any

from relay.apis.content import Content, media_kind
from relay.apis.fields import read_arguments
from relay.model.messages import Media, Message, ToolRequest
from relay.util.jsonio import Json, as_text, label, obj, objects, string

_BESIDE_A_PART = ("thought", "thoughtSignature", "videoMetadata", "mediaResolution", "partMetadata")


def in_camel_case(value: Any) -> Json:
    """Google takes either spelling of its own keys, and its SDKs send both."""
    return {_camel(key): item for key, item in obj(value).items() if item is not None}


@functools.lru_cache(maxsize=256)
def _camel(key: str) -> str:
    return re.sub(r"_([a-z])", lambda found: found[1].upper(), key)


def listed(value: Any) -> list[Json]:
    """Where a list is wanted, Google also takes its one item."""
    return [in_camel_case(each) for each in objects(value if isinstance(value, list) else [value])]


def read_parts(value: Any) -> tuple[Content, list[Message]]:
    """What the parts say, and the results of the client's tools among them."""
    content, results, outcomes = Content(), [], {}
    for number, part in enumerate(listed(value)):
        if "text" in part:
            (content.thoughts if part.get("thought") else content.texts).append(string(part["text"]))
        elif media := _media_of(part):
            content.media.append(media)
        elif call := obj(part.get("functionCall")):
            content.tools.append(
                ToolRequest(label(call.get("id")), label(call.get("name")), read_arguments(call.get("args")))
            )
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
    source = in_camel_case(part.get("inlineData") or part.get("fileData"))
    if not source:
        return None
    media_type = label(source.get("mimeType"))
    data = string(source.get("data")).replace("-", "+").replace("_", "/")  # its SDK sends URL-safe base64
    return Media(media_kind(media_type), media_type, data, string(source.get("fileUri")))


def _result(response: Json) -> Message:
    value = response.get("response")
    content = Content(texts=[as_text(value)], media=read_parts(response.get("parts"))[0].media)
    failed = bool(obj(value).get("error"))
    return content.message(
        "tool", tool_id=label(response.get("id")), tool_name=label(response.get("name")), failed=failed
    )


def _hosted_call(part: Json, number: int) -> ToolRequest | None:
    if code := obj(part.get("executableCode")):
        name, arguments = "code_execution", {key: value for key, value in code.items() if key != "id"}
    elif code := in_camel_case(part.get("toolCall")):
        name, arguments = label(code.get("toolType")).lower(), read_arguments(code.get("args"))
    else:
        return None
    return ToolRequest(label(code.get("id")) or f"{name}_{number}", name, arguments, run_by_provider=True)
