"""Finds and reads Codex's rollouts, one for each thread. Checked against 0.63.0, 0.130.0 and 0.177.3."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from relay.apis.content import tool_result
from relay.apis.fields import read_arguments
from relay.hooks.codex.adapter import Codex, usage_as_sent
from relay.hooks.codex.config import credentials_of
from relay.hooks.codex.limits import LimitChanges
from relay.hooks.codex.places import FOLDERS, home_of
from relay.hooks.common.conversation import CUT_HISTORY, ConversationRows, History, recurring
from relay.hooks.common.jsonl import first_rows
from relay.hooks.common.logfiles import FileLog, Rows, key_of, logs_named_by
from relay.model.decisions import OWN_WORDS, STOPPED
from relay.model.entries import Call, Compacted, Entry, Prompt, SubagentStart, ToolResult, TurnEnd
from relay.model.observations import COMPACTION, FAILED_ATTEMPTS
from relay.spec.logs import Log, Logs, Skipped
from relay.util.jsonio import Json, as_text, count, label, obj, objects, parse_object, present, string, without

_ROLLOUTS = "rollout-*.jsonl*"
_STATUS = re.compile(r"status\D{0,10}([45]\d\d)\b")
_PLAIN = re.compile(r"[\w-]+")

_UNSEEN = ("titles", FAILED_ATTEMPTS)
_BOOKKEEPING = "internal_chat_message_metadata_passthrough"

_PASSED_OVER = ("world_state", "inter_agent_communication_metadata", "retained_context", "session_state")
_BARE_HEADER = {"id", "timestamp", "instructions", "git", "cwd", "model"}
_FOLDER = re.compile(r"(?:<cwd>|Current working directory: )([^<\n]+)")
_A_MOMENT = 1000  # It keeps the order of rows that have no time.
_MOST_FORKS_DEEP = 50
_MILLISECONDS = slice(0, 13)  # of a version 7 UUID


class CodexLogs(Logs):
    named_by = staticmethod(logs_named_by)

    def usual_files(self, environment: Mapping[str, str]) -> Iterator[Path]:
        for name in FOLDERS:
            yield from filter(self.may_be_log, (home_of(environment) / name).rglob(_ROLLOUTS))

    def may_be_log(self, path: Path) -> bool:
        return path.name.endswith((".jsonl", ".jsonl.zst"))

    def group(self, files: Sequence[Path], skipped: Skipped) -> Iterator[Log]:
        return self.find(files, skipped, looks_around=False)

    def find(self, files: Sequence[Path], skipped: Skipped, *, looks_around: bool = True) -> Iterator[Log]:
        threads = _threads_in(files)
        given = set(threads)
        threads |= _threads_in(self._relatives(given) - given if looks_around else ())
        parents = {thread.id: thread.parent for thread in threads.values()}
        sessions: defaultdict[str, list[Path]] = defaultdict(list)
        for path, thread in threads.items():
            sessions[thread.root or _root_of(thread.id, parents)].append(path)
        for session, paths in sessions.items():
            if given.intersection(paths):
                yield CodexLog(session, sorted(paths, key=lambda path: (bool(threads[path].parent), path)), skipped)

    def _relatives(self, files: set[Path]) -> set[Path]:
        """Find the rollouts near these, since a subagent's is filed under the day on which it began."""
        folders = {path.parent for path in files}
        trees = {each for folder in folders for each in _trees_over(folder)}
        found = [*(each.rglob(_ROLLOUTS) for each in trees), *(each.glob(_ROLLOUTS) for each in folders)]
        return {path for each in found for path in each if self.may_be_log(path)}

    def credentials(self, log: Log, environment: Mapping[str, str]) -> Iterator[str]:
        for home in {home_of(environment), *(tree.parent for tree in _trees_over(log.files[0].absolute().parent))}:
            yield from credentials_of(home, environment)

    def follow(self, session: str, environment: Mapping[str, str], since: int, skipped: Skipped) -> "CodexLog":
        home = home_of(environment)
        return CodexLog(session, [], skipped, (home, home / "sessions"), since)


