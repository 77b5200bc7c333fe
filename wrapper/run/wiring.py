"""Builds a recorder and a gate from settings."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from relay.config.policy import NO_POLICY, Policy
from relay.config.settings import Settings
from relay.masking.known_secrets import credentials_in
from relay.recorder.ingest_queue import Inbox
from relay.recorder.recorder import Launched, Recorder
from relay.store.location import store_path
from relay.util.clock import Clock, now
from relay.wrapper.registry import REGISTRY

if TYPE_CHECKING:
    from relay.policy.replay.playback import Playback
    from relay.wrapper.run.enforcement import Gating


def recorder_for(
    settings: Settings, launched: Launched, store: Path | None = None, inbox: Inbox | None = None, clock: Clock = now
) -> Recorder:
    inbox = Inbox(settings.limits.max_queue_bytes) if inbox is None else inbox
    launched = launched._replace(credentials=[*launched.credentials, *credentials_in(os.environ)])
    return Recorder(store or store_path(), settings, REGISTRY, inbox, launched, clock)


def gating_for(
    policy: Policy | None,
    settings: Settings,
    launched: Launched,
    recorder: Recorder,
    playback: "Playback | None" = None,
) -> "Gating | None":
    """With no policy, none of the gate is even loaded."""
    if not (policy or playback):
        return None
    from relay.wrapper.run.enforcement import Gating

    return Gating(policy or NO_POLICY, settings, launched, recorder, playback)
