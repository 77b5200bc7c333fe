"""Says where Claude Code keeps its transcripts, and for how long."""

import re
from collections.abc import Mapping
from pathlib import Path

from relay.hooks.common.places import GLANCE_BYTES, start_of
from relay.spec.places import LogFile, LogPlaces, Retention

_RETENTION = "cleanupPeriodDays"
_USUAL_DAYS = 30
_SAID = rb'"type": ?"(user|assistant)"'


def config_folder(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("CLAUDE_CONFIG_DIR") or Path(environment.get("HOME") or Path.home(), ".claude"))


class ClaudePlaces(LogPlaces):
    suffixes = (".jsonl", ".jsonl.record")
    levels = ("", "/subagents", "", "")  # a project, a session, and a workflow's two

    def homes(self, environment: Mapping[str, str]) -> list[Path]:
        of_version_1 = Path.home() / ".config/claude"  # for a few releases
        return [config_folder(environment), of_version_1]

    def trees(self, home: Path) -> list[Path]:
        return [home / "projects"]

    def session_named(self, file: LogFile) -> str:
        is_main = file.name.endswith(".jsonl") and not file.name.startswith("agent-")
        return file.name.removesuffix(".jsonl") if is_main and "/subagents" not in file.folder else ""

    def is_session(self, file: LogFile) -> bool:
        start = start_of(file)
        return len(start) == GLANCE_BYTES or bool(re.search(_SAID, start))

    def retention(self, home: Path) -> Retention:
        from relay.hooks.common.settings import read_settings

        days = read_settings(home / "settings.json").get(_RETENTION)
        return Retention(days if type(days) is int and days > 0 else _USUAL_DAYS, _RETENTION)
