"""Finds Claude Code's transcripts, groups them into sessions, and reads each kind of file."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from relay.hooks.claude.settings import config_folder, variables_near
from relay.hooks.claude.transcript import UNSEEN, Transcript, blocks_of
from relay.hooks.common.adapter import logs_named_by
from relay.hooks.common.conventions import UUID
from relay.hooks.common.jsonl import first_rows, is_within, last_rows, time_of
from relay.hooks.common.logfiles import FileLog, Rows, key_of
from relay.masking.known_secrets import credentials_in
from relay.model.entries import Call, Entry, Total
from relay.model.observations import COMPACTION
from relay.spec.logs import Log, Logs, Skipped
from relay.util.jsonio import Json, count, label, obj, string

_OF_THE_CONVERSATION = ("user", "assistant", "system", "api-request", "api-request-blob", "api-request-shape")
_PASSED_OVER = (
    "agent-color agent-name agent-setting ai-title api-request-route atis-latch attachment attribution-snapshot "
    "content-replacement custom-title file-history-delta file-history-snapshot last-prompt mode permission-mode "
    "pr-link progress queue-operation summary tag task-summary tools-used worktree-state"
)
_KNOWN = frozenset(_PASSED_OVER.split())
_ONLY_THE_ASKING = "the log has only this request's last message, and no reply"

_CHILD = "agent-"
_RECORD = ".jsonl.record"
_SIDE_TRANSCRIPTS = {"acompact-": COMPACTION, "aprompt_suggestion-": "suggestion", "aside_question-": "question"}
_ROWS_TRIED = 200  # for the session's id, which a file's opening summaries lack


class TranscriptRows(Rows):
    """Reads a transcript. In version 1, the session's own holds its subagents' rows too."""

    def __init__(self, own: Transcript, note: Callable[[Json], None], *, is_main: bool, own_since: int = 0) -> None:
        """Rows from before `own_since` were copied from another session."""
        super().__init__()
        self._own = own
        self._note = note
        self._is_main = is_main
        self._own_since = own_since
        self._sidechains: dict[str, Transcript] = {}  # by each of their rows' ids

    def read(self, row: Json) -> Iterable[Entry] | None:
        kind = label(row.get("type"))
        if kind == "cost-state":
            return chain(self._own.pause(is_over=False), _totals_in(row, self.at))
        if kind not in _OF_THE_CONVERSATION:
            return () if kind in _KNOWN else None
        self._note(row)
        if row.get("forkedFrom"):
            self._own_since = self.at + 1
        return self._without_copies(self._transcript_of(row).read(row, self.at))

    def pause(self, *, is_over: bool) -> Iterable[Entry]:
        transcripts = [*dict.fromkeys(self._sidechains.values()), self._own]
        return self._without_copies(entry for each in transcripts for entry in each.pause(is_over=is_over))

    @property
    def partial_call(self) -> Call | None:
        return self._own.partial_call

    @property
    def may_ask_for_more(self) -> bool:
        return self.partial_call is not None and self.partial_call.reply.get("stop_reason") == "tool_use"

    def _without_copies(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        return (entry for entry in entries if entry.at >= max(1, self._own_since))

    def _transcript_of(self, row: Json) -> Transcript:
        if not (self._is_main and row.get("isSidechain")):
            return self._own
        row_id = label(row.get("uuid"))
        transcript = self._sidechains.get(label(row.get("parentUuid")))
        self._sidechains[row_id] = transcript or Transcript(label(row.get("agentId")) or row_id)
        return self._sidechains[row_id]


def _totals_in(row: Json, at: int) -> Iterator[Total]:
    """Read a `cost-state` row, unless Claude Code has priced an unknown model at another's price."""
    if row.get("hasUnknownModelCost") or not at:
        return
    for model, used in obj(row.get("modelUsage")).items():
        names = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens", "outputTokens")
        fresh, read, written, output = tokens = [count(obj(used).get(name)) or 0 for name in names]
        dollars = obj(used).get("costUSD")
        if count(dollars) is not None:
            yield Total(
                at=at,
                key=key_of(row.get("sessionId"), model, tokens),
                model=label(model).partition("[")[0],  # such as [1m], which is not sent
                prompt_tokens=fresh + read + written,
                completion_tokens=output,
                cache_read=read,
                cache_write=written,
                dollars=dollars,
            )


