"""Why the prompt cache missed. A miss is judged by the provider's counts, and only then explained by the requests."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from relay.apis.prompt_cache import is_known_to_cache, shortest_cached
from relay.model.facts import CACHE_MISS, FindingRow
from relay.model.messages import Message, ToolSchema
from relay.model.observations import LOG
from relay.model.parts import Part, excerpts, text_of
from relay.model.spans import ModelCall
from relay.util.jsonio import as_text
from relay.util.text import plural

_SLACK = 256  # providers cache in blocks
_MARKED_LIFETIME = 300  # where a marker was honoured that the recorded request lacks


class _Cause(NamedTuple):
    cause: str
    where: str
    before: str = ""
    after: str = ""
    idle_seconds: int | None = None


def cache_miss(
    before: ModelCall, call: ModelCall, compacted_at: int, uncached_prefixes: tuple[str, ...]
) -> FindingRow | None:
    """Compare a call with the last one that succeeded in its conversation."""
    if (before.ended or 0) > call.started or not _lost(before, call, has_evidence=True):
        return None
    says = call.reply.cache_diagnosis
    change = _change(before, call, before.started < compacted_at <= call.started, uncached_prefixes)
    change = change or (_Cause("provider", f"the provider says: {says}") if says else None)
    cause = change or _circumstance(before, call)
    if not (lost := _lost(before, call, has_evidence=change is not None)):
        return None
    is_sure = says or _cached(before) or _cached(call) or _would_have_cached(call, cause)
    # Else it is a miss only if another call shows that one of these models has a cache, and that call may come later.
    subject = "" if is_sure else f" {before.model} {call.model} "
    details = {"call": call.number, "previous_call": before.number, "tokens_lost": lost, "provider_says": says}
    row = FindingRow(call.index, CACHE_MISS, subject, cause.where, call.started, call.index, tokens=lost)
    return row._replace(details=as_text(details | cause._asdict()))


def _cached(call: ModelCall) -> int:
    return (call.reply.own_usage.cache_read or 0) + (call.reply.own_usage.cache_write or 0)


def _would_have_cached(call: ModelCall, cause: _Cause) -> bool:
    """Tell whether counts of 0 show a miss. Servers with no cache give them too, and so do hooks for "not said"."""
    return call.has_providers_counts and is_known_to_cache(call.model) and cause.cause not in ("unknown", "idle")


def _lost(before: ModelCall, call: ModelCall, *, has_evidence: bool) -> int:
    """Count the tokens lost. With no change to point at, only those that were surely in the cache count."""
    earlier, usage, cached = before.reply.own_usage, call.reply.own_usage, _cached(before)
    if usage.cache_read is None or usage.prompt is None or earlier.prompt is None:
        return 0
    counts_writes = before.request.caching.counts_writes
    was_declined = counts_writes and before.request.cache_seconds  # it was asked for, so the prompt was too short
    if not cached and (was_declined or earlier.prompt < shortest_cached(before.model)):
        return 0
    if not _cached(call) and usage.prompt < shortest_cached(call.model):
        return 0
    is_exact = bool(cached) and counts_writes
    reusable = min(usage.prompt, earlier.prompt if not is_exact and (has_evidence or not usage.cache_read) else cached)
    lost = reusable - usage.cache_read
    return lost if lost > max(_SLACK, reusable // 50) else 0


def _change(
    before: ModelCall, call: ModelCall, is_compacted: bool, uncached_prefixes: tuple[str, ...]
) -> _Cause | None:
    old, new = before.request, call.request
    if old.model != new.model:
        return _Cause("model", "the model changed", old.model, new.model)
    if not (old.incomplete or new.incomplete):  # else a difference may be only the hook's cutting
        if found := _tool_change(old.tools, new.tools):
            return found
        ignored = {each.key for each in (*old.system, *new.system) if each.text.startswith(uncached_prefixes)}
        if found := _message_change("system", "system block", old.system, new.system, ignored, whole=True):
            return found
    if is_compacted:
        return _Cause("compaction", "the history was compacted")
    if not new.is_partial and (found := _message_change("message", "message", old.history, new.history, set())):
        return found
    is_one_logged = (LOG in before.seen_by) != (LOG in call.seen_by)  # a log leaves parameters out
    for key in new.caching.keyed_parameters:
        if is_one_logged and not (key in old.parameters and key in new.parameters):
            continue
        if old.parameters.get(key) != new.parameters.get(key) and old.parameters and new.parameters:
            values = excerpts(as_text(old.parameters.get(key)), as_text(new.parameters.get(key)))
            return _Cause("parameter", f"{key} changed", *values)
    return None


def _tool_change(old: Sequence[ToolSchema], new: Sequence[ToolSchema]) -> _Cause | None:
    for was, now in zip_longest(old, new):
        if was and now and was.name == now.name:
            if was.key != now.key:
                return _Cause("tool", f"tool {now.name} changed", *_excerpts(was, now))
        elif now and all(now.name != each.name for each in old):
            return _Cause("tool", f"tool {now.name} was added", *_excerpts(None, now))
        elif was and all(was.name != each.name for each in new):
            return _Cause("tool", f"tool {was.name} was removed", *_excerpts(was, None))
        else:
            return _Cause("tool", "the tools changed order", was.name if was else "", now.name if now else "")
    return None


def _message_change(
    cause: str, noun: str, old: Sequence[Message], new: Sequence[Message], ignored: set[bytes], *, whole: bool = False
) -> _Cause | None:
    """Find the first change. A history may grow at its end, but the system prompt must stay `whole`."""
    for number, (was, now) in enumerate(zip_longest(old, new), 1):
        if was is None and not whole:
            break
        if was and now and (was.key == now.key or {was.key, now.key} <= ignored):
            continue
        role = "" if whole or not was else f" ({was.role})"
        verb = "was removed" if was else "was added"
        if was and now:
            verb = "changed"
        return _Cause(cause, f"{noun} {number}{role} {verb}", *_excerpts(was, now))
    return None


def _excerpts(was: Part | None, now: Part | None) -> tuple[str, str]:
    return excerpts(text_of(was) if was else "", text_of(now) if now else "")


def _circumstance(before: ModelCall, call: ModelCall) -> _Cause:
    idle, lifetime = (call.started - before.started) // 1_000_000, _lifetime(before)
    if lifetime and idle > lifetime:
        where = f"{_span(idle)} passed since the call before; the cache lasts about {_span(lifetime)}"
        return _Cause("idle", where, idle_seconds=idle)
    if call.request.cache_seconds == 0 and not (_cached(before) or call.request.incomplete):
        return _Cause("not requested", f"the request has no {call.request.caching.marker} marker")
    return _Cause("unknown", "unknown: nothing that was recorded explains it")


def _lifetime(call: ModelCall) -> int | None:
    if call.reply.own_usage.cache_write_1h:
        return 3600
    is_marked = call.request.caching.counts_writes and _cached(call)
    return call.request.cache_seconds or (_MARKED_LIFETIME if is_marked else None)


def _span(seconds: int) -> str:
    return plural(seconds // 60, "minute") if seconds < 7200 else f"{seconds // 3600} hours"
