"""Real Claude Code and Codex under --max-cost, with their default models at list prices."""

import pytest

from relay.model.decisions import STOP
from relay.model.spans import DecisionMark, ToolCall
from relay.wrapper.setup.demo.provider import Answer
from support.agents import by_prompt
from support.checks import spans_of
from support.conversations import driver
from support.rig import only_trace

pytestmark = [pytest.mark.interop, pytest.mark.parametrize("name", ["claude", "codex"])]
WORK = "Work on it."


@pytest.fixture
def agent(world, provider, name):
    """The second of its four steps costs more than the lower limit, and the first costs cents."""
    agent = driver(name, world, provider)
    world.user_config("")
    steps = [agent.shell(f"touch step-{number}") for number in range(4)]
    steps[1].completion_tokens = 80_000
    provider.script = by_prompt({WORK: [*steps, Answer("Done.")]})
    return agent


def steps_taken(world):
    return sorted(path.name for path in world.project.glob("step-*"))


def test_a_limit_that_is_high_enough_lets_it_finish(world, agent):
    done = agent.run(WORK, "--max-cost", "50")
    assert ("Done." in done.stdout, "relay: warning" in done.stderr, len(steps_taken(world))) == (True, False, 4)
    trace = only_trace()
    assert (spans_of(trace, DecisionMark), trace.totals.unpriced_calls) == ([], 0)
    assert 0.5 < trace.totals.cost_usd < 50


def test_a_limit_that_is_reached_stops_it_cleanly(world, provider, agent):
    done = agent.run(WORK, "--max-cost", "0.5", code=75)
    trace = only_trace()
    words = f"this run has cost ${trace.totals.cost_usd:.2f}, and the limit is $0.50."
    assert f"Stopped by relay: {words}" in done.stdout + done.stderr
    assert steps_taken(world) == ["step-0", "step-1"]
    assert len([request for _, _, request in provider.requests if request.tools]) == 2
    stops = [each.data["rule"] for each in spans_of(trace, DecisionMark) if each.data["action"] == STOP]
    assert stops == ["policy.run.max_cost"]
    assert ([turn.error for turn in trace.turns], trace.totals.failed_calls) == (["stopped by relay"], 0)
    assert {bool(each.result) for each in spans_of(trace, ToolCall)} == {True}
