"""Starts `relay` by forking a process that has already imported it.

Imports and the price lists are most of what a short command costs, and the tests start thousands of commands. A fork is
still a process of its own, with its own environment, folder, streams, signals and exit code.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

# Python or a library reads these only as it loads, so a fork would ignore them.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "SSL_", "LD_", "AIOHTTP_", "GRPC_")
_SERVER_ENV = {"LANG": "C.UTF-8"}
_LAZY_LIBRARIES = ("certifi", "dotenv", "filelock", "google.rpc.status_pb2", "httpx2", "platformdirs")
# This suits any Python program. A fork may ignore it, since relay sets the collector's threshold itself.
RARE_COLLECTIONS = {"PYTHONPATH": os.path.join(os.path.dirname(__file__), "site")}


def can_fork(env):
    read_at_start = {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}
    return sys.platform == "linux" and read_at_start in (_SERVER_ENV, _SERVER_ENV | RARE_COLLECTIONS)


class Fork:
    """A running `relay`, with the methods of `subprocess.Popen` that tests use."""

    def __init__(self, argv, cwd, env, streams, start_new_session=False):
        self.args, self.returncode = argv, None
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, tempfile.TemporaryFile("w") as request:
            env = {name: os.fspath(value) for name, value in env.items()}
            json.dump([argv, str(cwd), env, start_new_session], request)
            request.seek(0)
            descriptors = [theirs.fileno(), request.fileno(), *(stream.fileno() for stream in streams)]
            socket.send_fds(_server(), [b"fork"], descriptors)
        self.pid = json.loads(self._channel.recv(32))["pid"]

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._channel], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._channel:
                self.returncode = json.loads(self._channel.recv(32))["code"]
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(argv, cwd, env, stdin, timeout):
    """Do what `subprocess.run` does with text and three pipes."""
    (its_stdin, to_stdin), (from_stdout, its_stdout), (from_stderr, its_stderr) = _pipe(), _pipe(), _pipe()
    with its_stdin, its_stdout, its_stderr:
        fork = Fork(argv, cwd, env, [its_stdin, its_stdout, its_stderr])
    pool = ThreadPoolExecutor(3)
    try:
        pool.submit(_write, to_stdin, stdin)
        outputs = [pool.submit(_read, pipe) for pipe in (from_stdout, from_stderr)]
        return subprocess.CompletedProcess(argv, fork.wait(timeout), *(each.result(timeout) for each in outputs))
    finally:
        fork.kill()
        pool.shutdown(wait=False)


def _pipe():
    reading, writing = os.pipe()
    return open(reading, encoding="utf-8"), open(writing, "w", encoding="utf-8")


def _write(pipe, text):
    with contextlib.suppress(BrokenPipeError), pipe:
        pipe.write(text)


def _read(pipe):
    with pipe:
        return pipe.read()


@functools.cache
def _server():
    """Start the server, and return a socket to it. The server ends when that closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    home = tempfile.TemporaryDirectory()
    with theirs:
        server = subprocess.Popen(
            [sys.executable, "-P", __file__, str(theirs.fileno())],
            cwd=home.name,
            env=_SERVER_ENV | {"HOME": home.name},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.PIPE,  # Python sets its streams up for what they are at its start
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    atexit.register(home.cleanup)
    atexit.register(server.communicate)
    atexit.register(ours.shutdown, socket.SHUT_RDWR)
    assert ours.recv(32), server.communicate()[1].decode()
    return ours


def _preload():
    from genai_prices import data_snapshot

    gc.disable()
    for name in ("relay", "relay.hooks", "relay.exporters", "relay.wrapper"):
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
    for name in _LAZY_LIBRARIES:
        importlib.import_module(name)
    data_snapshot.get_snapshot()
    gc.freeze()  # else each fork's collector would touch, and so copy, every page
    gc.enable()


def _serve(requests):
    """Return only in a fork, with the descriptors of its request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests.send(b"ready")
    while descriptors := socket.recv_fds(requests, 32, 5)[1]:
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _become_relay(channel, request, *streams):
    """Fork again, since only a parent can learn an exit code. The child returns, ready to run."""
    if pid := os.fork():
        try:
            os.closerange(0, channel)
            for stream in streams:
                os.close(stream)
            os.write(channel, b'{"code": %d}' % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    with open(request) as file:
        sys.argv, cwd, env, start_new_session = json.load(file)
    if start_new_session:
        os.setsid()
    os.write(channel, b'{"pid": %d}' % os.getpid())
    os.close(channel)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)


def _end_early(codes):
    """Skip the last part of Python's exit, in which it frees every module. That would double a fork's cost."""
    if codes:
        gc.collect()  # which closes files and databases, as the full exit would
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(*codes)


def _main():
    codes = []
    atexit.register(_end_early, codes)  # the first to be registered is the last to run
    _preload()
    _become_relay(*_serve(socket.socket(fileno=int(sys.argv[1]))))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if not isinstance(ending.code, int):
            raise
        codes.append(ending.code)


if __name__ == "__main__":
    _main()
