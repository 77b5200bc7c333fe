"""Reads one thread's rows in a Codex rollout. Checked against 0.63.0, 0.130.0 and 0.177.3."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from relay.apis.content import tool_result
from relay.apis.fields import read_arguments
from relay.hooks.common.logfiles import CUT_HISTORY, LONGEST_HISTORY, Rows, key_of, recurring
from relay.model.decisions import OWN_WORDS, STOPPED
from relay.model.entries import Call, Compacted, Entry, Prompt, SubagentStart, ToolResult, TurnEnd
from relay.model.observations import COMPACTION, FAILED_ATTEMPTS
from relay.util.jsonio import Json, as_text, count, label, obj, objects, parse_object, present, string

_UNSEEN = ("titles", FAILED_ATTEMPTS)
_BOOKKEEPING = "internal_chat_message_metadata_passthrough"

_PASSED_OVER = ("world_state", "inter_agent_communication_metadata", "retained_context", "session_state")
_MOST_FORKS_DEEP = 50
_MILLISECONDS = slice(0, 13)  # of a version 7 UUID


def _is_output(item: Json) -> bool:
    kind = label(item.get("type"))
    if kind.endswith("_output"):
        return item.get("execution") == "server"
    return kind in ("reasoning", "compaction") or kind.endswith("_call") or item.get("role") == "assistant"


@dataclass(slots=True)
class _Partial:
    call: Call
    outputs: list[Json] = field(default_factory=list)
    usage: Json | None = None
    is_answered: bool = False  # so any further output is the next call's
    after: list[Entry] = field(default_factory=list)  # what happened before its usage was logged


class CallFinder:
    """Finds the model calls among a thread's items. Its calls have no key yet.

    A call's request is the history when its first output came. Its usage follows its outputs, or in 0.63 comes before
    them.
    """

    def __init__(self) -> None:
        self.model = self.instructions = self.provider = ""
        self.parameters: Json = {}
        self._history: list[Json] = []
        self._is_cut = self._lacks_base = self._has_tools = self._has_instructions = False
        self._prompts: list[int] = []  # their places in the history
        self._last_input_at = 0
        self._partial: _Partial | None = None

    @property
    def partial_call(self) -> Call | None:
        return self._partial.call if self._partial else None

    def inherit(self, base: "CallFinder | None") -> None:
        """Take over the history of the thread from which a fork goes on."""
        self._lacks_base = base is None or base._lacks_base
        if base:
            self._history, self._prompts, self._is_cut = base._history, base._prompts, base._is_cut
            self._has_tools, self._has_instructions = base._has_tools, base._has_instructions

    def add_item(self, item: Json, at: int, *, compacts: bool = False) -> Iterator[Entry]:
        partial = self._partial
        if not _is_output(item):
            if partial and partial.usage is not None:
                yield from self.finish()
            elif partial:
                partial.is_answered = True
            self._last_input_at = at
        else:
            if partial and partial.is_answered and not self._awaits_usage(partial, item):
                yield from self.finish()
            partial = self._begin(at)
            partial.outputs.append(_bare(item))
            partial.call.at = at if partial.usage is None else partial.call.at
            partial.call.side = COMPACTION if compacts else partial.call.side
        self._keep(item)

    def _awaits_usage(self, partial: _Partial, item: Json) -> bool:
        """Tell whether the reply still goes on, since a quick tool may end before the reply that asks for more has."""
        return partial.usage is None and label(item.get("type")).endswith("_call")

    def add_usage(self, usage: Json, about: Json, at: int) -> Iterator[Entry]:
        if self._partial and self._partial.usage is not None:
            yield from self.finish()
        partial = self._begin(at)
        partial.usage = usage
        partial.call.at = partial.call.at if partial.is_answered else at
        partial.call.reply = {"id": about.get("response_id"), "model": about.get("model")}
        partial.is_answered = bool(partial.outputs)

    def after_call(self, entry: Entry) -> Iterator[Entry]:
        """Hold an entry until the open call is whole, since a tool's result must not come before the call."""
        if self._partial:
            self._partial.after.append(entry)
        else:
            yield entry

    def note_prompt(self) -> None:
        self._prompts.append(max(0, len(self._history) - 1))

    def roll_back(self, turns: int) -> None:
        if undone := self._prompts[-turns:] if turns else []:
            del self._history[undone[0] :], self._prompts[-turns:]

    def compact(self, summary: str, kept: list[Json] | None) -> Iterator[Entry]:
        if (partial := self._partial) and all(_is_part_of(summary, item) for item in partial.outputs):
            partial.call.side = COMPACTION
        yield from self.finish()
        self._history, self._prompts = [], []
        self._is_cut = self._lacks_base = self._has_tools = self._has_instructions = False
        for item in kept or [{"type": "message", "role": "user", "content": summary}]:
            self._keep(item)

    def pause(self) -> Iterator[Entry]:
        if self._partial and self._partial.outputs and self._partial.usage is not None:
            yield from self.finish()

    def finish(self) -> Iterator[Entry]:
        if (partial := self._partial) is None:
            return
        self._partial, call = None, partial.call
        call.reply |= {"output": partial.outputs}
        if partial.usage is not None:
            call.reply |= {"status": "completed", "usage": _as_sent(partial.usage)}
        self._last_input_at = max(self._last_input_at, call.at)
        yield call
        yield from partial.after

    def _begin(self, at: int) -> _Partial:
        if self._partial is None:
            request = {"model": self.model, **self.parameters, "input": list(self._history)}
            if self.instructions and not self._has_instructions:
                request["instructions"] = self.instructions
            started = min(self._last_input_at or at, at)
            call = Call(at=at, key="", started=started, first_output_at=at, api="responses", request=request)
            call.incomplete, call.unseen, call.provider = self._lack(), _UNSEEN, self.provider
            self._partial = _Partial(call)
        return self._partial

    def _lack(self) -> str:
        if self._is_cut:
            return CUT_HISTORY
        if self._lacks_base:
            return "the log that this thread was forked from is gone"
        if self._has_tools:
            return ""
        return f"this log has no {'' if self.instructions else 'system prompt or '}tool schemas"

    def _keep(self, item: Json) -> None:
        self._history.append(recurring(_bare(item)))
        self._has_tools |= item.get("type") == "additional_tools"
        self._has_instructions |= any(part.get("text") == self.instructions for part in objects(item.get("content")))
        if len(self._history) > LONGEST_HISTORY:
            self._history, self._prompts, self._is_cut = self._history[-LONGEST_HISTORY // 2 :], [], True


def _bare(item: Json) -> Json:
    return {key: value for key, value in item.items() if key != _BOOKKEEPING}


def _is_part_of(summary: str, item: Json) -> bool:
    if item.get("type") in ("reasoning", "compaction"):
        return True
    parts = objects(item.get("content"))
    return bool(parts) and all(summary.endswith(string(part.get("text")).strip()) for part in parts)


def _as_sent(usage: Json) -> Json:
    cached = {
        "cached_tokens": usage.get("cached_input_tokens"),
        "cache_write_tokens": usage.get("cache_write_input_tokens"),
    }
    return {
        "input_tokens": usage.get("input_tokens"),
        "input_tokens_details": cached,
        "output_tokens": usage.get("output_tokens"),
        "output_tokens_details": {"reasoning_tokens": usage.get("reasoning_output_tokens")},
    }


class Thread(NamedTuple):
    id: str = ""
    root: str = ""  # older versions name only the parent
    parent: str = ""
    role: str = ""
    side: str = ""  # Codex began it for a purpose of its own, such as a review
    project: str = ""
    version: str = ""
    provider: str = ""
    instructions: str = ""
    is_fork: bool = False
    first_own_row: int = 0  # those before it are copies
    base: str = ""  # the thread whose first `base_rows` rows a fork goes on from, without copying them
    base_rows: int = 0
    remote: str = ""
    branch: str = ""


def thread_of(meta: Json) -> Thread:
    source = obj(meta.get("source")).get("subagent")
    spawn = obj(obj(source).get("thread_spawn"))
    parent = label(meta.get("parent_thread_id") or spawn.get("parent_thread_id"))
    purpose = label(obj(source).get("other") or source) or "auxiliary"
    base = obj(meta.get("history_base"))
    return Thread(
        id=label(meta.get("id")),
        root=label(meta.get("session_id")),
        parent=parent,
        role=label(spawn.get("agent_path")).rpartition("/")[2] or label(spawn.get("agent_role")),
        side=purpose[:40] if parent and source and not spawn else "",
        project=label(meta.get("cwd")),
        version=label(meta.get("cli_version")),
        provider=label(meta.get("model_provider")),
        instructions=string(obj(meta.get("base_instructions")).get("text")),
        is_fork=bool(meta.get("forked_from_id")),
        first_own_row=count(meta.get("subagent_history_start_ordinal")) or 0,
        base=label(base.get("thread_id")),
        base_rows=count(base.get("end_ordinal_exclusive")) or 0,
        remote=label(obj(meta.get("git")).get("repository_url")),
        branch=label(obj(meta.get("git")).get("branch")),
    )


class Rollout(Rows):
    """Owns what is known of the thread's turn, and gives each entry its key."""

    def __init__(
        self,
        session: str,
        note: Callable[[Thread], None],
        rows_of_thread: Callable[[str], Iterator[Json]],
        depth: int = 0,
    ) -> None:
        super().__init__()
        self._rows_of_thread = rows_of_thread
        self._depth = depth
        self._session = session
        self._note = note
        self._calls = CallFinder()
        self._thread = Thread()
        self._lineage = ""  # a fork holds the first row of the thread that it copies
        self._turn = ""
        self._in_turn = Counter[str]()  # its entries, by kind
        self._is_copy = False
        self._prompt = ""  # until a call answers it
        self._counted: Json | None = None  # the last running total
        self._has_records = False  # of each call's usage, which the running totals only repeat
        self._asked: set[str] = set()
        self._children: dict[str, str] = {}  # by the call that spawned each

    def read(self, row: Json) -> Iterable[Entry] | None:
        payload, kind = obj(row.get("payload")), label(row.get("type"))
        if self._thread.first_own_row:
            self._is_copy = (count(row.get("ordinal")) or 0) < self._thread.first_own_row
        match kind:
            case "session_meta":
                return self._own(self._meta(payload))
            case "response_item":
                return self._own(self._item(payload, obj(row.get("metadata"))))
            case "event_msg":
                return self._own(self._event(payload))
            case "token_usage_record":
                self._has_records = True
                return self._own(self._calls.add_usage(obj(payload.get("usage")), payload, self.at))
            case "compacted":
                return self._own(self._compacted(payload))
            case "turn_context":
                self._calls.model = label(payload.get("model"))
                self._calls.parameters = present({"reasoning": present({"effort": label(payload.get("effort"))})})
                return ()
        return () if kind in _PASSED_OVER else None

    def pause(self, *, is_over: bool) -> Iterable[Entry]:
        return self._own(self._calls.finish() if is_over else self._calls.pause())

    @property
    def partial_call(self) -> Call | None:
        return self._calls.partial_call

    def _own(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        thread = self._thread
        for entry in self._with_endings(entries):
            self._in_turn[entry.kind] += 1
            usage = entry.reply.get("usage") if isinstance(entry, Call) else len(entry.text)
            entry.key = entry.key or key_of(self._turn or self._lineage, entry.kind, self._in_turn[entry.kind], usage)
            if self._is_copy or not entry.at:
                continue
            if not thread.side:
                entry.subagent = thread.id if thread.parent else ""
                yield entry
            elif isinstance(entry, Call):
                entry.side = thread.side
                yield entry

    def _with_endings(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Add the end of each turn, which versions whose turns have no id do not log."""
        for entry in entries:
            yield entry
            if isinstance(entry, Call):
                self._prompt = ""
                asks = any(label(item.get("type")).endswith("_call") for item in entry.reply["output"])
                if not (self._turn or entry.side or asks):
                    yield TurnEnd(at=entry.at, key="")

    def _meta(self, payload: Json) -> Iterator[Entry]:
        thread = thread_of(payload)
        self._lineage = thread.id
        if self._thread.id:
            return
        self._thread, self._calls.instructions, self._calls.provider = thread, thread.instructions, thread.provider
        self._note(thread)
        if thread.base:
            self._calls.inherit(self._calls_of_base(thread))
        if thread.parent:
            parent = "" if thread.parent == self._session else thread.parent
            yield SubagentStart(at=self.at, key=key_of("subagent", thread.id), parent=parent, role=thread.role)

    def _calls_of_base(self, fork: Thread) -> CallFinder | None:
        if self._depth >= _MOST_FORKS_DEEP:
            return None
        base = Rollout(self._session, lambda _: None, self._rows_of_thread, self._depth + 1)
        for row in self._rows_of_thread(fork.base):
            if (count(row.get("ordinal")) or 0) >= fork.base_rows:
                break
            deque(base.read(row) or (), maxlen=0)  # its entries are the other thread's
        return base._calls if base._thread.id else None

    def _item(self, item: Json, about: Json) -> Iterator[Entry]:
        yield from self._calls.add_item(item, self.at, compacts=about.get("compaction_output") is True)
        tool_id = label(item.get("call_id"))
        if _is_output(item):
            self._asked.add(tool_id)
        elif tool_id and label(item.get("type")).endswith("_output"):
            text = tool_result(item.get("output", item.get("tools"))).captioned
            child = self._children.pop(tool_id, "")
            if text.startswith('{"agent_id"'):
                child = label((parse_object(text) or {}).get("agent_id"))
            yield from self._calls.after_call(ToolResult(at=self.at, key="", tool_id=tool_id, text=text, child=child))

    def _event(self, event: Json) -> Iterator[Entry]:
        match event.get("type"):
            case "task_started":
                yield from self._calls.finish()
                self._begin_turn(label(event.get("turn_id")))
            case "user_message":
                yield from self._prompted(string(event.get("message")))
            case "item_completed":
                yield from self._completed(obj(event.get("item")), event)
            case "token_count" if not self._has_records:
                yield from self._count(obj(event.get("info")))
            case "task_complete" | "turn_aborted":
                yield from self._calls.finish()
                failure = "the turn failed" if event.get("error") else ""
                failure = STOPPED if OWN_WORDS in as_text(event.get("error")) else failure
                error = "interrupted" if event["type"] == "turn_aborted" else failure
                yield TurnEnd(at=self.at, key="", text=string(event.get("last_agent_message")), error=error)
            case "thread_rolled_back":
                self._calls.roll_back(count(event.get("num_turns")) or 0)

    def _begin_turn(self, turn: str) -> None:
        if turn:
            self._turn, self._in_turn, self._prompt, self._asked = turn, Counter(), "", set()
        if self._thread.is_fork and not self._thread.first_own_row and turn[14:15] == self._thread.id[14:15] == "7":
            self._is_copy = turn[_MILLISECONDS] < self._thread.id[_MILLISECONDS]

    def _prompted(self, text: str) -> Iterator[Entry]:
        """Yield a prompt once, though some versions log it both as an event and as an item."""
        yield from self._calls.finish()
        if text != self._prompt or not self._turn:
            self._prompt = text
            self._calls.note_prompt()
            if not self._thread.parent:
                yield Prompt(at=self.at, key="", text=text, turn=self._turn)

    def _completed(self, item: Json, event: Json) -> Iterator[Entry]:
        item_id = label(item.get("id"))
        if item.get("type") == "UserMessage":
            yield from self._prompted(
                "\n".join(string(part.get("text")) for part in objects(item.get("content"))).strip()
            )
        elif item.get("type") == "SubAgentActivity" and item.get("kind") == "started":
            self._children[item_id] = label(item.get("agent_thread_id"))
        elif item_id.startswith("exec-") and item_id not in self._asked and (inner := _inner_call(item, self.at)):
            began, ended = count(event.get("started_at_ms")), count(event.get("completed_at_ms"))
            inner.duration = max(0, ended - began) * 1000 if began and ended else None
            yield from self._calls.after_call(inner)

    def _count(self, info: Json) -> Iterator[Entry]:
        """Count new usage.

        The running total is logged repeatedly, and starts anew in some versions' resumed threads.
        """
        total, last = obj(info.get("total_token_usage")), obj(info.get("last_token_usage"))
        is_new, self._counted = total != self._counted, total
        if is_new and (count(last.get("input_tokens")) or count(last.get("output_tokens"))):
            yield from self._calls.add_usage(last, {}, self.at)

    def _compacted(self, payload: Json) -> Iterator[Entry]:
        summary = string(payload.get("message"))
        yield from self._calls.compact(summary, objects(payload.get("replacement_history")))
        yield Compacted(at=self.at, key="", text=summary)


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
