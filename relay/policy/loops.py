"""Notices an agent that makes the same tool call with the same result again and again."""

import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from relay.model.messages import Media, Message, Reply, Request, ToolRequest, digest
from relay.policy.traffic import continued_by, continues
from relay.spec.adapter import Adapter
from relay.util.lru import Lru

_REQUESTS_READ_FOR_A_SUSPECT = 64
_MOST_KEPT_STEPS = 100_000
_BYTES_A_USUAL_REPLY = 8192


class _Call(NamedTuple):
    tool: str
    signature: bytes


class _Step(NamedTuple):
    call: _Call
    result: bytes
    is_wait: bool


class Loops:
    """Owns each conversation's latest tool calls. It learns them from hooks, or from a request's history."""

    def __init__(self, most: int | None, injected_prefixes: tuple[str, ...]) -> None:
        self._most = most or sys.maxsize
        self._injected_prefixes = injected_prefixes
        self._streaks: Lru[object, tuple[_Step, int]] = Lru(4096)  # the latest step, and how often in a row
        self._reported: Lru[tuple[object, str], bool] = Lru(4096)
        self._times_asked: Lru[_Call, int] = Lru(4096)
        self._asked: Lru[str, ToolRequest] = Lru(10_000)  # by id, since a request may hold only a call's result
        self._kept: Lru[tuple[str, str], tuple[_Step, ...]] = Lru(_MOST_KEPT_STEPS)  # of histories that providers keep
        self._suspects: dict[_Call, int] = {}  # with how many more requests to read for each

    def note_prompt(self, conversation: object) -> None:
        self._streaks.pop(conversation)

    def note_start(self, conversation: object, tool: ToolRequest) -> None:
        """Forget an earlier tool with this id, since some providers use the same ids in every reply."""
        self._reported.pop((conversation, tool.id))

    def closes_a_loop(self, conversation: object, tool: ToolRequest, result: str, adapter: Adapter) -> bool:
        if not adapter.hooks_tell_results:
            return False
        if tool.id and self._reported.get((conversation, tool.id)):  # by another hook
            return False
        self._reported.put((conversation, tool.id), True)
        step = _step_of(tool, result, (), adapter)
        former, length = self._streaks.get(conversation) or (step, 0)
        length = length + 1 if step == former else 1
        self._streaks.put(conversation, (step, length))
        return length >= self._most and not step.is_wait

    def note_call(self, request: Request, reply: Reply, adapter: Adapter) -> None:
        if self._most == sys.maxsize or reply.error:
            return
        if request.is_partial or request.is_threaded or reply.can_be_continued:
            steps = self._latest(request, adapter)
            for key in continued_by(request, reply):
                self._kept.put(key, steps, 1 + len(steps))
        for tool in reply.message.tool_requests:
            self._asked.put(tool.id, tool, 1 + reply.message.size // _BYTES_A_USUAL_REPLY)
            call = _call_of(tool, adapter)
            if self._times_asked.put(call, (self._times_asked.get(call) or 0) + 1) >= self._most:
                self._suspects[call] = _REQUESTS_READ_FOR_A_SUSPECT

    @property
    def has_suspects(self) -> bool:
        """Tell whether any call has been repeated enough to be a loop. Until then no request need be read."""
        return bool(self._suspects)

    def loop_in(self, request: Request, adapter: Adapter) -> str | None:
        """Return the name of the tool that the request's history repeats."""
        latest = self._latest(request, adapter)
        if len(latest) == self._most and len(set(latest)) == 1 and not latest[0].is_wait:
            return latest[0].call.tool
        for step in latest[:1]:
            self._suspects.pop(step.call, None)
        self._suspects = {call: left - 1 for call, left in self._suspects.items() if left > 1}
        return None

    def _latest(self, request: Request, adapter: Adapter) -> tuple[_Step, ...]:
        return tuple(islice(self._latest_first(request, adapter), self._most))

    def _latest_first(self, request: Request, adapter: Adapter) -> Iterator[_Step]:
        """Yield the tool calls since the last prompt, with their results. Those with no ids are answered in order."""
        held = {tool.id for message in request.history for tool in message.tool_requests}
        results: list[Message] = []
        for message in reversed(request.history):
            if message.role == "tool":
                is_alone = message.tool_id and message.tool_id not in held
                if is_alone and (asked := self._asked.get(message.tool_id)):
                    yield _step_of(asked, message.text, message.media, adapter)
                else:
                    results.append(message)
            elif message.role == "user" and message.texts and not message.text.startswith(self._injected_prefixes):
                return
            for tool in reversed(message.tool_requests):
                if fitting := [each for each in results if each.tool_id == tool.id] or results:
                    results.remove(result := fitting[0])
                    yield _step_of(tool, result.text, result.media, adapter)
        yield from self._kept.get(continues(request)) or ()


def _call_of(tool: ToolRequest, adapter: Adapter) -> _Call:
    return _Call(tool.name, digest(adapter.gist_of_call(tool)))


def _step_of(tool: ToolRequest, result: str, media: Iterable[Media], adapter: Adapter) -> _Step:
    gist = digest(adapter.gist_of_result(result), [each.data or each.url for each in media])
    return _Step(_call_of(tool, adapter), gist, adapter.is_waiting(tool, result))
