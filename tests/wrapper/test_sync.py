"""`relay install sync`, with stand-ins for the service managers, and what doctor says of the logs."""

import json
import os
import plistlib
import shlex
import subprocess
import time

import pytest

from support.logs import HERMES, lay_out, logged
from support.transcripts import Transcript, calls_by_session, calls_of
from support.world import snapshot, write

UNITS = ".config/systemd/user"
AGENT = "Library/LaunchAgents/trajectory-relay.sync.plist"


@pytest.fixture(autouse=True)
def no_real_manager(world):
    world.env["PATH"] = str(world.bin)


def stand_in(world, name, failing="never"):
    """Returns a function that lists the calls so far. A call that has the word `failing` fails."""
    calls = write(world.root / "calls", "")
    script = f'echo "$*" >> {calls}\ncase "$*" in *{failing}*) echo "it is refused" >&2; exit 1;; esac\n'
    write(world.bin / name, f"#!/bin/sh\n{script}", 0o755)
    return lambda: calls.read_text().splitlines()


def takes_in_a_new_log(world, argv, environment):
    """Runs the sync as its manager would, with none of the shell's variables."""
    log = Transcript(world.root / "claude").turn()
    done = subprocess.run(argv, env={"HOME": str(world.home)} | environment, cwd="/", capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    world.user_config("logs.follow = false")
    return calls_by_session(world) == calls_of(log)


@pytest.fixture
def unusual(world):
    world.env |= {"CLAUDE_CONFIG_DIR": str(world.root / "claude"), "NEMO_RELAY_DATA_DIR": str(world.root / "100% $a")}


def finding(world, name):
    checks = json.loads(world.run("doctor", "--json", code=None).stdout)["checks"]
    return next((f"{each['status']}: {each['detail']}" for each in checks if each["name"] == name), None)


def test_systemd_gets_an_hourly_timer_and_loses_it_again(world, unusual):
    calls = stand_in(world, "systemctl")
    assert "from now on" in world.run("install", "sync").stderr
    assert calls()[-2:] == ["--user daemon-reload", "--user enable --now relay-sync.timer"]
    assert "OnCalendar=hourly" in (world.home / UNITS / "relay-sync.timer").read_text()
    lines = (world.home / UNITS / "relay-sync.service").read_text().splitlines()
    service = dict(line.replace("%%", "%").split("=", 1) for line in lines if "=" in line)
    environment = dict([shlex.split(service["Environment"])[0].split("=")])
    assert takes_in_a_new_log(world, shlex.split(service["ExecStart"]), environment)
    assert "systemd user timer runs it each hour" in finding(world, "sync")
    world.run("uninstall", "sync")
    assert (calls()[-1], snapshot(world.home / UNITS)) == ("--user disable --now relay-sync.timer", {})
    assert "no sync is installed" in world.run("uninstall", "sync").stderr


@pytest.mark.parametrize(("failing", "domain"), [("never", "gui"), ("print", "user")])
def test_launchd_gets_an_agent_which_a_second_install_replaces(world, unusual, failing, domain):
    calls, target = stand_in(world, "launchctl", failing), f"{domain}/{os.getuid()}"
    for _ in range(2):
        world.run("install", "sync")
    agent = plistlib.loads((world.home / AGENT).read_bytes())
    assert takes_in_a_new_log(world, agent["ProgramArguments"], agent["EnvironmentVariables"])
    world.run("uninstall", "sync")
    both = [f"bootstrap {target} {world.home / AGENT}", f"bootout {target}/{agent['Label']}"]
    assert [call for call in calls() if call.startswith("boot")] == both * 2
    assert not (world.home / AGENT).exists()


@pytest.mark.parametrize("has_systemctl", [False, True])
def test_with_no_manager_it_prints_a_crontab_line(world, unusual, has_systemctl):
    if has_systemctl:
        stand_in(world, "systemctl", "show-environment")
    line = world.run("install", "sync").stdout
    assert "100\\%" in line
    assert takes_in_a_new_log(world, ["/bin/sh", "-c", line.removeprefix("0 * * * * ").replace("\\%", "%")], {})
    assert not (world.home / UNITS).exists()


def test_a_dry_run_changes_nothing(world):
    calls = stand_in(world, "systemctl")
    assert "--catch-up" in world.run("install", "sync", "--dry-run").stdout
    assert (calls(), snapshot(world.home)) == (["--user show-environment"], {})
    world.run("install", "sync")
    before = calls(), snapshot(world.home)
    assert "would delete" in world.run("uninstall", "sync", "--dry-run").stderr
    assert (calls(), snapshot(world.home)) == before


def test_a_manager_that_refuses_leaves_no_files(world):
    stand_in(world, "systemctl", "enable")
    said = world.run("install", "sync", code=1).stderr
    assert ("it is refused" in said, "crontab -e" in said, snapshot(world.home / UNITS)) == (True, True, {})


def test_the_sync_keeps_to_an_earlier_choice_of_agents(world):
    world.run("import", "--agent", "codex")
    world.run("install", "sync")
    Transcript(world.home / ".claude").turn()
    world.run("import", "--catch-up")
    assert calls_by_session(world) == {}


def aged(log, days):
    os.utime(log.path, (time.time() - days * 86_400,) * 2)


def test_doctor_warns_before_claude_code_deletes_what_the_store_lacks(world):
    home = world.home / ".claude"
    old, recent = Transcript(home).turn(), Transcript(home).turn()
    aged(old, 25)
    aged(recent, 10)
    assert finding(world, "claude logs").startswith("warn: within 7 days, Claude Code may delete 1 log ")
    assert not world.store.exists()
    write(home / "settings.json", '{"cleanupPeriodDays": 365}')
    assert finding(world, "claude logs") is None
    write(home / "settings.json", '{"cleanupPeriodDays": 14}')
    assert "2 logs" in finding(world, "claude logs")
    world.run("import")
    assert (finding(world, "claude logs"), "ok: last at 2" in finding(world, "sync")) == (None, True)
    aged(old.turn(), 10)
    assert "1 log " in finding(world, "claude logs")


def test_doctor_warns_of_hermess_pruning_unless_that_is_off(world):
    files = logged(HERMES)
    for row in files[".hermes/state.db"]["sessions"]:
        row["started_at"] -= 100 * 86_400
    lay_out(world.home, files)
    assert "sessions.retention_days" in finding(world, "hermes logs")
    write(world.home / ".hermes/config.yaml", "sessions:\n  auto_prune: false\n")
    assert finding(world, "hermes logs") is None
