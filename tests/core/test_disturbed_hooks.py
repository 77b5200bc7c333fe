"""Recorded sessions, with their hooks shuffled, repeated and lost."""

import random
import shutil

import pytest

from support.checks import assert_coherent
from support.grading import well_formed
from support.playback import SESSIONS, rows_of, timeline
from support.rig import Rig, records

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


@pytest.mark.parametrize(("name", "mode"), DISTURBED)
@pytest.mark.parametrize("disturbance", ["shuffled", "duplicated", "missing", "all three"])
def test_disturbed_hooks_give_valid_exports_and_count_no_call_twice(world, name, mode, disturbance):
    world.export_everything()
    truth, original = SESSIONS[name], timeline(rows_of(name), mode)
    for seed in range(5):
        chance, actions = random.Random(seed), []
        for place, (row, action) in enumerate(original):
            copies = 1
            if action == "hook":
                copies += disturbance in ("duplicated", "all three") and chance.random() < 0.4
                copies *= not (disturbance in ("missing", "all three") and chance.random() < 0.25)
            # Hooks alone may come in any order. Beside the wire a hook can be late, but not early.
            reach = (
                0
                if action != "hook" or disturbance in ("duplicated", "missing")
                else 4
                if mode == "both"
                else len(original)
            )
            actions += [(place + chance.uniform(0, reach), len(actions) + copy, row, action) for copy in range(copies)]
        with Rig() as rig:
            rig.play([], mode, [each[2:] for each in sorted(actions, key=lambda each: each[:2])])
        exports, found = world.exports(), records().values()
        assert list(well_formed(exports)) == [], seed
        for trajectory in exports.trajectories:
            assert_coherent(trajectory)
        counted = [
            call.reply.usage.prompt
            for record in found
            for call in record.calls
            if call.reply.usage.prompt and not call.error
        ]
        most = truth["prompt_tokens"] + truth["side_prompt_tokens"] * (mode == "both")
        assert sum(counted) == most if mode == "both" or disturbance == "duplicated" else sum(counted) <= most, seed
        assert (
            sum(len(record.calls) for record in found)
            <= truth["model_calls"] + truth["side_calls"] + truth["failed_calls"]
        ), seed
        shutil.rmtree(world.data)
        shutil.rmtree(world.out)
