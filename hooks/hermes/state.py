"""Reads Hermes's own database of sessions. Checked against 0.13.0, 0.17.0 and 0.19.0, and the source of 0.21."""

import contextlib
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from relay.hooks.common.dotenv import read_dotenv
from relay.hooks.common.jsonl import open_regular
from relay.hooks.common.logfiles import key_of
from relay.hooks.hermes.conversation import SessionTree, TreeReader, microseconds
from relay.hooks.hermes.home import HermesConfig, find_home
from relay.masking.known_secrets import credentials_in
from relay.model.entries import Entry
from relay.spec.logs import Log, Logs, Skipped
from relay.util.errors import RelayError
from relay.util.jsonio import Json, label, parse_object, string

_NAME = "state.db"
_MARKERS = {"_branched_from": "branched", "_delegate_from": "delegated", "_reset_from": "reset"}
_BULKY = ("system_prompt", "origin_json")


class HermesLogs(Logs):
    def usual_files(self, environment: Mapping[str, str]) -> Iterator[Path]:
        root = find_home(environment, ["--profile", "default"])
        yield from (path for path in (root / _NAME, *root.glob(f"profiles/*/{_NAME}")) if path.exists())

    def may_be_log(self, path: Path) -> bool:
        return path.name == _NAME

    def find(self, files: Sequence[Path], skipped: Skipped) -> Iterator[Log]:
        for path in filter(_is_sqlite, files):
            state = _State(path, skipped)
            try:
                roots = state.roots()
            except sqlite3.Error as error:
                skipped.files[path] = f"it is no database of Hermes's that can be read: {error}"
            else:
                skipped.empty.add(path)
                yield from (HermesLog(state, root) for root in roots)

    def credentials(self, log: Log, environment: Mapping[str, str]) -> Iterator[str]:
        for home in {find_home(environment), log.files[0].parent}:
            yield from _credentials_of(home)


@lru_cache(maxsize=64)
def _credentials_of(home: Path) -> list[str]:
    found = credentials_in(read_dotenv(home / ".env"))
    with contextlib.suppress(RelayError):  # Hermes could not have used it either
        found += HermesConfig(home / "config.yaml").credentials()
    return found


def _is_sqlite(path: Path) -> bool:
    with contextlib.suppress(OSError), open_regular(path) as file:
        return file.read(16) == b"SQLite format 3\0"
    return False


@dataclass
class _State:
    path: Path
    skipped: Skipped
    progress: dict[str, Json] = field(default_factory=dict)  # of each session's messages

    @contextlib.contextmanager
    def opened(self) -> Iterator[sqlite3.Connection]:
        """Open the database. If no Hermes has it open, even a read-only connection would leave two files beside it."""
        mode = "mode=ro" if Path(f"{self.path}-wal").exists() else "immutable=1"
        with contextlib.closing(sqlite3.connect(f"{self.path.absolute().as_uri()}?{mode}", uri=True)) as connection:
            connection.row_factory = lambda cursor, row: dict(zip((c[0] for c in cursor.description), row, strict=True))
            connection.text_factory = lambda data: data.decode(errors="replace")
            connection.execute("BEGIN")  # one view of what Hermes may be adding to
            yield connection

    def roots(self) -> list[SessionTree]:
        with self.opened() as connection:
            rows = connection.execute("SELECT * FROM sessions ORDER BY started_at")
            sessions = [{key: value for key, value in row.items() if key not in _BULKY} for row in rows]
            query = "SELECT session_id, count(*) AS rows, max(timestamp) AS at FROM messages GROUP BY session_id"
            self.progress = {row["session_id"]: row for row in connection.execute(query)}
            usage = _usage_in(connection)
        return _threads(sessions, usage)


def _usage_in(connection: sqlite3.Connection) -> dict[str, list[Json]]:
    by_session: defaultdict[str, list[Json]] = defaultdict(list)
    if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'session_model_usage'").fetchone():
        for row in connection.execute("SELECT * FROM session_model_usage"):
            by_session[row["session_id"]].append(row)
    return by_session


def _threads(sessions: list[Json], usage: Mapping[str, list[Json]]) -> list[SessionTree]:
    """Group rows into trees. A row's parent may have delegated to it, been compacted into it, or been branched."""
    roots: list[SessionTree] = []
    known: dict[str, tuple[Json, SessionTree]] = {}
    for row in (each for each in sessions if label(each.get("id"))):
        parent, parents_thread = known.get(row.get("parent_session_id") or "", ({}, None))
        relation = _relation(row, parent)
        thread = parents_thread if parents_thread and relation == "compression" else SessionTree()
        thread.sessions.append(row | {"usage": usage.get(row["id"], [])})
        if parents_thread and relation == "delegated":
            parents_thread.children.append(thread)
        elif thread is not parents_thread:
            thread.copies = parents_thread if relation == "branched" else None
            roots.append(thread)
        known[row["id"]] = row, thread
    return roots


def _relation(row: Json, parent: Json) -> str:
    config = parse_object(string(row.get("model_config"))) or {}
    for marker, relation in _MARKERS.items():
        # A compaction's row inherits its parent's markers, which then name another row.
        if marker in config and config[marker] == row.get("parent_session_id"):
            return relation
    ended = microseconds(parent.get("ended_at"))
    began_within = not ended or microseconds(row.get("started_at")) < ended
    if row.get("source") == "subagent" and parent.get("source") != "subagent":
        return "delegated"
    return "delegated" if began_within else label(parent.get("end_reason"))


class HermesLog(Log):
    def __init__(self, state: _State, root: SessionTree) -> None:
        self._state, self._root = state, root
        self.session, self.files = root.id, [state.path]
        self.aliases = [label(row["id"]) for row in root.sessions[1:]]
        self.project = next(filter(None, (label(row.get("cwd")) for row in root.sessions)), "")
        for row in root.sessions:
            self.branch = label(row.get("git_branch")) or self.branch
            self.name = label(row.get("title")) or self.name

    def _progress(self) -> list[Json]:
        return [self._state.progress.get(row["id"], {}) for row in self._root.all_sessions()]

    def stamp(self) -> str:
        return key_of(repr((self._progress(), list(self._root.all_sessions()))))

    def opened_at(self) -> int | None:
        return (microseconds(self._root.sessions[0].get("started_at")) or None) if any(self._progress()) else None

    def active_at(self) -> int:
        return max(microseconds(each.get("at")) for each in self._progress())

    def entries(self, *, is_over: bool) -> Iterator[Entry]:
        try:
            with self._state.opened() as connection:
                read = {row["id"]: _read(connection, row["id"]) for row in self._root.all_sessions(with_copied=True)}
        except sqlite3.Error as error:
            self._state.skipped.files[self._state.path] = f"session {self.session} cannot be read: {error}"
            return
        yield from TreeReader(self._root, read, self._state.skipped).entries()


def _read(connection: sqlite3.Connection, session: str) -> tuple[str, list[Json]]:
    """Return a session's system prompt and its messages."""
    row = connection.execute("SELECT * FROM sessions WHERE id = ?", (session,)).fetchone() or {}
    messages = connection.execute("SELECT * FROM messages WHERE session_id = ? ORDER BY id", (session,)).fetchall()
    prompt = row.get("system_prompt")
    if digest := row.get("system_prompt_hash"):  # since 0.20, each distinct prompt is kept once
        shared = connection.execute("SELECT prompt FROM system_prompts WHERE hash = ?", (digest,)).fetchone()
        prompt = shared["prompt"] if shared else prompt
    return string(prompt), messages
