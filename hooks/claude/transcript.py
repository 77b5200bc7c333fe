"""Reads the rows of Claude Code's transcripts. Checked against 2.0.30, 2.1.100 and 2.1.358."""

import re
from collections.abc import Iterable

from relay.apis.content import tool_result
from relay.hooks.claude.adapter import is_interruption
from relay.hooks.claude.history import MessageLog, blocks_of
from relay.hooks.claude.prompts import Queue, command_in, is_typed, own_words, text_of
from relay.hooks.claude.replies import (
    NO_REPLY,
    UNSEEN,
    UNSEEN_BY_OLDER,
    LastReply,
    asks_for_tools,
    is_whole,
    judge_counts,
    new_call,
    with_row,
)
from relay.hooks.claude.side_calls import totals_in
from relay.hooks.claude.warm_ups import WARM_UP, Unprompted
from relay.hooks.common.conversation import ConversationRows
from relay.hooks.common.logfiles import key_of
from relay.model.decisions import OWN_WORDS, STOPPED
from relay.model.entries import Call, Compacted, Entry, Prompt, SubagentStart, ToolResult, TurnEnd
from relay.model.spans import INTERRUPTED
from relay.spec.logs import Log
from relay.util.jsonio import Json, count, label, obj, string

_OF_REQUESTS = ("api-request", "api-request-blob", "api-request-shape")
_OF_THE_CONVERSATION = frozenset(("user", "assistant", "system", "attachment", "queue-operation", *_OF_REQUESTS))
_PASSED_OVER = (
    "agent-color agent-name agent-setting ai-title api-request-route atis-latch attribution-snapshot bridge-session "
    "call-started content-replacement continued-in custom-title ended-by-model file-history-delta "
    "file-history-snapshot fork-context-ref frame-link history-suppression isolation-latch last-prompt mode "
    "observer-ref permission-mode pr-link progress relocated summary tag task-summary tools-used worktree-state"
)
BOOKKEEPING = frozenset(_PASSED_OVER.split())


