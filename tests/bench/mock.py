"""The provider and the OTLP backend, in a process of their own."""

import asyncio
import contextlib
import multiprocessing
import socket
import time
import zlib
from collections import Counter

from aiohttp import web

from bench.traffic import PATHS, answer


def _serve(listener, root):
    altered, apis = Counter(), {path: api for api, path in PATHS.items()}

    async def audit(request):
        return web.json_response(altered)

    async def provider(request):
        lane, *numbers = request.headers["x-race"].split()
        number, events, pace_us, checksum = map(int, numbers)
        altered[lane] += zlib.crc32(await request.read()) != checksum
        began, chunks = time.perf_counter(), answer(number, events, apis[request.path])
        if not events:
            return web.Response(body=chunks[0], content_type="application/json")
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for index, chunk in enumerate(chunks):
            if (wait := began + index * pace_us / 1e6 - time.perf_counter()) > 0:
                await asyncio.sleep(wait)
            await response.write(chunk)
        return response

    async def backend(request):
        (root / request.match_info["lane"] / f"out/otlp/{time.perf_counter()}").write_bytes(await request.read())
        return web.Response(content_type="application/x-protobuf")

    app = web.Application(client_max_size=1 << 30)
    app.add_routes(
        [*(web.post(path, provider) for path in apis), web.post("/{lane}/v1/traces", backend), web.get("/", audit)]
    )
    web.run_app(app, sock=listener, print=None, access_log=None, shutdown_timeout=1)


@contextlib.contextmanager
def running(root):
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(listener, root), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
