"""A throw-away user: a home, a project, an environment built from nothing, and the real `relay`."""

import contextlib
import http.client
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import fork_server
from support.grading import Exports

ROOT = Path(__file__).parents[2]
ENVS = ROOT / ".envs"
RELAY = str(Path(sys.executable).with_name("relay"))
NOWHERE = "http://127.0.0.1:9"  # the gateway's own defaults are real hosts
# Each worker has its own ports, below those that the system hands out, so nobody takes one before it is used.
_FIRST_PORT = 20_000 + 500 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 24)
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 500))


def free_port():
    for port in itertools.islice(_PORTS, 500):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"no port is free among the 500 from {_FIRST_PORT}")


def eventually(condition, seconds=30):
    """The first true value of `condition()`. The limit is for a broken build, not a measure of speed."""
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError, LookupError, json.JSONDecodeError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, f"still not true: {condition()!r}"
        time.sleep(0.02)


def write(path, content, mode=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    if mode:
        path.chmod(mode)
    return path


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class World:
    def __init__(self, root, is_warm=False):
        """A warm world shortens the start of relay and of other Python programs. Benchmarks need a cold one."""
        self.is_warm = is_warm
        self.root, self.home, self.project, self.bin = root, root / "home", root / "project", root / "bin"
        for folder in (self.home, self.project, self.bin):
            folder.mkdir(parents=True)
        self.data = self.home / (
            "Library/Application Support/relay" if sys.platform == "darwin" else ".local/share/relay"
        )
        self.store = self.data / "relay.db"
        self.out = self.project / "out"
        self.env = {"HOME": str(self.home), "PATH": f"{self.bin}:/usr/bin:/bin", "LANG": "C.UTF-8", "TERM": "xterm"}
        self.env |= {"NEMO_RELAY_OPENAI_BASE_URL": NOWHERE, "NEMO_RELAY_ANTHROPIC_BASE_URL": NOWHERE}
        if is_warm:
            self.env |= fork_server.RARE_COLLECTIONS
        self.relay = RELAY
        self.processes = []

    def run(self, *arguments, code=0, env=None, stdin="", cwd=None):
        argv, env = [self.relay, *map(str, arguments)], self.env | (env or {})
        cwd = cwd or self.project
        if self._forks(env):
            done = fork_server.run(argv, cwd, env, stdin, timeout=180)
        else:
            done = subprocess.run(argv, cwd=cwd, env=env, input=stdin, capture_output=True, text=True, timeout=180)
        assert "Traceback" not in done.stderr, done.stderr
        assert code is None or done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def spawn(self, *arguments, env=None, **options):
        options = {"stdin": subprocess.DEVNULL, "cwd": self.project, "start_new_session": True} | options
        process = subprocess.Popen([self.relay, *map(str, arguments)], env=self.env | (env or {}), **options)
        self.processes.append(process)
        return process

    def spawn_logged(self, *arguments, log, env=None):
        env = self.env | (env or {})
        if not self._forks(env):
            return self.spawn(*arguments, env=env, stderr=log)
        with open(os.devnull) as nothing:
            argv = [self.relay, *map(str, arguments)]
            fork = fork_server.Fork(argv, self.project, env, [nothing, log, log], start_new_session=True)
        self.processes.append(fork)
        return fork

    def _forks(self, env):
        return self.is_warm and self.relay == RELAY and fork_server.can_fork(env)

    def stop_processes(self):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def program(self, name, source):
        return write(self.bin / name, f"#!{sys.executable}\n{source}", 0o755)

    def user_config(self, text, name="config.toml"):
        return write(self.home / ".config/nemo-relay" / name, text)

    def project_config(self, text, name="config.toml"):
        return write(self.project / ".nemo-relay" / name, text)

    def export_everything(self, backend=None, more=""):
        text = """version = 1
[[components]]
kind = "observability"
[components.config]
atif = {enabled = true, output_directory = "out/atif"}
atof = {enabled = true, output_directory = "out/atof"}
"""
        text += f'openinference = {{enabled = true, endpoint = "{backend.url}/v1/traces"}}\n' if backend else ""
        return self.project_config(text + more, "plugins.toml")

    def exports(self, backend=None):
        return Exports.read(self.out, backend.traces if backend else [])

    def atof_lines(self):
        return [
            json.loads(line)
            for path in sorted(self.out.glob("atof/*.jsonl"))
            for line in path.read_bytes().splitlines()
        ]

    def gateway(self, upstream=NOWHERE, *arguments, **options):
        return Gateway(self, upstream, *arguments, **options)


class Gateway:
    def __init__(self, world, upstream, *arguments, port=None, host="127.0.0.1", env=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_path = world.root / f"gateway-{len(world.processes)}.log"
        bases = ("--openai-base-url", f"{upstream}/v1", "--anthropic-base-url", upstream)
        with self.log_path.open("wb") as log:
            self.process = world.spawn_logged("--bind", f"{host}:{self.port}", *bases, *arguments, log=log, env=env)
        eventually(
            lambda: (
                self.process.poll() is not None
                or self.request("GET", "/healthz").status != 200
                or "recorded" in self.health()
            )
        )
        assert self.process.poll() is None, self.log

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        if self.process.poll() is None:
            self.stop()

    @property
    def log(self):
        return self.log_path.read_text()

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        assert self.process.wait(60) == (-number if number == signal.SIGKILL else 0), self.log
        assert "Traceback" not in self.log
        assert "a fault in relay" not in self.log
        assert "recorder faults" not in self.log

    def open(self, method, path, body=b"", headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body).encode(), headers or {})
        response = connection.getresponse()
        response.connection = connection
        return response

    def request(self, method, path, body=b"", headers=None):
        response = self.open(method, path, body, headers)
        with contextlib.closing(response.connection):
            response.body = response.read()
        return response

    def chat(self, text, session=None, headers=None):
        named = {"x-nemo-relay-session-id": session} if session else {}
        body = {"model": "gpt-4o", "messages": [{"role": "user", "content": text}]}
        response = self.request("POST", "/v1/chat/completions", body, named | (headers or {}))
        assert response.status == 200, response.body
        return response

    def hook(self, payload, agent="hermes"):
        response = self.request("POST", f"/hooks/{agent}", payload)
        assert (response.status, response.body) == (200, b"{}")

    def health(self):
        return json.loads(self.request("GET", "/healthz").body)

    def await_calls(self, number):
        eventually(lambda: self.health()["recorded"]["model_calls"] >= number)


NOBODY = 65534
_MAP = Path("/proc/self/uid_map")
_HAS_ONE_USER = _MAP.exists() and _MAP.read_text().split()[2] == "1"  # as in `unshare --map-root-user`
needs_root = pytest.mark.skipif(os.geteuid() != 0 or _HAS_ONE_USER, reason="only root can become another user")


@contextlib.contextmanager
def as_nobody(action):
    """Runs `action` in a fork, and waits for it on leaving. Yields a file with the bytes that it returned."""
    "".encode("idna")  # that user may not be able to read Python's own files
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.setuid(NOBODY)
            os.write(writing, action())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as output:
        try:
            yield output
        finally:
            os.waitpid(pid, 0)


def chromium_options(env):
    quiet = ["--disable-background-networking", "--disable-component-update"]
    # The shell is Chromium without its toolbars, which cost more than the page.
    browser = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    return {"executable_path": browser, "args": quiet, "env": env}


def git(folder, *arguments):
    argv = ["git", "-c", "user.name=relay", "-c", "user.email=relay@a.test", "-C", folder, *arguments]
    subprocess.run(argv, env={"PATH": "/usr/bin:/bin"}, check=True, capture_output=True)


def make_repository(folder, remote=None):
    folder.mkdir(exist_ok=True)
    git(folder, "init", "-b", "trunk")
    git(folder, "commit", "--allow-empty", "-m", "Begin")
    if remote:
        git(folder, "remote", "add", "origin", remote)
    return folder
