from relay.model.times import timestamp
from support.rig import Rig, user


def test_a_period_counts_only_the_calls_within_it(world):
    with Rig() as rig:
        for number in range(5):
            if number == 3:
                edge = timestamp(rig.tick())
            rig.call([user(f"Step {number}")], "Done", session="s")
    calls = [sum(row["model_calls"] for row in world.json("usage", flag, edge)) for flag in ("--since", "--until")]
    assert calls == [2, 3]
