"""Finds the model calls among a rollout's items.

A call's request is the history when its first output came. Its usage follows its outputs, or in 0.63 comes before them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from relay.hooks.common.logfiles import CUT_HISTORY, LONGEST_HISTORY, recurring
from relay.model.entries import Call, Entry
from relay.model.observations import COMPACTION, FAILED_ATTEMPTS
from relay.util.jsonio import Json, label, objects, string

_UNSEEN = ("titles", FAILED_ATTEMPTS)
_BOOKKEEPING = "internal_chat_message_metadata_passthrough"


def is_output(item: Json) -> bool:
    kind = label(item.get("type"))
    if kind.endswith("_output"):
        return item.get("execution") == "server"
    return kind in ("reasoning", "compaction") or kind.endswith("_call") or item.get("role") == "assistant"


@dataclass(slots=True)
class _Partial:
    call: Call
    outputs: list[Json] = field(default_factory=list)
    usage: Json | None = None
    is_answered: bool = False  # so any further output is the next call's
    after: list[Entry] = field(default_factory=list)  # what happened before its usage was logged


class Calls:
    """Owns a thread's history, and the call that is not yet wholly logged. Its calls have no key yet."""

    def __init__(self) -> None:
        self.model = self.instructions = self.provider = ""
        self.parameters: Json = {}
        self._history: list[Json] = []
        self._is_cut = self._lacks_base = self._has_tools = self._has_instructions = False
        self._prompts: list[int] = []  # their places in the history
        self._last_input_at = 0
        self._partial: _Partial | None = None

    @property
    def partial_call(self) -> Call | None:
        return self._partial.call if self._partial else None

    def inherit(self, base: "Calls | None") -> None:
        """Take over the history of the thread from which a fork goes on."""
        self._lacks_base = base is None or base._lacks_base
        if base:
            self._history, self._prompts, self._is_cut = base._history, base._prompts, base._is_cut
            self._has_tools, self._has_instructions = base._has_tools, base._has_instructions

    def add_item(self, item: Json, at: int, *, compacts: bool = False) -> Iterator[Entry]:
        partial = self._partial
        if not is_output(item):
            if partial and partial.usage is not None:
                yield from self.finish()
            elif partial:
                partial.is_answered = True
            self._last_input_at = at
        else:
            if partial and partial.is_answered and not self._awaits_usage(partial, item):
                yield from self.finish()
            partial = self._begin(at)
            partial.outputs.append(_bare(item))
            partial.call.at = at if partial.usage is None else partial.call.at
            partial.call.side = COMPACTION if compacts else partial.call.side
        self._keep(item)

    def _awaits_usage(self, partial: _Partial, item: Json) -> bool:
        """Tell whether the reply still goes on, since a quick tool may end before the reply that asks for more has."""
        return partial.usage is None and label(item.get("type")).endswith("_call")

    def add_usage(self, usage: Json, about: Json, at: int) -> Iterator[Entry]:
        if self._partial and self._partial.usage is not None:
            yield from self.finish()
        partial = self._begin(at)
        partial.usage = usage
        partial.call.at = partial.call.at if partial.is_answered else at
        partial.call.reply = {"id": about.get("response_id"), "model": about.get("model")}
        partial.is_answered = bool(partial.outputs)

    def after_call(self, entry: Entry) -> Iterator[Entry]:
        """Hold an entry until the open call is whole, since a tool's result must not come before the call."""
        if self._partial:
            self._partial.after.append(entry)
        else:
            yield entry

    def note_prompt(self) -> None:
        self._prompts.append(max(0, len(self._history) - 1))

    def roll_back(self, turns: int) -> None:
        if undone := self._prompts[-turns:] if turns else []:
            del self._history[undone[0] :], self._prompts[-turns:]

    def compact(self, summary: str, kept: list[Json] | None) -> Iterator[Entry]:
        if (partial := self._partial) and all(_is_part_of(summary, item) for item in partial.outputs):
            partial.call.side = COMPACTION
        yield from self.finish()
        self._history, self._prompts = [], []
        self._is_cut = self._lacks_base = self._has_tools = self._has_instructions = False
        for item in kept or [{"type": "message", "role": "user", "content": summary}]:
            self._keep(item)

    def pause(self) -> Iterator[Entry]:
        if self._partial and self._partial.outputs and self._partial.usage is not None:
            yield from self.finish()

    def finish(self) -> Iterator[Entry]:
        if (partial := self._partial) is None:
            return
        self._partial, call = None, partial.call
        call.reply |= {"output": partial.outputs}
        if partial.usage is not None:
            call.reply |= {"status": "completed", "usage": _as_sent(partial.usage)}
        self._last_input_at = max(self._last_input_at, call.at)
        yield call
        yield from partial.after

    def _begin(self, at: int) -> _Partial:
        if self._partial is None:
            request = {"model": self.model, **self.parameters, "input": list(self._history)}
            if self.instructions and not self._has_instructions:
                request["instructions"] = self.instructions
            started = min(self._last_input_at or at, at)
            call = Call(at=at, key="", started=started, first_output_at=at, api="responses", request=request)
            call.incomplete, call.unseen, call.provider = self._lack(), _UNSEEN, self.provider
            self._partial = _Partial(call)
        return self._partial

    def _lack(self) -> str:
        if self._is_cut:
            return CUT_HISTORY
        if self._lacks_base:
            return "the log that this thread was forked from is gone"
        if self._has_tools:
            return ""
        return f"this log has no {'' if self.instructions else 'system prompt or '}tool schemas"

    def _keep(self, item: Json) -> None:
        self._history.append(recurring(_bare(item)))
        self._has_tools |= item.get("type") == "additional_tools"
        self._has_instructions |= any(part.get("text") == self.instructions for part in objects(item.get("content")))
        if len(self._history) > LONGEST_HISTORY:
            self._history, self._prompts, self._is_cut = self._history[-LONGEST_HISTORY // 2 :], [], True


def _bare(item: Json) -> Json:
    return {key: value for key, value in item.items() if key != _BOOKKEEPING}


def _is_part_of(summary: str, item: Json) -> bool:
    if item.get("type") in ("reasoning", "compaction"):
        return True
    parts = objects(item.get("content"))
    return bool(parts) and all(summary.endswith(string(part.get("text")).strip()) for part in parts)


def _as_sent(usage: Json) -> Json:
    cached = {
        "cached_tokens": usage.get("cached_input_tokens"),
        "cache_write_tokens": usage.get("cache_write_input_tokens"),
    }
    return {
        "input_tokens": usage.get("input_tokens"),
        "input_tokens_details": cached,
        "output_tokens": usage.get("output_tokens"),
        "output_tokens_details": {"reasoning_tokens": usage.get("reasoning_output_tokens")},
    }
