"""Reads and writes OpenAI's Responses."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from relay.apis.base import BaseCodec, update_known
from relay.apis.content import Content, has_refusal, read_role, tool_result
from relay.apis.fields import counted, read_arguments, read_error, read_tools, read_usage, schema_fields, usage_in
from relay.apis.prompt_cache import diagnosis_of, openai_seconds
from relay.apis.shapes import COMMON, OPENAI_CACHING, PART, TOOL
from relay.model.captures import Assembly, RequestCapture
from relay.model.messages import Caching, Media, Message, Reply, Request, ToolRequest, ToolSchema
from relay.model.shared import once_each
from relay.model.usage import Bill, Usage
from relay.net.addresses import path_of
from relay.spec.kept import Fields, Keep, contents, counts, labels
from relay.util.jsonio import Json, as_text, count, label, obj, objects, string, without
from relay.util.structs import Struct, field, replace

_TERMINAL = ("response.completed", "response.incomplete", "response.failed", "response.done")
_DELTAS = {  # event: the item's type, its field, and the type of the part that the field lists
    "response.output_text.delta": ("message", "content", "output_text"),
    "response.refusal.delta": ("message", "content", "refusal"),
    "response.reasoning_summary_text.delta": ("reasoning", "summary", "summary_text"),
    "response.reasoning_text.delta": ("reasoning", "content", "reasoning_text"),
    "response.function_call_arguments.delta": ("function_call", "arguments", ""),
    "response.custom_tool_call_input.delta": ("custom_tool_call", "input", ""),
}
_TEXT_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}

ITEM: Fields = {
    **labels("type id call_id role name namespace status execution"),
    **contents("arguments input result results outputs error encrypted_content"),
    **dict.fromkeys(("content", "summary", "output"), PART),
    "action": labels("type"),
    "environment": labels("type"),
    "tools": TOOL,
}
RESPONSES_SHAPE: Fields = {
    **COMMON,
    **OPENAI_CACHING,
    **labels("status background store max_output_tokens previous_response_id"),
    **contents("instructions tool_choice"),
    **counts("tool_usage"),
    "conversation": Keep.COUNTS,  # an id, alone or in an object
    "reasoning": labels("effort summary"),
    "text": labels("verbosity") | contents("format"),
    "incomplete_details": labels("reason"),
    "input": ITEM,
    "output": ITEM,
    "tools": TOOL,
}

_RUN_BY_CLIENT = (*_TEXT_FIELDS, "local_shell_call", "shell_call", "apply_patch_call", "computer_call")
_BOOKKEEPING = ("type", "role", "id", "call_id", "status", "name", "execution")
_RESULT_FIELDS = ("output", "outputs", "result", "results", "tools", "error")
_OTHER_TOOLS = ("mcp_list_tools", "program")  # their types do not end in "_call", and are part of their spans' ids
_UNFINISHED = ("queued", "in_progress")


class _Output(Struct):
    """Gathers items as their `done` events give them, else as their deltas do."""

    _items: dict[object, Json] = {}
    _whole: set[object] = set()
    _fragments: defaultdict[tuple[object, str, int], list[str]] = field(default_factory=lambda: defaultdict(list))
    _last: object = None

    def _key(self, event: Json, item_id: object) -> object:
        index = count(event.get("output_index"))
        return index if index is not None else label(item_id) or self._last

    def add_item(self, event: Json, *, is_whole: bool) -> None:
        item = obj(event.get("item"))
        key = self._key(event, item.get("id") or item.get("call_id"))
        self._last = key = len(self._items) if key in self._whole and item != self._items[key] else key
        self._items[key] = dict(item)
        if is_whole:
            self._whole.add(key)

    def add_delta(self, kind: str, event: Json) -> None:
        key = self._key(event, event.get("item_id"))
        self._fragments[key, kind, count(event.get("summary_index")) or 0].append(string(event.get("delta")))

    def items(self) -> list[Json]:
        for (key, kind, _), fragments in self._fragments.items():
            if key in self._whole:
                continue
            item_type, place, part_type = _DELTAS[kind]
            item, text = self._items.setdefault(key, {"type": item_type}), "".join(fragments)
            part = {"type": part_type, "refusal" if part_type == "refusal" else "text": text}
            item[place] = [*objects(item.get(place)), part] if part_type else text
        return list(self._items.values())


def _item_events(item: Json) -> Iterator[Json]:
    kind, about = string(item.get("type")), {"item_id": item.get("id")}
    if kind == "message":
        yield {"type": "response.output_item.added", "item": item | {"content": []}}
        for index, part in enumerate(objects(item.get("content"))):
            yield from (event | about | {"content_index": index} for event in _part_events(part))
    elif key := _TEXT_FIELDS.get(kind):
        yield {"type": "response.output_item.added", "item": item | {key: ""}}
        yield {"type": f"response.{kind}_{key}.delta", "delta": item.get(key)} | about
        yield {"type": f"response.{kind}_{key}.done", key: item.get(key)} | about
    else:
        yield {"type": "response.output_item.added", "item": item}
    yield {"type": "response.output_item.done", "item": item}


def _part_events(part: Json) -> Iterator[Json]:
    is_text = part.get("type") == "output_text"
    yield {"type": "response.content_part.added", "part": part | {"text": ""} if is_text else part}
    if is_text:
        yield {"type": "response.output_text.delta", "delta": part.get("text"), "logprobs": []}
        yield {"type": "response.output_text.done", "text": part.get("text"), "logprobs": []}
    yield {"type": "response.content_part.done", "part": part}


def _usage_with_tools(body: Json, items: list[Json]) -> Usage:
    usage = usage_in(body, obj(body.get("usage")))
    kinds = Counter(string(item.get("type")) for item in items)
    actions = [obj(item.get("action")) for item in items if item.get("type") == "web_search_call"]
    searches = len([action for action in actions if action.get("type", "search") == "search"])  # opening a page is free
    billed = count(obj(obj(body.get("tool_usage")).get("web_search")).get("num_requests"))
    units = {"web_searches": searches if billed is None else billed, "storage_searches": kinds["file_search_call"]}
    unknown = []
    if kinds["code_interpreter_call"] or any(map(_is_hosted_shell, items)):  # these are billed by time
        unknown.append("hosted containers")
    if kinds["image_generation_call"] and not _image_usage(body).prompt:
        unknown.append("generated images")
    units = {**usage.units, **counted(units)}
    return replace(usage, web_searches=searches or billed or None, units=units, unknown_charges=tuple(unknown))


def _is_hosted_shell(item: Json) -> bool:
    return item.get("type") == "shell_call" and obj(item.get("environment")).get("type") == "container_reference"


def _image_usage(body: Json) -> Usage:
    return read_usage(obj(obj(body.get("tool_usage")).get("image_gen")), None)


def _image_bills(body: Json, own: Usage) -> list[Bill]:
    """Bill the image tool apart. It is another model, whose tokens the response's own usage leaves out."""
    usage = _image_usage(body)
    if not usage.prompt:
        return []
    tool = next((each for each in objects(body.get("tools")) if each.get("type") == "image_generation"), {})
    model = label(tool.get("model")) or "an unnamed image model"
    return [Bill("answer", "", own), Bill("image generation", model, usage)]


