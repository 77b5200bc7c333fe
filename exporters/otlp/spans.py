"""Builds what OTLP spans have in every convention: one trace for each turn, joined by `session.id`."""

import hashlib
from collections.abc import Iterable, Iterator

from relay.exporters.shared import token_details
from relay.model.spans import DecisionMark, Loss, Mark, ModelCall, Owner, Segment, SideTask, Span, Subagent, Task, Turn
from relay.model.trace import Event, Trace
from relay.net.addresses import host_of
from relay.util.jsonio import Json, present
from relay.util.structs import Struct

Value = str | int | float | list[str]
Attributes = Iterator[tuple[str, Value | None]]
API_MAKERS = {
    **dict.fromkeys(("chat", "responses", "completions", "embeddings", "images"), "openai"),
    "messages": "anthropic",
    "gemini": "gemini",
    "converse": "aws",
    "invoke": "aws",
}


class OtlpSpan(Struct):
    trace_id: bytes
    span_id: bytes
    parent_id: bytes
    name: str
    started: int
    ended: int
    error: str
    attributes: dict[str, Value]
    marks: list[Mark]
    owner: Owner
    is_client: bool = False
    cut_attributes: list[str] = []
    dropped_attributes: int = 0


def is_span(event: Event) -> bool:
    if isinstance(event.span, Loss | DecisionMark):  # it may have no open parent that could carry it
        return True
    return event.is_end and not isinstance(event.span, Segment)


def task_name(trace: Trace, span: Span) -> str:
    prefix = {Turn: f"{trace.agent} ", SideTask: "side call: ", Subagent: "subagent: "}.get(type(span), "")
    goal = " ".join(span.prompt.text[:60].split()) if isinstance(span, Subagent) and span.prompt else ""
    return prefix + (goal or span.name)


def assembled(trace: Trace, span: Span, name: str, attributes: Iterable[tuple[str, Value | None]]) -> OtlpSpan:
    """Build a span with what every convention shares, and leave out the attributes that are empty."""
    lineage = [each for each in span.lineage() if not isinstance(each, Segment)]
    ended = span.ended or span.started
    marks = (child for child in span.children if isinstance(child, Mark) and not isinstance(child, DecisionMark))
    return OtlpSpan(
        trace_id=_hash(lineage[-1])[:16],
        span_id=_hash(span)[16:24],
        parent_id=_hash(lineage[1])[16:24] if lineage[1:] else b"",
        name=name,
        started=span.started,
        ended=ended,
        error=span.error,
        attributes={"session.id": trace.id}
        | {key: value for key, value in attributes if value is not None and value != ""},
        marks=[mark for mark in marks if mark.started <= ended],
        owner=span.owner,
    )


def _hash(span: Span) -> bytes:
    return hashlib.sha256(span.id.encode()).digest()


def task_metadata(span: Span) -> Json:
    segment = span.nearest(Segment)
    metadata: Json = dict(segment.metadata) if segment and isinstance(span, Turn) else {}
    if isinstance(span, Task):
        is_injected = bool(span.prompt and span.prompt.injected)
        metadata |= {"side_call": span.side, "injected": is_injected or None}
    if isinstance(span, DecisionMark):
        metadata |= span.data
    if isinstance(span, Subagent):
        metadata |= {"subagent_id": span.agent_id, "spawner_found_by": span.found_by}
    return present(metadata)


def call_metadata(call: ModelCall, messages_sent: int) -> Json:
    left_out = len(call.request.system) + len(call.request.history) - messages_sent
    return call.metadata | token_details(call.reply.usage) | {"messages_not_repeated": max(left_out, 0)}


def named_provider(call: ModelCall) -> str:
    """Return the provider that the agent or the host names, if either does."""
    return call.vendor if call.provider in ("", "custom") else call.provider


def is_at_vertex(call: ModelCall) -> bool:
    host = host_of(call.upstream)
    return host.endswith("aiplatform.googleapis.com") or bool(call.request.seller == "google" and call.request.region)
