"""Reads and writes Bedrock's Converse. Amazon's own models take the same shapes under `invoke`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from relay.apis import eventstream
from relay.apis.base import BaseCodec, joined_arguments, update_known
from relay.apis.content import Content, read_role
from relay.apis.fields import first_count, read_arguments, read_error, tool_request, tool_schema
from relay.apis.shapes import COMMON
from relay.apis.sse import Events
from relay.model.captures import Assembly
from relay.model.messages import Caching, Citation, Media, Message, Reply, Request, ToolSchema
from relay.model.shared import once
from relay.model.usage import Usage
from relay.spec.kept import Fields, contents, labels
from relay.util.jsonio import Json, as_text, count, dumps, label, obj, objects, string, without
from relay.util.structs import Struct, field

_OF_THE_END = ("stopReason", "additionalModelResponseFields")
_MEDIA = ("image", "document", "video", "audio")

_POINT: Fields = {"cachePoint": labels("type ttl")}
_PLAIN: Fields = contents("text json") | dict.fromkeys(_MEDIA, labels("format"))
_BLOCK: Fields = {
    **_PLAIN,
    **_POINT,
    "reasoningContent": {"reasoningText": contents("text")},
    "toolUse": labels("toolUseId name type") | contents("input"),
    "toolResult": labels("toolUseId status") | {"content": _PLAIN},
}
_MESSAGE: Fields = labels("role") | {"content": _BLOCK}
_TOOL: Fields = labels("name") | contents("description") | {"inputSchema": contents("json")}
CONVERSE_SHAPE: Fields = {
    **COMMON,
    **labels("stopReason"),
    **contents("additionalModelRequestFields outputConfig"),
    "serviceTier": labels("type"),
    "performanceConfig": labels("latency"),
    "system": _BLOCK,
    "messages": _MESSAGE,
    "output": {"message": _MESSAGE},
    "toolConfig": contents("toolChoice") | {"tools": _POINT | {"toolSpec": _TOOL, "systemTool": _TOOL}},
}


class _Block(Struct):
    """Gathers the deltas of one content block in a stream."""

    _start: Json
    _fragments: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    _lists: defaultdict[str, list[Json]] = field(default_factory=lambda: defaultdict(list))

    def add(self, delta: Json) -> None:
        for kind, value in delta.items():
            if kind == "text":
                self._fragments["text"].append(string(value))
            elif kind == "toolUse":
                self._fragments["input"].append(as_text(obj(value).get("input")))
            elif kind == "reasoningContent":
                self._fragments["reasoning"].append(string(obj(value).get("text")))
                self._fragments["signature"].append(string(obj(value).get("signature")))
            else:
                self._lists[kind] += objects(value) or objects([value])

    def whole(self) -> list[Json]:
        said, lists = {key: "".join(parts) for key, parts in self._fragments.items()}, dict(self._lists)
        parts: list[Json] = []
        if "reasoning" in said:
            thought = {"text": said["reasoning"], "signature": said["signature"]}
            parts.append({"reasoningContent": {"reasoningText": thought}})
        if citations := lists.pop("citation", None):
            parts.append({"citationsContent": {"content": [{"text": said.get("text")}], "citations": citations}})
        elif said.get("text"):
            parts.append({"text": said["text"]})
        for kind, value in self._start.items():
            if kind == "toolUse":
                value = obj(value) | {"input": read_arguments(joined_arguments(self._fragments["input"]))}
            elif kind == "toolResult":
                value = obj(value) | {"content": lists.pop(kind, [])}
            elif kind in lists:
                value = obj(value) | {key: item for each in lists.pop(kind) for key, item in each.items()}
            parts.append({kind: value})
        return parts + [{kind: value} for kind, values in lists.items() for value in values]


def _deltas_of(kind: str, value: object) -> Iterator[Json]:
    fields = obj(value)
    if kind == "toolUse":
        yield {kind: {"input": as_text(fields.get("input"))}}
    elif kind == "toolResult":
        yield {kind: fields.get("content")}
    elif kind == "reasoningContent":
        yield from ({kind: {key: item}} for key, item in (obj(fields.get("reasoningText")) or fields).items())
    elif kind == "citationsContent":
        yield from objects(fields.get("content"))
        yield from ({"citation": each} for each in objects(fields.get("citations")))
    else:
        yield {kind: value}


class BedrockCodec(BaseCodec):
    """A codec whose streams may be AWS's binary ones."""

    def is_stream(self, body: bytes) -> bool:
        return eventstream.is_event_stream(body) or super().is_stream(body)

    def events_of(self, stream: bytes) -> Events:
        return eventstream.read(stream) if eventstream.is_event_stream(stream) else super().events_of(stream)

    def first_output(self, stream: bytes) -> int | None:
        if not eventstream.is_event_stream(stream):
            return super().first_output(stream)
        frames = eventstream.frames(stream)
        return next((start for start, event in frames if self.first_token.search(dumps(event))), None)


