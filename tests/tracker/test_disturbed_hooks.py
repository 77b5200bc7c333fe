"""Recorded sessions, with their hooks shuffled, repeated and lost."""

import random
import shutil

import pytest

from relay.model.spans import Mark
from support.checks import assert_coherent, spans_of
from support.grading import well_formed
from support.playback import SESSIONS, rows_of, timeline
from support.rig import Rig, traces

pytestmark = pytest.mark.slow
DISTURBED = [
    *[
        (name, mode)
        for name in ("retry", "delegate-interactive", "parallel-tools", "interactive")
        for mode in ("both", "hooks")
    ],
    ("ctrl-c", "both"),
]
DISTURBED = [(f"hermes-{name}", mode) for name, mode in DISTURBED]
DISTURBED += [
    (name, "both")
    for name in ("claude-background", "claude-subagents", "claude-compact", "codex-nested", "codex-retry")
]


def reported_tokens(rows):
    reports = [row["payload"]["extra"] for row in rows if row["payload"]["hook_event_name"] == "post_api_request"]
    return sum({each["api_request_id"]: each["usage"]["prompt_tokens"] for each in reports}.values())


def copies_of_a_hook(disturbance, chance):
    is_repeated = disturbance in ("duplicated", "all three") and chance.random() < 0.4
    if disturbance in ("missing", "all three") and chance.random() < 0.25:
        return 0
    return 2 if is_repeated else 1


@pytest.mark.parametrize(("name", "mode"), DISTURBED)
@pytest.mark.parametrize("disturbance", ["shuffled", "duplicated", "missing", "all three"])
def test_disturbed_hooks_give_valid_exports_and_count_no_call_twice(world, name, mode, disturbance):
    world.export_everything()
    truth, original = SESSIONS[name], timeline(rows_of(name), mode)
    for seed in range(5):
        chance, actions = random.Random(seed), []
        for place, (row, action) in enumerate(original):
            copies, reach = copies_of_a_hook(disturbance, chance) if action == "hook" else 1, 0
            if action == "hook" and disturbance in ("shuffled", "all three"):
                # Hooks alone may come in any order. Beside the wire a hook can be late, but not early.
                reach = 4 if mode == "both" else len(original)
            actions += [(place + chance.uniform(0, reach), len(actions) + copy, row, action) for copy in range(copies)]
        with Rig() as rig:
            rig.play([], mode, [each[2:] for each in sorted(actions, key=lambda each: each[:2])])
        exports, found = world.exports(), traces().values()
        assert list(well_formed(exports)) == [], seed
        for trajectory in exports.trajectories:
            assert_coherent(trajectory)
        counted = [
            call.reply.usage.prompt
            for trace in found
            for call in trace.calls
            if call.reply.usage.prompt and not call.error
        ]
        if mode == "both":
            assert sum(counted) == truth["prompt_tokens"] + truth["side_prompt_tokens"], seed
        else:  # a report that comes after its call was given up is kept as a mark
            marks = [mark for trace in found for mark in spans_of(trace, Mark) if mark.name == "late report"]
            late = [mark.data["prompt_tokens"] or 0 for mark in marks]
            assert sum(counted) + sum(late) == reported_tokens(row for _, _, row, _ in actions), seed
        assert (
            sum(len(trace.calls) for trace in found)
            <= truth["model_calls"] + truth["side_calls"] + truth["failed_calls"]
        ), seed
        shutil.rmtree(world.data)
        shutil.rmtree(world.out)
