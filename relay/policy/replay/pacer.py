"""Holds a reply until all that came before it in the recording has come again, so parallel work keeps its order."""

import asyncio
import contextlib
import time

from relay.policy.replay.recording import RecordedCall

_LEAST_PATIENCE, _MOST_PATIENCE = 20, 120  # seconds in which nothing comes
_LONGEST_BREATH = 0.5  # for the agent to act on one conversation's reply before it gets another's


class Pacer:
    """Owns the recorded calls that are yet to be asked for, and to be answered."""

    def __init__(self, calls: list[RecordedCall], *, is_agent: bool) -> None:
        self._unanswered = dict.fromkeys(stored for stored in calls if stored.is_required)
        self._asked: set[RecordedCall] = set()
        self._is_agent = is_agent
        self._waiting: set[asyncio.Event] = set()
        self._latest: tuple[RecordedCall, float] | None = None

    async def turn_of(self, stored: RecordedCall) -> None:
        self._asked.add(stored)
        self._wake()
        try:
            while awaited := self._awaited_by(stored):
                patience = _LEAST_PATIENCE + 2 * max(each.lead for each in awaited) / 1e6
                if not await self._something_changes(min(patience, _MOST_PATIENCE)):
                    self._unanswered = {each: None for each in self._unanswered if each not in awaited}
            await asyncio.sleep(self._breath_before(stored))
        finally:
            self._unanswered.pop(stored, None)
            self._latest = (stored, time.monotonic()) if stored.is_required else self._latest
            self._wake()

    async def all_begun_before(self, moment: float) -> None:
        """Wait until the calls that began before a moment of the recording are answered, or nothing more comes."""
        while any(stored.call.started < moment for stored in self._unanswered):
            if not await self._something_changes(_LEAST_PATIENCE):
                return

    async def quiet(self) -> None:
        """Wait until all is answered, and nothing has come for a long while."""
        while await self._something_changes(_MOST_PATIENCE if self._unanswered else _LEAST_PATIENCE):
            pass

    def give_up(self) -> None:
        self._unanswered.clear()
        self._wake()

    def _awaited_by(self, stored: RecordedCall) -> list[RecordedCall]:
        awaited = []
        for other in self._unanswered if stored.is_required else ():
            if other.call.started >= stored.ended:
                break
            if other is not stored and (other not in self._asked or other.ended < stored.ended):
                awaited.append(other)
        return awaited

    def _breath_before(self, stored: RecordedCall) -> float:
        if not (self._is_agent and self._latest) or self._latest[0].conversation == stored.conversation:
            return 0
        latest, answered_at = self._latest
        return min((stored.ended - latest.ended) / 1e6, _LONGEST_BREATH) - (time.monotonic() - answered_at)

    async def _something_changes(self, seconds: float) -> bool:
        self._waiting.add(change := asyncio.Event())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(change.wait(), seconds)
        return change.is_set()

    def _wake(self) -> None:
        while self._waiting:
            self._waiting.pop().set()
