"""Plays a recorded case through a real gateway: as the agent on one side, and the provider on the other."""

import json
import lzma
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from relay.wrapper.registry import REGISTRY
from support.upstreams import RawServer, chunk
from support.world import ROOT

FIXTURES = ROOT / "fixtures"
SESSIONS = {
    path.name.split(".")[0]: json.loads(path.read_text()) for path in sorted(FIXTURES.glob("sessions/*.truth.json"))
}
STREAMS = {path.stem: json.loads(path.read_text()) for path in sorted(FIXTURES.glob("streams/*.json"))}
RECORDED_ORIGIN = "http://127.0.0.1:18080"
_TRANSPORT = {"host", "connection", "accept-encoding", "content-length", "content-encoding"}


def rows_of(name):
    return [
        json.loads(line) for line in lzma.decompress((FIXTURES / f"sessions/{name}.jsonl.xz").read_bytes()).splitlines()
    ]


def stream_row(case):
    row = {"t": 0, "t_end": 1, "type": "http", "method": "POST", "headers": {}, "body": case["request"]}
    return row | case | {"response_headers": {"content-type": case["content_type"]}}


def timeline(rows, mode):
    """Hooks and the two ends of each model call, in recorded order."""
    actions = []
    for index, row in enumerate(rows):
        if row["type"] == "hook" and mode != "wire":
            actions.append((row["t"], index, "hook"))
        elif row.get("method") == "POST" and mode != "hooks":
            actions += [(row["t"], index, "begin"), (row["t_end"], index, "end")]
    return [(rows[index], action) for _, index, action in sorted(actions)]


def hook_payload(row, origin):
    return json.loads(json.dumps(row["payload"]).replace(RECORDED_ORIGIN, origin))


class _Exchange:
    """Its last event is held back until the recorded end, so that hooks overlap calls as they did."""

    def __init__(self, row):
        self.row, self.begun, self.released = row, threading.Event(), threading.Event()
        self.request, self.response = (
            json.dumps(row["body"], ensure_ascii=False).encode(),
            (row.get("response") or "").encode(),
        )

    def serve(self, request, connection):
        row, body = self.row, self.response
        self.arrived = request.body
        kind = row["response_headers"].get("content-type") or "application/json"
        cut = len(body) if row.get("aborted") else body.rfind(b"\n\n", 0, -2) + 1
        head = f"HTTP/1.1 {row['status']} OK\r\nContent-Type: {kind}\r\nTransfer-Encoding: chunked\r\n\r\n"
        connection.sendall(head.encode() + b"".join(chunk(body[at : min(at + 41, cut)]) for at in range(0, cut, 41)))
        self.begun.set()
        if row.get("aborted"):
            return not connection.recv(1)
        self.released.wait(60)
        return connection.sendall((chunk(body[cut:]) if body[cut:] else b"") + chunk(b""))

    def call(self, gateway):
        headers = {name: value for name, value in self.row["headers"].items() if name.lower() not in _TRANSPORT}
        response = gateway.open("POST", self.row["path"], self.request, headers)
        body = response.read() if not self.row.get("aborted") else self.response and response.read(len(self.response))
        self.released.wait(60)
        response.close()
        response.connection.close()
        assert (self.arrived, response.status, body) == (self.request, self.row["status"], self.response)


def play(world, rows, mode):
    exchanges, order = {}, []
    with (
        RawServer(lambda *arguments: order[-1].serve(*arguments)) as upstream,
        world.gateway(upstream.url) as gateway,
        ThreadPoolExecutor(8) as pool,
    ):
        for row, action in timeline(rows, mode):
            if action == "hook":
                gateway.hook(hook_payload(row, gateway.url if mode == "both" else RECORDED_ORIGIN), row["agent"])
            elif action == "begin":
                order.append(exchange := _Exchange(row))
                exchanges[id(row)] = exchange, pool.submit(exchange.call, gateway)
                assert exchange.begun.wait(60)
            else:
                exchange, future = exchanges[id(row)]
                exchange.released.set()
                future.result()
                time.sleep(0.05 * bool(row.get("aborted")))


def api_of(target):
    return next((api.name for api in REGISTRY.apis if api.is_call(target.partition("?")[0])), None)
