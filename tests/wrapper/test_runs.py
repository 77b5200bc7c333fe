"""Independent conversations stay apart, and are found again by their run."""

import pytest

from support.rig import Rig, completion, user


@pytest.fixture
def runs():
    """The second resumes a session of the first."""
    with Rig() as first:
        first.call([user("One")], completion("Yes", prompt=100), session="resumed")
        first.call([user("Two")], completion("Yes", prompt=20), session="early")
    with Rig(first.tick(60)) as second:
        second.call([user("Three")], completion("Yes", prompt=3), session="late")
        second.call([user("Four")], completion("Yes", prompt=4000), session="resumed")
    return first.recorder.runner.run.name, second.recorder.runner.run.name


def test_sessions_are_listed_under_each_run_that_they_were_active_in(world, runs):
    first, second = runs
    assert [row["id"] for row in world.json("sessions", "--run", first[:-1])] == ["resumed", "early"]
    assert [(row["id"], row["run"], row["runs"]) for row in world.json("sessions", "--run", "last")] == [
        ("resumed", second, [first, second]),
        ("late", second, [second]),
    ]
    shown = world.json("show", "resumed")
    assert (shown["run"], shown["runs"]) == (second, [first, second])


def test_each_calls_spend_is_under_the_run_that_made_it(world, runs):
    first, second = runs
    expected = {first: (2, 120), second: (2, 4003)}
    for _ in ("as recorded", "as made anew"):
        rows = world.json("usage", "--by", "run")
        assert {row["run"]: (row["sessions"], row["prompt_tokens"]) for row in rows} == expected
        world.run("rebuild")
    assert [row["prompt_tokens"] for row in world.json("usage", "--by", "model", "--run", first)] == [120]
    assert second in world.run("usage", "--by", "run").stdout


def test_a_run_that_cannot_be_told_says_what_to_do(world, runs):
    assert "relay usage --by run" in world.run("sessions", "--run", "nothing", code=1).stderr
    assert "starts several runs" in world.run("usage", "--run", runs[0][0], code=1).stderr


def test_an_empty_store_has_no_last_run(world):
    assert "no run has been recorded" in world.run("sessions", "--run", "last", code=1).stderr
