"""The agent owns the terminal."""

import signal
import socket
import subprocess
import sys
import threading

import pytest

from relay import __version__
from support.rig import only_trace, traces
from support.terminal import Terminal
from support.upstreams import RawServer, whole
from support.world import free_port, snapshot, write

pytestmark = pytest.mark.cold

# Python runs no handler for a signal that comes just before it blocks in a read, so this one never blocks for long.
INTERACTIVE = """import os, select, signal, sys
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
signal.signal(signal.SIGWINCH, lambda *_: os.write(1, b"%d columns\\n" % os.get_terminal_size().columns))
print("ready", sys.stdin.isatty(), flush=True)
while True:
    if not select.select([0], [], [], 0.05)[0]:
        continue
    line = os.read(0, 100).decode()
    if line == "stop\\n":
        os.kill(os.getpid(), signal.SIGTSTP)
    elif line in ("quit\\n", ""):
        sys.exit(7)
    print("heard", line.upper(), flush=True)
"""


def test_stdin_stdout_and_the_exit_code_are_the_programs(world):
    done = world.run("run", "--", "sh", "-c", "cat; exit 3", stdin="as it was", code=3)
    assert (done.stdout, "nothing was recorded" in done.stderr, "OPENAI_BASE_URL" in done.stderr) == (
        "as it was",
        True,
        True,
    )
    world.run("run", "--", "sh", "-c", "kill -TERM $$", code=-signal.SIGTERM)


def test_ctrl_c_ctrl_z_and_resizing_under_a_real_shell(world):
    world.program("agent", INTERACTIVE)
    world.env["PS1"] = "shell> "
    terminal = Terminal(world, "/bin/bash", "--norc", "-i")
    terminal.expect("shell> ", f"{world.relay} run -- agent\n").expect("ready True", "\x03").expect("interrupted")
    terminal.resize(30, 99)
    terminal.expect("99 columns", "\x1a").expect("Stopped").expect("shell> ", "fg\n").expect("agent", "one\n")
    terminal.expect("heard ONE", "stop\n").expect("Stopped").expect("shell> ", "fg\n").expect("heard STOP")
    assert (terminal.screen.count("interrupted"), "relay:" in terminal.screen) == (1, False)
    terminal.type("quit\n")
    terminal.expect("shell> ", "exit $?\n")
    assert terminal.finish() == 7


def test_any_program_is_recorded_and_chained_to_its_own_base_urls(world, provider):
    app = """import anthropic, openai
messages = [{"role": "user", "content": "Hi"}]
openai.OpenAI(api_key="one").chat.completions.create(model="gpt-4o", messages=messages)
anthropic.Anthropic(api_key="two").messages.create(model="m", max_tokens=1, messages=messages)
"""
    env = {
        "OPENAI_BASE_URL": f"{provider.url}/team",
        "ANTHROPIC_BASE_URL": f"{provider.url}/other",
        "HTTP_PROXY": "http://127.0.0.1:9",
    }
    done = world.run(
        "run", "--session-metadata", '{"a": 1}', "--", sys.executable, write(world.project / "app.py", app), env=env
    )
    assert [path for path, _, _ in provider.requests] == ["/team/chat/completions", "/other/v1/messages"]
    assert [(trace.project, trace.metadata) for trace in traces().values()] == [(str(world.project), {"a": 1})] * 2
    assert "2,000 tokens in, 40 out; cost $0.0027 + 1 unpriced" in done.stderr


def test_a_fixed_port(world, provider):
    port = free_port()
    call = ["curl", "-sf", f"http://127.0.0.1:{port}/v1/responses", "-d", '{"input": "Hi"}']
    world.run("run", "--bind", f"127.0.0.1:{port}", "--openai-base-url", provider.url, "--", *call)
    assert only_trace().turns[0].answer == "You said: Hi"


