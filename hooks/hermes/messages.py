"""Rows of Hermes's `messages` table: their form in a request, and which of them are copies."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from relay.hooks.common.logfiles import recurring
from relay.hooks.hermes.adapter import Hermes
from relay.util.jsonio import Json, as_text, label, loads, objects, present, string

_STRUCTURED = "\0json:"
_LONGEST_HEAD = 20  # of the first messages, which a compaction keeps


def _parsed(text: str) -> Any:
    try:
        return loads(text)
    except ValueError:
        return text


class Row(NamedTuple):
    fields: Json
    message: Json  # as Chat Completions has it
    text: str
    identity: tuple[str, ...]  # a copy has the same, though its result may have been shortened

    @classmethod
    def of(cls, fields: Json) -> "Row":
        role, text, tool_id = (
            label(fields.get("role")),
            string(fields.get("content")),
            label(fields.get("tool_call_id")),
        )
        content = _parsed(text.removeprefix(_STRUCTURED)) if text.startswith(_STRUCTURED) else text
        if not isinstance(content, str):
            text = "\n".join(string(part.get("text")) for part in objects(content)).strip() or as_text(content)[:200]
        tools = objects(_parsed(string(fields.get("tool_calls"))))
        reasoning = string(fields.get("reasoning") or fields.get("reasoning_content"))
        rest = present({"tool_calls": tools, "tool_call_id": tool_id, "reasoning_content": reasoning})
        ids = [tool_id] if tool_id else [label(tool.get("id")) for tool in tools]
        return cls(fields, recurring({"role": role, "content": content} | rest), text, (role, *(ids or [text])))

    @property
    def role(self) -> str:
        return self.identity[0]

    @property
    def is_summary(self) -> bool:
        return self.role != "tool" and self.text.startswith(Hermes.compaction_prefixes)


def stretches(rows: Sequence[Row], earlier: Sequence[Row] = ()) -> Iterator[tuple[list[Row], list[Row]]]:
    """Each as the history that it begins with, and the rows that are new.

    A compaction writes the first messages again, then a summary, then the last ones. A branch begins with those that
    are `earlier`.
    """
    begins = _copied(rows, 0, earlier, 0)
    history = list(rows[:begins])
    for place in range(begins, len(rows)):
        if place < begins or not rows[place].is_summary:
            continue
        head = _head_length([*history, *rows[begins:place]], place - begins)
        new = list(rows[begins : place - head])
        yield history, new
        begins = _copied(rows, place + 1, [*history, *new], head)
        history = list(rows[place - head : begins])
    yield history, list(rows[begins:])


def _head_length(rows: list[Row], most: int) -> int:
    """How many of the last rows repeat the first."""
    identities = [row.identity for row in rows]
    lengths = range(min(most, _LONGEST_HEAD, len(rows) // 2), 0, -1)
    return next((length for length in lengths if identities[-length:] == identities[:length]), 0)


def _copied(rows: Sequence[Row], start: int, originals: Sequence[Row], skipped: int) -> int:
    """The end of the rows from `start` that come in the same order among the originals."""
    remaining = (row.identity for row in originals[skipped:])
    while start < len(rows) and rows[start].identity in remaining:
        start += 1
    return start
