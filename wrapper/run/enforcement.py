"""Builds a run's enforcer, and keeps it supplied while the run lasts."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from relay.config.settings import Settings
from relay.policy.budgets import Budgets
from relay.policy.enforcer import Enforcer
from relay.policy.meter import warm_up
from relay.prices.pricing import Prices
from relay.recorder.recorder import Launched, Recorder
from relay.spec.policy import Policy
from relay.store.location import store_path
from relay.util.clock import now
from relay.wrapper.registry import REGISTRY

if TYPE_CHECKING:
    from relay.policy.replay.playback import Playback

_REFRESH_SECONDS = 0.5


class Enforcement:
    def __init__(
        self, policy: Policy, settings: Settings, launched: Launched, recorder: Recorder, playback: "Playback | None"
    ) -> None:
        self._run = recorder.runner.run
        prices = Prices(settings.prices, of_folder=settings.prices_for)
        self._budgets = Budgets(policy, store_path(), self._run.name, prices, REGISTRY)
        self.enforcer = Enforcer(
            policy, REGISTRY, launched.info, launched.agent, self._budgets, prices, recorder.health, playback
        )
        self._budgets.refresh()
        if policy.may_stop:
            warm_up(prices, now())

    @contextlib.asynccontextmanager
    async def supplied(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._supply())
        try:
            yield
        finally:
            task.cancel()
            self.enforcer.close()
            self._budgets.close()

    async def _supply(self) -> None:
        """Keep reading what other runs have stored, and leave the budgets in the run's notes for `relay status`."""
        while self.enforcer.policy.limits:
            standings = [each.as_json() for each in self.enforcer.standings()]
            await asyncio.to_thread(self._run.note, budgets=standings)
            await asyncio.sleep(_REFRESH_SECONDS)
            await asyncio.to_thread(self._budgets.refresh)
