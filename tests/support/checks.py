"""Checks of what relay has stored and exported, beyond those that the formats' validators make."""

import contextlib
import sqlite3

from nat.atof.scripts.atof_to_atif_converter import convert_file
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from relay.model.facts import SpanRow
from relay.store import fact_tables, spans
from relay.store.blobs import is_in_block
from relay.util.compression import zstd
from support.grading import results, steps, text, well_formed
from support.rig import traces


def everyone(trajectory):
    yield trajectory
    for child in trajectory.get("subagent_trajectories", []):
        yield from everyone(child)


def assert_coherent(trajectory):
    for each in everyone(trajectory):
        linked = {
            ref["trajectory_id"]
            for step in each["steps"]
            for result in results(step)
            for ref in result.get("subagent_trajectory_ref", [])
        }
        assert linked == {child["trajectory_id"] for child in each.get("subagent_trajectories", [])}
        assert each["final_metrics"]["total_steps"] == len(each["steps"])
        for step in each["steps"]:
            metrics = step.get("metrics", {})
            assert metrics.get("cached_tokens", 0) <= metrics.get("prompt_tokens", 0)
            answered = {result.get("source_call_id") for result in results(step)}
            for call in step.get("tool_calls", []):
                assert call["tool_call_id"] in answered or "incomplete" in call["extra"]


def converted(path):
    return convert_file(path).model_dump(exclude_none=True, mode="json")


def said(trajectory, source):
    return [text(step["message"]) for step in steps(trajectory, source) if step["message"]]


def tool_results(trajectory):
    found = (result for each in everyone(trajectory) for step in each["steps"] for result in results(step))
    return {result["source_call_id"]: result.get("content") for result in found if result.get("source_call_id")}


def spans_of(trace, kind):
    return [event.span for event in trace.events if isinstance(event.span, kind) and not event.is_end]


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


def everything_kept(world, backend=None):
    """Every byte of every file, with the store's compressed values opened."""
    store = sqlite3.connect(world.store)
    packed = store.execute("SELECT data FROM blobs UNION ALL SELECT document FROM captures").fetchall()
    packed = [row for row in packed if not is_in_block(row[0])]
    packed += store.execute("SELECT substr(data, 33) FROM checkpoints").fetchall()
    store.close()
    files = [path.read_bytes() for folder in (world.data, world.out) for path in folder.rglob("*") if path.is_file()]
    logs = [path.read_bytes() for path in world.root.glob("*.log")]
    return b"\n".join(
        [*(zstd.decompress(row[0]) for row in packed), *files, *logs, *(backend.traces if backend else [])]
    ).decode(errors="replace")


def all_rows(database):
    """Every fact, but for the revisions, which say when a row was written."""
    tables = [name for name in (*fact_tables.ROW_TABLES, "summaries") if name != "spans"]
    found = {name: database.execute(f"SELECT * FROM {name}").fetchall() for name in tables}
    found["spans"] = database.execute(f"SELECT session, {', '.join(SpanRow._fields)} FROM spans").fetchall()
    numbers = database.column("SELECT number FROM sessions")
    found["contents"] = [each.content for number in numbers for each in spans.in_order(database, number)]
    database.execute("CREATE VIRTUAL TABLE IF NOT EXISTS temp.terms USING fts5vocab(main, words, instance)")
    return found | {"words": database.execute("SELECT term, doc FROM terms").fetchall()}


def assert_secret_stays_out_on_resume(world, first, resumed):
    """Runs an agent twice, each time with a prompt after these arguments. Only the first prompt names the secret."""
    secret = "Zq8vR2mK7xW4pL9t"
    world.run(*first, f"DB_PASSWORD={secret}")
    world.run(*resumed, f"I typed {secret} again")
    kept = everything_kept(world)
    at = kept.find(secret)
    assert at < 0, kept[max(0, at - 200) : at + 200]
    assert "I typed [masked] again" in kept
