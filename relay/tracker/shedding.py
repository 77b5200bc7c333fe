"""Drops the content of finished work, for a record that is built only for its totals and search index."""

from dataclasses import replace

from relay.model.messages import Message
from relay.model.spans import Compaction, Input, ModelCall, Scope, ToolCall

_NO_RESULT = Message("tool")


def shed(scope: Scope) -> None:
    """What a price depends on stays, since the agent's own total may yet revise it."""
    if isinstance(scope, ModelCall):
        scope.request, scope.input = replace(scope.request, system=(), history=(), tools=()), Input()
        scope.opening = scope.request, scope.input
        scope.reply = replace(scope.reply, message=Message("assistant", extras=scope.reply.message.extras))
    elif isinstance(scope, ToolCall):
        scope.request, scope.result = replace(scope.request, arguments={}), scope.result and _NO_RESULT
        scope.subject, scope.edits = "", ()
    elif isinstance(scope, Compaction):
        scope.summary = ""
