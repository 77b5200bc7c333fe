"""Checks of the store."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path

from relay.spec.agent import Finding
from relay.store.location import check_sqlite, is_corruption, network_disk_of, refuse_unusable, store_path
from relay.store.problems import Inspection, inspect
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.files import write_fault
from relay.wrapper.render.terminal import plural

_RECENT = 7 * 86_400_000_000


def check_store() -> Iterator[Finding]:
    path = store_path()
    try:
        check_sqlite()
        if kind := network_disk_of(path):
            detail = f"it is on a network disk ({kind}), which is slower, and safe only where locks work"
            yield Finding("store", "warn", detail, "set NEMO_RELAY_DATA_DIR to a local folder")
        if fault := write_fault(path.parent):
            yield Finding("store", "fail", fault, "free space, fix the folder, or set NEMO_RELAY_DATA_DIR")
        elif not path.exists():
            yield Finding("store", "ok", f"{path} will be made by the first recording")
        else:
            refuse_unusable(path)
            yield from _findings(path, inspect(path, now() - _RECENT))
    except RelayError as error:
        yield Finding("store", "fail", str(error), "see docs/reliability.md")
    except sqlite3.Error as error:
        if is_corruption(error):
            yield Finding("store", "fail", f"{path} is damaged: {error}", "to repair it, run: relay recover")
        else:
            yield Finding("store", "fail", f"{path}: {error}", "if it is locked, stop what holds it")


def _findings(path: Path, found: Inspection | None) -> Iterator[Finding]:
    if found is None:
        yield Finding("store", "ok", f"{path} is empty")
        return
    yield Finding("store", "ok", f"{path}: {plural(found.sessions, 'session')}, {path.stat().st_size / 1e6:.1f} MB")
    for problem in found.problems:
        detail = f"{problem.kind}, {plural(problem.times, 'time')} this week: {problem.cause}"
        yield Finding("losses", "warn", detail, "see docs/reliability.md")
    if not found.problems:
        yield Finding("losses", "ok", "none this week")
    for destination, pending in found.pending.items():
        mend = "once it works, run: relay recover"
        yield Finding("pending exports", "warn", f"{pending} for {destination}", mend)
    if not found.pending:
        yield Finding("pending exports", "ok", "none")
    if found.dead_runs:
        detail = f"{plural(len(found.dead_runs), 'run')} did not finish"
        yield Finding("killed runs", "warn", detail, "run: relay recover")
    else:
        yield Finding("killed runs", "ok", "none")
