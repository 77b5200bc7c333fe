"""Tells Claude Code's warm-ups from its subagents, where their files look alike.

From 2.0.42 to 2.0.55 at least, an agent's file may lack its prompt. Only the session's own transcript then shows
whether a tool began that agent.
"""

from collections.abc import Iterable, Iterator

from relay.hooks.claude.adapter import ClaudeCode
from relay.model.entries import Call, Entry, Prompt, SubagentStart, ToolResult, TurnEnd
from relay.util.jsonio import label

WARM_UP = "warm-up"


class Unprompted(Entry, kw_only=True):
    """The start of an agent that had no prompt, and whose first reply led to nothing. It is never stored."""


def with_warm_ups(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Make each unprompted agent a subagent if a tool may have begun it, and otherwise a side call."""
    delegating: set[str] = set()  # the tools that have yet to return
    named: set[str] = set()  # the agents that tools have left running
    warm_ups: set[str] = set()
    for entry in entries:
        if isinstance(entry, Unprompted):
            if delegating or entry.subagent in named:
                yield SubagentStart(at=entry.at, key=entry.key, subagent=entry.subagent)
            else:
                warm_ups.add(entry.subagent)
        elif entry.subagent not in warm_ups:
            if not entry.subagent:
                _note_delegation(entry, delegating, named)
            yield entry
        elif isinstance(entry, Call):
            entry.subagent, entry.side = "", WARM_UP
            yield entry


def _note_delegation(entry: Entry, delegating: set[str], named: set[str]) -> None:
    if isinstance(entry, Call):
        blocks = entry.reply.get("content", ())
        delegating.update(label(each.get("id")) for each in blocks if each.get("name") in ClaudeCode.spawning_tools)
    elif isinstance(entry, ToolResult):
        delegating.discard(entry.tool_id)
        named.add(entry.child)
    elif isinstance(entry, Prompt | TurnEnd):
        delegating.clear()
