"""Finds Codex's rollouts, and groups them into sessions."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path

from relay.hooks.codex.config import credentials_of, home_of
from relay.hooks.codex.rollout import Rollout, Thread, thread_of
from relay.hooks.common.jsonl import first_rows, is_within
from relay.hooks.common.logfiles import FileLog, Rows, logs_named_by
from relay.spec.logs import Log, Logs, Skipped
from relay.util.jsonio import Json, label, obj

_FOLDERS = ("sessions", "archived_sessions")
_ROLLOUTS = "rollout-*.jsonl*"
_PLAIN = re.compile(r"[\w-]+")


class CodexLogs(Logs):
    named_by = staticmethod(logs_named_by)

    def usual_files(self, environment: Mapping[str, str]) -> Iterator[Path]:
        for name in _FOLDERS:
            yield from filter(self.may_be_log, (home_of(environment) / name).rglob(_ROLLOUTS))

    def may_be_log(self, path: Path) -> bool:
        return path.name.endswith((".jsonl", ".jsonl.zst"))

    def find(self, files: Sequence[Path], skipped: Skipped) -> Iterator[Log]:
        threads = {path: thread for path in files if (thread := _thread_in(path))}
        given = set(threads)
        for path in self._relatives(given) - given:
            if thread := _thread_in(path):
                threads[path] = thread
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
    def rows_of(self, path: Path) -> Rows:
        return Rollout(self.session, self._describe, partial(self._rows_of_thread, path.parent))

    def _rows_of_thread(self, near: Path, thread: str) -> Iterator[Json]:
        trees = [tree.with_name(name) for tree in _trees_over(near) for name in _FOLDERS]
        name = f"rollout-*{thread}.jsonl*"
        found = chain(near.glob(name), *(tree.rglob(name) for tree in trees)) if _PLAIN.fullmatch(thread) else ()
        allowed = (path for path in found if not self._within or is_within(path, self._within))
        return chain.from_iterable(map(first_rows, islice(allowed, 1)))

    def _describe(self, meta: Json) -> None:
        self.project = self.project or label(meta.get("cwd"))
        self.version = self.version or label(meta.get("cli_version"))
        self.remote = self.remote or label(obj(meta.get("git")).get("repository_url"))
        self.branch = self.branch or label(obj(meta.get("git")).get("branch"))
        for tree in _trees_over(self.files[0].absolute().parent):
            self.name = _thread_names(tree.with_name("session_index.jsonl")).get(self.session, "")

    def is_said(self, row: Json) -> bool:
        return row.get("type") == "response_item"


def _thread_names(index: Path) -> dict[str, str]:
    try:
        return _names_in(index, index.stat().st_size)
    except OSError:
        return {}


@lru_cache(maxsize=4)
def _names_in(index: Path, _size: int) -> dict[str, str]:
    """Codex only appends to its index, so a thread's last row has its name, and the size tells of a change."""
    return {label(row.get("id")): label(row.get("thread_name")) for row in first_rows(index)}


def _trees_over(folder: Path) -> list[Path]:
    return [each for each in (folder, *folder.parents)[:4] if each.name in _FOLDERS]


def _thread_in(path: Path) -> Thread | None:
    metas = (row for row in islice(first_rows(path), 1) if row.get("type") == "session_meta")
    thread = thread_of(obj(next(metas, {}).get("payload")))
    return thread if thread.id else None


def _root_of(thread: str, parents: dict[str, str]) -> str:
    seen = {thread}
    while (parent := parents.get(thread)) and parent not in seen:
        seen.add(thread := parent)
    return thread
