"""Each check is seen both to pass and to fail."""

import json
import signal

import pytest

from support.rig import Rig, hermes_hook, user
from support.world import NOWHERE, eventually, write

pytestmark = pytest.mark.slow
ROUTED = "model:\n  base_url: ${NEMO_RELAY_GATEWAY_URL}/v1\n"


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def lose_a_hook(world, backend):
    with world.gateway() as gateway:
        gateway.request("POST", "/hooks/hermes", b"{")


def miss_spans(world, backend):
    backend.status = 503
    with Rig() as rig:
        rig.call([user("Hi")], "Hello")
    backend.status = 200


def kill_a_run(world, backend):
    with world.gateway() as gateway:
        gateway.hook(hermes_hook("on_session_start", "doomed"))
        eventually(lambda: list(world.out.glob("atof/*doomed*")))
        gateway.stop(signal.SIGKILL)


def hermes_file(world, name="config.yaml"):
    return world.home / ".hermes" / name


BREAKAGES = {
    "config": ("fail", lambda world, _: world.user_config("[agents")),
    "trust": ("warn", lambda world, _: replace_in(world.project / ".nemo-relay/config.toml", '"hermes"', '"theirs"')),
    "hermes": ("fail", lambda world, _: (world.bin / "hermes").unlink()),
    "hermes hook file": ("fail", lambda world, _: write(hermes_file(world, "active_profile"), "work")),
    "hermes hooks": ("fail", lambda world, _: replace_in(hermes_file(world), "subagent_stop", "pre_verify")),
    "hermes hook command": ("fail", lambda world, _: replace_in(hermes_file(world), world.relay, "/gone/relay")),
    "hermes hook approval": ("fail", lambda world, _: hermes_file(world, "shell-hooks-allowlist.json").unlink()),
    "hermes leftovers": ("warn", lambda world, _: write(hermes_file(world, ".config.yaml.relay-run"), "{}")),
    "hermes traffic": (
        "warn",
        lambda world, _: replace_in(hermes_file(world), "${NEMO_RELAY_GATEWAY_URL}", "https://x.example"),
    ),
    "claude hooks": ("warn", lambda world, _: write(world.home / ".claude/settings.json", '{"disableAllHooks": true}')),
    "codex hooks": ("warn", lambda world, _: write(world.home / ".codex/config.toml", "features.hooks = false")),
    "daemon": ("warn", lambda world, _: world.env.update(NEMO_RELAY_GATEWAY_URL=NOWHERE)),
    "round trip": (
        "fail",
        lambda world, _: replace_in(hermes_file(world), world.relay, str(world.program("relay", ""))),
    ),
    "atif": ("fail", lambda world, _: write(world.out / "atif", "a file")),
    "atof": ("fail", lambda world, _: write(world.out / "atof", "a file")),
    "openinference": ("fail", lambda _, backend: setattr(backend, "status", 401)),
    "store": ("fail", lambda world, _: world.store.write_bytes(b"rubbish" * 999)),
    "losses": ("warn", lose_a_hook),
    "pending exports": ("warn", miss_spans),
    "killed runs": ("warn", kill_a_run),
}


@pytest.fixture(autouse=True)
def set_up(world, backend):
    for agent in ("hermes", "claude", "codex"):
        world.program(agent, "print('version 1.2.3')")
    write(hermes_file(world), ROUTED)
    world.export_everything(backend)
    world.env["NEMO_RELAY_GATEWAY_URL"] = NOWHERE
    world.run("config", "hermes", "--yes")
    with Rig() as rig:
        rig.hermes("on_session_start")
    for folder in ("atif", "atof"):
        (world.out / folder).rename(world.out / f"earlier-{folder}")


def test_a_sound_set_up_passes_every_check(world):
    with world.gateway() as daemon:
        report = world.json("doctor", env={"NEMO_RELAY_GATEWAY_URL": daemon.url})
    assert {check["name"]: check["status"] for check in report["checks"]} == dict.fromkeys(
        {*BREAKAGES, "claude", "codex", "opencode", "gemini", "policy", "hermes middleware", "logs"} - {"trust"}, "ok"
    )
    assert (
        report["settings"]["agents.hermes.hooks_path"]
        == report["files"][0]
        == str(world.project / ".nemo-relay/config.toml")
    )
    assert report["settings"]["upstream.openai_base_url"] == "NEMO_RELAY_OPENAI_BASE_URL"
    assert [row["id"] for row in world.json("sessions")] == ["s"]


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_fault_is_found_with_its_mend(world, backend, name):
    status, cause = BREAKAGES[name]
    cause(world, backend)
    done = world.run("doctor", "--json", code=int(status == "fail"))
    found = [check for check in json.loads(done.stdout)["checks"] if check["name"] == name]
    assert [(check["status"], bool(check["mend"])) for check in found] == [(status, True)]
