"""`relay import` on 1 GB of logs, beside ccusage. It yields rows as the workloads of `bench.solo` do."""

import json
import subprocess
import sys
from pathlib import Path
from shutil import which
from typing import NamedTuple

from bench.history import USUAL_LENGTHS, write_history
from bench.lane import EXECUTABLES
from support.world import ENVS, World

CCUSAGE = ENVS / "ccusage/node_modules/.bin/ccusage"
# From a small process, since a child's peak memory starts at that of its parent.
_MEASURE = """import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], stderr=subprocess.DEVNULL, check=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


class Measured(NamedTuple):
    seconds: float
    megabytes: float  # of its largest process
    output: object


def measured(world, *command):
    env = world.env | {"PATH": str(Path(which("node")).parent)}
    argv = [sys.executable, "-c", _MEASURE, *command]
    done = subprocess.run(argv, env=env, cwd=world.project, capture_output=True, check=True)
    seconds, kilobytes = map(float, done.stderr.split())
    return Measured(seconds, kilobytes / 1024, json.loads(done.stdout))


async def imports(new_lane, root):
    relay, small, large = EXECUTABLES["relay"], World(root / "small"), World(root / "large")
    tenth = write_history(small.home, 1e8, USUAL_LENGTHS)
    truth = write_history(large.home, 1e9, (6000, *USUAL_LENGTHS * 50))
    baseline, first, second = (measured(each, relay, "import", "--json") for each in (small, large, large))
    peer = measured(large, CCUSAGE, "daily", "--json", "--offline")
    assert (first.output["model_calls"], second.output["sessions"]) == (truth["calls"], [])
    yield "peak memory, MB", first.megabytes, 300, 1
    yield "s a GB", first.seconds * 1e9 / truth["bytes"], baseline.seconds * 1e9 / tenth["bytes"], 1.25
    yield "again, with nothing new, s", second.seconds, 1, 1
    yield "s, beside ccusage", first.seconds, peer.seconds, None
    yield "peak memory, beside ccusage, MB", first.megabytes, peer.megabytes, None
    rows = measured(large, relay, "sessions", "--json").output
    tokens = sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows)
    assert tokens == truth["prompt"] + truth["completion"]
    yield "tokens, beside ccusage", tokens, peer.output["totals"]["totalTokens"], None
