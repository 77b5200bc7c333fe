"""Reads what Claude Code 2.1.358 logs of its spend apart from the conversation."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from relay.hooks.claude.history import blocks_of
from relay.hooks.claude.replies import NO_REPLY, UNSEEN, new_call
from relay.hooks.common.logfiles import Rows, key_of
from relay.model.entries import Call, Entry, Total
from relay.model.observations import COMPACTION
from relay.util.jsonio import Json, count, label, obj

_ONLY_THE_ASKING = "the log has only this request's last message, and no reply"
_SENT_FIELDS: tuple[str, ...] = ("model", "max_tokens", "thinking", "output_config")


class SideCallRows(Rows):
    """Reads the log of model calls that are no part of a transcript, such as a compaction's."""

    def __init__(self) -> None:
        self._asked: defaultdict[str, deque[Call]] = defaultdict(deque)  # by their source
        self._latest: Call | None = None

    def read(self, row: Json) -> Iterable[Entry]:
        about = obj(row.get("attachment"))
        source = label(about.get("source"))
        if sent := obj(about.get("sent")):
            request = {key: sent[key] for key in _SENT_FIELDS if key in sent}
            self._latest = new_call(key_of(row.get("uuid"), self.at), self.at, request, _ONLY_THE_ASKING, UNSEEN)
            self._latest.side = COMPACTION if source == "compact" else source[:40] or "auxiliary"
            self._asked[source].append(self._latest)
        elif row.get("type") == "user" and self._latest:
            message = {"role": "user", "content": blocks_of(obj(row.get("message")).get("content"))}
            self._latest.request["messages"] = [message]
        elif (came := obj(about.get("came"))) and self._asked[source] and self.at:
            call = self._asked[source].popleft()
            call.at = self.at
            call.reply = {"content": [], "usage": came.get("usage"), "stop_reason": came.get("stop_reason")}
            call.error = NO_REPLY if came.get("isAnswered") is False else ""
            return [call]
        return ()


def totals_in(row: Json, at: int) -> Iterator[Total]:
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
