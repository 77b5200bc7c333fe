"""What a rollout's first row says of its thread."""

from typing import NamedTuple

from relay.util.jsonio import Json, count, label, obj, string


class Thread(NamedTuple):
    id: str = ""
    root: str = ""  # older versions name only the parent
    parent: str = ""
    role: str = ""
    side: str = ""  # Codex began it for a purpose of its own, such as a review
    project: str = ""
    version: str = ""
    provider: str = ""
    instructions: str = ""
    is_fork: bool = False
    first_own_row: int = 0  # those before it are copies
    base: str = ""  # the thread whose first `base_rows` rows a fork goes on from, without copying them
    base_rows: int = 0


def thread_of(meta: Json) -> Thread:
    source = obj(meta.get("source")).get("subagent")
    spawn = obj(obj(source).get("thread_spawn"))
    parent = label(meta.get("parent_thread_id") or spawn.get("parent_thread_id"))
    purpose = label(obj(source).get("other") or source) or "auxiliary"
    base = obj(meta.get("history_base"))
    return Thread(
        id=label(meta.get("id")),
        root=label(meta.get("session_id")),
        parent=parent,
        role=label(spawn.get("agent_path")).rpartition("/")[2] or label(spawn.get("agent_role")),
        side=purpose[:40] if parent and source and not spawn else "",
        project=label(meta.get("cwd")),
        version=label(meta.get("cli_version")),
        provider=label(meta.get("model_provider")),
        instructions=string(obj(meta.get("base_instructions")).get("text")),
        is_fork=bool(meta.get("forked_from_id")),
        first_own_row=count(meta.get("subagent_history_start_ordinal")) or 0,
        base=label(base.get("thread_id")),
        base_rows=count(base.get("end_ordinal_exclusive")) or 0,
    )
