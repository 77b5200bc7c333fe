"""What went wrong in one session, and how its time is told."""

import pytest

from support.rig import Rig
from support.working import Working

HOUR = 3600


def findings(world):
    return [(each["kind"], each["summary"], each["step"]) for each in world.json("explain", "last")["findings"]]


def steps(node, kind):
    return [node] * (node.get("kind") == kind) + [
        found for child in node.get("children", []) for found in steps(child, kind)
    ]


def shown(world, kind):
    return steps({"children": world.json("show", "last")["tree"]}, kind)


def test_a_quiet_session_has_no_finding(world):
    with Rig() as rig:
        Working(rig).prompt("Go").run("ls").run("ls").answer()
    assert findings(world) == []
    assert world.json("sessions", "--failed") == []


def test_one_failing_command_25_times_is_one_loop(world):
    with Rig() as rig:
        agent = Working(rig).prompt("Go")
        for _ in range(25):
            agent.run("make test", "Exit code 2", fails=True)
        agent.answer()
    (row,) = world.json("sessions", "--failed")
    assert (row["failed_calls"], row["failed_tool_calls"]) == (0, 25)
    summary = "Bash (make test) ran 25 times in a row, and failed each time: Exit code 2"
    assert findings(world) == [("loop", summary, "turn 1, call 1, Bash")]
    (finding,) = world.json("explain", "last")["findings"]
    assert finding["scope"] == shown(world, "tool")[0]["id"]
    assert finding["cost_usd"] == pytest.approx(sum(call["cost_usd"] for call in shown(world, "call")[1:25]))
    assert world.run("explain", "last").stdout.startswith(f"Findings\n  loop          {summary}")


def test_a_poll_whose_result_changes_is_no_loop(world):
    with Rig() as rig:
        agent = Working(rig).prompt("Go")
        for state in ("queued", "building", "testing", "passed"):
            agent.run("ci status", state)
    assert findings(world) == []


def test_failures_retries_jumps_and_slow_steps_name_their_step(world):
    with Rig() as rig:
        agent = Working(rig).prompt("Go")
        agent.call(status=529)
        agent.run("cat big.log", "line\n" * 9000).run("sleep 40", seconds=40)
        agent.delegate("Look around", lambda child: child.run("cat gone", "No such file", fails=True)).answer()
    found = findings(world)
    assert [kind for kind, *_ in found] == ["failed tool", "retry", "context jump", "slow step"]
    assert found[0][1] == "Bash (cat gone) failed once: No such file"
    assert "subagent" in found[0][2]
    assert found[1][2] == "turn 1, call 1"
    assert found[2][1].endswith("most of all by the result of Bash (cat big.log)")
    assert found[3][1:] == ("Bash (sleep 40) took 40 s", "turn 1, call 3, Bash")
    assert [each["name"] for each in shown(world, "subagent")] == ["Look around"]


def test_a_round_of_several_tools_is_a_loop_and_unlike_failures_stay_apart(world):
    with Rig() as rig:
        agent = Working(rig).prompt("Go").run("grep", "Exit code 1", fails=True).run("npm", "Exit code 1", fails=True)
        for _ in range(4):
            agent.use("Read", {"file_path": "a.py"}).run("pytest", "Exit code 1", fails=True)
    assert [summary for _, summary, _ in findings(world)] == [
        "Read (a.py), then Bash (pytest) ran 4 times in a row, and failed each time: Exit code 1",
        "Bash (grep) failed once: Exit code 1",
        "Bash (npm) failed once: Exit code 1",
    ]


def test_a_loop_is_found_though_it_shares_a_step_with_a_shorter_one(world):
    with Rig() as rig:
        agent = Working(rig).prompt("Go")
        for command in "aa" + "ab" * 6:
            agent.run(command)
    assert [summary for _, summary, _ in findings(world)] == [
        "Bash (b), then Bash (a) ran 5 times in a row, with the same result",
        "Bash (a) ran 3 times in a row, with the same result",
    ]


def test_a_refused_permission_within_a_subagent_is_still_a_wait(world):
    def ask(child):
        tool = child.start("Bash", {"command": "rm a"})
        child.hook("PermissionRequest", tool_name="Bash", tool_input=tool["tool_input"])
        rig.tick(2 * HOUR + 1)

    with Rig() as rig:
        agent = Working(rig).prompt("Go").delegate("Clean", ask)
        ask(agent)
        agent.prompt("Never mind")
    printed = world.run("show", "last").stdout
    assert printed.count("waited for a person, then ended, after 2.0 h") == 2
    assert printed.count("2.0 h, with 2.0 h of waiting for a person") == 2
    assert "4.0 h, with 4.0 h of waiting for a person" in printed


@pytest.mark.parametrize("compacts", [False, True])
def test_the_hours_after_an_interruption_are_no_tools_time(world, compacts):
    with Rig() as rig:
        agent = Working(rig).prompt("Go")
        agent.start("Bash", {"command": "sleep 100"})
        rig.tick(3 * HOUR)
        for event in ("PreCompact", "PostCompact") if compacts else ():
            agent.hook(event, trigger="manual")
        agent.prompt("Never mind")
    (tool,) = shown(world, "tool")
    assert (tool["error"], tool["untimed"]) == ("interrupted", True)
    assert max(tool["seconds"], shown(world, "turn")[0]["seconds"]) < 3
    assert "Bash sleep 100  its end was not seen" in world.run("show", "last").stdout
    assert findings(world) == []
    assert world.json("sessions")[0]["failed_tool_calls"] == 0


def test_a_permission_prompt_is_a_persons_time(world):
    with Rig() as rig:
        agent = Working(rig).prompt("Go")
        tool = agent.start("Bash", {"command": "rm -r build"})
        agent.hook("PermissionRequest", tool_name="Bash", tool_input=tool["tool_input"])
        rig.tick(2 * HOUR + 1)
        agent.finish(tool, "ok", seconds=2).answer()
    (tool,) = shown(world, "tool")
    assert (tool["seconds"], tool["waited_seconds"]) == pytest.approx((2, 2 * HOUR + 1), abs=0.05)
    assert "2.0 s · waited 2.0 h for a person" in world.run("show", "last").stdout
    assert findings(world) == []


def test_files_are_those_of_edits_that_succeeded(world):
    patch = "*** Begin Patch\n*** Update File: b.py\n*** Move to: d.py\n@@\n-1\n+2\n"
    patch += "*** Delete File: new/c.py\n*** End Patch"
    with Rig() as rig:
        agent = Working(rig).prompt("Go")
        agent.use("Edit", {"file_path": "/srv/shop/src/a.py", "old_string": "x", "new_string": "y"})
        agent.use("Write", {"file_path": "/etc/motd", "content": "Hello"})
        agent.use("apply_patch", {"input": patch})
        agent.use("Read", {"file_path": "/srv/shop/read.py"})
        agent.use("Edit", {"file_path": "/srv/shop/no.py", "old_string": "x", "new_string": "y"}, "No x", fails=True)
    assert world.json("show", "last")["files"] == ["/etc/motd", "b.py", "d.py", "new/c.py", "src/a.py"]
    subjects = ["/srv/shop/src/a.py", "/etc/motd", "b.py, new/c.py", "/srv/shop/read.py", "/srv/shop/no.py"]
    assert [tool["subject"] for tool in shown(world, "tool")] == subjects
    moved, deleted = shown(world, "tool")[2]["edits"]
    assert (moved["moved_to"], deleted) == ("d.py", {"path": "new/c.py", "is_deletion": True})
