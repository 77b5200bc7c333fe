"""Drops the content of finished work, for a trace that is built only for its totals and search index."""

from dataclasses import replace

from relay.model.messages import Message
from relay.model.spans import Compaction, Input, ModelCall, Span, ToolCall

_NO_RESULT = Message("tool")


def shed(span: Span) -> None:
    """What a price depends on stays, since the agent's own total may yet revise it."""
    if isinstance(span, ModelCall):
        span.request, span.input = replace(span.request, system=(), history=(), tools=()), Input()
        span.opening = span.request, span.input
        span.reply = replace(span.reply, message=Message("assistant", extras=span.reply.message.extras))
    elif isinstance(span, ToolCall):
        span.request, span.result = replace(span.request, arguments={}), span.result and _NO_RESULT
        span.subject, span.edits = "", ()
    elif isinstance(span, Compaction):
        span.summary = ""
