"""A reply that is streamed again reads as it did."""

import pytest

from relay.wrapper.registry import REGISTRY
from support.playback import SESSIONS, api_of, rows_of


@pytest.mark.parametrize("name", [name for name, truth in SESSIONS.items() if truth["prompt_tokens"]])
def test_recorded_streams_outlast_a_round_trip(name):
    rows = [row for row in rows_of(name) if row.get("status") == 200 and api_of(row["path"])]
    streams = [(REGISTRY.codecs[api_of(row["path"])], row["response"].encode()) for row in rows]
    assemblies = [(codec, codec.assemble(stream)) for codec, stream in streams if codec.is_stream(stream)]
    finished = [(codec, assembly) for codec, assembly in assemblies if assembly.finished]
    assert finished
    for codec, first in finished:
        again = codec.assemble(codec.stream_of(first.body, "/")[0])
        assert (again.finished, codec.read_reply(again.body)) == (True, codec.read_reply(first.body))
