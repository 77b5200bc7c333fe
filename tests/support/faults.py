"""What the tests of faults all look at."""

import contextlib
import sqlite3

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.checks import said
from support.grading import well_formed
from support.rig import traces


def stored_captures(world):
    with contextlib.closing(sqlite3.connect(world.store)) as store:
        return store.execute("SELECT count(*) FROM captures").fetchone()[0]


def failing(gateway):
    return sorted(kind.split()[0] for kind, problem in gateway.health()["problems"].items() if problem["ongoing"])


def assert_whole(world, prompts, backend=None):
    exports = world.exports(backend)
    assert list(well_formed(exports)) == []
    assert [prompt for trajectory in exports.trajectories for prompt in said(trajectory, "user")] == prompts
    assert [turn.prompt.text for trace in traces().values() for turn in trace.turns] == prompts
    assert backend is None or len(exports.spans_of("LLM")) == len(prompts)


def spans_received(backend):
    """Copies included."""
    requests = map(ExportTraceServiceRequest.FromString, backend.traces)
    return sum(len(span.spans) for request in requests for each in request.resource_spans for span in each.scope_spans)
