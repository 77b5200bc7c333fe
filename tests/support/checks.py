"""What no validator checks, and what NVIDIA's converter makes of our streams."""

from nat.atof.scripts.atof_to_atif_converter import convert_file

from support.grading import results, steps, text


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
