"""Real agents' recorded traffic, asked for again: nested and background subagents, compaction, retries and resumes."""

import asyncio
import json
import random

import pytest

from relay.model.raw import RawRequest
from relay.policy.replay import pacer
from relay.policy.replay.places import Places
from relay.policy.replay.playback import Playback
from relay.policy.replay.recording import recording_of
from relay.query.requests import as_sent
from relay.wrapper.registry import REGISTRY
from support.playback import SESSIONS, rows_of
from support.rig import Rig, reader

NEVER_ANSWERED = ("claude-refused", "codex-refused", "hermes-fatal-error")


def request_of(store, session, number):
    return as_sent(store, store.session(session), number)["request"]


@pytest.mark.parametrize("name", SESSIONS)
def test_each_request_gets_its_own_reply_in_the_recorded_order(name, monkeypatch):
    monkeypatch.setattr(pacer, "_LONGEST_BREATH", 0)
    with Rig(project="/srv/shop") as rig:
        rig.play(rows_of(name), "both")
    with reader() as store:
        recording = recording_of(store, store.resolve("last"))
        calls = [stored for stored in recording.calls if stored.is_required and "wire" in stored.call.seen_by]
        sent = {stored: request_of(store, stored.conversation[0], stored.call.number) for stored in calls}
    assert bool(calls) == (name not in NEVER_ANSWERED)
    playback = Playback(recording._replace(calls=calls), Places({}), REGISTRY, None, None, skips_tools=False)
    answered, chance = [], random.Random(name)

    async def converse(own):
        for stored in own:
            for _ in range(chance.randrange(20)):
                await asyncio.sleep(0)
            api, request = stored.call.request.api, sent[stored]
            raw = RawRequest(
                0, "", api, "/", "", list(request["headers"].items()), json.dumps(request["body"]).encode()
            )
            answer = await playback.on_request(raw, REGISTRY.providers[0])
            assert answer.turn, playback.miss
            await answer.turn()
            codec = REGISTRY.codecs[api]
            body = codec.assemble(answer.body).body if codec.is_stream(answer.body) else json.loads(answer.body)
            answered.append(codec.read_reply(body).message.key)

    async def all_at_once():
        conversations = dict.fromkeys(stored.conversation for stored in calls)
        await asyncio.gather(
            *(converse([stored for stored in calls if stored.conversation == each]) for each in conversations)
        )

    asyncio.run(all_at_once())
    assert answered == [stored.call.reply.message.key for stored in sorted(calls, key=lambda stored: stored.ended)]
    assert (playback.matcher.unused(), playback.matcher.drifts) == ([], {})
