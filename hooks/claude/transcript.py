"""Reads one conversation's rows in a Claude Code transcript. Checked against 2.0.30, 2.1.100 and 2.1.358."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from relay.apis.content import tool_result
from relay.hooks.common.logfiles import CUT_HISTORY, LONGEST_HISTORY, key_of, recurring
from relay.model.decisions import OWN_WORDS, STOPPED
from relay.model.entries import Call, Compacted, Entry, Prompt, SubagentStart, ToolResult, TurnEnd
from relay.model.observations import FAILED_ATTEMPTS
from relay.util.jsonio import Json, count, label, obj, objects, string

_NO_REQUEST = "this version's log has no system prompt or tool schemas"
_KEPT_BY_COMPACTION = 100  # at most
_LACKING = "the log lacks a part of this request"

UNSEEN = ("titles", "suggestions", "other side calls")
_UNSEEN_BY_OLDER = (*UNSEEN, "compactions", FAILED_ATTEMPTS)
_COMMAND = re.compile(r"<command-name>(.*?)</command-name>(?:.*?<command-args>(.*?)</command-args>)?", re.DOTALL)
_LOCAL = ("<local-command-", "<bash-")
_GOES_ON = ("max_tokens", "pause_turn", "tool_use")


class LoggedRequest(NamedTuple):
    body: Json
    incomplete: str = ""


@dataclass(slots=True)
class _Message:
    role: str
    id: str
    rows: list[list[Json]] = field(default_factory=list)  # each row's blocks

    def merged(self) -> Json:
        return recurring({"role": self.role, "content": [block for row in self.rows for block in row]})


def blocks_of(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else objects(content)


class MessageLog:
    """Owns one conversation's messages since its last compaction, and rebuilds the requests that they stand for.

    Claude Code 2.1.358 logs each request as hashes of its messages. A message that no other row holds has a row of its
    own. The rest are replies and tool results, which hash as their rows do once merged. Earlier versions log no
    request, so theirs are the conversation so far.
    """

    def __init__(self) -> None:
        self._open: list[_Message] = []  # that rows may still add to
        self._said: list[Json] = []
        self._is_cut = False
        self._unhashed: list[Json] = []
        self._by_hash: dict[str, Json] = {}
        self._before_compaction: dict[str, Json] = {}  # of which the next request may keep some
        self._shapes: dict[str, Json] = {}
        self._hashes: list[str] = []  # of the last request

    def add(self, role: str, message_id: str, blocks: list[Json]) -> None:
        """A tool's result may come between two rows of the reply that asked for it."""
        candidates = self._open if message_id else self._open[-1:]
        message = next((each for each in candidates if (each.role, each.id) == (role, message_id)), None)
        if message is None:
            self._open.append(message := _Message(role, message_id))
        message.rows.append(blocks)

    def add_blob(self, row: Json) -> None:
        self._by_hash[label(row.get("hash"))] = recurring(obj(row.get("message")))

    def add_shape(self, row: Json) -> None:
        shape = obj(row.get("shape"))
        parts = {key: objects(value) for key, value in shape.items() if key in ("system", "tools")}
        self._shapes[label(row.get("shapeHash"))] = {key: list(map(recurring, items)) for key, items in parts.items()}

    def compact(self) -> None:
        self._close_open()
        self._said, self._is_cut, self._unhashed = [], False, self._unhashed[-_KEPT_BY_COMPACTION:]
        self._before_compaction, self._by_hash = self._by_hash, {}

    def so_far(self, model: str) -> LoggedRequest:
        self._close_open()
        return LoggedRequest(
            {"model": model, "messages": list(self._said)}, CUT_HISTORY if self._is_cut else _NO_REQUEST
        )

    def sent(self, row: Json) -> LoggedRequest:
        """Rebuild the request of an `api-request` row."""
        self._close_open()
        tail = [label(each) for each in row["tail"]] if isinstance(row.get("tail"), list) else []
        kept = count(row.get("keep")) or 0
        is_whole = kept <= len(self._hashes)
        self._hashes = self._hashes[:kept] + tail
        self._resolve(tail)
        messages = [self._by_hash[each] for each in self._hashes[-LONGEST_HISTORY:] if each in self._by_hash]
        shape = self._shapes.get(label(row.get("shapeHash")))
        body = {key: value for key, value in obj(row.get("params")).items() if key != "betas"}
        body |= (shape or {}) | {"messages": messages}
        if not (is_whole and shape is not None and len(messages) == len(self._hashes)):
            return LoggedRequest(body, CUT_HISTORY if len(self._hashes) > LONGEST_HISTORY else _LACKING)
        for marker in objects(row.get("cacheControl")):
            if isinstance(path := marker.get("path"), list):
                body = _with_marker(body, path[:6], marker.get("value"))
        return LoggedRequest(body)

    def _close_open(self) -> None:
        closed = [message.merged() for message in self._open]
        self._said += closed
        self._unhashed += closed
        self._open = []
        if len(self._said) > LONGEST_HISTORY:
            self._said, self._is_cut = self._said[-LONGEST_HISTORY // 2 :], True
            del self._unhashed[: -LONGEST_HISTORY // 2]

    def _resolve(self, tail: list[str]) -> None:
        """Find the message of each hash. Where rows were merged in a way that we do not know, they stand in as is."""
        fresh = {_hash_of(each): each for each in self._unhashed}
        self._unhashed = []
        if earlier := self._before_compaction:
            self._by_hash |= {each: earlier[each] for each in self._hashes if each in earlier}
            self._before_compaction = {}
        self._by_hash |= fresh
        wanted = set(tail)
        spare = [message for hashed, message in fresh.items() if hashed not in wanted]
        role = "user"
        for hashed in reversed(tail):
            if hashed not in self._by_hash and (fitting := [each for each in spare if each["role"] == role]):
                self._by_hash[hashed] = fitting[-1]
                spare.remove(fitting[-1])
            if (message := self._by_hash.get(hashed)) and message.get("role") != "system":
                role = "assistant" if message.get("role") == "user" else "user"


def _hash_of(message: Json) -> str:
    try:
        text = json.dumps(message, separators=(",", ":"), sort_keys=True, ensure_ascii=False)
    except RecursionError:
        return ""
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()


def _with_marker(value: Any, path: list[Any], marker: Any) -> Any:
    """Add a cache marker, copying only what is on its path, since other requests hold the same messages."""
    if not path:
        return {**value, "cache_control": marker} if isinstance(value, dict) else value
    step, rest = path[0], path[1:]
    if isinstance(value, dict) and isinstance(step, str) and step in value:
        return {**value, step: _with_marker(value[step], rest, marker)}
    if isinstance(value, list) and isinstance(step, int) and 0 <= step < len(value):
        return [*value[:step], _with_marker(value[step], rest, marker), *value[step + 1 :]]
    return value


@dataclass(slots=True)
class _Reply:
    """A reply that is being logged. It has one row for each block, each with the usage as it stood then."""

    call: Call
    after: list[Entry] = field(default_factory=list)  # the results of tools that ended before its last row


class Transcript:
    """Owns a conversation's history, and the call that is not yet wholly logged."""

    def __init__(self, subagent: str = "", side: str = "", meta: Json | None = None) -> None:
        self._subagent, self._side, self._meta = subagent, side, meta or {}
        self._history = MessageLog()
        self._unanswered: tuple[str, Call] | None = None  # by its row's id
        self._reply: _Reply | None = None
        self._replied = ""  # the id of the last reply that was given
        self._command: Prompt | None = None  # which is a prompt only if a call follows
        self._is_working = False
        self._has_begun = False
        self._last_input = "", 0

    @property
    def partial_call(self) -> Call | None:
        if self._reply:
            return self._reply.call
        return self._unanswered[1] if self._unanswered else None

    def read(self, row: Json, at: int) -> Iterator[Entry]:
        return self._own(self._read(row, at))

    def pause(self, *, is_over: bool) -> Iterator[Entry]:
        return self._own(self._pause(is_over))

    def _own(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        for entry in entries:
            if not self._side:
                entry.subagent = self._subagent
                yield entry
            elif isinstance(entry, Call):
                entry.side = self._side
                yield entry

    def _read(self, row: Json, at: int) -> Iterator[Entry]:
        match row.get("type"), row.get("subtype"):
            case "user", _:
                yield from self._user(row, at)
            case "assistant", _:
                yield from self._assistant(row, at)
            case "api-request", _:
                yield from self._request(row, at)
            case "api-request-blob", _:
                self._history.add_blob(row)
            case "api-request-shape", _:
                self._history.add_shape(row)
            case "system", "compact_boundary":
                yield from self._finish()
                self._history.compact()
            case "system", "local_command":
                self._command = None
            case "system", "api_error" if self._unanswered:
                self._unanswered[1].status = count(obj(row.get("error")).get("status"))

    def _pause(self, is_over: bool) -> Iterator[Entry]:
        if is_over:
            yield from self._finish()
        elif self._reply and _is_whole(self._reply.call.reply):
            yield from self._finish_reply()

    def _user(self, row: Json, at: int) -> Iterator[Entry]:
        blocks = blocks_of(obj(row.get("message")).get("content"))
        key = key_of(row.get("uuid") or (row.get("sessionId"), at))
        text = "\n".join(string(block.get("text")) for block in blocks if block.get("type") == "text")
        results = [_result(row, block, at) for block in blocks if block.get("type") == "tool_result"]
        if results and self._reply:
            self._reply.after += results
        elif results:
            yield from results
        elif not row.get("isMeta"):
            yield from self._finish()
        if not (results or row.get("isMeta")) or text.startswith("[Request interrupted"):
            yield from self._said(row, Prompt(at=at, key=key, text=text, turn=label(row.get("promptId"))))
        self._history.add("user", "", blocks)
        self._last_input = text, at

    def _said(self, row: Json, prompt: Prompt) -> Iterator[Entry]:
        text, self._command = prompt.text, None
        if row.get("isCompactSummary"):
            yield Compacted(at=prompt.at, key=prompt.key, text=text)
        elif text.startswith("[Request interrupted"):
            yield from self._finish()
            yield from self._end(TurnEnd(at=prompt.at, key=prompt.key, error="interrupted"))
        elif self._subagent:
            yield from self._begin_subagent(prompt)
        elif text.startswith("<command-") and (command := _COMMAND.search(text)):
            prompt.text = " ".join(filter(None, command.groups()))
            self._command = prompt
        elif not text.startswith(_LOCAL):
            self._is_working = True
            yield prompt

    def _begin_subagent(self, prompt: Prompt) -> Iterator[Entry]:
        if prompt.text == "Warmup" and not self._has_begun:
            self._side = "warm-up"
        elif not self._has_begun:
            role, tool_id = label(self._meta.get("agentType")), label(self._meta.get("toolUseId"))
            yield SubagentStart(
                at=prompt.at, key=key_of("subagent", prompt.key), text=prompt.text, role=role, tool_id=tool_id
            )
        self._has_begun = self._is_working = True

    def _begin_call(self, key: str, at: int) -> Iterator[Entry]:
        """Yield the prompt of a turn that a command or the harness began."""
        if not (self._is_working or self._subagent):
            text, said_at = self._last_input
            yield self._command or Prompt(at=said_at or at, key=key_of("before", key), text=text, injected=True)
        self._command, self._is_working = None, True

    def _request(self, row: Json, at: int) -> Iterator[Entry]:
        if self._unanswered:
            self._unanswered[1].was_retried = True
            self._unanswered[1].at = at
        yield from self._finish()
        sent, key = self._history.sent(row), key_of(row.get("id"), at)
        yield from self._begin_call(key, at)
        self._unanswered = label(row.get("id")), _call(key, sent, at, UNSEEN)

    def _assistant(self, row: Json, at: int) -> Iterator[Entry]:
        message = obj(row.get("message"))
        blocks, message_id = blocks_of(message.get("content")), label(message.get("id") or row.get("uuid"))
        if message.get("model") == "<synthetic>":
            yield from self._synthetic(row, blocks, at)
            return
        if message_id != self._replied or self._unanswered:
            yield from self._begin_reply(row, message_id, at)
        self._history.add("assistant", message_id, blocks)
        if self._reply:
            call = self._reply.call
            call.at, call.reply = at, message | {"content": [*call.reply.get("content", ()), *blocks]}

    def _begin_reply(self, row: Json, message_id: str, at: int) -> Iterator[Entry]:
        key = key_of(message_id, row.get("requestId") or row.get("requestRef") or at)
        if self._unanswered and row.get("requestRef") in (None, self._unanswered[0]):
            call, self._unanswered = self._unanswered[1], None
        else:
            yield from self._finish()
            sent = self._history.so_far(label(row.get("requestedModel") or obj(row.get("message")).get("model")))
            yield from self._begin_call(key, at)
            call = _call(key, sent, min(self._last_input[1] or at, at), _UNSEEN_BY_OLDER)
        call.key, call.first_output_at, call.status = key, at, None
        self._reply, self._replied = _Reply(call), message_id

    def _synthetic(self, row: Json, blocks: list[Json], at: int) -> Iterator[Entry]:
        """Read a row in which Claude Code speaks in the model's role."""
        if not row.get("isApiErrorMessage"):
            self._history.add("assistant", label(row.get("uuid")), blocks)
            return
        status = count(row.get("apiErrorStatus"))
        cause = f"the call failed with HTTP {status}" if status else "the call failed"
        if any(OWN_WORDS in string(block.get("text")) for block in blocks):
            self._unanswered, cause = None, STOPPED
        if self._unanswered:
            self._unanswered[1].at, self._unanswered[1].status = at, status
        yield from self._finish()
        yield from self._end(TurnEnd(at=at, key=key_of(row.get("uuid"), at), error=cause))

    def _finish(self) -> Iterator[Entry]:
        yield from self._finish_reply()
        if self._unanswered:
            call, self._unanswered = self._unanswered[1], None
            call.error = f"HTTP {call.status}" if call.status else "the log has no reply to this request"
            yield call

    def _finish_reply(self) -> Iterator[Entry]:
        if self._reply is None:
            return
        call, after, self._reply = self._reply.call, self._reply.after, None
        yield call
        yield from after
        if not (_asks_for_tools(call.reply) or call.reply.get("stop_reason") in _GOES_ON):
            yield from self._end(TurnEnd(at=call.at, key=key_of("after", call.key)))

    def _end(self, ending: TurnEnd) -> Iterator[Entry]:
        if self._is_working:
            self._is_working = False
            yield ending


def _call(key: str, sent: LoggedRequest, at: int, unseen: tuple[str, ...]) -> Call:
    return Call(
        at=at, key=key, started=at, api="messages", request=sent.body, incomplete=sent.incomplete, unseen=unseen
    )


def _asks_for_tools(reply: Json) -> bool:
    return any(block.get("type") == "tool_use" for block in reply["content"])


def _is_whole(reply: Json) -> bool:
    """Tell whether a reply is wholly logged. Its stop reason is known only once every block's row is on its way."""
    reason = reply.get("stop_reason")
    if reason == "tool_use":
        return _asks_for_tools(reply)
    return bool(reason) and not all(block.get("type") == "thinking" for block in reply["content"])


def _result(row: Json, block: Json, at: int) -> ToolResult:
    tool_id = label(block.get("tool_use_id"))
    return ToolResult(
        at=at,
        key=key_of(row.get("uuid") or at, tool_id),
        tool_id=tool_id,
        text=tool_result(block.get("content")).captioned,
        is_error_text=block.get("is_error") is True,
        child=label(obj(row.get("toolUseResult")).get("agentId")),
    )
