"""Logs that real agents wrote of the conversations in `support.conversations`."""

import contextlib
import json
import lzma
import sqlite3
from unittest.mock import patch

from relay.config.load import load
from relay.sources import importer
from relay.wrapper import imports
from relay.wrapper.registry import REGISTRY
from support.world import ROOT, write

LOGS = ROOT / "fixtures/logs"
CLAUDE, CODEX, HERMES = "claude-2.1.358", "codex-0.177.3", "hermes-0.19.0"
RELEASES = sorted(path.name.removesuffix(".json.xz") for path in LOGS.iterdir())
LONG_AFTER = 1 << 52


def imported(*names, at=LONG_AFTER, may_fault=False):
    """`relay import` in this process, at a time of the test's choice."""
    result = imports.Import(load(REGISTRY), list(map(str, names)), None, None, writes=True)
    with patch.object(importer, "now", lambda: at):
        result.run(exports=False)
    assert may_fault or result.outcome.faults == []
    return result


def logged(release):
    """Each file's rows, by its place in the home folder. A database has rows for each table."""
    return json.loads(lzma.decompress((LOGS / f"{release}.json.xz").read_bytes()))


def as_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def lay_out(home, files):
    """Returns the paths, the session's own first."""
    files = logged(files) if isinstance(files, str) else files
    for name, rows in files.items():
        if isinstance(rows, dict):
            _write_database(write(home / name, b""), rows)
        else:
            write(home / name, as_lines(rows))
    return [home / name for name in sorted(files, key=_own_first)]


def own_rows(files):
    return files[min(files, key=_own_first)]


def _own_first(name):
    return "agent" in name, name


def _write_database(path, tables):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        for name, rows in tables.items():
            database.execute(f"CREATE TABLE {name} ({', '.join(rows[0])})")
            database.executemany(f"INSERT INTO {name} VALUES ({', '.join(f':{key}' for key in rows[0])})", rows)