class Converse(BedrockCodec):
    api = "converse"
    shape = CONVERSE_SHAPE
    system_field = "system"
    caching = Caching(
        ("toolChoice", "additionalModelRequestFields", "outputConfig", "serviceTier"),
        counts_writes=True,
        marker="cachePoint",
    )
    first_token = re.compile(rb"contentBlock(?:Start|Delta)")

    def read_request(self, body: Json) -> Request:
        request, config = super().read_request(body), obj(body.get("toolConfig"))
        tools = objects(config.get("tools"))
        request.tools = tuple(each for tool in tools for each in once(_read_tool, tool))
        request.parameters = without(request.parameters, "toolConfig") | without(config, "tools")
        blocks = [block for message in objects(body.get("messages")) for block in objects(message.get("content"))]
        parts = (*tools, *objects(body.get("system")), *blocks)
        points = [obj(part["cachePoint"]) for part in parts if "cachePoint" in part]
        request.cache_seconds = max((3600 if point.get("ttl") == "1h" else 300 for point in points), default=0)
        return request

    def read_system(self, value: Any) -> Iterator[Message]:
        return (Message("system", (text,)) for text in _read_blocks(value, Content()).texts)

    def read_message(self, item: Json) -> tuple[Message, ...]:
        role, blocks = read_role(item.get("role")), objects(item.get("content"))
        content = _read_blocks([block for block in blocks if "toolResult" not in block], Content())
        results = [_result(obj(block["toolResult"])) for block in blocks if "toolResult" in block]
        if role == "assistant":  # so these are of tools that Bedrock ran
            content.give_results({result.tool_id: result.captioned for result in results})
            return (content.message(role),)
        return content.after(results, role)

    def read_reply(self, body: Json) -> Reply | None:
        if not ("output" in body or body.get("error")):
            return None
        reason, message = label(body.get("stopReason")), obj(obj(body.get("output")).get("message"))
        router = obj(obj(body.get("trace")).get("promptRouter"))
        return Reply(
            message=self.read_message(message | {"role": "assistant"})[0],
            usage=_usage_of(body),
            model=label(router.get("invokedModelId")),
            finish_reason=reason,
            refused=reason in ("guardrail_intervened", "content_filtered", "refusal"),
            is_capped=reason == "max_tokens",
            error=read_error(body.get("error")),
        )

    def assemble_events(self, events: Iterable[Json]) -> Assembly:
        body: Json = {}
        blocks: list[_Block] = []
        by_index: dict[int | None, _Block] = {}
        for event in events:
            start, delta = obj(event.get("contentBlockStart")), obj(event.get("contentBlockDelta"))
            index = count((start or delta).get("contentBlockIndex"))
            if start or (delta and index not in by_index):
                blocks.append(_Block(obj(start.get("start"))))
                by_index[index] = blocks[-1]
            if delta:
                by_index[index].add(obj(delta.get("delta")))
            update_known(body, event.get("messageStop") or event.get("metadata") or {"error": event.get("error")})
        message = {"role": "assistant", "content": [part for block in blocks for part in block.whole()]}
        is_stopped = "stopReason" in body
        gap = "the stream ended before its token counts" if is_stopped and "usage" not in body else ""
        return Assembly(body | {"output": {"message": message}}, is_stopped, gap=gap)

    def to_events(self, body: Json) -> list[Json]:
        """Return a reply's events, each as `{its type: its payload}`."""
        events: list[Json] = [{"messageStart": {"role": "assistant"}}]
        for index, block in enumerate(objects(obj(obj(body.get("output")).get("message")).get("content"))):
            place = {"contentBlockIndex": index}
            for kind, value in block.items():
                if kind in ("toolUse", "toolResult"):
                    start = {kind: without(obj(value), "input", "content")}
                    events.append({"contentBlockStart": place | {"start": start}})
                events += [{"contentBlockDelta": place | {"delta": delta}} for delta in _deltas_of(kind, value)]
            events.append({"contentBlockStop": place})
        ending = {key: body[key] for key in _OF_THE_END if key in body}
        return [*events, {"messageStop": ending}, {"metadata": without(body, "output", *_OF_THE_END)}]

    def stream_of(self, body: Json, target: str) -> tuple[bytes, str]:
        frames = (eventstream.written(*each) for event in self.to_events(body) for each in event.items())
        return b"".join(frames), eventstream.CONTENT_TYPE