@pytest.mark.parametrize(
    ("agent", "hook"), [("hermes", "subagent_stop"), ("claude", "PostToolBatch"), ("codex", "Interrupt")]
)
def test_a_dry_run_shows_everything_and_starts_and_writes_nothing(world, backend, agent, hook):
    world.program(agent, "open('started', 'w')")
    world.export_everything(backend)
    before = sorted(world.root.rglob("*"))
    shown = world.run("run", "--dry-run", "--print", "--", agent, "its-own").stdout
    for wanted in (
        "its-own",
        "NEMO_RELAY_GATEWAY_URL=",
        hook,
        f"{world.relay} hook-forward",
        ": http://127.0.0.1:9\n",
        f"{world.out}/atof",
        backend.url,
    ):
        assert wanted in shown
    assert ("HERMES_ACCEPT_HOOKS=1" in shown) == (agent == "hermes")
    assert sorted(world.root.rglob("*")) == before


def test_the_configured_command_is_used(world):
    world.program("my hermes", "import sys; print(sys.argv[1:])")
    world.user_config(f"""[agents.hermes]\ncommand = "'{world.bin}/my hermes' --yolo\"""")
    assert (
        world.run("hermes", "--", "chat", "--provider", "custom").stdout
        == "['--yolo', 'chat', '--provider', 'custom']\n"
    )
    assert world.run("run", "--agent", "hermes").stdout == "['--yolo']\n"


def test_without_a_terminal_nothing_is_asked(world):
    world.program("codex", "")
    assert "sessions go to the store only" in world.run("codex").stderr
    assert snapshot(world.project) == {}


def test_a_busy_port_and_a_missing_agent_get_one_line_with_the_mend(world):
    world.user_config("")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        (line,) = world.run("--bind", f"127.0.0.1:{busy.getsockname()[1]}", code=1).stderr.splitlines()
    assert "Address already in use. Stop what uses that port" in line
    (line,) = world.run("hermes", code=1).stderr.splitlines()
    assert "nousresearch.com/install.sh" in line


def test_command_line_habits(world):
    assert world.run("--version").stdout == f"relay {__version__}\n"
    assert [
        word for word in ("Record:", "Look:", "Set up:", "Examples:") if word not in world.run("--help").stdout
    ] == []
    assert 'Did you mean "sessions"' in world.run("sesions", code=2).stderr
    assert world.run("--log-level", "error", "run", "--", "true").stderr == ""
    script = (
        world.run("completions", "bash").stdout
        + "\nCOMP_WORDS=(relay ex); COMP_CWORD=1; _relay_completion $0; echo ${COMPREPLY[@]}"
    )
    assert (
        subprocess.run(["bash", "-c", script, world.relay], env=world.env, capture_output=True, text=True).stdout
        == "explain export\n"
    )
    for env, is_coloured in (({}, True), ({"NO_COLOR": "1"}, False)):
        world.env |= env
        terminal = Terminal(world, world.relay, "agents")
        assert (terminal.finish(), "\x1b[" in terminal.screen) == (0, is_coloured)


def test_agents_lists_the_versions_found(world):
    world.program("codex", "print('codex-cli 0.177.3')")
    assert {row["name"]: row["version"] for row in world.json("agents")} == {
        "hermes": None,
        "claude-code": None,
        "codex": "0.177.3",
        "opencode": None,
        "gemini-cli": None,
    }


MANY_AT_ONCE = """import os, resource, urllib.request
from concurrent.futures import ThreadPoolExecutor
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
with ThreadPoolExecutor(150) as pool:
    statuses = set(pool.map(lambda _: urllib.request.urlopen(url, b"{}").status, range(150)))
print(statuses, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""


def test_150_calls_at_once_pass_under_a_limit_of_256_files_which_the_program_keeps(world):
    all_arrived = threading.Barrier(150, timeout=60)

    def answer(_, out):
        all_arrived.wait()
        out.sendall(whole(b"{}"))

    with RawServer(answer) as upstream:
        command = [world.relay, "run", "--openai-base-url", upstream.url, "--", world.program("app", MANY_AT_ONCE)]
        limited = ["/bin/sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh", *command]
        done = subprocess.run(limited, env=world.env, cwd=world.project, capture_output=True, text=True)
    assert done.stdout == "{200} 256\n", done.stderr
