"""Builds what stands behind a gateway: a run's recorder and its enforcer."""

import os
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from relay.config.settings import Settings
from relay.masking.known_secrets import credentials_in
from relay.recorder.ingest_queue import IngestQueue
from relay.recorder.recorder import Launched, Recorder
from relay.spec.policy import NO_POLICY, Policy
from relay.store.location import store_path
from relay.util.clock import Clock, now
from relay.util.text import inflected
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render.terminal import Progress, plural

if TYPE_CHECKING:
    from relay.policy.enforcer import Enforcer
    from relay.policy.replay.playback import Playback


class Runtime:
    """Owns a run's recorder, and its enforcer if there is a policy or a replay."""

    def __init__(
        self,
        settings: Settings,
        launched: Launched,
        policy: Policy = NO_POLICY,
        playback: "Playback | None" = None,
        store: Path | None = None,
        queue: IngestQueue | None = None,
        clock: Clock = now,
    ) -> None:
        self.settings = settings
        queue = IngestQueue(settings.limits.max_queue_bytes) if queue is None else queue
        launched = launched._replace(credentials=[*launched.credentials, *credentials_in(os.environ)])
        self.recorder = Recorder(store or store_path(), settings, REGISTRY, queue, launched, clock)
        self.enforcer = self._enforcer(policy or NO_POLICY, launched, playback) if policy or playback else None

    def _enforcer(self, policy: Policy, launched: Launched, playback: "Playback | None") -> "Enforcer":
        """Build the enforcer. With no policy, none of it is even loaded."""
        from relay.policy.budgets import Budgets
        from relay.policy.enforcer import Enforcer
        from relay.prices.pricing import Prices

        prices = Prices(self.settings.prices, of_folder=self.settings.prices_for)
        budgets = Budgets(policy, store_path(), self.recorder.runner.run.name, prices, REGISTRY)
        if policy.limits:  # before the first reservation, which other runs would take for a dead run's
            self.recorder.claim_run()
        health = self.recorder.health
        return Enforcer(policy, REGISTRY, launched.info, launched.agent, budgets, prices, health, playback)

    def enforcing(self) -> AbstractAsyncContextManager[None]:
        """Keep any enforcer's budgets current while the gateway serves, and in the run's notes for `relay status`."""
        return self.enforcer.running(self.recorder.runner.run.note) if self.enforcer else nullcontext()

    def stop(self) -> None:
        """Stop the recorder, and tell the user how a long wait goes."""
        progress = Progress(after=3)
        exporting = "everything is stored; finishing an export. Ctrl-C leaves it for later."

        def tell(unstored: int) -> None:
            storing = f"still storing {plural(unstored, 'capture')}; Ctrl-C drops {inflected(unstored, 'it', 'them')}."
            progress.say(storing if unstored else exporting)

        self.recorder.stop(tell=tell)
