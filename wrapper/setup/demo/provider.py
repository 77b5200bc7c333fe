"""A model provider on loopback that answers from a script, in all three APIs. It also takes OTLP traces."""

import json
import sys
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any

from relay.apis.replies import ReplyParts, written_reply
from relay.model.messages import Request
from relay.util.compression import decode
from relay.wrapper.registry import REGISTRY

_APIS = {"messages": "messages", "completions": "chat", "responses": "responses"}


class Answer(ReplyParts, kw_only=True):
    status: int = 200
    seconds: float = 0
    prompt_tokens: int = 1000
    completion_tokens: int = 20


class ScriptedProvider(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, script: Callable[[Request], Answer]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.numbers = count(1)
        self.requests: list[tuple[str, dict[str, str], Request]] = []
        self.traces: list[bytes] = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # agents hang up when they have heard enough
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: ScriptedProvider
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _send(self, status: int, body: bytes, content_type: str = "application/json") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        self._send(404, b"{}")

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = self.path.partition("?")[0].rpartition("/")[2]
        if name == "traces":
            self.server.traces.append(body)
        if name not in _APIS:
            return self._send(200 if name == "traces" else 404, b"")
        body = decode(body, self.headers.get("Content-Encoding", ""), 1 << 30)[0]
        request = REGISTRY.codecs[_APIS[name]].read_request(json.loads(body))
        self.server.requests.append((self.path, {key.lower(): value for key, value in self.headers.items()}, request))
        answer = self.server.script(request)
        time.sleep(answer.seconds)
        if answer.status != 200:
            error = {"type": "rate_limit_error" if answer.status == 429 else "api_error", "message": answer.text}
            return self._send(answer.status, json.dumps({"type": "error", "error": error}).encode())
        reply = request.api, answer, request.model, next(self.server.numbers)
        return self._send(200, *written_reply(*reply, is_streamed=request.streamed))
