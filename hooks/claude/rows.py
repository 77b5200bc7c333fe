"""The kinds of file that Claude Code keeps for a session."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from relay.hooks.claude.history import blocks_of
from relay.hooks.claude.transcript import UNSEEN, Transcript
from relay.hooks.common.logfiles import Rows, key_of
from relay.model.entries import Call, Entry, Total
from relay.model.observations import COMPACTION
from relay.util.jsonio import Json, count, label, obj

_OF_THE_CONVERSATION = ("user", "assistant", "system", "api-request", "api-request-blob", "api-request-shape")
_PASSED_OVER = (
    "agent-color agent-name agent-setting ai-title api-request-route atis-latch attachment attribution-snapshot "
    "content-replacement custom-title file-history-delta file-history-snapshot last-prompt mode permission-mode "
    "pr-link progress queue-operation summary tag task-summary tools-used worktree-state"
)
_KNOWN = frozenset(_PASSED_OVER.split())
_ONLY_THE_ASKING = "the log has only this request's last message, and no reply"


class TranscriptRows(Rows):
    """A transcript. In version 1, the session's own holds its subagents' rows too."""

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
            return chain(self._own.pause(is_over=False), totals_in(row, self.at))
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


def totals_in(row: Json, at: int) -> Iterator[Total]:
    """Of a `cost-state` row. For a model that it does not know, Claude Code takes another's price."""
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
    """The record of model calls that are no part of a transcript, such as a compaction's."""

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
