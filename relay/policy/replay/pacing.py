"""Holds a reply until all that came before it in the recording has come again, so parallel work keeps its order."""

import asyncio
import contextlib
import time

from relay.policy.replay.recording import Take

_LEAST_PATIENCE, _MOST_PATIENCE = 20, 120  # seconds in which nothing comes
_LONGEST_BREATH = 0.5  # for the agent to act on one conversation's reply before it gets another's


class Pacer:
    """Owns the takes that are yet to be asked for, and to be answered."""

    def __init__(self, takes: list[Take], *, is_agent: bool) -> None:
        self._unanswered = dict.fromkeys(take for take in takes if take.is_required)
        self._asked: set[Take] = set()
        self._is_agent = is_agent
        self._waiting: set[asyncio.Event] = set()
        self._latest: tuple[Take, float] | None = None

    async def turn_of(self, take: Take) -> None:
        self._asked.add(take)
        self._wake()
        try:
            while awaited := self._awaited_by(take):
                patience = _LEAST_PATIENCE + 2 * max(each.lead for each in awaited) / 1e6
                if not await self._something_changes(min(patience, _MOST_PATIENCE)):
                    self._unanswered = {each: None for each in self._unanswered if each not in awaited}
            await asyncio.sleep(self._breath_before(take))
        finally:
            self._unanswered.pop(take, None)
            self._latest = (take, time.monotonic()) if take.is_required else self._latest
            self._wake()

    async def all_answered(self) -> None:
        """Or until nothing more comes."""
        while self._unanswered and await self._something_changes(_LEAST_PATIENCE):
            pass

    async def all_begun_before(self, moment: int) -> None:
        """Waits until the calls that began before a moment of the recording are answered, or nothing more comes."""
        while any(take.call.started < moment for take in self._unanswered):
            if not await self._something_changes(_LEAST_PATIENCE):
                return

    async def quiet(self) -> None:
        """Until all is answered, and nothing has come for a long while."""
        while await self._something_changes(_MOST_PATIENCE if self._unanswered else _LEAST_PATIENCE):
            pass

    def give_up(self) -> None:
        self._unanswered.clear()
        self._wake()

    def _awaited_by(self, take: Take) -> list[Take]:
        awaited = []
        for other in self._unanswered if take.is_required else ():
            if other.call.started >= take.ended:
                break
            if other is not take and (other not in self._asked or other.ended < take.ended):
                awaited.append(other)
        return awaited

    def _breath_before(self, take: Take) -> float:
        if not (self._is_agent and self._latest) or self._latest[0].conversation == take.conversation:
            return 0
        latest, answered_at = self._latest
        return min((take.ended - latest.ended) / 1e6, _LONGEST_BREATH) - (time.monotonic() - answered_at)

    async def _something_changes(self, seconds: float) -> bool:
        self._waiting.add(change := asyncio.Event())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(change.wait(), seconds)
        return change.is_set()

    def _wake(self) -> None:
        while self._waiting:
            self._waiting.pop().set()
