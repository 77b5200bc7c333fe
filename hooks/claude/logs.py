"""Finds Claude Code's transcripts, and groups them into sessions."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile, islice
from pathlib import Path

from relay.hooks.claude.places import ClaudePlaces, config_folder
from relay.hooks.claude.settings import credentials_of
from relay.hooks.claude.side_calls import SideCallRows, totals_in
from relay.hooks.claude.subagents import CHILD, TranscriptWithSubagents
from relay.hooks.claude.transcript import BOOKKEEPING
from relay.hooks.claude.warm_ups import with_warm_ups
from relay.hooks.common.conventions import UUID
from relay.hooks.common.jsonl import first_rows, last_rows, time_of
from relay.hooks.common.logfiles import FileLog, Rows, logs_named_by
from relay.model.entries import Entry, Total
from relay.model.observations import COMPACTION
from relay.spec.logs import Log, Logs, Skipped
from relay.util.jsonio import Json, label, string

_RECORD = ".jsonl.record"
_SIDE_TRANSCRIPTS = {"acompact-": COMPACTION, "aprompt_suggestion-": "suggestion", "aside_question-": "question"}
_ROWS_TRIED = 200  # for a field that a file's opening rows may lack


class ClaudeLogs(Logs):
    named_by = staticmethod(logs_named_by)

    def usual_files(self, environment: Mapping[str, str]) -> Iterator[Path]:
        for home in ClaudePlaces().homes(environment):
            for project in (home / "projects").glob("*/"):
                yield from _transcripts_in(project)

    def may_be_log(self, path: Path) -> bool:
        return path.name.endswith((".jsonl", _RECORD))

    def group(self, files: Sequence[Path], skipped: Skipped) -> Iterator[Log]:
        return self.find(files, skipped, looks_around=False)

    def find(self, files: Sequence[Path], skipped: Skipped, *, looks_around: bool = True) -> Iterator[Log]:
        sessions: defaultdict[str, dict[Path, None]] = defaultdict(dict)
        for path in dict.fromkeys(map(_main_of, files)):
            if session := _session_of(path):
                sessions[session] |= dict.fromkeys([path, *_children_of(path)])
            elif _is_bookkeeping(path):
                skipped.empty.add(path)
        given = set(files)
        for folder in {path.parent for path in files if looks_around}:  # 2.0 kept subagents beside their sessions
            for path in folder.glob(f"{CHILD}*.jsonl"):
                if path not in given and (session := _session_of(path)) in sessions:
                    sessions[session][path] = None
        for session, paths in sessions.items():
            yield ClaudeLog(session, sorted(paths, key=_is_child), skipped)

    def credentials(self, log: Log, environment: Mapping[str, str]) -> Iterator[str]:
        own = log.files[0].absolute()
        project = next(filter(None, (string(row.get("cwd")) for row in islice(first_rows(own), _ROWS_TRIED))), "")
        for home in {config_folder(environment), own.parent.parent.parent}:
            yield from credentials_of(home, project)

    def follow(self, session: str, environment: Mapping[str, str], since: int, skipped: Skipped) -> "ClaudeLog":
        home = config_folder(environment)
        return ClaudeLog(session, [], skipped, (home, home / "projects"), since)


class ClaudeLog(FileLog):
    def entries(self, *, is_over: bool) -> Iterator[Entry]:
        self._add_children()
        if is_over or not self.is_followed:  # a log that is followed is asked several times a second
            self._note_title()
        return with_warm_ups(super().entries(is_over=is_over))

    def opened_at(self) -> int | None:
        opened = super().opened_at()
        for path in () if opened else self.files:  # `find` may have gone by its name alone
            if not any("type" in row for row in islice(first_rows(path), _ROWS_TRIED)) and not _is_empty(path):
                self.skipped.files.setdefault(path, "it is no log of Claude Code that can be read")
        return opened

    def rows(self) -> Iterator[Json]:
        self._add_children()
        return super().rows()

    def _add_children(self) -> None:
        for path in list(self.files) if self.is_followed else ():  # no hook names a subagent's file before its end
            for child in _children_of(path):
                self.add(child)

    def rows_of(self, path: Path) -> Rows:
        if path.name.endswith(_RECORD):
            return SideCallRows()
        if not _is_child(path):
            return TranscriptWithSubagents(self, forked_at=_forked_at(path))
        subagent = label(path.stem.removeprefix(CHILD))
        side = next((side for prefix, side in _SIDE_TRANSCRIPTS.items() if subagent.startswith(prefix)), "")
        meta = path.with_suffix(".meta.json")
        about = next(first_rows(meta), None) if self.may_read(meta) else None
        return TranscriptWithSubagents(self, subagent, side, about)

    def _note_title(self) -> None:
        """Read the title first, since it may come after the last entry. The user's beats Claude Code's own."""
        rows = [row for path in self._main_files() for row in last_rows(path, b'-title"')]
        users, own = ([label(row.get(key)) for row in rows] for key in ("customTitle", "aiTitle"))
        self.name = next(filter(None, (*users, self.name, *own)), "")

    def _main_files(self) -> list[Path]:
        return [path for path in self.files if not _is_child(path) and self._may_have_news(path)]

    def is_said(self, row: Json) -> bool:
        return row.get("type") in ("user", "assistant")

    def latest_totals(self) -> list[Total]:
        self._note_title()
        states = (row for path in self._main_files() for row in last_rows(path) if row.get("type") == "cost-state")
        state = next(states, None)
        return list(totals_in(state, self.active_at())) if state else []


def _is_child(path: Path) -> bool:
    return path.name.startswith(CHILD) or path.name.endswith(_RECORD)


def _is_empty(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.is_file() and not path.stat().st_size
    return False


def _is_bookkeeping(path: Path) -> bool:
    """Tell whether a file is Claude Code's though it holds no conversation, as snapshots or a workflow's journal."""
    if path.name == "journal.jsonl" and _folder_of_session(path):
        return True
    kinds = {label(row.get("type")) for row in islice(first_rows(path), _ROWS_TRIED)}
    return bool(kinds) and kinds <= BOOKKEEPING


def _transcripts_in(project: Path) -> Iterator[Path]:
    """Yield a project's transcripts, and those of the subagents that have outlasted their session's own."""
    try:
        names = set(os.listdir(project))
    except OSError:
        return
    for name in names:
        if name.endswith(".jsonl"):
            yield project / name
        elif f"{name}.jsonl" not in names:
            yield from _children_of(project / name)


def _folder_of_session(child: Path) -> Path | None:
    return next((folder.parent for folder in child.parents if folder.name == "subagents"), None)


def _main_of(path: Path) -> Path:
    """Return the main file of a subagent's session, if that is still there."""
    folder = _folder_of_session(path) if _is_child(path) else None
    return main if folder and (main := Path(f"{folder}.jsonl")).is_file() else path


