"""Reads the rows of Claude Code's transcripts. Checked against 2.0.30, 2.1.100 and 2.1.358."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from relay.apis.content import tool_result
from relay.hooks.common.conversation import CUT_HISTORY, LONGEST_HISTORY, ConversationRows, History, recurring
from relay.hooks.common.logfiles import Rows, key_of
from relay.model.decisions import OWN_WORDS, STOPPED
from relay.model.entries import Call, Compacted, Entry, Prompt, SubagentStart, ToolResult, Total, TurnEnd
from relay.model.observations import COMPACTION, FAILED_ATTEMPTS
from relay.spec.logs import Log
from relay.util.jsonio import Json, count, label, obj, objects, string, without

_OF_THE_CONVERSATION = ("user", "assistant", "system", "api-request", "api-request-blob", "api-request-shape")
_PASSED_OVER = (
    "agent-color agent-name agent-setting ai-title api-request-route atis-latch attachment attribution-snapshot "
    "content-replacement custom-title file-history-delta file-history-snapshot last-prompt mode permission-mode "
    "pr-link progress queue-operation summary tag task-summary tools-used worktree-state"
)
_KNOWN = frozenset(_PASSED_OVER.split())

_NO_REQUEST = "this version's log has no system prompt or tool schemas"
_NO_REPLY = "the log has no reply to this request"
_LACKING = "the log lacks a part of this request"
_ONLY_THE_ASKING = "the log has only this request's last message, and no reply"
_UNSEEN = ("titles", "suggestions", "other side calls")
_UNSEEN_BY_OLDER = (*_UNSEEN, "compactions", FAILED_ATTEMPTS)

_KEPT_BY_COMPACTION = 100  # messages, at most
_COMMAND = re.compile(r"<command-name>(.*?)</command-name>(?:.*?<command-args>(.*?)</command-args>)?", re.DOTALL)
_INTERRUPTED = "[Request interrupted"
_SENT_FIELDS: tuple[str, ...] = ("model", "max_tokens", "thinking", "output_config")
_LOCAL = ("<local-command-", "<bash-")
_GOES_ON = ("max_tokens", "pause_turn", "tool_use")


def _blocks_of(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else objects(content)


class MessageLog:
    """Owns one conversation's messages since its last compaction, and rebuilds the requests that they stand for.

    Claude Code 2.1.358 logs each request as hashes of its messages. A message that no other row holds has a row of its
    own. The rest are replies and tool results, which hash as their rows do once merged. Earlier versions log no
    request, so theirs are the conversation so far.
    """

    def __init__(self) -> None:
        self._open: list[tuple[str, str, list[Json]]] = []  # the role, id and blocks of those that rows may add to
        self._said = History()
        self._unhashed: list[Json] = []
        self._by_hash: dict[str, Json] = {}
        self._before_compaction: dict[str, Json] = {}  # of which the next request may keep some
        self._shapes: dict[str, Json] = {}
        self._hashes: list[str] = []  # of the last request

    def add(self, role: str, message_id: str, blocks: list[Json]) -> None:
        """Add a row's blocks to its message. A tool's result may come between two rows of the reply."""
        for its_role, its_id, content in self._open if message_id else self._open[-1:]:
            if (its_role, its_id) == (role, message_id):
                content += blocks
                return
        self._open.append((role, message_id, list(blocks)))

    def add_blob(self, row: Json) -> None:
        self._by_hash[label(row.get("hash"))] = recurring(obj(row.get("message")))

    def add_shape(self, row: Json) -> None:
        shape = obj(row.get("shape"))
        parts = {key: objects(value) for key, value in shape.items() if key in ("system", "tools")}
        self._shapes[label(row.get("shapeHash"))] = {key: list(map(recurring, items)) for key, items in parts.items()}

    def compact(self) -> None:
        self._close_open()
        self._said, self._unhashed = History(), self._unhashed[-_KEPT_BY_COMPACTION:]
        self._before_compaction, self._by_hash = self._by_hash, {}

    def so_far(self, model: str) -> tuple[Json, str]:
        """Return the conversation as a request, and what that lacks."""
        self._close_open()
        body = {"model": model, "messages": list(self._said.messages)}
        return body, CUT_HISTORY if self._said.is_cut else _NO_REQUEST

    def sent(self, row: Json) -> tuple[Json, str]:
        """Return the request of an `api-request` row, and what it lacks."""
        self._close_open()
        tail = [label(each) for each in row["tail"]] if isinstance(row.get("tail"), list) else []
        kept = count(row.get("keep")) or 0
        is_whole = kept <= len(self._hashes)
        self._hashes = self._hashes[:kept] + tail
        self._resolve(tail)
        messages = [self._by_hash[each] for each in self._hashes[-LONGEST_HISTORY:] if each in self._by_hash]
        shape = self._shapes.get(label(row.get("shapeHash")))
        body = without(obj(row.get("params")), "betas") | (shape or {}) | {"messages": messages}
        if not (is_whole and shape is not None and len(messages) == len(self._hashes)):
            return body, CUT_HISTORY if len(self._hashes) > LONGEST_HISTORY else _LACKING
        for marker in objects(row.get("cacheControl")):
            if isinstance(path := marker.get("path"), list):
                body = _with_marker(body, path[:6], marker.get("value"))
        return body, ""

    def _close_open(self) -> None:
        closed = [recurring({"role": role, "content": content}) for role, _, content in self._open]
        self._open = []
        self._said.add(*closed)
        self._unhashed += closed
        del self._unhashed[:-LONGEST_HISTORY]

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


class Transcript(ConversationRows):
    """Reads one conversation. A reply has one row for each block, each with the usage as it stood then."""

    def __init__(
        self, log: Log, subagent: str = "", side: str = "", meta: Json | None = None, forked_at: int = 0
    ) -> None:
        super().__init__(subagent, side)
        self.own_since = forked_at or 1
        self._log = log
        self._meta = meta or {}
        self._history = MessageLog()
        self._sidechains: dict[str, Transcript] = {}  # by each of their rows' ids
        self._request_id = ""  # of the last request's row
        self._reply_id = ""  # of the last reply
        self._command: Prompt | None = None  # which is a prompt only if a call follows
        self._is_working = False
        self._has_begun = False
        self._last_input = "", 0

    @property
    def _unanswered(self) -> Call | None:
        """The open call, if only its request is logged."""
        return self.open_call if self.open_call and self.open_call.first_output_at is None else None

    def read(self, row: Json) -> Iterable[Entry] | None:
        kind = label(row.get("type"))
        if kind == "cost-state":
            self._finish_if_whole()
            return [*self.take(), *totals_in(row, self.at)]
        if kind not in _OF_THE_CONVERSATION:
            return () if kind in _KNOWN else None
        self._describe_session(row)
        if row.get("forkedFrom"):
            self.own_since = self.at + 1
        transcript = self._sidechain_of(row) if row.get("isSidechain") and not self.subagent else self
        transcript._read_own(row)
        return transcript.take()

    def pause(self, *, is_over: bool) -> Iterator[Entry]:
        for transcript in (*dict.fromkeys(self._sidechains.values()), self):
            transcript.own_since = self.own_since
            if is_over:
                transcript.finish_call()
            else:
                transcript._finish_if_whole()
            yield from transcript.take()

    def _describe_session(self, row: Json) -> None:
        log = self._log
        log.project = log.project or label(row.get("cwd"))
        log.version = label(row.get("version")) or log.version
        if not row.get("isSidechain") and (branch := label(row.get("gitBranch"))) not in ("", "HEAD"):
            log.branch = branch

    def _sidechain_of(self, row: Json) -> "Transcript":
        """Return the reader of a subagent's row, which version 1 logs among the session's own."""
        row_id, known = label(row.get("uuid")), self._sidechains.get(label(row.get("parentUuid")))
        sidechain = self._sidechains[row_id] = known or Transcript(self._log, label(row.get("agentId")) or row_id)
        sidechain.at, sidechain.own_since = self.at, self.own_since
        return sidechain

    def _read_own(self, row: Json) -> None:
        match row.get("type"), row.get("subtype"):
            case "user", _:
                self._user(row)
            case "assistant", _:
                self._assistant(row)
            case "api-request", _:
                self._request(row)
            case "api-request-blob", _:
                self._history.add_blob(row)
            case "api-request-shape", _:
                self._history.add_shape(row)
            case "system", "compact_boundary":
                self.finish_call()
                self._history.compact()
            case "system", "local_command":
                self._command = None
            case "system", "api_error" if call := self._unanswered:
                call.status = count(obj(row.get("error")).get("status"))

    def _user(self, row: Json) -> None:
        blocks = _blocks_of(obj(row.get("message")).get("content"))
        text = "\n".join(string(block.get("text")) for block in blocks if block.get("type") == "text")
        results = [_result(row, block, self.at) for block in blocks if block.get("type") == "tool_result"]
        for result in results:
            self.add_after_call(result)
        if not (results or row.get("isMeta")) or text.startswith(_INTERRUPTED):
            self._said(row, text)
        self._history.add("user", "", blocks)
        self._last_input = text, self.at

    def _said(self, row: Json, text: str) -> None:
        self.finish_call()
        self._command = None
        key = key_of(row.get("uuid") or (row.get("sessionId"), self.at))
        prompt = Prompt(at=self.at, key=key, text=text, turn=label(row.get("promptId")))
        if row.get("isCompactSummary"):
            self.add(Compacted(at=self.at, key=key, text=text))
        elif text.startswith(_INTERRUPTED):
            self._end_turn(self.at, key, "interrupted")
        elif self.subagent:
            self._begin_subagent(key_of("subagent", key), text)
        elif text.startswith("<command-") and (command := _COMMAND.search(text)):
            prompt.text = " ".join(filter(None, command.groups()))
            self._command = prompt
        elif not text.startswith(_LOCAL):
            self._is_working = True
            self.add(prompt)

    def _begin_subagent(self, key: str, goal: str) -> None:
        if goal == "Warmup" and not self._has_begun:
            self.side = "warm-up"
        elif not self._has_begun:
            role, tool_id = label(self._meta.get("agentType")), label(self._meta.get("toolUseId"))
            self.add(SubagentStart(at=self.at, key=key, text=goal, role=role, tool_id=tool_id))
        self._has_begun = self._is_working = True

    def _begin_call(self, key: str, at: int, request: Json, incomplete: str, unseen: tuple[str, ...]) -> Call:
        """End the last call and open the next. Add the prompt of its turn, if a command or the harness began that."""
        self.finish_call()
        if not (self._is_working or self.subagent):
            text, said_at = self._last_input
            injected = Prompt(at=said_at or self.at, key=key_of("before", key), text=text, injected=True)
            self.add(self._command or injected)
        self._command, self._is_working = None, True
        self.open_call = _call(key, at, request, incomplete, unseen)
        return self.open_call

    def _request(self, row: Json) -> None:
        if call := self._unanswered:
            call.at, call.was_retried = self.at, True
        self._request_id = label(row.get("id"))
        self._begin_call(key_of(row.get("id"), self.at), self.at, *self._history.sent(row), _UNSEEN)

    def _assistant(self, row: Json) -> None:
        message = obj(row.get("message"))
        blocks, message_id = _blocks_of(message.get("content")), label(message.get("id") or row.get("uuid"))
        if message.get("model") == "<synthetic>":
            self._synthetic(row, blocks)
            return
        if message_id != self._reply_id or self._unanswered:
            self._begin_reply(row, message_id)
        self._history.add("assistant", message_id, blocks)
        if call := self.open_call:
            call.at, call.reply = self.at, message | {"content": [*call.reply.get("content", ()), *blocks]}

    def _begin_reply(self, row: Json, message_id: str) -> None:
        key = key_of(message_id, row.get("requestId") or row.get("requestRef") or self.at)
        call = self._unanswered
        if call is None or row.get("requestRef") not in (None, self._request_id):
            model = label(row.get("requestedModel") or obj(row.get("message")).get("model"))
            started = min(self._last_input[1] or self.at, self.at)
            call = self._begin_call(key, started, *self._history.so_far(model), _UNSEEN_BY_OLDER)
        call.key, call.first_output_at, call.status = key, self.at, None
        self._reply_id = message_id

    def _synthetic(self, row: Json, blocks: list[Json]) -> None:
        """Read a row in which Claude Code speaks in the model's role."""
        if not row.get("isApiErrorMessage"):
            self._history.add("assistant", label(row.get("uuid")), blocks)
            return
        status = count(row.get("apiErrorStatus"))
        cause = f"the call failed with HTTP {status}" if status else "the call failed"
        is_stopped = any(OWN_WORDS in string(block.get("text")) for block in blocks)
        if self._unanswered and is_stopped:  # relay answered it, so it was never made
            self.open_call = None
        elif call := self._unanswered:
            call.at, call.status = self.at, status
        self.finish_call()
        self._end_turn(self.at, key_of(row.get("uuid"), self.at), STOPPED if is_stopped else cause)

    def _finish_if_whole(self) -> None:
        if self.open_call and _is_whole(self.open_call.reply):
            self.finish_call()

    def finish_call(self) -> None:
        call = self.open_call
        if call and self._unanswered:
            call.error = f"HTTP {call.status}" if call.status else _NO_REPLY
        super().finish_call()
        if call and not (call.error or _asks_for_tools(call.reply) or call.reply.get("stop_reason") in _GOES_ON):
            self._end_turn(call.at, key_of("after", call.key))

    def _end_turn(self, at: int, key: str, error: str = "") -> None:
        if self._is_working:
            self._is_working = False
            self.add(TurnEnd(at=at, key=key, error=error))


