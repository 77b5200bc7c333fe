"""Several relays catch up at the same moment, or are killed doing it, and nothing is doubled or lost."""

import os
import signal
import subprocess

import pytest

from relay.store.location import import_lock
from relay.util.locks import is_held
from support.transcripts import Transcript, calls_by_session, calls_of
from support.world import eventually

pytestmark = pytest.mark.slow
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
COMMANDS = (["usage"], ["search", "go"], ["import", "--catch-up"])


def grow(logs, turns):
    for log in logs:
        for _ in range(turns):
            log.turn()


def test_reports_a_timer_and_a_live_run_catch_up_together(world, provider):
    world.run("import")
    logs = [Transcript(world.home / ".claude") for _ in range(12)]
    with world.gateway(provider.url) as gateway:
        for _ in range(3):
            grow(logs, 10)
            others = [world.spawn(*command, **QUIET) for command in COMMANDS]
            gateway.chat("Hello", session="live")
            grow(logs, 2)
            for other in others:
                said = other.communicate(timeout=180)[1]
                assert (other.returncode, "fault" in said, "Traceback" in said) == (0, False, False), said
    assert calls_by_session(world) == calls_of(*logs) | {"live": 3}


@pytest.mark.parametrize("kill", [os.killpg, os.kill])
def test_a_killed_catch_up_is_finished_by_the_next(world, kill):
    world.run("import")
    logs = [Transcript(world.home / ".claude") for _ in range(12)]
    for command in COMMANDS:
        grow(logs, 40)
        killed, before = world.spawn(*command, **QUIET), written(world)
        eventually(lambda killed=killed, before=before: killed.poll() is not None or written(world) > before + 100_000)
        if killed.poll() is None:
            kill(killed.pid, signal.SIGKILL)
        killed.communicate(timeout=180)
        eventually(lambda: not is_held(import_lock(world.store)))
    world.run("import", "--catch-up")
    assert calls_by_session(world) == calls_of(*logs)
    assert sum(row["completion_tokens"] for row in world.json("usage")) == 7 * 12 * 120
    world.run("recover")


def written(world):
    return sum(path.stat().st_size for path in world.data.glob("relay.db*"))
