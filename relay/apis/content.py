"""Reads content parts. The APIs spell them differently, and compatible servers mix the spellings."""

import re
from collections.abc import Mapping
from typing import Any

from relay.apis.fields import first_string
from relay.model.messages import NO_EXTRAS, Block, Citation, Extras, Media, Message, Role, ToolRequest, digest
from relay.util.jsonio import Json, as_text, clean, label, obj, objects, string, without
from relay.util.structs import Struct, replace

_MEDIA_KINDS = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("document", "document_url", "file", "input_file", "container_upload"), "document"),
    **dict.fromkeys(("input_audio", "audio_url"), "audio"),
    **dict.fromkeys(("video_url", "input_video"), "video"),
}
_MEDIA_HOLDERS = ("source", "image_url", "document_url", "video_url", "audio_url", "file", "input_audio")
_MEDIA_PLACES = ("url", "image_url", "document_url", "video_url", "audio_url", "file_url", "file_data", "file_id")
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
}
_WORDS = ("", "text", "refusal", "input_text", "output_text", "summary_text", "reasoning_text")
_OPAQUE = re.compile(r"(?:data:[^,]*,)?[\w+/=-]{200,}")


def read_role(value: Any) -> Role:
    return _ROLES.get(string(value), "user")


class Content(Struct):
    """Gathers the parts of one message."""

    texts: list[str] = []
    thoughts: list[str] = []
    media: list[Media] = []
    tools: list[ToolRequest] = []
    citations: list[Citation] = []
    blocks: list[Block] = []
    late_results: dict[str, str] = {}
    compaction: Json | None = None
    is_data: bool = False  # a tool's result, in which an object of no known kind is simply JSON

    def add(self, value: Any) -> "Content":
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, dict):
                self._add_part(part)
            elif text := as_text(part):
                self.texts.append(text)
        return self

    def _add_part(self, part: Json) -> None:
        kind = string(part.get("type"))
        if kind == "thinking":
            self.thoughts.append("".join(Content().add(part.get("thinking")).texts))
        elif kind in _MEDIA_KINDS:
            self._add_media(_MEDIA_KINDS[kind], part)
        elif kind == "encrypted_content":
            self.texts.append("[encrypted by the provider]")
        elif kind == "compaction":
            self.compaction = part
        elif isinstance(text := part.get("text", part.get("refusal")), str) and (self.is_data or kind in _WORDS):
            self.add(text)
            self.cite(part.get("citations") or part.get("annotations"))
        elif kind != "redacted_thinking":
            self.keep(kind, part)

    def keep(self, kind: str, part: Json) -> None:
        """Keep a part of a kind that has no place of its own."""
        data = without(part, "cache_control")
        if self.is_data:
            self.texts.append(as_text(data))
        else:
            self.blocks.append(Block(label(kind) or "unknown", _without_opaque(data)))

    def cite(self, notes: Any) -> None:
        for note in objects(notes):
            inner = obj(note.get(string(note.get("type")))) or note
            source = first_string(inner, "url", "uri", "source", "file_id")
            title = first_string(inner, "title", "document_title", "filename")
            citation = Citation(source, title, first_string(inner, "cited_text", "content", "snippet", "text"))
            if citation == Citation(""):
                self.keep(string(note.get("type")) or "citation", note)
            else:
                self.citations.append(citation)

    def _add_media(self, kind: str, part: Json) -> None:
        source = next((part[key] for key in _MEDIA_HOLDERS if isinstance(part.get(key), dict)), part)
        if source.get("type") in ("text", "content"):
            self.add(source.get("data", source.get("content")))
            return
        url = first_string(source, *_MEDIA_PLACES)
        media_type, data = label(source.get("media_type") or source.get("format")), string(source.get("data"))
        if url.startswith("data:"):
            header, _, data = url.partition(",")
            media_type, url = label(header[5:].partition(";")[0]), ""
        elif _OPAQUE.fullmatch(url):  # base64 with no header
            data, url = url, ""
        self.media.append(Media(kind, media_type, data, url))

    def give_results(self, results: Mapping[str, str]) -> None:
        """Attach the results of tools that the provider ran, by id.

        A call that is not here began in an earlier message.
        """
        asked = {tool.id for tool in self.tools}
        self.late_results |= {tool_id: result for tool_id, result in results.items() if tool_id not in asked}
        self.tools = [
            replace(tool, run_by_provider=True, provider_result=results[tool.id]) if tool.id in results else tool
            for tool in self.tools
        ]

    def message(self, role: Role, *, tool_id: str = "", tool_name: str = "", failed: bool = False) -> Message:
        texts = tuple(map(clean, self.texts))
        reasoning = clean("\n\n".join(filter(None, self.thoughts)))
        tools, media = tuple(self.tools), tuple(self.media)
        return Message(
            role, texts, reasoning, tools, media, tool_id, failed, tool_name=tool_name, extras=self._extras()
        )

    def after(self, results: list[Message], role: Role) -> tuple[Message, ...]:
        """Return the tool results that came among the parts, and then a message, unless there was nothing else."""
        return tuple(results) if results and self == Content() else (*results, self.message(role))

    def _extras(self) -> Extras:
        if not (self.citations or self.blocks or self.late_results or self.compaction):
            return NO_EXTRAS
        extras = Extras(tuple(dict.fromkeys(self.citations)), tuple(self.blocks), tuple(self.late_results.items()))
        if not self.compaction:
            return extras
        summary = string(self.compaction.get("content"))
        identity = digest(summary or self.compaction.get("encrypted_content")).hex()
        return replace(extras, compaction=clean(summary), compaction_id=identity)


def tool_result(value: Any, *, tool_id: str = "", failed: bool = False) -> Message:
    return Content(is_data=True).add(value).message("tool", tool_id=tool_id, failed=failed)


def _without_opaque(value: Any) -> Any:
    """Replace ciphertext and base64, which tell a reader nothing."""
    if isinstance(value, dict):
        return {key: _without_opaque(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_opaque(item) for item in value]
    is_opaque = isinstance(value, str) and _OPAQUE.fullmatch(value)
    return f"[{len(value)} characters; the store has them]" if is_opaque else value


def has_refusal(content: Any) -> bool:
    return isinstance(content, list) and any(obj(part).get("type") == "refusal" for part in content)
