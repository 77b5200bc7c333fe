"""The requests that a transcript's rows stand for.

Claude Code 2.1.358 logs each request as hashes of its messages. A message that no other row holds has a row of its own.
The rest are replies and tool results, which hash as their rows do once merged. Earlier versions log no request, so
theirs are the conversation so far.
"""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from relay.hooks.common.logfiles import CUT_HISTORY, LONGEST_HISTORY, recurring
from relay.util.jsonio import Json, count, label, obj, objects

_NO_REQUEST = "this version's log has no system prompt or tool schemas"
_KEPT_BY_COMPACTION = 100  # at most
_LACKING = "the log lacks a part of this request"


class Sent(NamedTuple):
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


class History:
    """Owns one conversation's messages, since its last compaction."""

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
        self._settle()
        self._said, self._is_cut, self._unhashed = [], False, self._unhashed[-_KEPT_BY_COMPACTION:]
        self._before_compaction, self._by_hash = self._by_hash, {}

    def so_far(self, model: str) -> Sent:
        self._settle()
        return Sent({"model": model, "messages": list(self._said)}, CUT_HISTORY if self._is_cut else _NO_REQUEST)

    def sent(self, row: Json) -> Sent:
        """Of an `api-request` row."""
        self._settle()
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
            return Sent(body, CUT_HISTORY if len(self._hashes) > LONGEST_HISTORY else _LACKING)
        for marker in objects(row.get("cacheControl")):
            if isinstance(path := marker.get("path"), list):
                body = _with_marker(body, path[:6], marker.get("value"))
        return Sent(body)

    def _settle(self) -> None:
        settled = [message.merged() for message in self._open]
        self._said += settled
        self._unhashed += settled
        self._open = []
        if len(self._said) > LONGEST_HISTORY:
            self._said, self._is_cut = self._said[-LONGEST_HISTORY // 2 :], True
            del self._unhashed[: -LONGEST_HISTORY // 2]

    def _resolve(self, tail: list[str]) -> None:
        """Where Claude Code has merged rows in a way that we do not know, the rows themselves stand in."""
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
    """A copy of only what is on the path, since other requests hold the same messages."""
    if not path:
        return {**value, "cache_control": marker} if isinstance(value, dict) else value
    step, rest = path[0], path[1:]
    if isinstance(value, dict) and isinstance(step, str) and step in value:
        return {**value, step: _with_marker(value[step], rest, marker)}
    if isinstance(value, list) and isinstance(step, int) and 0 <= step < len(value):
        return [*value[:step], _with_marker(value[step], rest, marker), *value[step + 1 :]]
    return value
