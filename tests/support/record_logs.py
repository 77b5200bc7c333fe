"""Adds a release's logs to fixtures/logs, with the vendor's words taken out. From tests/:

    ./offline ../.venv/bin/python -m support.record_logs AGENT VERSION FOLDER

FOLDER is the npm prefix or the virtual environment that the release is installed in.
"""

import contextlib
import json
import lzma
import sqlite3
import sys
import tempfile
from pathlib import Path

from relay.wrapper.registry import REGISTRY
from relay.wrapper.setup.demo.provider import ScriptedProvider
from support import conversations as talk
from support.logs import LOGS
from support.world import World

OURS = (talk.READ, talk.DELEGATE, talk.FINISH, talk.SUMMARY, "notes.txt", "missing.txt", "two and three", "seq ")
SAID = ("I will look.", "Look first.", "Two lines.", "Four words.", "A title", "sleep 5")
MARKERS = (
    "[PRIOR CONTEXT",
    *REGISTRY.adapters.unknown.injected_prefixes,
    *REGISTRY.adapters.unknown.compaction_prefixes,
)
FILES = (".claude/projects/**/*.json*", ".codex/sessions/**/*.jsonl")
TABLES = ("sessions", "messages", "session_model_usage")


def scrubbed(value, key=""):
    if isinstance(value, dict):
        return {name: scrubbed(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [scrubbed(item) for item in value[: 2 if key == "tools" else None]]
    if not isinstance(value, str) or (len(value.split()) < 2 and len(value) < 200):
        return value
    if value.startswith("<command-name>"):  # what the user typed, in tags
        return value
    if marker := next((each for each in MARKERS if value.startswith(each)), None):
        return f"{marker} [left out]"
    is_ours = value in SAID or (len(value) < 400 and any(each in value for each in OURS))
    return value if is_ours and "<" not in value else "[left out]"


def converse(world, provider, agent, version, folder):
    number = tuple(map(int, version.split(".")))
    if agent == "claude":
        return talk.claude_conversation(world, provider, folder, "Task" if number < (2, 1) else "Agent")
    if agent == "codex" and number < (0, 177):
        return talk.older_codex_conversation(world, provider, folder, has_subagents=number > (0, 100))
    if agent == "codex":
        return talk.codex_conversation(world, provider, folder)
    runs = talk.hermes_conversation(world, provider, provider.url)
    (world.bin / agent).unlink()
    (world.bin / agent).symlink_to(folder / "bin" / agent)
    return runs


def rows_in(home):
    paths = [path for pattern in FILES for path in sorted(home.glob(pattern))]
    files = {str(path.relative_to(home)): list(map(json.loads, path.read_text().splitlines())) for path in paths}
    if not (state := home / ".hermes/state.db").exists():
        return files
    with contextlib.closing(sqlite3.connect(state)) as database:
        database.row_factory = sqlite3.Row
        names = [row["name"] for row in database.execute("SELECT name FROM sqlite_master") if row["name"] in TABLES]
        return {
            ".hermes/state.db": {name: list(map(dict, database.execute(f"SELECT * FROM {name}"))) for name in names}
        }


def main(agent, version, folder):
    with tempfile.TemporaryDirectory() as root, ScriptedProvider(None) as provider:
        world = World(Path(root))
        for arguments in converse(world, provider, agent, version, Path(folder).absolute()):
            talk.run_bare(world, agent, arguments)
        text = json.dumps(scrubbed(rows_in(world.home)))
        for spelling, neutral in ((root, "/srv"), (root.replace("/", "-").replace("_", "-"), "-srv")):
            text = text.replace(spelling, neutral)
    (LOGS / f"{agent}-{version}.json.xz").write_bytes(lzma.compress(text.encode()))


if __name__ == "__main__":
    main(*sys.argv[1:])
