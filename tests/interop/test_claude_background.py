"""Real Claude Code's background sessions, which outlive the command that starts them."""

import json
import re
import subprocess
from pathlib import Path

import psutil
import pytest

from relay.wrapper.setup.demo.provider import Answer
from support.conversations import Claude
from support.rig import traces
from support.world import eventually, write

pytestmark = pytest.mark.interop


@pytest.fixture
def claude(world, provider):
    """Runs Claude Code without relay."""

    def run(*arguments):
        options = {"env": world.env, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(["claude", *arguments], check=True, **options).stdout

    Claude(world, provider)
    provider.script = lambda request: Answer("Done.")
    state = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": [world.env["ANTHROPIC_API_KEY"]]},
        "projects": {str(world.project): {"hasTrustDialogAccepted": True}},
    }
    write(world.home / ".claude.json", json.dumps(state))
    yield run
    run("daemon", "stop", "--any")  # the one of this throw-away home


def was_asked(provider, prompt):
    return any(prompt in message.text for _, _, request in provider.requests for message in request.history)


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("is_service_older", [False, True])
def test_a_background_session_is_recorded_and_later_runs_without_relay(world, provider, claude, is_service_older):
    if is_service_older:  # then none of the session's processes has our variables
        claude("--bg", "An earlier task.")
    done = world.run("claude", "--", "--bg", "--settings", '{"env": {"OWN": "1"}}', "A later task.")
    assert "warning" not in done.stderr
    job, keeper = re.search(r"claude attach (\w+)", done.stdout)[1], re.search(r"in process (\d+)", done.stderr)[1]
    eventually(lambda: any(turn.answer == "Done." for trace in traces().values() for turn in trace.turns), 120)
    assert was_asked(provider, "A later task.")
    claude("stop", job)
    if not is_service_older:
        claude("daemon", "stop", "--any")
    eventually(lambda: has_ended(int(keeper)), 120)
    flags = json.loads((world.home / ".claude/jobs" / job / "state.json").read_text())["respawnFlags"]
    assert json.loads(Path(flags[flags.index("--settings") + 1]).read_text()) == {"env": {"OWN": "1"}}
    assert claude(*flags, "-p", "A last task.") == "Done.\n"


def test_the_next_run_repairs_a_background_session_whose_keeper_died(world, provider, claude):
    done = world.run("claude", "--", "--bg", "--settings", '{"env": {"OWN": "1"}}', "A task.")
    job, keeper = re.search(r"claude attach (\w+)", done.stdout)[1], re.search(r"in process (\d+)", done.stderr)[1]
    eventually(lambda: was_asked(provider, "A task."), 120)
    flags = json.loads((world.home / ".claude/jobs" / job / "state.json").read_text())["respawnFlags"]
    settings = Path(flags[flags.index("--settings") + 1])
    world.run("claude", "--", "--version")
    assert "ANTHROPIC_BASE_URL" in settings.read_text()  # its keeper lives
    psutil.Process(int(keeper)).kill()
    eventually(lambda: has_ended(int(keeper)), 120)
    claude("stop", job)
    world.run("claude", "--", "--version")
    assert json.loads(settings.read_text()) == {"env": {"OWN": "1"}}
    assert claude(*flags, "-p", "A last task.") == "Done.\n"


def test_a_runs_budget_is_refused_for_a_background_session(world, provider):
    Claude(world, provider)
    done = world.run("claude", "--max-cost", "5", "--", "--bg", "A task.", code=1)
    assert ("[policy.session]" in done.stderr, provider.requests) == (True, [])
