"""Writes small logs row by row, for the shapes that the recorded ones lack."""

import itertools
import uuid
from datetime import UTC, datetime, timedelta

from support.logs import as_lines, imported
from support.rig import only_trace
from support.world import write

_seconds = itertools.count()


def next_time():
    return (datetime(2026, 5, 4, tzinfo=UTC) + timedelta(seconds=next(_seconds))).isoformat()


def text(words):
    return {"type": "text", "text": words}


def tool(tool_id, name="Bash", **arguments):
    return {"type": "tool_use", "id": tool_id, "name": name, "input": arguments}


def trace_of(world, *logs):
    """Save and import the logs of one session."""
    for log in logs:
        log.save(world)
    skipped = imported().skipped
    assert (skipped.files, skipped.unknown_rows) == ({}, {})
    return only_trace()


def spent(trace):
    return trace.totals.model_calls, trace.totals.prompt_tokens, trace.totals.completion_tokens


def prompts(trace):
    return [turn.prompt and turn.prompt.text for turn in trace.turns]


def history_of(call):
    return [words for message in call.request.history for words in message.texts]


class Transcript:
    """One of Claude Code's. Each row follows the last, and a field that is given as ... is left out."""

    def __init__(self, version="2.1.100", session=None, agent=None):
        self.version, self.session, self.agent, self.rows = version, session or str(uuid.uuid4()), agent, []
        self.name = f"{self.session}/subagents/agent-{agent}.jsonl" if agent else f"{self.session}.jsonl"

    def child(self, agent, name=None):
        child = Transcript(self.version, self.session, agent)
        child.name = name or child.name
        return child

    def row(self, kind, **fields):
        parent = next((row["uuid"] for row in reversed(self.rows) if "uuid" in row), None)
        row = {"type": kind, "uuid": str(uuid.uuid4()), "parentUuid": parent, "timestamp": next_time()}
        row |= {"sessionId": self.session, "version": self.version, "cwd": "/srv/shop"}
        row |= {"isSidechain": bool(self.agent), "agentId": self.agent or ...} | fields
        self.rows.append({key: value for key, value in row.items() if value is not ...})
        return self.rows[-1]

    def user(self, content, **fields):
        return self.row("user", message={"role": "user", "content": content}, **fields)

    def result(self, tool_id, content="ok", is_error=False, **fields):
        block = {"type": "tool_result", "tool_use_id": tool_id, "content": content, "is_error": is_error}
        return self.user([block], **fields)

    def reply(self, block, tokens=(1000, 100), stop=..., reply_id=None, model="claude-sonnet-4-5", **fields):
        block = text(block) if isinstance(block, str) else block
        usual_stop = "tool_use" if block["type"] == "tool_use" else "end_turn"
        message = {"id": reply_id or f"msg_{uuid.uuid4().hex}", "role": "assistant", "model": model, "content": [block]}
        message["stop_reason"] = usual_stop if stop is ... else stop
        message["usage"] = {"input_tokens": tokens[0], "output_tokens": tokens[1]}
        return self.row("assistant", message=message, **{"requestId": f"req_{uuid.uuid4().hex}"} | fields)

    def turn(self, prompt, answer="Done.", **fields):
        self.user(prompt, **fields)
        return self.reply(answer)

    def save(self, world):
        return write(world.home / ".claude/projects/-srv-shop" / self.name, as_lines(self.rows))


class Rollout:
    """One of Codex's."""

    def __init__(self, **meta):
        self.session, self.rows = str(uuid.uuid4()), []
        self.row("session_meta", id=self.session, cwd="/srv/shop", model_provider="openai", **meta)

    def row(self, kind, **payload):
        self.rows.append({"timestamp": next_time(), "type": kind, "payload": payload})

    def event(self, kind, **fields):
        self.row("event_msg", type=kind, **fields)

    def ask(self, prompt, **context):
        self.event("task_started", turn_id=str(uuid.uuid4()))
        self.row("turn_context", model="gpt-5.4", **context)
        self.row("response_item", type="message", role="user", content=[{"type": "input_text", "text": prompt}])
        self.event("user_message", message=prompt)

    def count(self, last=(1000, 100), total=None, **fields):
        counts = {"last_token_usage": last, "total_token_usage": total}
        info = {name: {"input_tokens": each[0], "output_tokens": each[1]} for name, each in counts.items() if each}
        self.event("token_count", info=info, **fields)

    def answer(self, **counts):
        self.row("response_item", type="message", role="assistant", content=[{"type": "output_text", "text": "Done."}])
        self.count(**counts)
        self.event("task_complete")

    def save(self, world):
        return write(world.home / f".codex/sessions/2026/05/04/rollout-{self.session}.jsonl", as_lines(self.rows))
