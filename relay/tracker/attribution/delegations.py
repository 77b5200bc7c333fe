"""Finds the tool call that a new conversation works for, where no id tells.

Agent frameworks run a subagent inside a tool, and give it one of the tool's arguments as its first message. So a
conversation that opens with the words of an unanswered tool call of the same run is that call's subagent.

Calls are indexed by those words, so the cost of a request does not grow with the number of sessions.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from relay.model.messages import Message, Reply, Request, after_last_reply, history_key
from relay.model.observations import CallBegan, CallEnded, Decoded
from relay.tracker.attribution.session_keys import Owner, SessionKeys
from relay.util.lru import Lru
from relay.util.structs import Struct

_SHORTEST_TASK = 12  # bytes. Two programs may well both say "hello" or "README.md".
_EDGE = 40  # characters. A task this long is also known with the program's own words before or after it.
_TEXTS_OF_A_CALL = 64
_CALLS_WITH_ONE_TASK = 256
_LONGEST_WAIT = 3_600_000_000  # a program may never answer a tool call, and a daemon's run lasts for weeks


class _Setting(NamedTuple):
    """The system prompt and tools, which tell one agent of a program from another."""

    system: bytes
    tools: tuple[bytes, ...]

    def is_like(self, other: "_Setting") -> bool:
        """A comparison of system prompts offers the same tools each time, as a parent and its child hardly do."""
        return self == other or (bool(self.tools) and self.tools == other.tools)


class OpenCall(Struct, eq=False):
    owner: Owner
    id: str
    signature: str
    at: int
    client: bytes
    setting: _Setting
    prompts: frozenset[bytes]  # the keys of the messages that its own conversation opened with
    children: int = 0
    is_answered: bool = False


class _Task(NamedTuple):
    """One text among a call's arguments, which may be a whole file and so is not kept."""

    call: OpenCall
    length: int
    hashed: int

    def is_in(self, text: str) -> bool:
        return self.hashed in (hash(text[: self.length]), hash(text[-self.length :]))


class Delegations:
    """Owns the tool calls that have no result yet."""

    def __init__(self, keys: SessionKeys) -> None:
        self._keys = keys
        self._open: Lru[Owner, deque[OpenCall]] = Lru(4096)
        self._tasks: Lru[tuple[str, str], deque[_Task]] = Lru(16384)  # by the run, and either edge of the text

    def has_children(self, session: str) -> bool:
        return self._keys.find("delegates", session) is not None

    def note_reply(self, owner: Owner, asked: Decoded, request: Request, reply: Reply, at: int) -> None:
        tools = [each for each in reply.message.tool_requests if not each.run_by_provider]
        tools = [each for each in tools if each.name not in asked.origin.answer_tools]
        tasks = [(tool, texts) for tool in tools if (texts := _tasks_in(tool.arguments))]
        if not tasks:
            return
        setting, prompts = _setting_of(request), _first_prompts(request)
        waiting = self._open.get(owner) or self._open.put(owner, deque(maxlen=_CALLS_WITH_ONE_TASK))
        for tool, texts in tasks:
            call = OpenCall(owner, tool.id, tool.signature, at, asked.client, setting, prompts)
            waiting.append(call)
            for text in texts:
                for edge in _edges_of(text):
                    self._tasks_at((asked.run.run, edge)).append(_Task(call, len(text), hash(text)))

    def note_request(self, owner: Owner, request: Request) -> None:
        """Close the tool calls that a request answers, or has moved on from."""
        if not (waiting := self._open.get(owner)):
            return
        for call in _quoted_by(request, waiting):
            call.is_answered = True
            waiting.remove(call)

    def claim(self, decoded: Decoded, request: Request, within: str = "") -> OpenCall | None:
        """Return the tool call that a new conversation works for. `within` is the session that it names, if any."""
        if not is_opening(request):
            return None
        calls = [call for call in self._calls_with_words_of(decoded, request) if _may_own(call, decoded, within)]
        if not calls:
            return None
        setting = _setting_of(request)
        # Runs of one agent on one prompt are peers, though the model has passed that prompt to a tool.
        prompt = request.history[-1].key
        calls = [call for call in calls if not (prompt in call.prompts and call.setting.is_like(setting))]
        if not calls:
            return None
        call = min(calls, key=lambda each: (each.children, each.at))  # identical tasks get one conversation each
        call.children += 1
        self._keys.note(Owner(call.owner.session), "delegates", call.owner.session)
        return call

    def recall(self, placed: Iterable[Decoded]) -> None:
        """Learn from captures that were attributed earlier, in their order."""
        asked: dict[str, tuple[Decoded, Request]] = {}
        for decoded in placed:
            attribution = decoded.attribution
            if attribution.side or attribution.joins is not None:
                continue
            owner = Owner(attribution.session, attribution.subagent)
            match decoded.observations[-1:]:
                case [CallBegan() as began]:
                    asked[began.exchange] = decoded, began.request
                    self.note_request(owner, began.request)
                    if attribution.spawned_by:
                        self._count_child(Owner(owner.session, attribution.parent or ""), attribution.spawned_by)
                case [CallEnded() as ended] if ended.exchange in asked and not ended.reply.error:
                    self.note_reply(owner, *asked[ended.exchange], ended.reply, decoded.at)

    def _count_child(self, parent: Owner, signature: str) -> None:
        if same := [call for call in self._open.get(parent) or () if call.signature == signature]:
            min(same, key=lambda call: call.children).children += 1

    def _tasks_at(self, key: tuple[str, str]) -> deque[_Task]:
        tasks = self._tasks.get(key) or self._tasks.put(key, deque(maxlen=_CALLS_WITH_ONE_TASK))
        while tasks and tasks[0].call.is_answered:
            tasks.popleft()
        return tasks

    def _calls_with_words_of(self, decoded: Decoded, request: Request) -> list[OpenCall]:
        """Return the calls whose task matches best, since one task may be the start of another."""
        texts = [text.strip() for message in request.history[-1:] for text in (message.text, *message.texts)]
        found = [
            task
            for text in dict.fromkeys(texts)
            for edge in _edges_of(text)
            for task in self._tasks.get((decoded.run.run, edge)) or ()
            if not task.call.is_answered and task.is_in(text)
        ]
        longest = max((task.length for task in found), default=0)
        return [task.call for task in found if task.length == longest]


