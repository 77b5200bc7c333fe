"""`relay import` on 1 GB of logs, beside agentsview and ccusage. It yields rows as the workloads of `bench.solo` do."""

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
AGENTSVIEW = ENVS / "agentsview/bin/agentsview"
# From a small process, since a child's peak memory starts at that of its parent.
_MEASURE = """import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], stderr=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - began, used.ru_utime + used.ru_stime, used.ru_maxrss, file=sys.stderr)
"""


class Measured(NamedTuple):
    seconds: float
    cpu: float
    megabytes: float  # of its largest process
    output: object


def measured(world, *command, read=json.loads, **variables):
    env = world.env | variables | {"PATH": str(Path(which("node")).parent)}
    argv = [sys.executable, "-c", _MEASURE, *command]
    done = subprocess.run(argv, env=env, cwd=world.project, capture_output=True, check=True)
    seconds, cpu, kilobytes = map(float, done.stderr.split())
    return Measured(seconds, cpu, kilobytes / 1024, read(done.stdout))


def megabytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def beside_agentsview(world, imported):
    """relay's side is an import and the first search, since agentsview's sync makes its search index too."""
    search, folder = measured(world, EXECUTABLES["relay"], "search", "error", "--json"), world.root / "agentsview"
    quiet = {"AGENTSVIEW_NO_DAEMON": "1", "AGENTSVIEW_TELEMETRY_ENABLED": "0"}
    peer = measured(world, AGENTSVIEW, "sync", read=bytes, AGENTSVIEW_DATA_DIR=str(folder), **quiet)
    yield "100 MB, CPU beside agentsview, s", imported.cpu + search.cpu, peer.cpu, 1
    yield "100 MB, s beside agentsview", imported.seconds + search.seconds, peer.seconds, 1
    yield "100 MB, store beside agentsview, MB", megabytes_in(world.data), megabytes_in(folder), 0.8
    yield "100 MB, peak memory beside agentsview, MB", imported.megabytes, peer.megabytes, 1


async def imports(new_lane, root):
    relay, small, large = EXECUTABLES["relay"], World(root / "small"), World(root / "large")
    tenth = write_history(small.home, 1e8, USUAL_LENGTHS)
    truth = write_history(large.home, 1e9, (6000, *USUAL_LENGTHS * 50))
    baseline, first, second = (measured(each, relay, "import", "--json") for each in (small, large, large))
    peer = measured(large, CCUSAGE, "daily", "--json", "--offline")
    assert (first.output["model_calls"], second.output["sessions"]) == (truth["calls"], [])
    for row in beside_agentsview(small, baseline):
        yield row
    yield "peak memory, MB", first.megabytes, 300, 1
    yield "s a GB", first.seconds * 1e9 / truth["bytes"], baseline.seconds * 1e9 / tenth["bytes"], 1.25
    yield "again, with nothing new, s", second.seconds, 1, 1
    yield "s, beside ccusage", first.seconds, peer.seconds, None
    yield "peak memory, beside ccusage, MB", first.megabytes, peer.megabytes, None
    rows = measured(large, relay, "sessions", "--json").output
    tokens = sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows)
    assert tokens == truth["prompt"] + truth["completion"]
    yield "tokens, beside ccusage", tokens, peer.output["totals"]["totalTokens"], None
