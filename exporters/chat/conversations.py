"""A session's conversations, each as its model last saw it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from relay.model.decisions import OWN_WORDS
from relay.model.messages import STAND_IN, Message, merged
from relay.model.spans import ModelCall
from relay.model.trace import Trace

NO_CONTENT = "without content"


@dataclass
class Conversation:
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
