"""Workloads in which relay is compared with itself. Each yields (measure, figure, baseline, target)."""

import asyncio
import json
import math
import os
import statistics
import subprocess
import time
from collections import defaultdict
from unittest.mock import patch

from bench.lane import EXECUTABLES, megabytes_in
from bench.traffic import answer_texts, prose, tool_round, tools
from bench.workloads import converse, percentile, turns
from relay.hooks.hermes.plugin import EVENTS
from relay.wrapper.setup.demo.provider import Answer, ScriptedProvider
from support.agents import by_prompt, install_hermes
from support.rig import Rig, assistant, completion, result, user
from support.upstreams import Backend
from support.world import World, write

_PAIRS = {"an idle plugin": (16, 16), "shell hooks": (4, 4), "plugin": (30, 80)}  # the fewest and the most
_SURE_ENOUGH = 0.015
_IDLE_PLUGIN = (
    f"def register(context):\n    for event in {EVENTS}:\n        context.register_hook(event, lambda **_: None)"
)


async def first(new_lane, root):
    """A session of 200 calls to a model that this home has never priced, against one that it has."""
    lanes = [await new_lane(is_first_run=True), await new_lane()]
    await asyncio.gather(*(converse(lane, 200) for lane in lanes))
    await asyncio.gather(*(lane.finish() for lane in lanes))
    for measure in ("CPU, s", "peak memory, MB"):
        yield measure, *(lane.figures[measure] for lane in lanes), None


async def growth(new_lane, root):
    """2,000 calls in one session against 200, both compacting every 100."""
    cpu, stored = {}, {}
    for calls in (200, 2000):
        lane = await new_lane()
        await converse(lane, calls, 100)
        await lane.finish()
        # A result with and without its question counts once.
        distinct = len(tools("messages")) + sum(
            len(tool_round(n, 3600)) + len("".join(answer_texts(n, 50))) for n in range(calls)
        )
        cpu[calls] = lane.figures["CPU, s"] * 1e9 / lane.figures["request bytes"]
        stored[calls] = megabytes_in(lane.home / ".local/share") * 1e6 / distinct
    yield "CPU a request byte, ns", cpu[2000], cpu[200], 1.5
    yield "stored a distinct byte", stored[2000], stored[200], 1.5
    yield "store to distinct content", stored[2000], 1, 2


async def stall(new_lane, root):
    """A small call's p99 beside a heavy session, and while its snapshots are written, against an idle gateway."""
    lane = await new_lane()
    rounds = [tool_round(number, 20_000) for number in range(400)]  # made meanwhile, they would stall this client

    async def small_calls_during(work):
        task, times = asyncio.ensure_future(work), []
        while not task.done():
            times.append((await lane.call(session="small"))[1])
            await asyncio.sleep(0.005)
        await task
        return percentile(times, 0.99)

    async def snapshots():
        for _ in range(10):
            await lane.hooks("turn", "end")
            await asyncio.sleep(0.3)

    async def heavy():
        for number in range(1, len(rounds) + 1):
            await lane.call(rounds[max(0, number - 20) : number], 50)

    await small_calls_during(asyncio.sleep(1.5))  # the first calls load the price list
    idle = await small_calls_during(asyncio.sleep(5))
    yield "p99 beside a heavy session, ms", await small_calls_during(heavy()), idle, 1.5
    await lane.hooks("turn")
    for number in range(500):
        await asyncio.to_thread(lane.hook, "tool", prose(40_000, number))
        await lane.call(session="small")
    await lane.settle()
    p99 = await small_calls_during(snapshots())
    await lane.finish()
    yield f"p99 beside a {lane.figures['ATIF, MB']:.0f} MB snapshot, ms", p99, idle, 1.5


async def hermes(new_lane, root):
    """Real Hermes making 40 tool calls, from spawn to exit, against bare Hermes. ± is two standard errors of the ratio.

    The idle plugin runs without relay and ignores every hook. It shows what Hermes spends on making the payloads.
    """
    steps = [Answer(tools=[("terminal", {"command": f"seq {number} {number + 500}"})]) for number in range(40)]
    wrappers = {
        "bare": [],
        "an idle plugin": [],
        "shell hooks": ["hermes", "--hooks", "shell", "--"],
        "plugin": ["hermes", "--hooks", "plugin", "--"],
    }
    worlds = {style: World(root / str(index)) for index, style in enumerate(wrappers)}
    with ScriptedProvider(by_prompt({"Count": [*steps, Answer("Counted.")]})) as provider, Backend() as backend:
        for style, world in worlds.items():
            world.relay = str(EXECUTABLES["relay"] if wrappers[style] else world.bin / "hermes")
            install_hermes(world, provider.url, plugins={"enabled": ["idle"] * (style == "an idle plugin")})
            write(world.home / ".hermes/plugins/idle/plugin.yaml", "name: idle")
            write(world.home / ".hermes/plugins/idle/__init__.py", _IDLE_PLUGIN)
            world.export_everything(backend)

        def seconds_of(style):
            began = time.perf_counter()
            done = worlds[style].run(*wrappers[style], "-z", "Count.")
            assert "Counted." in done.stdout and (not wrappers[style] or "40 tool calls" in done.stderr), done.stderr
            return time.perf_counter() - began

        for style in worlds:
            seconds_of(style)  # the first run sets Hermes's home up
        for style, (fewest, most) in _PAIRS.items():
            pairs = []
            while len(pairs) < fewest or (len(pairs) < most and _error_of(pairs) > _SURE_ENOUGH):
                pairs += [_paired(seconds_of, style, is_first=is_first) for is_first in (False, True)]
            means = map(statistics.geometric_mean, zip(*pairs, strict=True))
            measure = f"{style}, s ({len(pairs)} pairs, ± {_error_of(pairs):.3f})"
            yield measure, *means, 1.05 if style == "plugin" else None


def _error_of(pairs):
    logs = [math.log(seconds / bare) for seconds, bare in pairs]
    return 2 * statistics.stdev(logs) / math.sqrt(len(pairs))


def _paired(seconds_of, style, *, is_first):
    """Its time and bare Hermes's, back to back, since the machine's speed drifts."""
    times = {each: seconds_of(each) for each in ((style, "bare") if is_first else ("bare", style))}
    return times[style], times["bare"]


async def queries(new_lane, root):
    """Commands on a store of 2,000 sessions against one of 20 (the median of 15)."""
    worlds = {size: World(root / f"store-{size}") for size in (20, 2000)}
    for size, world in worlds.items():
        with patch.dict(os.environ, world.env, clear=True), Rig() as rig:
            for number in range(size):
                history = [user(f"Fix build {number}")]
                for step in range(4):
                    rig.call(history, completion(assistant("Looking.", f"c{step}")), session=f"s{number}")
                    history = [
                        *history,
                        assistant("Looking.", f"c{step}"),
                        result(f"c{step}", prose(2000, number * 4 + step)),
                    ]
        assert len(json.loads(world.run("sessions", "--json").stdout)) == size
    medians = {}
    for command in (["sessions"], ["sessions", "--json"], ["show", "last"], ["search", "error"], ["search", "build 7"]):
        times = defaultdict(list)
        for size in turns(list(worlds), 15):
            began = time.perf_counter()
            subprocess.run([EXECUTABLES["relay"], *command], env=worlds[size].env, capture_output=True, check=True)
            times[size].append((time.perf_counter() - began) * 1e3)
        name = " ".join(command)
        medians[name] = percentile(times[20])
        yield f"{name}, ms", percentile(times[2000]), medians[name], 1.5
    yield "show last, beside sessions, ms", medians["show last"], medians["sessions"], 1.5
