"""Says where Codex keeps its rollouts. It deletes none by itself."""

import re
from collections.abc import Mapping
from pathlib import Path

from relay.hooks.common.places import GLANCE_BYTES, start_of
from relay.spec.places import LogFile, LogPlaces

FOLDERS = ("sessions", "archived_sessions")
_ID_LENGTH = 36
_SAID = rb'"type": ?"(response_item|message)"'  # The second is from before September 2025.
_OF_A_SUBAGENT = rb'"(parent_thread_id|subagent)": ?["{]'


def home_of(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("CODEX_HOME") or Path.home() / ".codex")


class CodexPlaces(LogPlaces):
    suffixes = (".jsonl", ".jsonl.zst")
    levels = ("", "", "")  # year, month and day

    def homes(self, environment: Mapping[str, str]) -> list[Path]:
        return [home_of(environment)]

    def trees(self, home: Path) -> list[Path]:
        return [home / name for name in FOLDERS]

    def session_named(self, file: LogFile) -> str:
        return file.name.partition(".jsonl")[0][-_ID_LENGTH:] if file.name.startswith("rollout-") else ""

    def is_session(self, file: LogFile) -> bool:
        if file.name.endswith(".zst"):
            return True
        start = start_of(file)
        has_words = len(start) == GLANCE_BYTES or bool(re.search(_SAID, start))
        return has_words and not re.search(_OF_A_SUBAGENT, start.partition(b"\n")[0])
