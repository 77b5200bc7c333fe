"""Reads Hermes's own database of sessions. Checked against 0.13.0, 0.17.0 and 0.19.0, and the source of 0.21."""

import contextlib
import sqlite3
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from relay.hooks.common.conversation import CUT_HISTORY, History, recurring
from relay.hooks.common.logfiles import key_of
from relay.hooks.common.settings import read_dotenv
from relay.hooks.common.sqlite import is_database, snapshot
from relay.hooks.hermes.adapter import Hermes
from relay.hooks.hermes.calls import SIDE_CALLS
from relay.hooks.hermes.home import HermesConfig, find_home
from relay.hooks.hermes.places import DATABASE
from relay.hooks.hermes.plugin import relation
from relay.masking.known_secrets import credentials_in
from relay.model.decisions import OWN_WORDS, STOPPED
from relay.model.entries import Call, Compacted, Entry, Prompt, SubagentStart, ToolResult, Total, TurnEnd
from relay.model.observations import FAILED_ATTEMPTS
from relay.spec.logs import Log, Logs, Skipped
from relay.util.errors import RelayError
from relay.util.jsonio import Json, as_text, count, dumps_exact, label, loads, obj, objects, present, string, without
from relay.util.structs import Struct

_STRUCTURED = "\0json:"
_LONGEST_HEAD = 20  # of the first messages, which a compaction keeps

_LACKING = "Hermes keeps no tool schemas, and tokens only for the whole session"
_UNSEEN_BY_OLDER = (*SIDE_CALLS, FAILED_ATTEMPTS)
_TOKENS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "api_call_count")
_WITHIN_A_TURN = ("[Your active task list", "[System: ")
_STEERING = "OUT-OF-BAND USER MESSAGE"
_ROLES = ("user", "assistant", "tool", "system", "session_meta")
_LATEST = 1 << 36  # seconds

_BULKY = ("system_prompt", "origin_json")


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
        role, tool_id = label(fields.get("role")), label(fields.get("tool_call_id"))
        text = string(fields.get("content"))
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
    def at(self) -> int:
        return microseconds(self.fields.get("timestamp"))

    @property
    def mark(self) -> tuple[object, ...]:
        """Return what tells the row from another in its place.

        Keys are stored with no salt, even under `metadata_only`, so this has too little of a text to confirm a guess.
        """
        if self.role == "tool" and self.fields.get("tool_call_id"):  # Its result may be shortened later.
            return self.identity
        tools = objects(self.message.get("tool_calls"))
        said = dumps_exact([self.text, *(tool.get("function") for tool in tools)])
        return self.role, *(self.identity[1:] if tools else ()), len(said), zlib.crc32(said) % 251

    @property
    def is_undone(self) -> bool:
        """Tell whether /undo took the row back. A compaction sets rows aside too, but marks them."""
        return self.fields.get("active") == 0 and not self.fields.get("compacted")

    @property
    def is_summary(self) -> bool:
        return self.role != "tool" and self.text.startswith(Hermes.compaction_prefixes)


def stretches(rows: Sequence[Row], earlier: Sequence[Row] = ()) -> Iterator[tuple[list[Row], list[Row]]]:
    """Split rows at each compaction, into the history that a stretch begins with and the rows that are new.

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
    """Count how many of the last rows repeat the first."""
    identities = [row.identity for row in rows]
    lengths = range(min(most, _LONGEST_HEAD, len(rows) // 2), 0, -1)
    return next((length for length in lengths if identities[-length:] == identities[:length]), 0)


def _copied(rows: Sequence[Row], start: int, originals: Sequence[Row], skipped: int) -> int:
    """Return the end of the rows from `start` that come in the same order among the originals."""
    remaining = (row.identity for row in originals[skipped:])
    while start < len(rows) and rows[start].identity in remaining:
        start += 1
    return start


def microseconds(seconds: Any) -> int:
    return int(seconds * 1e6) if isinstance(seconds, int | float) and 0 < seconds < _LATEST else 0


class SessionTree(Struct, eq=False):
    """One agent's conversation. A compaction may go on in a new row of `sessions`."""

    sessions: list[Json] = []
    children: "list[SessionTree]" = []
    copies: "SessionTree | None" = None  # that it was branched from

    @property
    def id(self) -> str:
        return label(self.sessions[0]["id"])

    def all_sessions(self) -> Iterator[Json]:
        yield from self.sessions
        for child in self.children:
            yield from child.all_sessions()


