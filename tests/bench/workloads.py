"""The races against the peers. Each fills in its lanes' figures; "added" means less the same figure with no gateway."""

import asyncio
import functools
import random
from collections import defaultdict
from time import perf_counter as now

from bench.lane import usage_of
from bench.traffic import prose, tool_round
from relay.hooks.hermes.plugin import Forwarder


def turns(lanes, rounds, seconds=40):
    """Every lane once in each round, in shuffled order, until the rounds or the seconds run out."""
    deadline, chance = now() + seconds, random.Random(0)
    return (lane for _ in range(rounds) if now() < deadline for lane in chance.sample(lanes, len(lanes)))


def percentile(values, fraction=0.5):
    return sorted(values)[min(len(values) - 1, int(len(values) * fraction))]


async def _latency(lanes, rounds, gap, *call):
    samples = defaultdict(list)
    for lane in turns(lanes, rounds + 1):
        samples[lane].append(await lane.call(*call))
        await asyncio.sleep(gap)
    for column, name in enumerate(("added to first byte, ms", "added in total, ms")):
        direct, *others = (percentile([sample[column] for sample in samples[lane][1:]]) for lane in lanes)
        for lane, median in zip(lanes[1:], others, strict=True):
            lane.figures[name] = median - direct


async def small(lanes):
    """600 small calls, not streamed, 3 ms apart."""
    await _latency(lanes, 600, 0.003)


async def agent(lanes, api="messages"):
    """400 KB in (101 messages, 30 tools), 500 events out over 200 ms, 80 ms apart."""
    await _latency(lanes, 24, 0.08, [tool_round(number, 6550, api) for number in range(50)], 500, 400, api)


agent_chat, agent_responses = (functools.partial(agent, api=api) for api in ("chat", "responses"))


async def load(lanes):
    """The agent's call, unpaced, 32 streams at a time."""
    history, rates = [tool_round(number, 6550) for number in range(50)], defaultdict(list)
    for lane in turns(lanes, 5):
        began = now()
        await asyncio.gather(*(lane.call(history, 500) for _ in range(32)))
        rates[lane].append(32 / (now() - began))
        lane.figures["calls a second"] = percentile(rates[lane])
        await lane.settle()
        await lane.hooks("turn end", "turn")


async def converse(lane, calls, compact_every=10**9):
    """History grows by 4 KB a call, and a turn ends every 10 calls."""
    history = []
    for number in range(calls):
        history = [*history[-2 if number % compact_every == 0 else 0 :], tool_round(number, 3600)]
        await lane.call(history, 50)
        await (asyncio.sleep(0.02) if (number + 1) % 10 else lane.hooks("turn end", "turn"))


async def session(lanes):
    """200 calls with a growing history."""
    await asyncio.gather(*(converse(lane, 200) for lane in lanes[1:]))


async def hook(lanes):
    """One hook-forward process for each tool result, and the same hooks through the plugin."""
    lanes, ours = lanes[1:], lanes[1]
    forwarder = Forwarder(ours.url)
    for size in (1, 200):
        samples, waits, text = defaultdict(list), [], prose(size * 945, 0)
        for lane in turns(lanes, 50, 20):
            began = now()
            lane.hook("tool", f"ASK{lane.sent:06d}Z ANS{lane.sent:06d}Z {text}")
            samples[lane].append(now() - began)
            lane.sent += 1
            await asyncio.sleep(0.02)
        for number in range(50):
            waits.append(await _plugin_round(forwarder, ours.url, f"{size}-{number}", text))
        for lane in lanes:
            lane.figures[f"{size} KB, ms"] = lane.figures[f"plugin, {size} KB, ms"] = percentile(samples[lane]) * 1e3
        ours.figures[f"plugin, {size} KB, ms"] = percentile(waits) * 1e3


async def _plugin_round(forwarder, url, key, text):
    """The mean wait over a tool round's four hooks. The first, for routed traffic, waits for the gateway's reply."""
    waited = 0
    for event in ("pre_api_request", "post_api_request", "pre_tool_call", "post_tool_call"):
        began = now()
        forwarder.observe(event, session_id="plugin", base_url=url, api_request_id=key, tool_call_id=key, result=text)
        waited += now() - began
        await asyncio.sleep(0.02)
    return waited / 4


async def start(lanes):
    """From spawn to the first reply (the median of 7), and memory once idle."""
    times = defaultdict(list)
    for lane in turns(lanes[1:], 7):
        lane.kill()
        times[lane].append(await lane.start())
        await lane.settle()
        lane.figures |= {"start-up, ms": percentile(times[lane]), "idle memory, MB": usage_of(lane.process.pid)[1]}
