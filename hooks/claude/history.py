"""Rebuilds the requests of one of Claude Code's conversations from its transcript's rows."""

import hashlib
import json
from typing import Any

from relay.hooks.common.conversation import CUT_HISTORY, LONGEST_HISTORY, History, recurring
from relay.util.jsonio import Json, count, label, obj, objects, without

_NO_REQUEST = "this version's log has no system prompt or tool schemas"
_LACKING = "the log lacks a part of this request"
_MOST_BLOCKS = 1 << 32  # A place is one number, since there is one for each row.
_KEPT_BY_COMPACTION = 100  # messages, at most


def blocks_of(content: Any) -> list[Json]:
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
        self._blocks = 0  # how many the conversation has
        self._left_behind: list[list[Json]] = []  # the conversation as it was before each rewind
        self._places: dict[str, int] = {}  # by each row's id, the number of rewinds and of blocks when it was read

    @property
    def has_requests(self) -> bool:
        return bool(self._hashes)

    @property
    def _place(self) -> int:
        return len(self._left_behind) * _MOST_BLOCKS + self._blocks

    def has_row(self, row_id: str) -> bool:
        return row_id in self._places

    def note_row(self, row_id: str) -> None:
        """Remember how the conversation stands after a row, since a later prompt may go on from there."""
        if row_id:
            self._places[row_id] = self._place

    def rewind_to(self, row_id: str | None) -> None:
        """Drop what came after a row, or everything for None. An unknown row changes nothing."""
        place = 0 if row_id is None else self._places.get(row_id)
        if place is None or place == self._place or self._said.is_cut:
            return
        self._close_open()
        self._left_behind.append(self._said.messages)
        rewinds, blocks = divmod(place, _MOST_BLOCKS)
        self._said.messages = _first_blocks(self._left_behind[rewinds], blocks)
        self._blocks = sum(len(message["content"]) for message in self._said.messages)
        if row_id:
            self._places[row_id] = self._place

    def add(self, role: str, message_id: str, blocks: list[Json]) -> None:
        """Add a row's blocks to its message. A tool's result may come between two rows of the reply."""
        self._blocks += len(blocks)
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
        self._blocks, self._left_behind, self._places = 0, [], {}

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


def _first_blocks(messages: list[Json], blocks: int) -> list[Json]:
    """Return the messages that hold so many blocks. A reply stays whole, and so do the results of its tools."""
    kept: list[Json] = []
    for message in messages:
        content = message["content"]
        if message["role"] == "user" and blocks < len(content):
            start = [each for place, each in enumerate(content) if place < blocks or each.get("type") == "tool_result"]
            return [*kept, recurring({"role": "user", "content": start})] if start else kept
        if blocks <= 0:
            break
        kept.append(message)
        blocks -= len(content)
    return kept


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