class CodexLog(FileLog):
    indexed_name = ""  # which is never older than the name in a rollout

    def rows_of(self, path: Path) -> Rows:
        return Rollout(self, path.parent)

    def rows_of_thread(self, near: Path, thread: str) -> Iterator[Json]:
        trees = [tree.with_name(name) for tree in _trees_over(near) for name in FOLDERS]
        name = f"rollout-*{thread}.jsonl*"
        found = chain(near.glob(name), *(tree.rglob(name) for tree in trees)) if _PLAIN.fullmatch(thread) else ()
        allowed = (path for path in found if self.may_read(path))
        return chain.from_iterable(map(first_rows, islice(allowed, 1)))

    def describe(self, meta: Json) -> None:
        self.project = self.project or label(meta.get("cwd"))
        self.version = self.version or label(meta.get("cli_version"))
        self.remote = self.remote or label(obj(meta.get("git")).get("repository_url"))
        self.branch = self.branch or label(obj(meta.get("git")).get("branch"))
        for tree in _trees_over(self.files[0].absolute().parent):
            index = tree.with_name("session_index.jsonl")
            with contextlib.suppress(OSError):
                self.indexed_name = _names_in(index, index.stat().st_size).get(self.session, "")
        self.name = self.indexed_name or self.name

    def is_said(self, row: Json) -> bool:
        return row.get("type") in ("response_item", "message")


@lru_cache(maxsize=4)
def _names_in(index: Path, _size: int) -> dict[str, str]:
    """Codex only appends to its index, so a thread's last row has its name, and the size tells of a change."""
    return {label(row.get("id")): label(row.get("thread_name")) for row in first_rows(index)}


def _trees_over(folder: Path) -> list[Path]:
    return [each for each in (folder, *folder.parents)[:4] if each.name in FOLDERS]


def _threads_in(files: Iterable[Path]) -> "dict[Path, Thread]":
    """Return the thread of each file that is a rollout."""
    firsts = ((path, row) for path in files for row in islice(first_rows(path), 1))
    threads = {path: _thread_of(_meta_in(row)) for path, row in firsts}
    return {path: thread for path, thread in threads.items() if thread.id}


def _meta_in(row: Json) -> Json:
    """Return what a rollout's first row says of its thread, or nothing for any other row."""
    if row.get("type") == "session_meta":
        return obj(row.get("payload"))
    return row if {"id", "timestamp"} <= row.keys() <= _BARE_HEADER else {}


def _root_of(thread: str, parents: dict[str, str]) -> str:
    seen = {thread}
    while (parent := parents.get(thread)) and parent not in seen:
        seen.add(thread := parent)
    return thread


class Thread(NamedTuple):
    """What a rollout's first row says of its place in a session."""

    id: str = ""
    root: str = ""  # older versions name only the parent
    parent: str = ""
    role: str = ""
    side: str = ""  # Codex began it for a purpose of its own, such as a review
    is_fork: bool = False
    first_own_row: int = 0  # those before it are copies


def _thread_of(meta: Json) -> Thread:
    source = obj(meta.get("source")).get("subagent")
    spawn = obj(obj(source).get("thread_spawn"))
    parent = label(meta.get("parent_thread_id") or spawn.get("parent_thread_id"))
    purpose = label(obj(source).get("other") or source) or "auxiliary"
    return Thread(
        id=label(meta.get("id")),
        root=label(meta.get("session_id")),
        parent=parent,
        role=label(spawn.get("agent_path")).rpartition("/")[2] or label(spawn.get("agent_role")),
        side=purpose[:40] if parent and source and not spawn else "",
        is_fork=bool(meta.get("forked_from_id")),
        first_own_row=count(meta.get("subagent_history_start_ordinal")) or 0,
    )


