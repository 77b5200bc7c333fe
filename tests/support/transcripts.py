"""Made-up transcripts of Claude Code, which grow a turn at a time."""

import time
import uuid

from relay.util.clock import timestamp
from support.logs import as_lines


class Transcript:
    def __init__(self, home, days_ago=0, project="shop"):
        """`home` is Claude Code's own folder."""
        self.id, self.calls = str(uuid.uuid4()), 0
        self.path = home / f"projects/-srv-{project}/{self.id}.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.at = time.time() - 600 - days_ago * 86_400

    def turn(self, prompt="Go on."):
        self.calls += 1
        reply = {"id": f"msg_{uuid.uuid4().hex}", "role": "assistant", "model": "claude-haiku-4-5"}
        reply |= {"content": [{"type": "text", "text": "Done."}], "stop_reason": "end_turn"}
        reply["usage"] = {"input_tokens": 100, "output_tokens": 7}
        rows = [self._row({"role": "user", "content": prompt}), self._row(reply)]
        with self.path.open("a") as file:
            file.write(as_lines(rows))
        return self

    def _row(self, message):
        self.at += 0.01
        row = {"type": message["role"], "uuid": str(uuid.uuid4()), "sessionId": self.id, "message": message}
        return row | {"timestamp": timestamp(int(self.at * 1e6)), "cwd": "/srv/shop", "version": "2.1.100"}


def calls_by_session(world, **options):
    return {row["id"]: row["model_calls"] for row in world.json("sessions", **options)}


def calls_of(*transcripts):
    return {each.id: each.calls for each in transcripts}
