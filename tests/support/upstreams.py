"""Servers on loopback: one that speaks raw bytes, and a backend that can fail."""

import contextlib
import gzip
import socketserver
import threading
from dataclasses import dataclass


@dataclass
class Received:
    line: str
    headers: list
    body: bytes

    def header(self, name):
        return next((value for each, value in self.headers if each.lower() == name), None)


def whole(body, status=200, *headers):
    head = [f"HTTP/1.1 {status} Whatever", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join(head).encode() + b"\r\n\r\n" + body


STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


class RawServer(socketserver.ThreadingTCPServer):
    """`answer(request, connection)` writes whatever it likes, and returns True to hang up."""

    daemon_threads = allow_reuse_address = True
    block_on_close = False
    request_queue_size = 128

    def __init__(self, answer, port=0, tls=None):
        super().__init__(("127.0.0.1", port), _Handler)
        self.answer = (lambda _, connection: connection.sendall(answer)) if isinstance(answer, bytes) else answer
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.port = self.server_address[1]
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.port}"
        self.received = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            while line := self.rfile.readline().decode().strip():
                headers = [tuple(each.decode().strip().split(": ", 1)) for each in iter(self.rfile.readline, b"\r\n")]
                request = Received(line, headers, b"")
                request.body = self.rfile.read(int(request.header("content-length") or 0))
                self.server.received.append(request)
                if self.server.answer(request, self.connection):
                    return


class Backend(RawServer):
    """Takes OTLP and ATOF. Set `status` to fail, or clear `awake` to hang."""

    def __init__(self, port=0):
        self.traces, self.status, self.awake = [], 200, threading.Event()
        self.awake.set()
        super().__init__(self._answer, port)

    def _answer(self, request, connection):
        if not self.awake.is_set():
            return self.awake.wait(60)
        status = self.status(request) if callable(self.status) else self.status
        if status == 200 and "/v1/traces" in request.line:
            self.traces.append(gzip.decompress(request.body) if request.header("content-encoding") else request.body)
        return connection.sendall(whole(b"", status))
