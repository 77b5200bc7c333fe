"""One call's request: as it was sent, and part by part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from relay.model.captures import HookCapture, LogCapture, RequestCapture, ResponseCapture
from relay.model.entries import Call
from relay.model.messages import Message, Request, ToolSchema
from relay.model.spans import ModelCall, Span, Subagent
from relay.model.trace import Trace
from relay.query.reader import Reader
from relay.store.captures import pages_of
from relay.util.errors import RelayError
from relay.util.jsonio import Json, as_text, dumps, present

Part = Message | ToolSchema
_CONTEXT, _EXCERPT = 30, 90


def call_numbered(trace: Trace, number: int) -> ModelCall:
    if not 1 <= number <= len(trace.calls):
        raise RelayError(f"there is no call {number}: this session has {len(trace.calls)}. relay show lists them.")
    return trace.calls[number - 1]


@dataclass
class AsSent:
    """The bodies are the provider's own JSON. For a call that only hooks saw, they are the hooks' payloads."""

    call: int
    request: Json | None
    response: Json | None


def as_sent(reader: Reader, trace: Trace, call: ModelCall) -> AsSent:
    """A streamed response is given assembled."""
    pages = pages_of(reader.database, trace.id)

    def shown(position: int | None, *, is_reply: bool) -> Json | None:
        match [] if position is None else pages(position, position + 1):
            case [RequestCapture() as sent]:
                about = {"target": sent.target, "upstream": sent.upstream, "headers": sent.headers, "cut": sent.cut}
                return present(about) | {"body": sent.text if sent.body is None else sent.body}
            case [ResponseCapture() as got]:
                whole = reader.registry.codecs[got.api].assembled(got)
                outcome = {"status": got.status, "headers": got.headers, "broken": got.broken, "cut": got.cut}
                return present(outcome) | {"body": whole.body if whole else got.text}
            case [LogCapture(entry=Call() as logged)]:
                return {"body": logged.reply if is_reply else logged.request}
            case [HookCapture() as hook] if "wire" not in call.seen_by:
                body = reader.registry.adapters[hook.agent].whole_body(hook.payload)
                return {"hook": hook.payload} if body is None else {"body": body}
        return None

    return AsSent(call.number, shown(call.request_capture, is_reply=False), shown(call.reply_capture, is_reply=True))


def conversation_of(span: Span) -> object:
    speaker = span.speaker
    return speaker.agent_id if isinstance(speaker, Subagent) else speaker


def with_predecessors(trace: Trace) -> Iterator[tuple[ModelCall | None, ModelCall]]:
    """Each call, with the last that succeeded before it in its own conversation."""
    latest: dict[object, ModelCall] = {}
    for call in trace.calls:
        yield latest.get(conversation_of(call)), call
        if not call.error:
            latest[conversation_of(call)] = call


def parts_of(request: Request) -> list[Part]:
    """In the order that providers cache them."""
    return [*request.tools, *request.system, *request.history]


def text_of(part: Part) -> str:
    if isinstance(part, ToolSchema):
        return f"{part.description}\n\n{dumps(part.parameters, indent=True).decode()}".strip()
    asked = (f"{tool.name}({as_text(tool.arguments)})" for tool in part.tool_requests)
    return "\n".join(filter(None, [part.reasoning and f"(reasoning) {part.reasoning}", part.captioned, *asked]))


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def excerpts(before: str, after: str) -> tuple[str, str]:
    """Both texts, around the first place where they differ."""
    start = max(0, common_length(before, after) - _CONTEXT)
    return _excerpt(before, start), _excerpt(after, start)


def _excerpt(text: str, start: int) -> str:
    opening, closing = "…" if start else "", "…" if len(text) > start + _EXCERPT else ""
    return opening + text[start : start + _EXCERPT] + closing
