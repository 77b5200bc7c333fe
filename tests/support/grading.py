"""What right exports look like, judged with the formats' own readers. Each function yields the faults it finds."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import atif
import nat.atif
from nat.atof.io import read_jsonl
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

Json = dict[str, Any]
Faults = Iterator[str]
STATUS_ERROR = 2


@dataclass
class Exports:
    trajectories: list[Json]
    atof_files: list[Path]
    spans: list[Json]  # attributes, plus "id", "parent" and "failed"

    @classmethod
    def read(cls, folder: Path, otlp: list[bytes]) -> "Exports":
        spans = {}
        for body in otlp:
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                for span in (span for scope in resource.scope_spans for span in scope.spans):
                    values = {
                        a.key: getattr(a.value, a.value.WhichOneof("value") or "string_value") for a in span.attributes
                    }
                    own = {
                        "id": span.span_id,
                        "parent": span.parent_span_id,
                        "failed": span.status.code == STATUS_ERROR,
                    }
                    spans.setdefault(span.span_id, values | own)  # as in Phoenix, the first of a repeated id wins
        trajectories = [json.loads(path.read_bytes()) for path in sorted(folder.glob("atif/**/*.json"))]
        return cls(trajectories, sorted(folder.glob("atof/**/*.jsonl")), list(spans.values()))

    def spans_of(self, kind: str) -> list[Json]:
        return [span for span in self.spans if span.get("openinference.span.kind") == kind]


def differs(what: str, got: object, want: object) -> Faults:
    if got != want:
        yield f"{what}: {str(got)[:150]}, should be {str(want)[:150]}"


def text(content: str | list[Json] | None) -> str:
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content or [])


def in_conversation(item: Json) -> bool:
    """Side calls and failed attempts may be steps or trajectories, if `extra` says so."""
    return not {"side_call", "error"} & (item.get("extra") or {}).keys()


def family(trajectory: Json, depth: int = 0) -> Iterator[tuple[Json, int]]:
    yield trajectory, depth
    for child in trajectory.get("subagent_trajectories") or []:
        if "side_call" not in (child.get("extra") or {}):
            yield from family(child, depth + 1)


def steps(trajectory: Json, source: str) -> list[Json]:
    return [step for step in trajectory["steps"] if step["source"] == source and in_conversation(step)]


def results(step: Json) -> list[Json]:
    return (step.get("observation") or {}).get("results") or []


def well_formed(exports: Exports) -> Faults:
    if not exports.trajectories:
        yield "no ATIF trajectory was written"
    for trajectory in exports.trajectories:
        for validator in (atif.Trajectory, nat.atif.Trajectory):
            try:
                validator.model_validate(trajectory)
            except ValueError as error:
                yield f"ATIF invalid: {' '.join(str(error).split())[:150]}"
    try:
        spans = [event for path in exports.atof_files for event in read_jsonl(path) if event.kind == "scope"]
    except ValueError as error:
        yield f"ATOF invalid: {' '.join(str(error).split())[:150]}"
    else:
        starts, ends = (Counter(e.uuid for e in spans if e.scope_category == phase) for phase in ("start", "end"))
        if not starts or starts != ends or max(starts.values()) > 1:
            yield "ATOF scopes are missing or not paired one to one"
    known = {span["id"] for span in exports.spans} | {b""}
    yield from differs("OTLP spans with no parent sent", sum(span["parent"] not in known for span in exports.spans), 0)
    yield from differs("OTLP spans with no session.id", sum("session.id" not in span for span in exports.spans), 0)


def counted_once(exports: Exports, truth: Json, mode: str) -> Faults:
    """Every attempt is one LLM span. Hooks alone do not report every side call."""
    calls = exports.spans_of("LLM")
    good = [span for span in calls if not span["failed"]]
    tokens = sum(span.get("llm.token_count.prompt", 0) for span in good)
    if mode != "hooks":
        yield from differs("OTLP model calls", len(good), truth["model_calls"] + truth["side_calls"])
        yield from differs("OTLP prompt tokens", tokens, truth["prompt_tokens"] + truth["side_prompt_tokens"])
    elif not truth["prompt_tokens"] <= tokens <= truth["prompt_tokens"] + truth["side_prompt_tokens"]:
        yield from differs("OTLP prompt tokens", tokens, truth["prompt_tokens"])
    yield from differs("OTLP failed model calls", len(calls) - len(good), truth["failed_calls"])


def tools_placed(members: list[tuple[Json, int]], truth: Json, with_owners: bool) -> Faults:
    """Each tool call stands once, with its result, in the trajectory of the agent that made it."""
    homes: dict[str, set[int]] = {}
    for want in truth["tool_calls"]:
        found = [
            (member, depth, step)
            for member, depth in members
            for step in steps(member, "agent")
            for call in step.get("tool_calls") or []
            if call["tool_call_id"] == want["id"]
        ]
        if len(found) != 1:
            yield from differs(f"ATIF times that {want['id']} appears", len(found), 1)
            continue
        member, depth, step = found[0]
        if want["answered"] and not any(
            r.get("source_call_id") == want["id"] and text(r.get("content")) for r in results(step)
        ):
            yield f"ATIF has no result for {want['id']}"
        if with_owners and (depth == 0) != (want["owner"] == "root"):
            yield f"ATIF files {want['id']} under the wrong agent"
        if depth:
            homes.setdefault(want["owner"], set()).add(id(member))
    if with_owners and not len(homes) == sum(map(len, homes.values())) == len(set().union(*homes.values())):
        yield "ATIF mixes the tool calls of different subagents"


def conversation_told(exports: Exports, members: list[tuple[Json, int]], truth: Json) -> Faults:
    roots = exports.trajectories
    yield from differs("ATIF files", len(roots), truth["sessions"])
    prompts = [text(step["message"]).strip() for root in roots for step in steps(root, "user")]
    yield from differs("ATIF user steps", sorted(prompts), sorted(truth["user_prompts"]))
    said = "\n".join(text(step["message"]) for root in roots for step in steps(root, "agent"))
    yield from differs("ATIF answers missing", [answer for answer in truth["answers"] if answer not in said], [])
    metrics = [step["metrics"] for member, _ in members for step in steps(member, "agent") if step.get("metrics")]
    yield from differs("ATIF model calls", len(metrics), truth["model_calls"])
    for key in ("prompt_tokens", "completion_tokens", "cached_tokens"):
        yield from differs(f"ATIF {key}", sum(m.get(key) or 0 for m in metrics), truth[key])
    total = sum((root.get("final_metrics") or {}).get("total_prompt_tokens") or 0 for root in roots)
    if total < truth["prompt_tokens"] or (
        total > truth["prompt_tokens"] + truth["side_prompt_tokens"] and not truth["failed_calls"]
    ):
        yield from differs(
            "ATIF final_metrics.total_prompt_tokens", total, truth["prompt_tokens"] + truth["side_prompt_tokens"]
        )
    children = [member for member, depth in members if depth]
    yield from differs("ATIF subagents", len(children), truth["subagents"])
    yield from differs("ATIF subagent depth", max((depth for _, depth in members), default=0), truth["depth"])
    linked = {
        ref.get("trajectory_id")
        for member, _ in members
        for step in member["steps"]
        for result in results(step)
        for ref in result.get("subagent_trajectory_ref") or []
    }
    yield from differs(
        "ATIF subagents that no step links to", sum(c.get("trajectory_id") not in linked for c in children), 0
    )
    for want in (call for call in truth["tool_calls"] if call["answered"]):
        outcomes = [span["failed"] for span in exports.spans_of("TOOL") if span.get("tool.id") == want["id"]]
        yield from differs(f"OTLP TOOL spans with tool.id {want['id']}, as [failed]", outcomes, [want["error"]])


def grade_session(exports: Exports, truth: Json, mode: str) -> Faults:
    """Traffic alone (`wire`) must account for every call and tool; with hooks, the whole story must be right."""
    members = [member for root in exports.trajectories for member in family(root)]
    yield from well_formed(exports)
    yield from counted_once(exports, truth, mode)
    yield from tools_placed(members, truth, with_owners=mode != "wire")
    if mode != "wire":
        yield from conversation_told(exports, members, truth)


def grade_stream(exports: Exports, want: Json) -> Faults:
    yield from well_formed(exports)
    calls = exports.spans_of("LLM")
    yield from differs("OTLP LLM spans, as [failed]", [span["failed"] for span in calls], [want["error"]])
    for span in calls:
        for key, name in (
            ("prompt_tokens", "prompt"),
            ("completion_tokens", "completion"),
            ("cached_tokens", "prompt_details.cache_read"),
        ):
            yield from differs(f"OTLP {key}", span.get(f"llm.token_count.{name}"), want[key])
        output = [
            v for k, v in span.items() if k.startswith("llm.output_messages.") and k.endswith((".content", ".text"))
        ]
        if want["text"] and want["text"] not in "".join(output):
            yield from differs("OTLP output text", output, want["text"])
    if want["error"]:
        return
    replies = [step for root in exports.trajectories for step in steps(root, "agent")]
    yield from differs("ATIF agent steps", len(replies), 1)
    for step in replies[:1]:
        yield from differs("ATIF message", text(step["message"]) or None, want["text"])
        yield from differs("ATIF reasoning_content", step.get("reasoning_content") or None, want["reasoning"])
        asked = [
            {"id": c["tool_call_id"], "name": c["function_name"], "arguments": c["arguments"]}
            for c in step.get("tool_calls") or []
            if not (c.get("extra") or {}).get("run_by_provider")
        ]
        yield from differs("ATIF tool_calls", asked, want["tool_calls"])
        for key in ("prompt_tokens", "completion_tokens", "cached_tokens"):
            yield from differs(f"ATIF {key}", (step.get("metrics") or {}).get(key), want[key])
