"""A store of each released format opens whole. Add a file when the format changes; never change one."""

import lzma

import pytest

from relay.store import schema
from support.playback import FIXTURES, SESSIONS
from support.rig import records
from support.world import write

HELD = ("hermes-delegate-interactive", "claude-compact", "codex-nested")


@pytest.mark.parametrize("version", range(1, schema.VERSION + 1))
def test_a_released_store_opens_whole(world, version):
    write(world.store, lzma.decompress((FIXTURES / f"stores/format-{version}.db.xz").read_bytes()))
    truths, found = [SESSIONS[name] for name in HELD], records().values()
    tokens = sorted(truth["prompt_tokens"] + truth["side_prompt_tokens"] for truth in truths)
    assert sorted(record.totals.prompt_tokens for record in found) == tokens
    assert sorted(row["prompt_tokens"] for row in world.json("sessions")) == tokens
    assert sum(record.subagents for record in found) == sum(truth["subagents"] for truth in truths)
    assert {answer for truth in truths for answer in truth["answers"]} <= {t.answer for r in found for t in r.turns}
    assert world.json("search", "banana")