class Responses(BaseCodec):
    api = "responses"
    shape = RESPONSES_SHAPE
    caching = Caching(("tool_choice", "reasoning", "prompt_cache_key", "text", "service_tier"))
    history_field = "input"
    system_field = "instructions"
    first_token = re.compile(rb"\.delta\b|output_item\.done")

    def read_request(self, body: Json) -> Request:
        request = super().read_request(body)
        request.tools += tuple(once_each(_additional_tools, body.get("input")))
        request.output_fields = schema_fields(obj(body.get("text")).get("format"))
        request.cache_seconds = openai_seconds(body)
        request.previous_response = label(body.get("previous_response_id"))
        conversation = body.get("conversation")
        request.conversation = label(obj(conversation).get("id") or conversation)
        return request

    def request_of(self, capture: RequestCapture) -> Request:
        request = super().request_of(capture)
        request.compacts = path_of(capture.target).endswith("/compact")
        return request

    def with_history(self, body: Json, earlier: Json, reply: Json) -> Json:
        items = [*_input_items(earlier), *objects(reply.get("output")), *_input_items(body)]
        return without(body, "previous_response_id") | {"input": items}

    def read_message(self, item: Json) -> tuple[Message, ...]:
        kind = string(item.get("type")) or "message"
        if kind == "additional_tools":
            return ()
        if kind in ("message", "agent_message"):
            return (Content().add(item.get("content")).message(read_role(item.get("role"))),)
        if kind.endswith("_output") and item.get("execution") != "server":
            return (tool_result(_output_of(item), tool_id=_call_id(item)),)
        content = _read_output([item])
        return (content.message("system" if content.blocks else "assistant"),)

    def read_reply(self, body: Json) -> Reply | None:
        if not ("output" in body or body.get("error")):
            return None
        items, status = objects(body.get("output")), label(body.get("status"))
        if body.get("object") == "response.compaction":  # its other items are the history that was kept
            items = [item for item in items if item.get("type") == "compaction"]
        reason = label(obj(body.get("incomplete_details")).get("reason")) or status
        reply = Reply(
            message=_read_output(items).message("assistant"),
            usage=_usage_with_tools(body, items),
            model=label(body.get("model")),
            id=label(body.get("id")),
            finish_reason="" if reason == "in_progress" else reason,
            refused=reason == "content_filter" or any(has_refusal(item.get("content")) for item in items),
            is_capped=reason == "max_output_tokens",
            is_pending=status == "queued" or (status in _UNFINISHED and body.get("background") is True),
            is_self_hosted="timings" in body,
            can_be_continued=True,
            cache_diagnosis=diagnosis_of(body),
            error=read_error(body.get("error")) or (f"response {status}" if status in ("failed", "cancelled") else ""),
        )
        reply.itemise(_image_bills(body, reply.usage))
        return reply

    def assemble_events(self, events: Iterable[Json]) -> Assembly:
        body: Json = {}
        output = _Output()
        finished = False
        for event in events:
            kind = string(event.get("type"))
            if kind in _DELTAS:
                output.add_delta(kind, event)
            elif kind in ("response.output_item.added", "response.output_item.done"):
                output.add_item(event, is_whole=kind.endswith("done"))
            elif kind == "error" or event.get("error"):
                body["error"] = event.get("error") or {"code": event.get("code"), "message": event.get("message")}
            elif "response" in event:
                update_known(body, event["response"])
                update_known(body, {"timings": event.get("timings")})
                if kind in _TERMINAL:
                    finished, body["status"] = True, obj(event["response"]).get("status") or kind.partition(".")[2]
        # The ChatGPT backend ends with an empty output, so the items are all there is.
        body["output"] = objects(body.get("output")) or output.items()
        # The rest of what it echoes of the request is long, and known. The image tool names a model that is billed.
        body["tools"] = [tool for tool in objects(body.get("tools")) if tool.get("type") == "image_generation"]
        body.pop("instructions", None)
        return Assembly(body, finished)

    def to_events(self, body: Json) -> list[Json]:
        ending = body["status"] if body.get("status") in ("incomplete", "failed") else "completed"
        opening: Json = body | {"status": "in_progress", "output": [], "usage": None}
        events: list[Json] = [{"type": "response.created", "response": opening}]
        for index, item in enumerate(objects(body.get("output"))):
            events += [event | {"output_index": index} for event in _item_events(item)]
        events.append({"type": f"response.{ending}", "response": body})
        return [event | {"sequence_number": number} for number, event in enumerate(events)]