_INTERRUPTED = "[Request interrupted"
_QUOTED_STATUS = re.compile(r"API Error:? \(?([45]\d\d)\b")
_LOCAL = ("<local-command-", "<bash-")
_SOON = 60_000_000  # A call that comes later than this after a command's output is not that command's.
_GOES_ON = ("max_tokens", "pause_turn", "tool_use")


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
        self._request_id = ""  # of the last request's row
        self._last_reply = LastReply()
        self._model = ""  # of that reply
        self._version = ""  # of Claude Code, at that reply
        self._failed_at = 0
        self._queue = Queue()
        self._command: Prompt | None = None  # which is a prompt only if a call follows
        self._printed_at = 0  # when that command printed its output
        self._is_working = False
        self.has_begun = False
        self._last_input = "", 0

    @property
    def _unanswered(self) -> Call | None:
        """The open call, if only its request is logged."""
        return self.open_call if self.open_call and self.open_call.first_output_at is None else None

    @property
    def has_answered(self) -> bool:
        return self.has_begun and not self._is_working

    def read(self, row: Json) -> Iterable[Entry] | None:
        kind = label(row.get("type"))
        if kind == "cost-state":
            self.finish_if_whole()
            return [*self.take(), *totals_in(row, self.at)]
        if kind == "custom-title" and not self.subagent:
            self._log.name = label(row.get("customTitle")) or self._log.name
        if kind not in _OF_THE_CONVERSATION:
            return () if kind in BOOKKEEPING else None
        self._describe_session(row)
        if row.get("forkedFrom"):
            self.own_since = self.at + 1
        self.read_message(row)
        return self.take()

    def pause(self, *, is_over: bool) -> list[Entry]:
        if is_over:
            self.finish_call()
        else:
            self.finish_if_whole()
        return self.take()

    def _describe_session(self, row: Json) -> None:
        log = self._log
        log.project = log.project or label(row.get("cwd"))
        log.version = label(row.get("version")) or log.version
        if not row.get("isSidechain") and (branch := label(row.get("gitBranch"))) not in ("", "HEAD"):
            log.branch = branch

    def read_message(self, row: Json) -> None:
        row_id = label(row.get("uuid"))
        if not self._history.has_row(row_id):  # A resumed session may write its rows again.
            self._read_new(row)
            self._history.note_row(row_id)

    def _read_new(self, row: Json) -> None:
        match row.get("type"), row.get("subtype"):
            case "user", _:
                self._user(row)
            case "assistant", _:
                self._assistant(row)
            case "attachment", _ if (queued := obj(row.get("attachment"))).get("type") == "queued_command":
                self._queue.has_attachment = True
                self._join(self._key_of(row), blocks_of(queued.get("prompt")), queued)
            case "queue-operation", _:
                self._queue.read(row)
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
                self._note_command(row, string(row.get("content")))
                self._printed_at = self.at  # Such a command may run beside a turn, and print nothing.
            case "system", "api_error" if call := self._unanswered:
                call.status = count(obj(row.get("error")).get("status"))
            case "system", "api_error":
                self._add_failed_attempt(row, count(obj(row.get("error")).get("status")))

    def _user(self, row: Json) -> None:
        blocks = blocks_of(obj(row.get("message")).get("content"))
        text = text_of(blocks)
        results = [_result(row, block, self.at) for block in blocks if block.get("type") == "tool_result"]
        for result in results:
            self._add_result(result)
        if not (results or self.subagent or text.startswith(_INTERRUPTED)):
            self._follow_parent(row)
        if not (results or row.get("isMeta")) or text.startswith(_INTERRUPTED):
            self._said(row, text if self.subagent else own_words(text))
        self._history.add("user", "", blocks)
        self._last_input = text, self.at
        self._last_reply.is_followed = True

    def _add_result(self, result: ToolResult) -> None:
        self.add_after_call(result)

    def _follow_parent(self, row: Json) -> None:
        """Go on from the row's parent, which after a rewind is not the row before it."""
        is_prompt = not (row.get("isMeta") or row.get("isCompactSummary"))
        if parent := label(row.get("parentUuid")):
            if is_prompt or not self._is_working:  # Within a turn, the rows of parallel tools branch too.
                self._history.rewind_to(parent)
        elif is_prompt and "parentUuid" in row:
            self._history.rewind_to(None)

    def _said(self, row: Json, text: str) -> None:
        self.finish_call()
        self._note_command(row, text)
        self._last_reply.is_prompted_again = True
        key = self._key_of(row)
        if row.get("isCompactSummary"):
            self.add(Compacted(at=self.at, key=key, text=text))
        elif text.startswith(_INTERRUPTED):
            self._end_turn(self.at, key, INTERRUPTED)
        elif self.subagent:
            self.begin_subagent(text)
        elif not (self._command or text.startswith(_LOCAL)):
            self._is_working = True
            self.add(self._prompt(row, text))

    def _key_of(self, row: Json) -> str:
        return key_of(row.get("uuid") or (row.get("sessionId"), self.at))

    def _prompt(self, row: Json, text: str) -> Prompt:
        return Prompt(at=self.at, key=self._key_of(row), text=text, turn=label(row.get("promptId")))

    def _note_command(self, row: Json, text: str) -> None:
        """Keep a command until it is known whether a call follows. /goal prints a line, and then calls the model."""
        if text.startswith(_LOCAL) and not command_in(text):
            self._printed_at = self.at
        else:
            typed = "" if self.subagent else command_in(text)
            self._command, self._printed_at = self._prompt(row, typed) if typed else None, 0

    def _join(self, key: str, blocks: list[Json], queued: Json) -> None:
        """Add a prompt that was typed in mid-turn. It is timed by the input that it went with, as its call is."""
        text = own_words(text_of(blocks))
        if not self._history.has_requests:
            self._history.add("user", "", blocks)
        if is_typed(queued, text) and not self.subagent:
            self.finish_call()
            self.add(Prompt(at=self._last_input[1] or self.at, key=key, text=text, is_mid_turn=True))
            self._is_working = True
        elif not self._is_working:
            self._last_input = text, self._last_input[1]

    def _join_unattached(self) -> None:
        for number, blocks in enumerate(self._queue.take_unattached()):
            if self._is_working and text_of(blocks) != self._last_input[0]:
                self._join(key_of("queued", self._last_reply.id, self._last_input[1], number), blocks, {})

    def begin_subagent(self, goal: str) -> None:
        if goal == "Warmup" and not self.has_begun:
            self.side = WARM_UP
        elif not self.has_begun:
            key = key_of("subagent", self.subagent, len(goal))  # which a retelling of its rows has too
            self.add(self._start(self.at, key, goal))
        self.has_begun = self._is_working = True

    def _begin_unprompted(self, first: Call) -> None:
        """Begin an agent whose file opens with a reply."""
        key, self.has_begun = key_of("subagent", self.subagent, first.key), True
        if self._after_call or self._meta or not self._version.startswith("2.0."):
            self.add(self._start(first.started, key, ""))
        else:
            self.add(Unprompted(at=first.started, key=key))

    def _start(self, at: int, key: str, goal: str) -> SubagentStart:
        role, tool_id = label(self._meta.get("agentType")), label(self._meta.get("toolUseId"))
        return SubagentStart(at=at, key=key, text=goal, role=role, tool_id=tool_id)

    def _begin_call(self, key: str, at: int, request: Json, incomplete: str, unseen: tuple[str, ...]) -> Call:
        """End the last call and open the next. Add the prompt of its turn, if a command or the harness began that."""
        self.finish_call()
        is_stale = self._printed_at and at - self._printed_at > _SOON
        command = None if is_stale else self._command
        if command and self._is_working and not self._printed_at:
            self.add(command)  # The turn before it was cut off.
        elif not (self._is_working or self.subagent):
            text, said_at = self._last_input
            injected = Prompt(at=said_at or self.at, key=key_of("before", key), text=text, injected=True)
            self.add(command or injected)
        self._command, self._is_working = None, True
        self.open_call = new_call(key, at, request, incomplete, unseen)
        return self.open_call

    def _request(self, row: Json) -> None:
        if call := self._unanswered:
            call.at, call.was_retried = self.at, True
        self._request_id = label(row.get("id"))
        self._join_unattached()
        self._begin_call(key_of(row.get("id"), self.at), self.at, *self._history.sent(row), UNSEEN)

    def _assistant(self, row: Json) -> None:
        message = obj(row.get("message"))
        blocks, message_id = blocks_of(message.get("content")), label(message.get("id") or row.get("uuid"))
        if message.get("model") == "<synthetic>":
            self._synthetic(row, blocks)
            return
        if self._unanswered or not self._last_reply.goes_on_in(row, message_id, blocks):
            self._begin_reply(row, message_id)
        self._history.add("assistant", message_id, blocks)
        if call := self.open_call:
            call.at, call.reply = self.at, with_row(call.reply, message, blocks)

    def _begin_reply(self, row: Json, message_id: str) -> None:
        call = self._unanswered
        if call is None:
            self._join_unattached()
        key = self._last_reply.begin_next(row, message_id, self.at)
        if self._log.released_keys is not None and key == key_of(message_id):
            self._log.released_keys[key] = key_of(message_id, row.get("requestId"))
        if call is None or row.get("requestRef") not in (None, self._request_id):
            self._model = label(row.get("requestedModel") or obj(row.get("message")).get("model"))
            started = min(self._last_input[1] or self.at, self.at)
            call = self._begin_call(key, started, *self._history.so_far(self._model), UNSEEN_BY_OLDER)
        call.key, call.first_output_at, call.status = key, self.at, None
        self._version = label(row.get("version"))

    def _synthetic(self, row: Json, blocks: list[Json]) -> None:
        """Read a row in which Claude Code speaks in the model's role."""
        if not row.get("isApiErrorMessage"):
            self._history.add("assistant", label(row.get("uuid")), blocks)
            return
        quoted = _QUOTED_STATUS.search(text_of(blocks))
        status = count(row.get("apiErrorStatus")) or (int(quoted[1]) if quoted else None)
        cause = f"the call failed with HTTP {status}" if status else "the call failed"
        is_stopped = any(OWN_WORDS in string(block.get("text")) for block in blocks)
        if self._unanswered and is_stopped:  # relay answered it, so it was never made
            self.open_call = None
        elif call := self._unanswered:
            call.at, call.status = self.at, status
        elif not is_stopped and (self._last_reply.is_followed or not self._last_reply.id):  # else that reply failed
            self._add_failed_attempt(row, status)
        self.finish_call()
        self._end_turn(self.at, key_of(row.get("uuid"), self.at), STOPPED if is_stopped else cause)

    def _add_failed_attempt(self, row: Json, status: int | None) -> None:
        """Add an attempt that only its error tells of, in a version that logs no requests."""
        if self._history.has_requests:
            return
        started = min(max(self._last_input[1], self._failed_at) or self.at, self.at)
        call = self._begin_call(self._key_of(row), started, *self._history.so_far(self._model), UNSEEN_BY_OLDER)
        call.at, call.status, call.was_retried = self.at, status, True
        self._failed_at = self.at
        self.finish_call()

    def finish_if_whole(self) -> None:
        if self.open_call and is_whole(self.open_call.reply):
            self.finish_call()

    def finish_call(self) -> None:
        call = self.open_call
        if call and self._unanswered:
            call.error = f"HTTP {call.status}" if call.status else NO_REPLY
        elif call:
            judge_counts(call)
        if call and self.subagent and not self.has_begun:
            self._begin_unprompted(call)
        super().finish_call()
        if call and not (call.error or asks_for_tools(call.reply) or call.reply.get("stop_reason") in _GOES_ON):
            self._end_turn(call.at, key_of("after", call.key))

    def _end_turn(self, at: int, key: str, error: str = "") -> None:
        if self._is_working:
            self._is_working = False
            self.add(TurnEnd(at=at, key=key, error=error))


def _result(row: Json, block: Json, at: int) -> ToolResult:
    tool_id = label(block.get("tool_use_id"))
    content, has_failed = block.get("content"), block.get("is_error") is True
    text = content if isinstance(content, str) else tool_result(content).captioned
    is_interrupted = has_failed and is_interruption(text)
    return ToolResult(
        at=at,
        key=key_of(row.get("uuid") or at, tool_id),
        tool_id=tool_id,
        text=text,
        error=INTERRUPTED if is_interrupted else "",
        is_error_text=has_failed and not is_interrupted,
        child=label(obj(row.get("toolUseResult")).get("agentId")),
    )