def _children_of(main: Path) -> list[Path]:
    folder = main.with_suffix("") / "subagents"
    return sorted(each for each in folder.rglob("*.jsonl*") if _is_child(each)) if folder.is_dir() else []


def _session_of(path: Path) -> str:
    """Return a file's session. A file that is where Claude Code put it is known by its name, and is not read."""
    has_own_name = bool(UUID.fullmatch(path.stem))
    if has_own_name and path.parent.parent.name == "projects":
        return path.stem
    if _is_child(path) and (folder := _folder_of_session(path)) and UUID.fullmatch(folder.name):
        return folder.name
    said = _session_in(dropwhile(_names_no_session, first_rows(path)))
    if not said or _is_child(path):
        return said
    # A resumed session's first rows may have the id of the one before.
    return path.stem if has_own_name else _session_in(last_rows(path)) or said


def _names_no_session(row: Json) -> bool:
    return label(row.get("type")) in BOOKKEEPING and "sessionId" not in row


def _session_in(rows: Iterator[Json]) -> str:
    return next(filter(None, (label(row.get("sessionId")) for row in islice(rows, _ROWS_TRIED) if "type" in row)), "")


def _forked_at(path: Path) -> int:
    """Return when a fork began, or 0. It copies earlier rows without their requests, under its first prompt's id."""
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
