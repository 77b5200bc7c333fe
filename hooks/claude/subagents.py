"""Reads the subagents that Claude Code logs in their parent's file, and those that only a tool's result tells of."""

from collections.abc import Iterable

from relay.hooks.claude.history import blocks_of
from relay.hooks.claude.prompts import text_of
from relay.hooks.claude.replies import asks_for_tools
from relay.hooks.claude.transcript import Transcript
from relay.hooks.common.jsonl import time_of
from relay.model.entries import Entry, ToolResult
from relay.spec.logs import Log
from relay.util.jsonio import Json, label, obj, string

CHILD = "agent-"  # The name of a subagent's file begins so.
_UNLOGGED = "calls of subagents whose logs are gone"


class TranscriptWithSubagents(Transcript):
    """Reads a file's own conversation, and hands each subagent's rows to a reader of its own."""

    def __init__(
        self, log: Log, subagent: str = "", side: str = "", meta: Json | None = None, forked_at: int = 0
    ) -> None:
        super().__init__(log, subagent, side, meta, forked_at)
        self._children: dict[str, Transcript | None] = {}  # those in these rows, and None for one with its own file
        self._child_of: dict[str, str] = {}  # by the id of each of its rows, or of the tool that began it
        self._busy_children: dict[str, Transcript] = {}  # those that may have a call open

    def read(self, row: Json) -> Iterable[Entry] | None:
        if row.get("type") != "progress" or self.side:
            return super().read(row)
        self._read_retold(row)
        return self.take()

    def read_message(self, row: Json) -> None:
        if row.get("isSidechain") and not self.subagent:
            self._read_sidechain(row)
            return
        super().read_message(row)
        if row.get("subtype") == "compact_boundary":
            self._children, self._child_of = {**self._busy_children}, {}

    def pause(self, *, is_over: bool) -> list[Entry]:
        self._finish_children(is_over=is_over)
        return super().pause(is_over=is_over)

    def _add_result(self, result: ToolResult) -> None:
        self._finish_children(is_over=False)
        self._end_child(result)
        super()._add_result(result)

    def _begin_reply(self, row: Json, message_id: str) -> None:
        for child in self._busy_children.values():
            if not child.side:  # Its parent waited for it, though its last reply may have no stop reason.
                child.finish_call()
        self._finish_children(is_over=False)
        super()._begin_reply(row, message_id)

    def _read_sidechain(self, row: Json) -> None:
        """Read a subagent's row, which version 1 logs among the session's own."""
        row_id = label(row.get("uuid"))
        agent = label(row.get("agentId")) or self._child_of.get(label(row.get("parentUuid"))) or row_id
        self._child_of[row_id] = agent
        child = self._children[agent] = self._children.get(agent) or Transcript(self._log, agent)
        self._read_of_child(child, row, self.at)

    def _read_retold(self, row: Json) -> None:
        """Read a subagent's row that 2.1.38 retells as progress. That is its only record if its own file is missing."""
        data, tool_id = obj(row.get("data")), label(row.get("parentToolUseID"))
        retold = obj(data.get("message"))
        if retold.get("type") not in ("user", "assistant"):
            return
        agent = label(data.get("agentId")) or (tool_id if len(self._log.files) == 1 else "")
        if agent and agent not in self._children:
            has_file = self._has_file_of(agent)
            self._children[agent] = None if has_file else Transcript(self._log, agent, meta={"toolUseId": tool_id})
        if child := self._children.get(agent):
            self._child_of[tool_id] = agent
            at = time_of(retold.get("timestamp")) or self.at
            if not child.has_begun:
                child.at, child.own_since = at, self.own_since
                child.begin_subagent(string(data.get("prompt")) or _text_of_prompt(retold))
            self._read_of_child(child, retold, at)

    def _has_file_of(self, agent: str) -> bool:
        name = f"{CHILD}{agent}.jsonl"
        return any(path.name == name for path in self._log.files)

    def _read_of_child(self, child: Transcript, row: Json, at: int) -> None:
        child.at, child.own_since = at, self.own_since
        child.read_message(row)
        self._busy_children[child.subagent] = child
        self._take_from(child)

    def _take_from(self, child: Transcript) -> None:
        for entry in child.take():
            self.add_after_call(entry)  # The open call may be the one that began this subagent.

    def _finish_children(self, *, is_over: bool) -> None:
        for agent, child in list(self._busy_children.items()):
            if is_over:
                child.finish_call()
            elif child.open_call and not asks_for_tools(child.open_call.reply or {"content": []}):
                child.finish_if_whole()
            self._take_from(child)
            if not child.open_call:
                del self._busy_children[agent]

    def _end_child(self, result: ToolResult) -> None:
        """Let a result end its subagent, if that has no file. It may be all that the log has of that subagent."""
        result.child = self._child_of.pop(result.tool_id, result.child)
        if not result.child:
            return
        self._busy_children.pop(result.child, None)
        if child := self._children.pop(result.child, None):
            child.finish_call()
            self._take_from(child)
        if child or not self._has_file_of(result.child):
            result.child_since = self.open_call.at if self.open_call else result.at
            if self.open_call and not (child and child.has_answered) and _UNLOGGED not in self.open_call.unseen:
                self.open_call.unseen = (*self.open_call.unseen, _UNLOGGED)


def _text_of_prompt(row: Json) -> str:
    return text_of(blocks_of(obj(row.get("message")).get("content"))) if row.get("type") == "user" else ""