def _read_tool(tool: Json) -> tuple[ToolSchema, ...]:
    spec = obj(tool.get("toolSpec") or tool.get("systemTool"))
    return (tool_schema(spec, obj(spec.get("inputSchema")).get("json")),) if spec else ()


def _read_blocks(blocks: Any, content: Content) -> Content:
    """Add blocks to `content`. A block is an object with one key, its kind."""
    for block in objects(blocks):
        for kind, value in block.items():
            _add_block(content, kind, value)
    return content


def _add_block(content: Content, kind: str, value: Any) -> None:
    fields = obj(value)
    if kind in ("text", "json"):
        content.add(as_text(value))
    elif kind in _MEDIA:
        source = obj(fields.get("source"))
        place, form = string(obj(source.get("s3Location")).get("uri")), label(fields.get("format"))
        if "text" in source or "content" in source:
            _read_blocks([{"text": source.get("text")}, *objects(source.get("content"))], content)
        else:
            media_type = form if kind == "document" else f"{kind}/{form}"
            content.media.append(Media(kind, media_type, string(source.get("bytes")), place))
    elif kind == "reasoningContent":
        content.thoughts.append(string(obj(fields.get("reasoningText")).get("text")))
    elif kind == "toolUse":
        call = fields.get("toolUseId"), fields.get("name"), fields.get("input")
        content.tools.append(tool_request(*call, run_by_provider=fields.get("type") == "server_tool_use"))
    elif kind == "citationsContent":
        _read_blocks(fields.get("content"), content)
        content.citations += map(_citation, objects(fields.get("citations")))
    elif kind == "guardContent" and "text" in fields:
        content.add(string(obj(fields["text"]).get("text")))
    elif kind != "cachePoint":
        content.keep(kind, {kind: value})


def _citation(note: Json) -> Citation:
    source = string(obj(obj(note.get("location")).get("web")).get("url")) or string(note.get("source"))
    text = "".join(string(each.get("text")) for each in objects(note.get("sourceContent")))
    return Citation(source, string(note.get("title")), text)


def _result(fields: Json) -> Message:
    content = _read_blocks(fields.get("content"), Content(is_data=True))
    return content.message("tool", tool_id=label(fields.get("toolUseId")), failed=fields.get("status") == "error")


def _usage_of(body: Json) -> Usage:
    counts = obj(body.get("usage"))
    fresh = count(counts.get("inputTokens"))
    read = first_count(counts.get("cacheReadInputTokens"), counts.get("cacheReadInputTokenCount"))
    written = first_count(counts.get("cacheWriteInputTokens"), counts.get("cacheWriteInputTokenCount"))
    lifetimes = {label(each.get("ttl")): count(each.get("inputTokens")) for each in objects(counts.get("cacheDetails"))}
    return Usage(
        prompt=None if fresh is None else fresh + (read or 0) + (written or 0),
        completion=count(counts.get("outputTokens")),
        cache_read=read,
        cache_write=written,
        cache_write_5m=lifetimes.get("5m"),
        cache_write_1h=lifetimes.get("1h"),
        service_tier=label(obj(body.get("serviceTier")).get("type")),
        speed=label(obj(body.get("performanceConfig")).get("latency")),
    )


CONVERSE = Converse()
