"""Describes what is said to a model and by it, in terms that belong to no provider."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from relay.model.usage import NO_USAGE, Bill, Usage, with_tokens_of
from relay.util.jsonio import Json, dumps_exact, present
from relay.util.structs import Struct, field, to_json

Role = Literal["system", "user", "assistant", "tool"]
MASK = "[masked]"  # stands where a secret was
STAND_IN = re.compile(r"\[omitted \d+ characters [0-9a-f]{12}\]")  # stands where `metadata_only` left a text out
BYTES_A_TOKEN = 4
_BYTES_A_PICTURE = 6000  # about what an image costs, whatever its base64 takes


def digest(*parts: object) -> bytes:
    return hashlib.sha256(dumps_exact(parts)).digest()[:16]


class Media(Struct, frozen=True):
    """An image, a document or a sound: base64 `data`, or else a `url`."""

    kind: str
    media_type: str = ""
    data: str = ""
    url: str = ""

    @property
    def caption(self) -> str:
        size = f"{len(self.data) * 3 // 4} bytes" if self.data else self.url
        return f"[{' '.join(filter(None, (self.kind, self.media_type, size)))}]"


class ToolRequest(Struct, frozen=True):
    id: str
    name: str
    arguments: Json
    run_by_provider: bool = False
    provider_result: str | None = None
    kind: str = "tool call"  # part of its span's id

    @property
    def signature(self) -> str:
        """Return a text that recognises the tool call when a client has given it another id."""
        return digest(self.name, _with_sorted_keys(self.arguments)).hex()


def _with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_sorted_keys(value[key]) for key in sorted(value)}
    return [_with_sorted_keys(item) for item in value] if isinstance(value, list) else value


class Citation(Struct, frozen=True):
    source: str  # an address, or a file's id
    title: str = ""
    text: str = ""


class Block(Struct, frozen=True):
    """A part of a message that is neither words, a tool nor media, as the provider gave it."""

    kind: str
    data: Json


class Extras(Struct, frozen=True):
    """The parts that few messages have."""

    citations: tuple[Citation, ...] = ()
    blocks: tuple[Block, ...] = ()
    late_results: tuple[tuple[str, str], ...] = ()  # the id and result of a provider's tool that an earlier reply began
    compaction: str | None = None  # the provider's summary of what came before; empty if it is encrypted
    compaction_id: str = ""

    def __add__(self, other: "Extras") -> "Extras":
        return Extras(
            self.citations + other.citations,
            self.blocks + other.blocks,
            self.late_results + other.late_results,
            self.compaction if other.compaction is None else other.compaction,
            other.compaction_id or self.compaction_id,
        )

    @property
    def metadata(self) -> Json:
        citations = [present(to_json(each)) for each in self.citations]
        return present({"citations": citations, "other_blocks": [to_json(each) for each in self.blocks]})


NO_EXTRAS = Extras()


class Message(Struct):
    """A message, which never changes.

    `key` ignores what providers do: cache markers, and string versus list content.
    """

    role: Role
    texts: tuple[str, ...] = ()
    reasoning: str = ""
    tool_requests: tuple[ToolRequest, ...] = ()
    media: tuple[Media, ...] = ()
    tool_id: str = ""  # of a tool result
    failed: bool = False  # of a tool result
    injected: bool = False  # sent in the user's role, but written by the agent's harness
    tool_name: str = ""  # of a tool result, where the API gives it
    extras: Extras = NO_EXTRAS
    key: bytes = b""  # These two are always worked out, and never given.
    size: int = 0

    def __post_init__(self) -> None:
        tools = [(tool.id, tool.name, tool.arguments) for tool in self.tool_requests]
        media = [item.data or item.url for item in self.media]
        blocks = [block.data for block in self.extras.blocks]
        content = dumps_exact([self.role, self.text, self.reasoning, tools, media, self.tool_id, *blocks])
        self.key, self.size = hashlib.sha256(content).digest()[:16], len(content)

    @property
    def text(self) -> str:
        return ("" if self.role == "assistant" else "\n").join(self.texts)

    @property
    def weight(self) -> int:
        """Return the message's size, as far as that tells its tokens."""
        return self.size + sum(_BYTES_A_PICTURE - len(item.data) for item in self.media)

    @property
    def captioned(self) -> str:
        """Return the text with a caption for each other part. An answer has only what the model said or drew."""
        labels = [] if self.role == "assistant" else [f"[{block.kind}]" for block in self.extras.blocks]
        return "\n".join(filter(None, [self.text, *(item.caption for item in self.media), *labels]))


_NOTHING_SAID = Message("assistant")


def text_message(role: Role, text: str, *, injected: bool = False) -> Message:
    return Message(role, (text,) if text else (), injected=injected)


def merged(role: Role, messages: Sequence[Message]) -> Message:
    return Message(
        role,
        tuple(text for message in messages for text in message.texts),
        "\n\n".join(message.reasoning for message in messages if message.reasoning),
        tuple(tool for message in messages for tool in message.tool_requests),
        tuple(item for message in messages for item in message.media),
        extras=sum((message.extras for message in messages if message.extras != NO_EXTRAS), NO_EXTRAS),
    )


