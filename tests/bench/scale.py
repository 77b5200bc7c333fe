"""Whether costs stay in step with the work: many sessions, one long session, and a history that never compacts."""

import asyncio
import contextlib
import subprocess
from time import perf_counter as now

from playwright.async_api import async_playwright

from bench.lane import megabytes_in
from bench.traffic import tool_round
from bench.workloads import converse, percentile
from support.world import chromium_options

_TRIES = 5
_TARGET_IS_IN_SIGHT = """() => {
  const box = document.querySelector(".target > .own")?.getBoundingClientRect();
  return box?.height > 0 && box.bottom > 0 && box.top < innerHeight;
}"""
_LONG_TARGETS = {
    "the page's first screen": 2,
    "the whole session in the page": None,
    "a link to the last step, in the page": 2,
    "a resumed call, answered": 2,
    "a resumed call, exported": 2,
}


async def independent(new_lane, root):
    """10,000 small calls that name no session and share no history, 3 ms apart, against 1,000."""
    lanes = {}
    for calls in (1000, 10_000):
        lanes[calls] = lane = await new_lane()
        for _ in range(calls):
            await lane.call(session="")
            await asyncio.sleep(0.003)
        await lane.finish()
    few, many = lanes[1000].figures, lanes[10_000].figures
    kept = megabytes_in(lane.home / ".local/share") + megabytes_in(lane.home / "out")
    yield "written, MB", many["written, MB"], kept, 10
    yield "CPU a call, ms", many["CPU a call, ms"], few["CPU a call, ms"], 1.2


async def uncompacted(new_lane, root):
    """1,000 calls whose history grows by 4 KB each, against 300."""
    cpu = {}
    for calls in (300, 1000):
        lane = await new_lane()
        await converse(lane, calls)
        await lane.finish()
        cpu[calls] = lane.figures["CPU, s"] * 1e9 / lane.figures["request bytes"]
    yield "CPU a request byte, ns", cpu[1000], cpu[300], 1


async def long(new_lane, root):
    """A session of 3,000 calls against one of 300, both compacting every 100 (the median of 5)."""
    figures = {}
    for calls in (300, 3000):
        lane = await new_lane()
        await converse(lane, calls, 100)
        await lane.finish()
        screens = [await _page(lane) for _ in range(_TRIES)]
        resumes = [await _resume(lane) for _ in range(_TRIES)]
        figures[calls] = [percentile(times) for tries in (screens, resumes) for times in zip(*tries, strict=True)]
    for (name, target), value, baseline in zip(_LONG_TARGETS.items(), figures[3000], figures[300], strict=True):
        yield f"{name}, ms", value, baseline, target


async def _page(lane):
    """Until the first call is drawn, until all are, and until a link to the last one has it in sight."""
    async with _new_page(lane) as (page, url):
        began = now()
        await page.goto(f"{url}#/race")
        await page.wait_for_function("() => document.querySelector('#view .call')", timeout=120_000)
        first = now() - began
        await page.wait_for_function("() => !app.session.isPartial", timeout=120_000)
        whole = now() - began
        link = await page.locator("#view .call > .own .address").last.get_attribute("href")
    async with _new_page(lane) as (page, url):
        began = now()
        await page.goto(url + link)
        await page.wait_for_function(_TARGET_IS_IN_SIGHT, timeout=120_000)
        return first * 1e3, whole * 1e3, (now() - began) * 1e3


@contextlib.asynccontextmanager
async def _new_page(lane):
    """A new browser and a new `relay ui`, so that neither has anything cached."""
    argv = [lane.executable, "ui", "--no-open"]
    with subprocess.Popen(argv, env=lane.env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            async with async_playwright() as playwright:
                browser = await playwright.chromium.launch(**chromium_options(lane.env))
                yield await browser.new_page(), server.stdout.readline().strip()
        finally:
            server.kill()


async def _resume(lane):
    """The first call to a new gateway: until its last byte, and until the ATOF file has its answer."""
    await lane.start()
    await lane.settle()
    (path,) = (lane.home / "out/atof").glob("*race*")
    answer, size, began = b"ANS%06dZ" % lane.sent, path.stat().st_size, now()
    _, answered = await lane.call([tool_round(lane.sent, 3600)], 50)
    with path.open("rb") as file:
        while file.seek(size) and answer not in file.read():
            assert now() - began < 120, "the call was not exported"
            await asyncio.sleep(0.01)
    exported = (now() - began) * 1e3
    await lane.finish()
    return answered, exported