class _Items(History):
    prompts: list[int] = []  # their places among the items
    has_tools: bool = False
    has_instructions: bool = False
    lacks_base: bool = False

    def cut(self) -> None:
        History.cut(self)
        self.prompts = []

    def roll_back(self, turns: int) -> None:
        if undone := self.prompts[-turns:] if turns else []:
            del self.messages[undone[0] :], self.prompts[-turns:]

    def lack(self, instructions: str) -> str:
        """Say what a request of these items lacks."""
        if self.is_cut:
            return CUT_HISTORY
        if self.lacks_base:
            return "the log that this thread was forked from is gone"
        return "" if self.has_tools else f"this log has no {'' if instructions else 'system prompt or '}tool schemas"


class Rollout(ConversationRows):
    """Finds the turns and the model calls among a thread's items.

    A call's request is the history when its first output came. Its usage follows its outputs, or in 0.63 comes before
    them. Rows have no ids, so an entry's key comes from its place in its turn.
    """

    def __init__(self, log: CodexLog, folder: Path, depth: int = 0) -> None:
        """With a `depth` it reads the thread that a fork goes on from, only for its history."""
        super().__init__()
        self._log, self._folder, self._depth = log, folder, depth
        self._thread = Thread()
        self._lineage = ""  # a fork holds the first row of the thread that it copies
        self._instructions = self._provider = self._tier = ""
        self._parameters: Json = {"model": ""}
        self._history = _Items()
        self._last_input_at = 0
        self._is_answered = False  # the open call is, so any further output is the next call's
        self._has_failed = False  # the last call has, for good
        self._turn = ""
        self._in_turn = Counter[str]()  # its entries, by kind
        self._is_copy = False
        self._is_bare = False  # its items have no envelopes
        self._prompt = ""  # until a call answers it
        self._counted: Json | None = None  # the last running total
        self._last_counted: Json = {}  # the last call's usage
        self._has_records = False  # of each call's usage, which the running totals only repeat
        self._limits = LimitChanges()
        self._asked: set[str] = set()
        self._children: dict[str, str] = {}  # by the call that spawned each

    def read(self, row: Json) -> list[Entry] | None:
        if "payload" not in row and (self._is_bare or (not self._thread.id and _meta_in(row))):
            return self._read_bare(row)
        payload = obj(row.get("payload"))
        if self._thread.first_own_row:
            self._is_copy = (count(row.get("ordinal")) or 0) < self._thread.first_own_row
        match row.get("type"):
            case "session_meta":
                self._meta(payload)
            case "response_item" if _is_output(payload):
                self._output(payload, obj(row.get("metadata")))
            case "response_item":
                self._input(payload)
            case "event_msg":
                self._event(payload)
            case "token_usage_record":
                self._has_records = True
                self._usage(obj(payload.get("usage")), payload)
            case "compacted":
                self._compacted(string(payload.get("message")), objects(payload.get("replacement_history")))
            case "turn_context":
                if "service_tier" in payload:
                    self._note_tier(payload)
                reasoning = present({"effort": label(payload.get("effort"))})
                self._parameters = {"model": label(payload.get("model"))} | present({"reasoning": reasoning})
            case kind if kind not in _PASSED_OVER:
                return None
        return self.take()

    def _read_bare(self, row: Json) -> list[Entry] | None:
        """Read a row from before September 2025: a header, and then items with no times, events or tokens."""
        if not self._is_bare:
            self._is_bare = True
            self._meta(row)
            return self.take()
        if "type" not in row:
            return [] if "record_type" in row else None
        if "timestamp" not in row:
            self.at += _A_MOMENT
        if _is_output(row):
            self._output(row, {})
            return self.take()
        self._input(row)
        if row.get("role") == "user":
            text = "\n".join(string(part.get("text")) for part in objects(row.get("content")))
            if not text.lstrip().startswith(Codex.injected_prefixes):
                self._prompted(text)
            elif folder := _FOLDER.search(text):
                self._log.project = self._log.project or label(folder[1])
        return self.take()

    def pause(self, *, is_over: bool) -> list[Entry]:
        if is_over or (self._has_usage() and self.open_call and self.open_call.reply["output"]):
            self.finish_call()
        return self.take()

    def add(self, entry: Entry) -> None:
        self._in_turn[entry.kind] += 1
        usage = entry.reply.get("usage") if isinstance(entry, Call) else len(entry.text)
        entry.key = entry.key or key_of(self._turn or self._lineage, entry.kind, self._in_turn[entry.kind], usage)
        is_left_to_hooks = self._log.is_followed and isinstance(entry, Call) and entry.error
        if not (self._is_copy or is_left_to_hooks):
            super().add(entry)
        if isinstance(entry, Call):
            self._prompt, self._last_input_at = "", max(self._last_input_at, entry.at)
            if not (self._turn or entry.side or entry.error or any(map(_is_tool_call, entry.reply["output"]))):
                self.add(TurnEnd(at=entry.at, key=""))  # which versions whose turns have no id do not log

    def _meta(self, meta: Json) -> None:
        thread = _thread_of(meta)
        self._lineage = thread.id
        if self._thread.id:
            return
        self._thread = thread
        self._instructions = string(obj(meta.get("base_instructions")).get("text"))
        self._provider = label(meta.get("model_provider"))
        if not self._depth:
            self._log.describe(meta)
        base = obj(meta.get("history_base"))
        if base_id := label(base.get("thread_id")):
            self._history = self._history_of(base_id, count(base.get("end_ordinal_exclusive")) or 0)
        if thread.parent:
            parent = "" if thread.parent == self._log.session else thread.parent
            self.add(SubagentStart(at=self.at, key=key_of("subagent", thread.id), parent=parent, role=thread.role))
            # The start names no subagent, or the tracker would guess its tool call before the id comes.
            self.subagent, self.side = thread.id, thread.side

    def _history_of(self, thread: str, rows: int) -> _Items:
        """Return the history in another thread's first rows, from which a fork goes on without copying them."""
        base = Rollout(self._log, self._folder, self._depth + 1)
        for row in self._log.rows_of_thread(self._folder, thread) if self._depth < _MOST_FORKS_DEEP else ():
            if (count(row.get("ordinal")) or 0) >= rows:
                break
            base.read(row)  # its entries are the other thread's
        self._counted = base._counted
        return base._history if base._thread.id else _Items(lacks_base=True)

    def _input(self, item: Json) -> None:
        if self._has_usage():
            self.finish_call()
        self._is_answered, self._last_input_at = True, self.at
        self._keep(item)
        if (tool_id := label(item.get("call_id"))) and label(item.get("type")).endswith("_output"):
            text = tool_result(item.get("output", item.get("tools"))).captioned
            child = self._children.pop(tool_id, "")
            if text.startswith('{"agent_id"'):
                child = label((parse_object(text) or {}).get("agent_id"))
            self.add_after_call(ToolResult(at=self.at, key="", tool_id=tool_id, text=text, child=child))

    def _output(self, item: Json, about: Json) -> None:
        # A quick tool may end before the reply that asks for more tools has.
        reply_goes_on = _is_tool_call(item) and not (self._has_usage() or self._is_bare)
        if self._is_answered and not reply_goes_on:
            self.finish_call()
        call = self.open_call or self._begin_call()
        call.reply["output"].append(without(item, _BOOKKEEPING))
        if not self._has_usage():
            call.at = self.at
        if about.get("compaction_output") is True:
            call.side = COMPACTION
        self._keep(item)
        self._asked.add(label(item.get("call_id")))

    def _usage(self, usage: Json, about: Json) -> None:
        if self._has_usage():
            self.finish_call()
        call = self.open_call or self._begin_call()
        if not self._is_answered:
            call.at = self.at
        call.reply.update(id=about.get("response_id"), model=about.get("model"))
        call.reply.update(status="completed", usage=usage_as_sent(usage))
        self._is_answered = bool(call.reply["output"])

    def _has_usage(self) -> bool:
        return self.open_call is not None and "usage" in self.open_call.reply

    def _begin_call(self) -> Call:
        request = self._parameters | {"input": list(self._history.messages)}
        if self._instructions and not self._history.has_instructions:
            request["instructions"] = self._instructions
        started = min(self._last_input_at or self.at, self.at)
        call = Call(at=self.at, key="", started=started, first_output_at=self.at, api="responses", request=request)
        call.incomplete, call.unseen, call.provider = self._history.lack(self._instructions), _UNSEEN, self._provider
        call.reply["output"] = []
        if self._tier:  # The log has only what was asked for.
            request["service_tier"] = call.reply["service_tier"] = self._tier
        self.open_call, self._is_answered, self._has_failed = call, False, False
        return call

    def _keep(self, item: Json) -> None:
        history = self._history
        history.add(recurring(without(item, _BOOKKEEPING)))
        history.has_tools |= item.get("type") == "additional_tools"
        history.has_instructions |= any(part.get("text") == self._instructions for part in objects(item.get("content")))

    def _event(self, event: Json) -> None:
        match event.get("type"):
            case "task_started":
                self.finish_call()
                self._begin_turn(label(event.get("turn_id")))
            case "user_message":
                self._prompted(string(event.get("message")))
            case "item_completed":
                self._completed(obj(event.get("item")), event)
            case "token_count":
                if not self._has_records:
                    self._count(obj(event.get("info")))
                if (logged := obj(event.get("rate_limits"))) and (limits := self._limits.read(logged, self.at)):
                    self.add_after_call(limits)
            case "stream_error" | "error":
                self._add_failed_attempt(event)
            case "task_complete" | "turn_aborted":
                if event.get("error") and not self._has_failed:
                    self._add_failed_attempt(obj(event["error"]) or {"message": event["error"]})
                self.finish_call()
                failure = "the turn failed" if event.get("error") else ""
                failure = STOPPED if OWN_WORDS in as_text(event.get("error")) else failure
                error = "interrupted" if event["type"] == "turn_aborted" else failure
                self.add(TurnEnd(at=self.at, key="", text=string(event.get("last_agent_message")), error=error))
            case "thread_name_updated" if not (self._depth or self._is_copy or self._thread.parent):
                self._log.name = self._log.indexed_name or label(event.get("thread_name"))
            case "thread_settings_applied":  # It has all the settings, so no tier means the default.
                self._note_tier(obj(event.get("thread_settings")))
            case "thread_rolled_back":
                self._history.roll_back(count(event.get("num_turns")) or 0)

    def _add_failed_attempt(self, error: Json) -> None:
        """Add the call that an error tells of."""
        words = as_text(error.get("codex_error_info")) + as_text(error.get("message"))
        if OWN_WORDS in words:
            return
        if self._has_usage() or self._is_answered:
            self.finish_call()
        call = self.open_call or self._begin_call()
        if not call.reply["output"]:
            call.first_output_at, call.was_retried = None, True
        status = _STATUS.search(words)
        call.at, call.status = self.at, int(status[1]) if status else None
        call.error = f"HTTP {call.status}" if status else "the call failed"
        self.finish_call()
        self._has_failed = error.get("type") != "stream_error"  # which Codex retries

    def _note_tier(self, settings: Json) -> None:
        tier = label(settings.get("service_tier"))
        self._tier = "priority" if tier == "fast" else tier  # Fast mode is sent as that tier.

    def _begin_turn(self, turn: str) -> None:
        self._has_failed = False
        if turn:
            self._turn, self._in_turn, self._prompt, self._asked = turn, Counter(), "", set()
        if self._thread.is_fork and not self._thread.first_own_row and turn[14:15] == self._thread.id[14:15] == "7":
            self._is_copy = turn[_MILLISECONDS] < self._thread.id[_MILLISECONDS]

    def _prompted(self, text: str) -> None:
        """Add a prompt once, though some versions log it both as an event and as an item."""
        self.finish_call()
        if text != self._prompt or not self._turn:
            self._prompt = text
            self._history.prompts.append(max(0, len(self._history.messages) - 1))
            if not self._thread.parent:
                self.add(Prompt(at=self.at, key="", text=text, turn=self._turn))

    def _completed(self, item: Json, event: Json) -> None:
        item_id = label(item.get("id"))
        if item.get("type") == "UserMessage":
            self._prompted("\n".join(string(part.get("text")) for part in objects(item.get("content"))).strip())
        elif item.get("type") == "SubAgentActivity" and item.get("kind") == "started":
            self._children[item_id] = label(item.get("agent_thread_id"))
        elif item_id.startswith("exec-") and item_id not in self._asked and (inner := _inner_call(item, self.at)):
            began, ended = count(event.get("started_at_ms")), count(event.get("completed_at_ms"))
            inner.duration = max(0, ended - began) * 1000 if began and ended else None
            self.add_after_call(inner)

    def _count(self, info: Json) -> None:
        """Take new usage. The running total is logged repeatedly, and starts anew in some versions' resumed threads."""
        total, last = obj(info.get("total_token_usage")), obj(info.get("last_token_usage"))
        if total:
            is_new = total != self._counted
            last, self._counted = last or _growth(self._counted or {}, total), total
        else:  # Equal counts are then a repeat, unless a reply is waiting for its own.
            is_new = last != self._last_counted or (self.open_call is not None and not self._has_usage())
        self._last_counted = last or self._last_counted
        if is_new and (count(last.get("input_tokens")) or count(last.get("output_tokens"))):
            self._usage(last, {})

    def _compacted(self, summary: str, kept: list[Json]) -> None:
        if (call := self.open_call) and all(_is_part_of(summary, item) for item in call.reply["output"]):
            call.side = COMPACTION
        self.finish_call()
        self._history = _Items()
        for item in kept or [{"type": "message", "role": "user", "content": summary}]:
            self._keep(item)
        self.add(Compacted(at=self.at, key="", text=summary))


