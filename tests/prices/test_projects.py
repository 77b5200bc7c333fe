"""A session has one cost: in the run, in its budgets and exports, and in a report from any folder."""

import json

import pytest

from support.rig import Rig, hermes_hook, user
from support.world import write

DEAR = '[prices."*"]\ninput = 1000000\noutput = 0\n'  # a dollar a token


def costs(world, folder=None):
    return {row["id"]: row["cost_usd"] for row in world.json("sessions", cwd=folder)}


def test_a_projects_prices_are_for_its_own_sessions_wherever_the_report_is_run(world):
    service = world.project / "service"
    write(service / ".nemo-relay/config.toml", DEAR)
    for session, folder in (("inside", service / "src"), ("outside", world.project)):
        with Rig(project=str(folder)) as rig:
            rig.call([user("Hi")], "Done", session=session)
        assert rig.recorder.tally.totals.cost_usd == pytest.approx(costs(world)[session])
    assert costs(world) == costs(world, service) == {"inside": 10, "outside": pytest.approx(0, abs=0.001)}


def test_a_daemon_prices_each_session_by_its_own_folder(world, provider):
    other = world.root / "other"
    world.user_config("[policy.session]\nmax_cost = 0.5\n")
    for folder in (world.project, other):  # the first is the daemon's own
        write(folder / ".nemo-relay/config.toml", DEAR)
        world.run("trust", "--yes", cwd=folder)
    with world.gateway(provider.url) as gateway:
        gateway.hook(hermes_hook("on_session_start", "dear") | {"cwd": str(other)})
        body = json.dumps({"model": "gpt-4o", "messages": [user("Hello there, how are you?")]}).encode()
        for session in ("dear", "cheap", "dear", "cheap"):
            gateway.request("POST", "/v1/chat/completions", body, {"x-nemo-relay-session-id": session})
    rows = {row["id"]: row for row in world.json("sessions")}
    assert (rows["dear"]["model_calls"], rows["cheap"]["model_calls"]) == (1, 2)
    assert rows["cheap"]["cost_usd"] < 0.5 < rows["dear"]["cost_usd"]