class TreeReader:
    """Turns a conversation into entries. Hermes keeps tokens for each session and model, and for no single call."""

    def __init__(self, tree: SessionTree, connection: sqlite3.Connection, parent: str | None = None) -> None:
        """Read all that the conversation and its subagents said. `parent` is that of a subagent."""
        self._tree, self._parent = tree, parent
        self._subagent = "" if parent is None else tree.id
        self._at = microseconds(tree.sessions[0].get("started_at"))
        self._rows = _rows_of(tree, connection)
        self._earlier = _rows_of(tree.copies, connection) if tree.copies else []
        self._sessions = {row["id"]: row for row in tree.sessions}
        self._counted = {row["id"] for row in tree.sessions if _has_tokens(row)}
        self._systems = {each: _system_messages(each, connection) for each in self._sessions}
        self._children = [TreeReader(child, connection, self._subagent) for child in tree.children]
        self._goal = next((row.text for row in self._rows if row.role == "user"), "")
        self._is_working = False
        self._calls = 0
        self._early_totals: list[str] = []  # their keys

    def early_totals(self) -> list[str]:
        """Return the keys of the totals that count a call with no row yet. Hermes saves its counters first."""
        return [*self._early_totals, *(key for child in self._children for key in child.early_totals())]

    def entries(self, skipped: Skipped) -> Iterator[Entry]:
        """Yield the entries. A subagent follows its call, since some versions time a turn's rows at its end."""
        children = defaultdict[int | None, list[TreeReader]](list)
        for child in self._children:
            children[self._spawner_of(child)].append(child)
        if self._parent is not None:
            key = key_of("subagent", self._subagent)
            yield SubagentStart(at=self._at, key=key, subagent=self._subagent, parent=self._parent, text=self._goal)
        for row, entry in self._own_entries(skipped):
            entry.subagent = self._subagent
            yield entry
            for child in children.pop(id(row), ()):
                yield from child.entries(skipped)
        for child in (child for rest in children.values() for child in rest):
            yield from child.entries(skipped)
        yield from self._totals()

    def _spawner_of(self, child: "TreeReader") -> int | None:
        """Find the row that started a subagent: the first that delegates its goal, of those nearest to its start."""
        goal = as_text([child._goal[:200]])[2:-2]
        delegations = [(row, text) for row in self._rows if "tool_calls" in row.message and (text := _delegated(row))]
        fitting = [row for row, text in delegations if goal in text] or [row for row, _ in delegations]
        originals = {row.identity: row for row in reversed(fitting)}.values()
        return id(min(originals, key=lambda row: abs(row.at - child._at))) if originals else None

    def _own_entries(self, skipped: Skipped) -> Iterator[tuple[Row, Entry]]:
        before: tuple[object, ...] = ()
        seen, rows = Counter[tuple[object, ...]](), 0
        for kept, new in stretches(self._rows, self._earlier):
            history = History()
            history.add(*(row.message for row in kept))
            summary = next((row for row in kept if row.is_summary), None)
            if summary and rows:
                key = key_of(self._tree.id, "summary", summary.mark, rows)
                yield summary, Compacted(at=self._at, key=key, text=summary.text)
            undone = 0  # how many of the history's last messages were taken back
            for row in new:
                if undone and not row.is_undone:
                    del history.messages[-undone:]
                undone = undone + 1 if row.is_undone else 0
                # When Hermes rewrites a conversation, rows get new ids and times, and new rows take old places.
                pair = before, row.mark
                before = pair[1]
                seen[pair] += 1
                rows += 1
                key = key_of(self._tree.id, pair, seen[pair])
                yield from ((row, entry) for entry in self._entries_of(row, key, history))
                history.add(row.message)
                if row.role not in _ROLES:
                    skipped.unknown_rows[row.role[:40] or "untyped"] += 1

    def _entries_of(self, row: Row, key: str, history: History) -> Iterator[Entry]:
        before, self._at = self._at, max(self._at, row.at)
        finish_reason = row.fields.get("finish_reason")
        match row.role:
            case "user":
                if not (self._subagent or (self._is_working and row.text.startswith(_WITHIN_A_TURN))):
                    yield Prompt(at=self._at, key=key, text=row.text)
                self._is_working = True
            case "tool":
                yield ToolResult(at=self._at, key=key, tool_id=label(row.fields.get("tool_call_id")), text=row.text)
                if not self._subagent and (typed := _steering_in(row.text)):
                    yield Prompt(at=self._at, key=key_of("steering", key), text=typed, is_mid_turn=True)
            case "assistant" if row.text.startswith("Operation interrupted") and not finish_reason:
                yield self._end_turn(key, "interrupted")
            case "assistant" if row.text.startswith(OWN_WORDS):
                yield self._end_turn(key, STOPPED)
            case "assistant":
                yield self._call(row, key, history, before)
                if "tool_calls" not in row.message and finish_reason not in ("length", "incomplete"):
                    yield self._end_turn(key_of("after", key))

    def _end_turn(self, key: str, error: str = "") -> TurnEnd:
        self._is_working = False
        return TurnEnd(at=self._at, key=key, error=error)

    def _call(self, row: Row, key: str, history: History, started: int) -> Call:
        session = self._sessions[row.fields["session_id"]]
        self._calls += 1
        model = label(session.get("model"))
        choice = {"message": dict(row.message), "finish_reason": label(row.fields.get("finish_reason"))}
        return Call(
            at=self._at,
            key=key,
            started=started,
            api="chat",
            request={"model": model, "messages": self._systems[session["id"]] + history.messages},
            reply={"model": model, "choices": [choice]},
            is_in_a_total=session["id"] in self._counted,
            incomplete=CUT_HISTORY if history.is_cut else _LACKING,
            unseen=(FAILED_ATTEMPTS,) if session["usage"] else _UNSEEN_BY_OLDER,
        )

    def _totals(self) -> Iterator[Total]:
        """Yield the tokens of each model. Before 0.19, a session's own row has all that is kept."""
        groups: defaultdict[tuple[str, bool], list[Json]] = defaultdict(list)
        for session in self._tree.sessions:
            for used in _usage_of(session):
                groups[label(used.get("model")), bool(used.get("task"))].append(used)
        main = [row for (_, is_side), rows in groups.items() if not is_side for row in rows]
        is_early = sum(count(row.get("api_call_count")) or 0 for row in main) > self._calls and any(
            not 0 < microseconds(row.get("last_seen")) <= self._at for row in main
        )
        for (model, is_side), rows in sorted(groups.items(), key=lambda group: group[0][1]):
            sums = [sum(count(row.get(name)) or 0 for row in rows) for name in _TOKENS]
            fresh, read, written, output, calls = sums
            key = key_of(self._tree.id, model, is_side, sums)
            if is_early and not is_side:
                self._early_totals.append(key := key_of(key, self._calls))
            yield Total(
                at=max(self._at, *(microseconds(row.get("last_seen")) for row in rows)),
                key=key,
                subagent=self._subagent,
                model=model,
                prompt_tokens=fresh + read + written,
                completion_tokens=output,
                cache_read=read,
                cache_write=written,
                calls=calls,
                dollars=sum(map(_dollars, rows)) or None,
                counts_tokens=True,
                is_of_side_calls=is_side,
                upstream=label(rows[-1].get("billing_base_url")),
                provider=label(rows[-1].get("billing_provider")),
            )