class SideCallRows(Rows):
    """Reads the log of model calls that are no part of a transcript, such as a compaction's."""

    def __init__(self) -> None:
        super().__init__()
        self._asked: defaultdict[str, deque[Call]] = defaultdict(deque)  # by their source
        self._latest: Call | None = None

    def read(self, row: Json) -> Iterable[Entry]:
        about = obj(row.get("attachment"))
        source = label(about.get("source"))
        if sent := obj(about.get("sent")):
            self._asked[source].append(call := self._call(row, source, sent))
            self._latest = call
        elif row.get("type") == "user" and self._latest:
            message = {"role": "user", "content": blocks_of(obj(row.get("message")).get("content"))}
            self._latest.request["messages"] = [message]
        elif (came := obj(about.get("came"))) and self._asked[source] and self.at:
            call = self._asked[source].popleft()
            call.at, call.reply = (
                self.at,
                {"content": [], "usage": came.get("usage"), "stop_reason": came.get("stop_reason")},
            )
            call.error = "the log has no reply to this request" if came.get("isAnswered") is False else ""
            return [call]
        return ()

    def _call(self, row: Json, source: str, sent: Json) -> Call:
        return Call(
            at=self.at,
            key=key_of(row.get("uuid"), self.at),
            started=self.at,
            api="messages",
            request={key: sent[key] for key in ("model", "max_tokens", "thinking", "output_config") if key in sent},
            side=COMPACTION if source == "compact" else source[:40] or "auxiliary",
            incomplete=_ONLY_THE_ASKING,
            unseen=UNSEEN,
        )

    def pause(self, *, is_over: bool) -> Iterable[Entry]:
        return ()


@lru_cache(maxsize=64)
def _credentials_near(home: Path, project: str) -> list[str]:
    files = variables_near(home, Path(project) if os.path.isdir(project) else None)
    return [each for variables in files for each in credentials_in(variables)]


class ClaudeLogs(Logs):
    def usual_files(self, environment: Mapping[str, str]) -> Iterator[Path]:
        for home in (
            config_folder(environment),
            Path.home() / ".config/claude",
        ):  # the second for a few releases of version 1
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
        for home in {config_folder(environment), own.parent.parent.parent}:
            yield from _credentials_near(home, project)

    def named_by(self, payload: Json) -> tuple[str, list[Path]]:
        return logs_named_by(payload)

    def follow(self, session: str, environment: Mapping[str, str], since: int, skipped: Skipped) -> "ClaudeLog":
        home = config_folder(environment)
        return ClaudeLog(session, [], skipped, (home, home / "projects"), since)


class ClaudeLog(FileLog):
    def entries(self, *, is_over: bool) -> Iterator[Entry]:
        for path in list(self.files) if self._within else ():  # no hook names a subagent's file before its end
            for child in _children_of(path):
                self.add(child)
        if is_over or not self._within:  # a log that is followed is asked several times a second
            self._note_title()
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
        if not row.get("isSidechain") and (branch := label(row.get("gitBranch"))) not in ("", "HEAD"):
            self.branch = branch

    def _note_title(self) -> None:
        """Read the title first, since it may come after the last entry. The user's beats Claude Code's own."""
        rows = [row for path in self._main_files() for row in last_rows(path, b'-title"')]
        titles = (label(row.get(key)) for key in ("customTitle", "aiTitle") for row in rows)
        self.name = next(filter(None, titles), self.name)

    def _main_files(self) -> list[Path]:
        return [path for path in self.files if not _is_child(path) and self._may_have_news(path)]

    def is_said(self, row: Json) -> bool:
        return row.get("type") in ("user", "assistant")

    def latest_totals(self) -> list[Total]:
        self._note_title()
        states = (row for path in self._main_files() for row in last_rows(path) if row.get("type") == "cost-state")
        state = next(states, None)
        return list(_totals_in(state, self.active_at())) if state else []


def _is_child(path: Path) -> bool:
    return path.name.startswith(_CHILD) or path.name.endswith(_RECORD)


def _main_of(path: Path) -> Path:
    """Return the main file of a subagent's session, if that is still there."""
    if not _is_child(path):
        return path
    mains = (Path(f"{folder.parent}.jsonl") for folder in path.parents if folder.name == "subagents")
    return next((main for main in mains if main.is_file()), path)


def _children_of(main: Path) -> list[Path]:
    folder = main.with_suffix("") / "subagents"
    return sorted(each for each in folder.rglob("*.jsonl*") if _is_child(each)) if folder.is_dir() else []


def _session_of(path: Path) -> str:
    """Return a file's session. A resumed session's first rows may have the id of the one before."""
    rows = (row for row in islice(first_rows(path), _ROWS_TRIED) if "type" in row)
    said = next(filter(None, (label(row.get("sessionId") or row.get("leafUuid")) for row in rows)), "")
    return path.stem if said and UUID.fullmatch(path.stem) else said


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
