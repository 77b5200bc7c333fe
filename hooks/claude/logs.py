"""Where Claude Code keeps its transcripts, and which files make a session."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

from relay.hooks.claude.rows import SideCallRows, TranscriptRows, totals_in
from relay.hooks.claude.settings import variables_near
from relay.hooks.claude.transcript import Transcript
from relay.hooks.common.conventions import UUID
from relay.hooks.common.jsonl import first_rows, is_within, last_rows, time_of
from relay.hooks.common.lifecycle import logs_named_by
from relay.hooks.common.logfiles import FileLog, Rows
from relay.masking.known_secrets import credentials_in
from relay.model.entries import Entry, Total
from relay.model.observations import COMPACTION
from relay.spec.logs import Log, Logs, Skipped
from relay.util.jsonio import Json, label, string

_CHILD = "agent-"
_RECORD = ".jsonl.record"
_SIDE_TRANSCRIPTS = {"acompact-": COMPACTION, "aprompt_suggestion-": "suggestion", "aside_question-": "question"}
_ROWS_TRIED = 200  # for the session's id, which a file's opening summaries lack


def _home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")


@lru_cache(maxsize=64)
def _credentials_near(home: Path, project: str) -> list[str]:
    files = variables_near(home, Path(project) if os.path.isdir(project) else None)
    return [each for variables in files for each in credentials_in(variables)]


class ClaudeLogs(Logs):
    def usual_files(self, environment: Mapping[str, str]) -> Iterator[Path]:
        for home in (_home(environment), Path.home() / ".config/claude"):  # the second for a few releases of version 1
            yield from (home / "projects").glob("*/*.jsonl")

    def may_be_log(self, path: Path) -> bool:
        return path.name.endswith((".jsonl", _RECORD))

    def find(self, files: Sequence[Path], skipped: Skipped) -> Iterator[Log]:
        sessions: defaultdict[str, dict[Path, None]] = defaultdict(dict)
        for path in dict.fromkeys(map(_main_of, files)):
            if session := _session_of(path):
                sessions[session] |= dict.fromkeys([path, *_children_of(path)])
        given = set(files)
        for folder in {path.parent for path in files}:  # version 2.0 kept subagents beside their sessions
            for path in folder.glob(f"{_CHILD}*.jsonl"):
                if path not in given and (session := _session_of(path)) in sessions:
                    sessions[session][path] = None
        for session, paths in sessions.items():
            yield ClaudeLog(session, sorted(paths, key=_is_child), skipped)

    def credentials(self, log: Log, environment: Mapping[str, str]) -> Iterator[str]:
        own = log.files[0].absolute()
        project = next(filter(None, (string(row.get("cwd")) for row in islice(first_rows(own), _ROWS_TRIED))), "")
        for home in {_home(environment), own.parent.parent.parent}:
            yield from _credentials_near(home, project)

    def named_by(self, payload: Json) -> tuple[str, list[Path]]:
        return logs_named_by(payload)

    def follow(self, session: str, environment: Mapping[str, str], since: int, skipped: Skipped) -> "ClaudeLog":
        home = _home(environment)
        return ClaudeLog(session, [], skipped, (home, home / "projects"), since)


class ClaudeLog(FileLog):
    def entries(self, *, is_over: bool) -> Iterator[Entry]:
        for path in list(self.files) if self._within else ():  # no hook names a subagent's file before its end
            for child in _children_of(path):
                self.add(child)
        return super().entries(is_over=is_over)

    def rows_of(self, path: Path) -> Rows:
        if path.name.endswith(_RECORD):
            return SideCallRows()
        if not _is_child(path):
            return TranscriptRows(Transcript(), self._note, is_main=True, own_since=_forked_at(path))
        subagent = label(path.stem.removeprefix(_CHILD))
        side = next((side for prefix, side in _SIDE_TRANSCRIPTS.items() if subagent.startswith(prefix)), "")
        meta = path.with_suffix(".meta.json")
        about = next(first_rows(meta), None) if not self._within or is_within(meta, self._within) else None
        return TranscriptRows(Transcript(subagent, side, about), self._note, is_main=False)

    def _note(self, row: Json) -> None:
        self.project = self.project or label(row.get("cwd"))
        self.version = label(row.get("version")) or self.version

    def is_said(self, row: Json) -> bool:
        return row.get("type") in ("user", "assistant")

    def latest_totals(self) -> list[Total]:
        mains = (path for path in self.files if not _is_child(path) and self._may_have_news(path))
        states = (row for path in mains for row in last_rows(path) if row.get("type") == "cost-state")
        state = next(states, None)
        return list(totals_in(state, self.active_at())) if state else []


def _is_child(path: Path) -> bool:
    return path.name.startswith(_CHILD) or path.name.endswith(_RECORD)


def _main_of(path: Path) -> Path:
    """A subagent's file stands for its whole session, if that is still there."""
    if not _is_child(path):
        return path
    mains = (Path(f"{folder.parent}.jsonl") for folder in path.parents if folder.name == "subagents")
    return next((main for main in mains if main.is_file()), path)


def _children_of(main: Path) -> list[Path]:
    folder = main.with_suffix("") / "subagents"
    return sorted(each for each in folder.rglob("*.jsonl*") if _is_child(each)) if folder.is_dir() else []


def _session_of(path: Path) -> str:
    """A resumed session's first rows may have the id of the one before."""
    rows = (row for row in islice(first_rows(path), _ROWS_TRIED) if "type" in row)
    said = next(filter(None, (label(row.get("sessionId") or row.get("leafUuid")) for row in rows)), "")
    return path.stem if said and UUID.fullmatch(path.stem) else said


def _forked_at(path: Path) -> int:
    """A fork copies the earlier rows but not their requests, and gives them all the id of its own first prompt."""
    prompt_id, asked_at, has_reply = None, 0, False
    for row in first_rows(path):
        if row.get("type") == "assistant":
            has_reply, asked_at = True, 0
        elif row.get("type") == "api-request":
            return asked_at if has_reply else 0
        elif row.get("type") == "user":
            prompt_id = prompt_id or row.get("promptId")
            if not prompt_id or row.get("promptId") != prompt_id:
                return 0
            if row.get("turnPromptId") == prompt_id:
                asked_at = time_of(row.get("timestamp")) or 0
    return 0
