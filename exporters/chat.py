"""Writes conversations in the form of OpenAI's chat fine-tuning."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from relay.exporters.shared import chat_message
from relay.model.decisions import OWN_WORDS
from relay.model.messages import STAND_IN, Message, ToolSchema, merged
from relay.model.spans import ModelCall
from relay.model.trace import Trace
from relay.spec.output import Export
from relay.util.errors import RelayError
from relay.util.jsonio import Json, dumps
from relay.util.structs import Struct, replace

NO_CONTENT = "without content"
_FREE_FORM = {"type": "object", "properties": {"input": {"type": "string"}}}
_NO_PARAMETERS = {"type": "object", "properties": {}}


class Conversation(Struct):
    calls: list[ModelCall]
    history: list[Message]  # with the last reply
    goes_on: bool = False  # in another, with a history that was compacted or rewound
    lacks_its_start: bool = False

    @property
    def messages(self) -> list[Message]:
        """Return the history, with the items of each reply merged into one message."""
        joined: list[Message] = []
        for message in (*self.calls[-1].request.system, *self.history):
            if message.role == "assistant" and message.text.startswith(OWN_WORDS):
                continue
            if joined and message.role == joined[-1].role == "assistant":
                message = merged("assistant", [joined.pop(), message])
            joined.append(message)
        return joined

    @property
    def flaw(self) -> str:
        """Return why the conversation is not whole, if it is not."""
        last, messages = self.calls[-1], self.messages
        if any(STAND_IN.search(message.text[:200]) for message in messages):
            return NO_CONTENT
        if last.incomplete or self.lacks_its_start:
            return "not wholly recorded, as hooks alone may not be"
        if last.error or last.ended is None or last.reply.is_capped:
            return "its last call failed or was cut off"
        earlier = messages[:-1] if self.goes_on or _has_answered(last) else messages
        asked = {tool.id for message in earlier for tool in message.tool_requests if not tool.run_by_provider}
        if asked - {message.tool_id for message in messages if message.role == "tool"}:
            return "a tool call has no result"
        return "" if last.reply.message.text or last.reply.message.tool_requests else "its last reply is empty"


def _has_answered(call: ModelCall) -> bool:
    """Tell whether it reached an answer, which some subagents give through a tool."""
    return bool(call.speaker and call.speaker.answer and not call.speaker.error)


def conversations_of(trace: Trace) -> Iterator[Conversation]:
    by_agent: defaultdict[object, list[ModelCall]] = defaultdict(list)
    for call in trace.calls:
        if not call.side:
            by_agent[call.conversation].append(call)
    for calls in by_agent.values():
        yield from _stretches([call for call in calls if not call.error or call is calls[-1]])


def _continues(call: ModelCall, last: ModelCall) -> bool:
    """Tell whether the call's history is longer and holds the last reply. Older messages may have been shortened."""
    if call.request.previous_response:  # its chain leads to a reply that was not recorded
        return call.request.previous_response == last.reply.id
    if call.request.is_partial or call.request.incomplete:
        return True
    said = last.reply.message
    quoted = [message for message in call.request.history if message.role == "assistant"]
    if said.tool_requests:
        is_quoted = any(tool.name == said.tool_requests[-1].name for each in quoted for tool in each.tool_requests)
    else:
        is_quoted = said.text.strip() in "".join(message.text for message in quoted)
    return is_quoted and len(call.request.history) > len(last.request.history)


def _stretches(calls: list[ModelCall]) -> Iterator[Conversation]:
    current = Conversation([], [])
    for call in calls:
        request = call.request
        if current.calls and not _continues(call, current.calls[-1]):
            current.goes_on = True
            yield current
            current = Conversation([], [])
        held = current.history if request.is_partial else []
        current.calls.append(call)
        current.lacks_its_start = bool(request.previous_response)
        current.history = [*held, *request.history, call.reply.message]
    yield current


def render(export: Export) -> Iterator[bytes]:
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
    given_input = {tool.name for message in messages for tool in message.tool_requests if "input" in tool.arguments}
    offered = conversation.calls[-1].request.tools
    tools = (ToolSchema(_name(each.name), each.description, _parameters(each, given_input)) for each in offered)
    return {"messages": shown, "tools": [tool.as_function() for tool in tools]}


def _message(message: Message) -> Json:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.tool_id, "content": message.captioned}
    calls = tuple(replace(tool, name=_name(tool.name)) for tool in message.tool_requests if not tool.run_by_provider)
    return chat_message(replace(message, reasoning="", tool_id="", tool_requests=calls), message.role)


def _parameters(schema: ToolSchema, given_input: set[str]) -> Json:
    """Return a tool's parameters as a JSON Schema. A function may declare none, and another tool may take free text."""
    declared = schema.parameters
    if declared.get("type") in ("object", "OBJECT") or "properties" in declared:
        return declared
    is_function = declared.get("type", "function") == "function" and "format" not in declared
    return _NO_PARAMETERS if is_function and schema.name not in given_input else _FREE_FORM


def _name(name: str) -> str:
    """Return a function's name, with no dot, and without the usual namespace, which a call leaves out."""
    return re.sub(r"[^\w-]", "__", name.removeprefix("functions."))
