"""A command starts under relay as it would from its own parent."""

import signal
import subprocess

import pytest

from support.world import write

pytestmark = pytest.mark.cold

LISTS_OPEN_STREAMS = """import pathlib, sys
pathlib.Path("open").write_text(" ".join(name for name in ("stdin", "stdout", "stderr") if getattr(sys, name)))
sys.exit(3)
"""


@pytest.mark.parametrize("name", ["app", "claude"])
@pytest.mark.parametrize(
    ("closing", "left"), [("<&-", "stdout stderr"), ("2>&-", "stdin stdout"), ("<&- >&- 2>&-", "")]
)
def test_closed_streams_stay_closed_for_the_agent(world, name, closing, left):
    world.program(name, LISTS_OPEN_STREAMS)
    argv = ["sh", "-c", f'exec "$0" run -- {name} {closing}', world.relay]
    done = subprocess.run(argv, cwd=world.project, env=world.env, input=b"", capture_output=True, timeout=180)
    assert (done.returncode, (world.project / "open").read_text()) == (3, left), done.stderr


def test_the_exit_code_is_kept_under_a_parent_that_ignores_its_children(world):
    def ignore():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    assert world.spawn("run", "--", "sh", "-c", "exit 3", preexec_fn=ignore).wait(180) == 3


def test_a_script_with_no_interpreter_line_runs_as_in_a_shell(world):
    write(world.bin / "plain", 'echo "$1"; exit 3', 0o755)
    assert world.run("run", "--", "plain", "two words", code=3).stdout == "two words\n"


def test_a_missing_interpreter_is_named_as_the_likely_cause(world):
    write(world.bin / "stale", "#!/no/such/python\n", 0o755)
    assert "#! line" in world.run("run", "--", "stale", code=1).stderr
