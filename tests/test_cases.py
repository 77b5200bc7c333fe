"""Every recorded case, through a real gateway, judged by the formats' own readers."""

import json

import pytest

from relay.config.load import load
from relay.wrapper.exports import write
from relay.wrapper.registry import REGISTRY
from support.checks import assert_coherent, converted, said, tool_results
from support.grading import Exports, grade_session, grade_stream
from support.playback import SESSIONS, STREAMS, play, rows_of, stream_row
from support.rig import reader


@pytest.mark.parametrize(
    ("name", "mode"), [(name, mode) for name, truth in SESSIONS.items() for mode in truth["modes"]]
)
def test_session(world, backend, name, mode):
    truth = SESSIONS[name]
    world.export_everything(backend)
    play(world, rows_of(name), mode)
    exports = world.exports(backend)
    assert list(grade_session(exports, truth, mode)) == []
    for trajectory in exports.trajectories:
        assert_coherent(trajectory)
    conversions = [converted(path) for path in exports.atof_files]
    answered = {call["id"] for call in truth["tool_calls"] if call["answered"]}
    assert answered <= {key for each in conversions for key, content in tool_results(each).items() if content}
    if mode != "wire":
        assert sorted(prompt for each in conversions for prompt in said(each, "user")) == sorted(truth["user_prompts"])
        assert set(truth["answers"]) <= {answer.strip() for each in conversions for answer in said(each, "agent")}
    assert_rebuilds_equally(world, exports)


def assert_rebuilds_equally(world, live):
    spans = []
    with reader() as store:
        for trajectory in live.trajectories:
            trace = store.trace(trajectory["session_id"])
            for kind, name in (("atif", "again.json"), ("atof", "again.jsonl"), ("openinference", "again.pb")):
                write(REGISTRY.formats[kind], store, load(REGISTRY), [trace.id], world.root / name)
            assert json.loads((world.root / "again.json").read_bytes()) == trajectory
            assert (world.root / "again.jsonl").read_bytes() == next(world.out.glob(f"atof/*{trace.id}*")).read_bytes()
            spans.append((world.root / "again.pb").read_bytes())
    assert {span["id"]: span for span in Exports.read(world.root, spans).spans} == {
        span["id"]: span for span in live.spans
    }


@pytest.mark.parametrize("name", STREAMS)
def test_stream(world, backend, name):
    world.export_everything(backend)
    play(world, [stream_row(STREAMS[name])], "wire")
    exports = world.exports(backend)
    assert list(grade_stream(exports, STREAMS[name]["expect"])) == []
    assert said(converted(exports.atof_files[0]), "user") == said(exports.trajectories[0], "user") != []