def after_last_reply(history: Sequence[Message]) -> int:
    return next((index + 1 for index in reversed(range(len(history))) if history[index].role == "assistant"), 0)


def history_key(messages: Iterable[Message]) -> bytes:
    return hashlib.sha256(b"".join(message.key for message in messages)).digest()[:16]


class ToolSchema(Struct):
    name: str
    description: str
    parameters: Json
    is_deferred: bool = False  # the model is not shown it until it has searched for it
    key: bytes = b""  # These two are always worked out, and never given.
    size: int = 0

    def __post_init__(self) -> None:
        content = dumps_exact(self.as_function())
        self.key, self.size = hashlib.sha256(content).digest()[:16], len(content)

    def as_function(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class Caching(Struct, frozen=True):
    """Says how an API's prompt cache behaves."""

    keyed_parameters: tuple[str, ...] = ()  # a change in any of these loses the cache
    counts_writes: bool = False  # a reply says all that was written to it
    marker: str = ""  # what a request must hold to be cached at all


class Request(Struct):
    api: str = ""
    model: str = ""
    system: tuple[Message, ...] = ()
    history: tuple[Message, ...] = ()
    tools: tuple[ToolSchema, ...] = ()
    parameters: Json = {}
    streamed: bool = False
    usage_option: str = ""  # what it would have had to set for its stream to give token counts, and did not
    output_fields: tuple[str, ...] = ()  # of the JSON schema that the reply must follow
    previous_response: str = ""  # the id of the reply that it continues; the provider holds the history up to there
    is_threaded: bool = False  # the provider keeps its system prompt and tools too, for the request that continues it
    system_blocks: int = 0  # how many of `system` came in a field of their own, and not at the start of the history
    conversation: str = ""  # the id of one that the provider keeps
    side: str = ""  # its purpose, if its API is no conversation's
    compacts: bool = False  # it asks only that its history be compacted
    is_standalone: bool = False  # its API has prompts, but no conversations
    seller: str = ""  # whose price list applies, by genai-prices' name, if the API tells
    region: str = ""
    caching: Caching = Caching()
    cache_seconds: int | None = None  # how long the prompt is cached; 0 if caching had to be asked for and was not
    incomplete: str = ""  # why this is not the whole request
    is_unreadable: bool = False

    @property
    def is_partial(self) -> bool:
        """Tell whether the provider holds the rest of the history."""
        return bool(self.previous_response or self.conversation)


class Reply(Struct):
    message: Message = field(default_factory=lambda: _NOTHING_SAID)
    usage: Usage = NO_USAGE  # all that is billed
    bills: tuple[Bill, ...] = ()  # its parts, if it has several
    answering_usage: Usage | None = None  # then, without the passes that did not write the answer
    model: str = ""
    id: str = ""
    finish_reason: str = ""
    refused: bool = False
    is_capped: bool = False  # it stopped at the limit on its length
    is_paused: bool = False  # the provider has more to do, and waits to be called again
    is_pending: bool = False  # the provider works on in the background, and the rest must be fetched
    is_final: bool = False  # whatever the provider goes on doing, no more of it is awaited
    is_replayed: bool = False
    was_turned_down: bool = False  # though its status is not known
    is_in_a_total: bool = False  # the agent counts its tokens only with other calls'
    is_self_hosted: bool = False  # it shows the hand of a server that people run themselves
    can_be_continued: bool = False  # a later request may give its id in place of the history
    cache_diagnosis: str = ""  # why the provider says that its cache missed
    status: int | None = None
    error: str = ""
    incomplete: str = ""  # why the trace of this reply is not whole, though the call may have succeeded
    is_unreadable: bool = False  # wholly or in part

    @property
    def own_usage(self) -> Usage:
        """Return the usage of the conversation itself, without the other passes that the call was billed for."""
        return self.answering_usage or self.usage

    def itemise(self, bills: list[Bill]) -> None:
        if bills:
            self.bills, self.answering_usage = tuple(bills), self.usage
            self.usage = with_tokens_of(self.usage, bills)

    @property
    def fingerprint(self) -> bytes:
        """Return a hash that recognises this reply when a hook reports it or a later request quotes it."""
        return fingerprint_of(self.message)


def fingerprint_of(message: Message) -> bytes:
    return digest([tool.id for tool in message.tool_requests if not tool.run_by_provider] or message.text.strip())


def signature_of(message: Message) -> bytes | None:
    """Hash as `fingerprint_of` does, but without the tools' ids. Return None if the message asks for no tool."""
    signatures = [tool.signature for tool in message.tool_requests if not tool.run_by_provider]
    return digest(signatures) if signatures else None


class Edit(NamedTuple):
    """A change to a file: either the text before and after, or the lines of a patch."""

    path: str
    before: str = ""
    after: str = ""
    patch: str = ""
    moved_to: str = ""
    is_deletion: bool = False