def is_opening(request: Request) -> bool:
    return not request.is_partial and all(message.role in ("user", "system") for message in request.history)


def _may_own(call: OpenCall, decoded: Decoded, within: str) -> bool:
    if decoded.at - call.at > _LONGEST_WAIT:
        return False
    if within:
        return call.owner.session == within
    # One program may give its subagent another provider or key. A daemon's clients are strangers to each other.
    return decoded.run.wraps_a_program or (bool(call.client) and call.client == decoded.client)


def _quoted_by(request: Request, waiting: deque[OpenCall]) -> list[OpenCall]:
    history = request.history
    ids = {tool.id for message in history for tool in message.tool_requests} | {each.tool_id for each in history}
    if by_id := [call for call in waiting if call.id and call.id in ids]:
        return by_id
    # Some providers give no ids, and some clients give their own.
    signatures = {tool.signature for message in _last_reply(history) for tool in message.tool_requests}
    return [call for call in waiting if call.signature in signatures]


def _last_reply(history: tuple[Message, ...]) -> Iterator[Message]:
    """Yield the messages of the last reply. Some APIs give each of its tool calls a message."""
    for message in reversed(history[: after_last_reply(history)]):
        if message.role != "assistant":
            return
        yield message


def _setting_of(request: Request) -> _Setting:
    return _Setting(history_key(request.system), tuple(tool.key for tool in request.tools))


def _first_prompts(request: Request) -> frozenset[bytes]:
    keys = set()
    for message in request.history:
        if message.role == "assistant":
            break
        keys.add(message.key)
    return frozenset(keys)


def _edges_of(text: str) -> list[str]:
    return list(dict.fromkeys((text[:_EDGE], text[-_EDGE:])))


def _tasks_in(arguments: object) -> list[str]:
    texts = (text.strip() for text in _texts_in(arguments))
    tasks = [text for text in texts if len(text[:_SHORTEST_TASK].encode(errors="replace")) >= _SHORTEST_TASK]
    return tasks[:_TEXTS_OF_A_CALL]


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