def _growth(before: Json, total: Json) -> Json:
    """Return what a running total has gained. One that has shrunk began anew."""
    gains = {name: (count(amount) or 0) - (count(before.get(name)) or 0) for name, amount in total.items()}
    return total if min(gains.values()) < 0 else gains


def _is_output(item: Json) -> bool:
    kind = label(item.get("type"))
    if kind.endswith("_output"):
        return item.get("execution") == "server"
    return kind in ("reasoning", "compaction") or kind.endswith("_call") or item.get("role") == "assistant"


def _is_tool_call(item: Json) -> bool:
    return label(item.get("type")).endswith("_call")


def _is_part_of(summary: str, item: Json) -> bool:
    if item.get("type") in ("reasoning", "compaction"):
        return True
    parts = objects(item.get("content"))
    return bool(parts) and all(summary.endswith(string(part.get("text")).strip()) for part in parts)


def _inner_call(item: Json, at: int) -> ToolResult | None:
    """Read a tool that code mode's script ran, under the name that hooks give it."""
    result = ToolResult(at=at, key="", tool_id=label(item.get("id")))
    match item.get("type"):
        case "CommandExecution":
            words, code = item.get("command"), item.get("exit_code")
            result.name, result.text = "Bash", string(item.get("aggregated_output"))
            result.arguments = {"command": words[-1] if isinstance(words, list) and words else words}
            result.error = f"exit code {code}" if isinstance(code, int) and code else ""
        case "FileChange":
            result.name, result.arguments = "apply_patch", {"changes": item.get("changes")}
            result.text = string(item.get("stdout")) + string(item.get("stderr"))
        case "McpToolCall":
            result.name = f"mcp__{label(item.get('server'))}__{label(item.get('tool'))}"
            result.arguments = read_arguments(item.get("arguments"))
            result.text = as_text(item.get("result") or item.get("error"))
        case _:
            return None
    if item.get("status") in ("failed", "declined"):
        result.error = result.error or "the tool failed"
    return result
