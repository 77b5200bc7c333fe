"""Builds a recorder and an enforcer from settings."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from relay.config.settings import Settings
from relay.masking.known_secrets import credentials_in
from relay.recorder.ingest_queue import IngestQueue
from relay.recorder.recorder import Launched, Recorder
from relay.spec.policy import NO_POLICY, Policy
from relay.store.location import store_path
from relay.util.clock import Clock, now
from relay.wrapper.registry import REGISTRY

if TYPE_CHECKING:
    from relay.policy.replay.playback import Playback
    from relay.wrapper.run.enforcement import Enforcement


def recorder_for(
    settings: Settings,
    launched: Launched,
    store: Path | None = None,
    queue: IngestQueue | None = None,
    clock: Clock = now,
) -> Recorder:
    queue = IngestQueue(settings.limits.max_queue_bytes) if queue is None else queue
    launched = launched._replace(credentials=[*launched.credentials, *credentials_in(os.environ)])
    return Recorder(store or store_path(), settings, REGISTRY, queue, launched, clock)


def enforcement_for(
    policy: Policy | None,
    settings: Settings,
    launched: Launched,
    recorder: Recorder,
    playback: "Playback | None" = None,
) -> "Enforcement | None":
    """With no policy, none of the enforcer is even loaded."""
    if not (policy or playback):
        return None
    from relay.wrapper.run.enforcement import Enforcement

    return Enforcement(policy or NO_POLICY, settings, launched, recorder, playback)
