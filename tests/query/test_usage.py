from relay.util.clock import timestamp
from support.rig import Rig, completion, user


def test_a_period_counts_only_the_calls_within_it(world):
    with Rig() as rig:
        for number in range(5):
            if number == 3:
                edge = timestamp(rig.tick())
            rig.call([user(f"Step {number}")], "Done", session="s")
    calls = [sum(row["model_calls"] for row in world.json("usage", flag, edge)) for flag in ("--since", "--until")]
    assert calls == [2, 3]


def test_a_count_that_could_overflow_a_sum_is_unknown(world):
    with Rig() as rig:
        rig.call([user("Hi")], completion("Hello", prompt=2**63 // 100_000))
    (row,) = world.json("usage")
    assert (row["prompt_tokens"], row["unpriced_calls"]) == (None, 1)
