"""Describes what an agent's own log tells, in terms that belong to no agent.

An entry is stored in a capture, so no field may be renamed, and a new one needs a default. Content goes in `text`,
`arguments`, `request` and `reply` alone: `metadata_only` keeps every other field as it is.
"""

from collections.abc import Sequence
from typing import ClassVar, TypedDict

from relay.util.jsonio import Json
from relay.util.structs import Struct


class Entry(Struct, kw_only=True):
    kind: ClassVar[str] = "unknown"
    at: int
    key: str  # the same wherever and whenever these rows are read, in a copy too
    subagent: str = ""
    text: str = ""

    @property
    def order(self) -> int:
        """Return the time that orders the entry among other files' entries, and among hooks."""
        return self.at


class Prompt(Entry, kw_only=True):
    kind = "prompt"
    turn: str = ""
    injected: bool = False
    is_mid_turn: bool = False  # it was typed while the agent worked, and that work goes on


class TurnEnd(Entry, kw_only=True):
    """The end of a turn, or of a subagent's work. Its text is the answer."""

    kind = "ending"
    error: str = ""


class Call(Entry, kw_only=True):
    """A model call, which ended at `at`. Its bodies are in the form of its API."""

    kind = "call"
    started: int
    first_output_at: int | None = None
    api: str
    request: Json
    reply: Json = {}
    status: int | None = None
    error: str = ""
    was_retried: bool = False  # at once, so most likely the provider turned it down
    is_in_a_total: bool = False  # which has its tokens
    is_output_partial: bool = False  # the reply's count of it is from the start of the stream
    side: str = ""
    upstream: str = ""
    provider: str = ""
    incomplete: str = ""
    unseen: Sequence[str] = ()  # the kinds of call that this log never holds

    @property
    def order(self) -> int:
        """Order a call by its first output, since its tools may start before its reply has ended."""
        return self.first_output_at or self.started


class ToolResult(Entry, kw_only=True):
    kind = "tool result"
    tool_id: str
    name: str = ""  # with `arguments` and `duration`, only for a tool that no model asked for
    arguments: Json = {}
    duration: int | None = None
    error: str = ""
    is_error_text: bool = False  # the text says why it failed
    child: str = ""
    child_since: int | None = None  # when that child began, if it has no log to tell of its start and its end


class SubagentStart(Entry, kw_only=True):
    """A subagent's start. Its text is its goal."""

    kind = "subagent"
    parent: str | None = None  # "" is the root agent
    role: str = ""
    tool_id: str = ""


class Compacted(Entry, kw_only=True):
    """A compaction of the history. Its text is the summary."""

    kind = "compaction"


class Total(Entry, kw_only=True):
    """The agent's own sum of one model's use, from the session's start."""

    kind = "total"
    model: str
    prompt_tokens: int  # with cache reads and writes
    completion_tokens: int
    cache_read: int = 0
    cache_write: int = 0
    calls: int = 0
    dollars: float | None = None
    counts_tokens: bool = False  # the log has them nowhere else. Otherwise it only prices the calls that it has.
    is_of_side_calls: bool = False
    upstream: str = ""
    provider: str = ""


class Window(TypedDict):
    """How much of a plan's allowance is used, in one period."""

    used_percent: float
    minutes: int | None
    resets_at: int | None  # in microseconds, as every time is


class Limits(Entry, kw_only=True):
    """The state of a plan's limits, which has changed since the log last told of it. It adds no span."""

    kind = "limits"
    name: str = ""  # of the allowance, since a plan may have several
    windows: Sequence[Window] = ()


class CorruptRows(Entry, kw_only=True):
    """Stands where rows could not be read."""

    kind = "damage"
    rows: int = 1


class Description(Entry, kw_only=True):
    """Tells only what every entry's capture does: the session's folder, branch and name."""

    kind = "description"


ENTRY_KINDS: dict[str, type[Entry]] = {
    each.kind: each
    for each in (Prompt, TurnEnd, Call, ToolResult, SubagentStart, Compacted, Total, Limits, CorruptRows, Description)
}
