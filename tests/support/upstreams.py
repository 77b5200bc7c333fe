"""Servers on loopback: one that speaks raw bytes, a backend that can fail, and made-up hosts behind a proxy."""

import contextlib
import gzip
import select
import socket
import socketserver
import ssl
import threading
from dataclasses import dataclass

import trustme

from support.world import write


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


class Outside(contextlib.ExitStack):
    """Nothing can resolve these hosts, so whatever reaches one has gone through `proxy`."""

    def __init__(self, world):
        super().__init__()
        self.ca = trustme.CA()
        self.ca_file = str(write(world.root / "company-ca.pem", self.ca.cert_pem.bytes()))
        self.proxy = self.enter_context(RawServer(self._connect))
        self.proxy_url = f"http://staff:open%20sesame@127.0.0.1:{self.proxy.port}"
        self._ports = {}

    @property
    def variables(self):
        """As a user behind that proxy has them."""
        names = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE")
        return {"HTTPS_PROXY": self.proxy_url} | dict.fromkeys(names, self.ca_file)

    @property
    def asked(self):
        return [request.line.split()[1] for request in self.proxy.received]

    def tls_for(self, *hosts, ca=None):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        (ca or self.ca).issue_cert(*hosts).configure_cert(context)
        return context

    def serve(self, server, *hosts, tls=None):
        """Puts a server that is already listening at https://HOST, and returns it."""
        tls, accept = tls or self.tls_for(*hosts), server.get_request

        def accept_with_tls():
            connection, address = accept()
            return tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False), address

        server.get_request, server.handle_error = accept_with_tls, lambda *_: None
        self._ports |= dict.fromkeys((f"{host}:443" for host in hosts), server.server_address[1])
        return server

    def _connect(self, request, client):
        method, authority, _ = request.line.split()
        if request.header("proxy-authorization") != "Basic c3RhZmY6b3BlbiBzZXNhbWU=":
            client.sendall(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
        elif method != "CONNECT" or authority not in self._ports:
            client.sendall(b"HTTP/1.1 502 No such host\r\nContent-Length: 0\r\n\r\n")
        else:
            with socket.create_connection(("127.0.0.1", self._ports[authority])) as server:
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                _splice(client, server)
        return True


def _splice(one, other):
    while ready := select.select([one, other], [], [], 120)[0]:
        if not (data := ready[0].recv(1 << 16)):
            return
        (other if ready[0] is one else one).sendall(data)
