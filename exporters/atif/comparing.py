"""Whether one trajectory holds all that another does."""

from collections.abc import Iterator

from relay.util.jsonio import Json, obj, objects, parse_object


def holds_all_of(new: Json, old_file: bytes) -> bool:
    """By the times and ids that captures gave, which stay the same when relay words a step differently."""
    old = parse_object(old_file)
    return old is not None and set(_facts(old)) <= set(_facts(new))


def _facts(trajectory: Json) -> Iterator[str]:
    yield f"started {obj(trajectory.get('extra')).get('started_at')}"
    for step in objects(trajectory.get("steps")):
        if step.get("source") == "user" or step.get("llm_call_count"):
            yield f"{step.get('source')} {step.get('timestamp')}"
        for result in objects(obj(step.get("observation")).get("results")):
            if "source_call_id" in result:
                yield f"result {result['source_call_id']}"
    for child in objects(trajectory.get("subagent_trajectories")):
        yield from _facts(child)