def _rows_of(tree: SessionTree, connection: sqlite3.Connection) -> list[Row]:
    query = "SELECT * FROM messages WHERE session_id = ? ORDER BY id"
    return [Row.of(fields) for session in tree.sessions for fields in connection.execute(query, (session["id"],))]


def _system_messages(session: str, connection: sqlite3.Connection) -> list[Json]:
    row = connection.execute("SELECT * FROM sessions WHERE id = ?", (session,)).fetchone() or {}
    prompt = row.get("system_prompt")
    if digest := row.get("system_prompt_hash"):  # since 0.20, each distinct prompt is kept once
        shared = connection.execute("SELECT prompt FROM system_prompts WHERE hash = ?", (digest,)).fetchone()
        prompt = shared["prompt"] if shared else prompt
    return [recurring({"role": "system", "content": prompt})] if string(prompt) else []


def _usage_of(session: Json) -> list[Json]:
    """Return a session's usage. If it began under an older Hermes, its own row has more than its models' rows."""
    rows: list[Json] = session["usage"]
    main = [row for row in rows if not row.get("task")]
    rest = {name: (count(session.get(name)) or 0) - sum(count(row.get(name)) or 0 for row in main) for name in _TOKENS}
    if not any(amount > 0 for amount in rest.values()):
        return rows
    dollars = max(0, _dollars(session) - sum(map(_dollars, main)))
    return [session | rest | {"actual_cost_usd": dollars, "estimated_cost_usd": None}, *rows]


def _has_tokens(session: Json) -> bool:
    """Tell whether Hermes counted a session's own calls. It leaves zeros where the provider gave no usage."""
    main = (row for row in _usage_of(session) if not row.get("task"))
    return any(count(row.get(name)) for row in main for name in _TOKENS if name.endswith("_tokens"))


def _dollars(row: Json) -> float:
    figures = (row.get(name) for name in ("actual_cost_usd", "estimated_cost_usd"))
    return next((figure for figure in figures if figure and count(figure) is not None), 0)


def _steering_in(result: str) -> str:
    """Return what the user typed with /steer, which Hermes 0.19.0 appends to a tool's result."""
    if not result.endswith(f"[/{_STEERING}]"):
        return ""
    _, opening, rest = result.removesuffix(f"[/{_STEERING}]").rpartition(f"[{_STEERING}")
    return rest.partition("\n")[2].strip() if opening else ""