def _input_items(body: Json) -> list[Json]:
    given = body.get("input")
    return [{"role": "user", "content": given}] if isinstance(given, str) else objects(given)


def _additional_tools(item: Json) -> tuple[ToolSchema, ...]:
    return read_tools(item.get("tools")) if item.get("type") == "additional_tools" else ()


def _read_output(items: list[Json]) -> Content:
    content, results = Content(), {}
    for item in items:
        kind = string(item.get("type")) or "message"
        if kind in ("message", "agent_message") and item.get("role", "assistant") == "assistant":
            content.add(item.get("content"))
        elif kind == "reasoning":
            content.thoughts += Content().add(item.get("content") or item.get("summary")).texts
        elif kind == "compaction":
            content.add(item)
        elif kind.endswith("_call") or kind in _OTHER_TOOLS:
            content.tools.append(_tool_request(kind, item))
            content.media += _image_of(item)
        elif kind.endswith("_output"):
            results[_answered_id(item, content.tools)] = as_text(_output_of(item))
        else:
            content.keep(kind, item)
    content.give_results(results)
    return content


def _call_id(item: Json) -> str:
    return label(item.get("call_id") or item.get("id"))


def _output_of(item: Json) -> Any:
    return next((item[key] for key in _RESULT_FIELDS if item.get(key) is not None), None)


def _answered_id(output: Json, tools: list[ToolRequest]) -> str:
    """Return the id of the call that an output answers. A hosted tool search has none, and its output follows it."""
    return tools[-1].id if tools and not output.get("call_id") else _call_id(output)


def _image_of(item: Json) -> list[Media]:
    if item.get("type") != "image_generation_call" or not string(item.get("result")):
        return []
    return [Media("image", f"image/{label(item.get('output_format')) or 'png'}", item["result"])]


def _tool_request(kind: str, item: Json) -> ToolRequest:
    name = label(item.get("name")) or kind.removesuffix("_call")
    if namespace := label(item.get("namespace")):
        name = f"{namespace}.{name}"
    if kind == "custom_tool_call":
        arguments = {"input": as_text(item.get("input"))}
    elif "arguments" in item or kind == "function_call":
        arguments = read_arguments(item.get("arguments"))
    else:
        arguments = without(item, *_BOOKKEEPING, *_RESULT_FIELDS)
    if kind in _RUN_BY_CLIENT or item.get("execution") == "client":
        return ToolRequest(_call_id(item), name, arguments)
    outcome = next((item[key] for key in _RESULT_FIELDS if item.get(key)), item.get("status"))
    result = "[image]" if _image_of(item) else as_text(outcome)
    request = ToolRequest(_call_id(item), name, arguments, True, result)
    return replace(request, kind=kind) if kind in _OTHER_TOOLS else request


RESPONSES = Responses()
