from support.rig import Rig
from support.working import Working


def test_tools_that_start_in_another_order_are_no_difference(world):
    with Rig() as rig:
        for session, order in (("a", "xy"), ("b", "yx")):
            agent = Working(rig, session).prompt("Go")
            agent.call(*({"type": "tool_use", "id": name, "name": "Bash", "input": {"command": name}} for name in "xy"))
            for name in order:
                agent.finish({"tool_use_id": name, "tool_name": "Bash", "tool_input": {"command": name}}, name)
    found = world.json("diff", "a", "b")
    assert [pair["b"]["subject"] for pair in found["steps"]] == ["", "", "x", "y"]
    assert found["first_difference"] is None
