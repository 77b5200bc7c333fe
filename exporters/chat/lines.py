"""Conversations in the form of OpenAI's chat fine-tuning."""

import re
from collections import Counter
from collections.abc import Iterator

from relay.exporters.chat.conversations import NO_CONTENT, Conversation, conversations_of
from relay.model.messages import Message, ToolSchema
from relay.spec.output import Export
from relay.util.errors import RelayError
from relay.util.jsonio import Json, as_text, dumps

_FREE_FORM = {"type": "object", "properties": {"input": {"type": "string"}}}


def lines_of(export: Export) -> Iterator[bytes]:
    left_out, written = Counter[str](), 0
    for session in (export.trace.id, *export.others):
        trace = export.reader.trace(session)
        for conversation in conversations_of(trace):
            if flaw := "its session lost captures" if trace.lost_captures else conversation.flaw:
                left_out[flaw] += 1
            else:
                written += 1
                yield dumps(_line(conversation)) + b"\n"
    causes = "; ".join(f"{cause}: {number:,}" for cause, number in left_out.most_common())
    if not written and left_out.keys() == {NO_CONTENT}:
        raise RelayError(
            "a chat export needs content, and metadata_only left it out, so nothing was written. "
            "Record and export without metadata_only."
        )
    if not written:
        mend = "relay show says what a call lacks, and --route proxy records whole requests."
        raise RelayError(f"no conversation is whole, so nothing was written ({causes or 'no model call'}). {mend}")
    if left_out:
        export.warn(f"left out {left_out.total():,} of {written + left_out.total():,} conversations ({causes}).")


def _line(conversation: Conversation) -> Json:
    messages = conversation.messages
    hosted = {tool.id for message in messages for tool in message.tool_requests if tool.run_by_provider}
    kept = (message for message in messages if not (message.role == "tool" and message.tool_id in hosted))
    shown = [each for each in map(_message, kept) if each["content"] or each.keys() - {"role", "content"}]
    return {"messages": shown, "tools": list(map(_tool, conversation.calls[-1].request.tools))}


def _message(message: Message) -> Json:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.tool_id, "content": message.captioned}
    calls = [
        {
            "id": tool.id,
            "type": "function",
            "function": {"name": _name(tool.name), "arguments": as_text(tool.arguments)},
        }
        for tool in message.tool_requests
        if not tool.run_by_provider
    ]
    return {"role": message.role, "content": message.captioned} | ({"tool_calls": calls} if calls else {})


def _tool(schema: ToolSchema) -> Json:
    is_schema = schema.parameters.get("type") in ("object", "OBJECT")
    function = {"name": _name(schema.name), "description": schema.description}
    return {"type": "function", "function": function | {"parameters": schema.parameters if is_schema else _FREE_FORM}}


def _name(name: str) -> str:
    """Return a function's name, with no dot, and without the usual namespace, which a call leaves out."""
    return re.sub(r"[^\w-]", "__", name.removeprefix("functions."))
