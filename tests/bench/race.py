"""Races relay against NeMo Relay and claude-tap, and against itself, and prints the tables of docs/performance.md."""

import argparse
import asyncio
import contextlib
import tempfile
from pathlib import Path

import aiohttp

from bench import mock, scale, solo, workloads
from bench.imports import imports
from bench.lane import Lane
from bench.policy import policy
from bench.proxy_route import proxy
from bench.traffic import PATHS, tool_round
from support.world import write

NEMO, TAP = ["NeMo 0.10.4", "NeMo 0.7.3"], "claude-tap"
RATES = ".local/share/relay/rates.cache"
_AGENT = {"added to first byte, ms": None, "added in total, ms": 0.5}
TARGETS = {  # each is a ratio to the better NeMo Relay, but for `start`, where it is to claude-tap
    "agent": _AGENT,
    "agent_chat": _AGENT,
    "agent_responses": _AGENT,
    "load": {"calls a second": 2, "CPU a call, ms": 0.2, "peak memory, MB": 0.33},
    "session": {"CPU, s": 0.35, "peak memory, MB": 0.6, "ATIF, MB": 0.15, "ATOF, MB": 0.15, "OTLP, MB": 0.15},
    "small": {"added in total, ms": None, "CPU a call, ms": 2},
    "hook": {"1 KB, ms": 1.25, "200 KB, ms": 1.25, "plugin, 1 KB, ms": 0.1, "plugin, 200 KB, ms": 0.1},
    "start": {"start-up, ms": 1, "idle memory, MB": 1},
}
_GROWING = (solo.growth, scale.uncompacted, scale.independent, scale.long)
_SOLO = (solo.first, solo.hermes, *_GROWING, solo.stall, proxy, solo.queries, imports, policy)
SOLO = {each.__name__: each for each in _SOLO}


async def remembered_rates(lane):
    """All that a lane inherits from a user's earlier runs."""
    for api in PATHS:
        await lane.call([tool_round(0, 100, api)], 10, api=api)
    await lane.finish()
    return (lane.home / RATES).read_bytes()


@contextlib.asynccontextmanager
async def arena():
    """A fresh mock, and a way to start lanes against it."""
    lanes = []
    with tempfile.TemporaryDirectory() as root, mock.running(Path(root)) as url:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=60)) as http:

            async def new_lane(name="relay", config="", is_first_run=False):
                lanes.append(lane := Lane(name, url, root, http))
                if name == "relay" and not is_first_run:
                    write(lane.home / RATES, rates)
                if config:
                    write(lane.home / ".config/nemo-relay/config.toml", config)
                if lane.executable:
                    await lane.start()
                    await lane.hooks("start", "turn")
                return lane

            await (await http.get(url)).read()
            try:
                rates = await remembered_rates(await new_lane(is_first_run=True))
                lanes.clear()
                yield new_lane, Path(root), lanes
            finally:
                for lane in lanes:
                    lane.kill()


def row(*cells):
    print(
        "|",
        " | ".join(f"{cell:.{3 + (cell >= 999)}g}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )


def verdict(ratio, target, *, more_is_better=False):
    if target is None:
        return f"{ratio:.2f}", ""
    is_met = ratio >= target if more_is_better else ratio <= target
    return f"{ratio:.2f}", f"{'≥' if more_is_better else '≤'} {target}" + ("" if is_met else " **missed**")


def note_faults(name, lanes, faults):
    for lane in lanes:
        if found := ", ".join(f"{number} {fault}" for fault, number in lane.faults.items() if number):
            faults.append((lane.name, f"{name}, {lane.name}: {found}"))


async def race(name, faults):
    async with arena() as (new_lane, _, lanes):
        for contender in ["direct", "relay", *NEMO, "relay (uv)" if name == "hook" else TAP]:
            await new_lane(contender)
        await getattr(workloads, name)(lanes)
        if name != "start":
            await asyncio.gather(*(lane.finish() for lane in lanes[1:]))
    figures = {lane.name: lane.figures for lane in lanes}
    for measure, target in TARGETS[name].items():
        more_is_better = measure == "calls a second"
        rivals = [figures[each][measure] for each in ([TAP] if name == "start" else NEMO)]
        best, peers = (
            max(rivals) if more_is_better else min(rivals),
            [figures.get(each, {}).get(measure, "") for each in (*NEMO, TAP)],
        )
        for ours in ["relay", "relay (uv)"] if name == "hook" and "plugin" not in measure else ["relay"]:
            value = figures[ours][measure]
            row(
                name + ours.removeprefix("relay"),
                measure,
                value,
                *peers,
                *verdict(value / best, target, more_is_better=more_is_better),
            )
    note_faults(name, lanes, faults)


async def alone(name, faults):
    async with arena() as (new_lane, root, lanes):
        async for measure, value, baseline, target in SOLO[name](new_lane, root):
            row(name, measure, value, baseline, *verdict(value / baseline, target))
    note_faults(name, lanes, faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join([*TARGETS, *SOLO])}")
    chosen, faults = parser.parse_args().names or [*TARGETS, *SOLO], []
    for run, names, columns in ((race, TARGETS, (*NEMO, TAP)), (alone, SOLO, ("Baseline",))):
        if names := [name for name in names if name in chosen]:
            row("Workload", "Measure", "relay", *columns, "Ratio", "Target")
            row(*["---"] * (5 + len(columns)))
            for name in names:
                asyncio.run(run(name, faults))
            print()
    print("\n".join(text for _, text in faults))
    if any(name.startswith("relay") for name, _ in faults):
        raise SystemExit("relay changed or lost something, so its figures do not count.")
    print("relay changed no byte, and every exporter holds every call.")


if __name__ == "__main__":
    main()
