"""Follows the logs that a wrapped agent's hooks name.

An agent writes its log a moment after it has fired the next hook. So hooks wait here briefly, and go on merged with
the log's entries in the order of their times. An entry that comes later still is recorded, out of its order.
"""

import heapq
from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from relay.model.entries import Call, CorruptRows, Entry, SubagentStart, Total
from relay.model.raw import Raw, RawEntry, RawHook
from relay.spec.logs import GrowingLog, Logs, Skipped
from relay.util.health import Health
from relay.util.structs import replace

_WAIT = 700_000
_POLL = 200_000
_MOST_HELD_BYTES = 64 << 20
_LEFT_TO_LOGS = (Call, SubagentStart, Total, CorruptRows)  # hooks tell the rest


class Following(NamedTuple):
    logs: Logs
    environment: Mapping[str, str]
    since: int  # when the agent was started
    takes_calls: bool  # else traffic has them, and only the agent's own totals are read, at the end


class LogFollower:
    """Owns the logs that are being followed, and the hooks and entries that wait for their turn."""

    def __init__(self, agent: str, following: Following, health: Health) -> None:
        self._agent = agent
        self._following = following
        self._health = health
        self._skipped = Skipped()
        self._logs: dict[str, GrowingLog] = {}
        self._hooks: deque[RawHook] = deque()
        self._hook_bytes = 0
        self._entries: list[RawEntry] = []
        self._taken: set[str] = set()  # the entries' keys
        self._polled_at = 0

    def __len__(self) -> int:
        return len(self._hooks) + len(self._entries)

    def holds(self, raw: Raw) -> bool:
        """Keep a hook of the followed agent until its turn comes. Return whether it was kept."""
        if not (isinstance(raw, RawHook) and raw.agent == self._agent):
            return False
        is_followed = self._follow(raw)
        if not self._following.takes_calls:
            return False
        self._hooks.append(replace(raw, is_beside_log=is_followed))
        self._hook_bytes += raw.size
        return True

    def _follow(self, hook: RawHook) -> bool:
        logs, environment, since, takes_calls = self._following
        session, paths = logs.named_by(hook.payload)
        if not (session and paths):
            return False
        if (log := self._logs.get(session) or logs.follow(session, environment, since, self._skipped)) is None:
            return False
        self._logs[session] = log
        refused = [path for path in paths if not log.add(path)]
        if refused and takes_calls:
            self._health.count("logs not followed", f"{refused[0]} is no regular file within the agent's own folder")
        return not refused

    def release(self, now: int) -> Iterator[Raw]:
        is_due = self._hooks and self._hooks[0].at <= now - _WAIT
        if self._following.takes_calls and (is_due or now - self._polled_at > _POLL):
            self._poll(now, is_over=False)
            yield from self._merged(now if self._hook_bytes > _MOST_HELD_BYTES else now - _WAIT)

    def release_all(self, now: int) -> Iterator[Raw]:
        """Yield all that is left, once the agent has ended."""
        if self._following.takes_calls:
            self._poll(now, is_over=True)
            self._count_skipped()
        else:
            for log in self._logs.values():
                self._entries += [log.raw_entry(self._agent, replace(each, at=now)) for each in log.latest_totals()]
        self._logs.clear()
        yield from self._merged(None)

    def _poll(self, now: int, *, is_over: bool) -> None:
        self._polled_at = now
        for session, log in list(self._logs.items()):
            try:
                for entry in log.entries(is_over=is_over):
                    if isinstance(entry, _LEFT_TO_LOGS) and entry.at >= self._following.since and self._is_new(entry):
                        self._entries.append(log.raw_entry(self._agent, entry))
            except Exception as error:  # the hooks that wait must not be lost with it
                self._health.count("logs not followed", f"a fault in relay, in session {session}: {error!r}")

    def _is_new(self, entry: Entry) -> bool:
        """Tell an entry from its copy, such as the one that a side question's transcript opens with."""
        is_new = entry.key not in self._taken
        self._taken.add(entry.key)
        return is_new

    def _merged(self, until: int | None) -> Iterator[RawHook | RawEntry]:
        hooks: list[RawHook] = []
        while self._hooks and (until is None or self._hooks[0].at <= until):
            hooks.append(self._hooks.popleft())
            self._hook_bytes -= hooks[-1].size
        self._entries.sort(key=_order)
        due = [each for each in self._entries if until is None or _order(each) <= until]
        del self._entries[: len(due)]
        return heapq.merge(due, hooks, key=_order)

    def _count_skipped(self) -> None:
        for path, cause in self._skipped.files.items():
            self._health.count("logs not followed", f"{path}: {cause}")
        if rows := self._skipped.damaged_rows + self._skipped.torn_lines:
            self._health.count("log rows skipped", "they were damaged, or cut short", rows)


def _order(raw: RawHook | RawEntry) -> int:
    return raw.entry.order if isinstance(raw, RawEntry) else raw.at