def _delegated(row: Row) -> str:
    functions = (obj(tool.get("function")) for tool in objects(row.message.get("tool_calls")))
    return " ".join(as_text(each.get("arguments")) for each in functions if each.get("name") == "delegate_task")


class HermesLogs(Logs):
    def usual_files(self, environment: Mapping[str, str]) -> Iterator[Path]:
        root = find_home(environment, ["--profile", "default"])
        yield from (path for path in (root / DATABASE, *root.glob(f"profiles/*/{DATABASE}")) if path.exists())

    def may_be_log(self, path: Path) -> bool:
        return path.name == DATABASE

    def find(self, files: Sequence[Path], skipped: Skipped) -> Iterator[Log]:
        for path in filter(is_database, files):
            try:
                with snapshot(path) as connection:
                    sessions = _sessions_in(connection)
            except sqlite3.Error as error:
                skipped.files[path] = f"it is no database of Hermes's that can be read: {error}"
            else:
                skipped.empty.add(path)
                yield from (HermesLog(path, root, skipped) for root in _trees(sessions))

    def credentials(self, log: Log, environment: Mapping[str, str]) -> Iterator[str]:
        for home in {find_home(environment), log.files[0].parent}:
            yield from _credentials_of(home)


@lru_cache(maxsize=64)
def _credentials_of(home: Path) -> list[str]:
    found = credentials_in(read_dotenv(home / ".env"))
    with contextlib.suppress(RelayError):  # Hermes could not have used it either
        found += HermesConfig(home / "config.yaml").credentials()
    return found


def _sessions_in(connection: sqlite3.Connection) -> list[Json]:
    """Return the rows of `sessions`, each with its `usage` by model, and the `progress` of its messages."""
    query = "SELECT session_id, count(*) AS rows, max(timestamp) AS at FROM messages GROUP BY session_id"
    progress = {row["session_id"]: row for row in connection.execute(query)}
    usage: defaultdict[str, list[Json]] = defaultdict(list)
    if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'session_model_usage'").fetchone():
        for row in connection.execute("SELECT * FROM session_model_usage"):
            usage[row["session_id"]].append(row)
    return [
        without(row, *_BULKY) | {"usage": usage[row["id"]], "progress": progress.get(row["id"], {})}
        for row in connection.execute("SELECT * FROM sessions ORDER BY started_at")
        if label(row.get("id"))
    ]


def _trees(sessions: list[Json]) -> list[SessionTree]:
    """Group rows into trees. A row's parent may have delegated to it, been compacted into it, or been branched."""
    roots: list[SessionTree] = []
    known: dict[str, tuple[Json, SessionTree]] = {}
    for row in sessions:
        parent, parents_tree = known.get(row.get("parent_session_id") or "", ({}, None))
        kind = relation(row, parent)
        tree = parents_tree if parents_tree and kind == "compression" else SessionTree()
        tree.sessions.append(row)
        if parents_tree and kind == "delegated":
            parents_tree.children.append(tree)
        elif tree is not parents_tree:
            tree.copies = parents_tree if kind == "branched" else None
            roots.append(tree)
        known[row["id"]] = row, tree
    return roots


class HermesLog(Log):
    def __init__(self, path: Path, root: SessionTree, skipped: Skipped) -> None:
        self._root, self.skipped = root, skipped
        self.session, self.files = root.id, [path]
        self._early_totals: list[str] = []
        self.aliases = [label(row["id"]) for row in root.sessions[1:]]
        self.project = next(filter(None, (label(row.get("cwd")) for row in root.sessions)), "")
        for row in root.sessions:
            self.branch = label(row.get("git_branch")) or self.branch
            self.name = label(row.get("title")) or self.name

    def stamp(self) -> str:
        return key_of(repr(list(self._root.all_sessions())))

    def opened_at(self) -> int | None:
        has_messages = any(row["progress"] for row in self._root.all_sessions())
        return (microseconds(self._root.sessions[0].get("started_at")) or None) if has_messages else None

    def active_at(self) -> int:
        return max(microseconds(row["progress"].get("at")) for row in self._root.all_sessions())

    def entries(self, *, is_over: bool) -> Iterator[Entry]:
        try:
            with snapshot(self.files[0]) as connection:
                reader = TreeReader(self._root, connection)
        except sqlite3.Error as error:
            self.skipped.files[self.files[0]] = f"session {self.session} cannot be read: {error}"
        else:
            yield from reader.entries(self.skipped)
            self._early_totals = reader.early_totals()

    def provisional(self) -> dict[str, int]:
        return dict.fromkeys(self._early_totals, 0)