class SideCallRows(Rows):
    """Reads the log of model calls that are no part of a transcript, such as a compaction's."""

    def __init__(self) -> None:
        self._asked: defaultdict[str, deque[Call]] = defaultdict(deque)  # by their source
        self._latest: Call | None = None

    def read(self, row: Json) -> Iterable[Entry]:
        about = obj(row.get("attachment"))
        source = label(about.get("source"))
        if sent := obj(about.get("sent")):
            request = {key: sent[key] for key in _SENT_FIELDS if key in sent}
            self._latest = _call(key_of(row.get("uuid"), self.at), self.at, request, _ONLY_THE_ASKING, _UNSEEN)
            self._latest.side = COMPACTION if source == "compact" else source[:40] or "auxiliary"
            self._asked[source].append(self._latest)
        elif row.get("type") == "user" and self._latest:
            message = {"role": "user", "content": _blocks_of(obj(row.get("message")).get("content"))}
            self._latest.request["messages"] = [message]
        elif (came := obj(about.get("came"))) and self._asked[source] and self.at:
            call = self._asked[source].popleft()
            call.at = self.at
            call.reply = {"content": [], "usage": came.get("usage"), "stop_reason": came.get("stop_reason")}
            call.error = _NO_REPLY if came.get("isAnswered") is False else ""
            return [call]
        return ()


def totals_in(row: Json, at: int) -> Iterator[Total]:
    """Read a `cost-state` row, unless Claude Code has priced an unknown model at another's price."""
    if row.get("hasUnknownModelCost") or not at:
        return
    for model, used in obj(row.get("modelUsage")).items():
        names = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens", "outputTokens")
        fresh, read, written, output = tokens = [count(obj(used).get(name)) or 0 for name in names]
        dollars = obj(used).get("costUSD")
        if count(dollars) is not None:
            yield Total(
                at=at,
                key=key_of(row.get("sessionId"), model, tokens),
                model=label(model).partition("[")[0],  # such as [1m], which is not sent
                prompt_tokens=fresh + read + written,
                completion_tokens=output,
                cache_read=read,
                cache_write=written,
                dollars=dollars,
            )


def _call(key: str, at: int, request: Json, incomplete: str, unseen: tuple[str, ...]) -> Call:
    return Call(at=at, key=key, started=at, api="messages", request=request, incomplete=incomplete, unseen=unseen)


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
