"""Tells live relay processes from dead ones. Each locks a file named for its run, and keeps notes beside it."""

import contextlib
from pathlib import Path

from relay.util.jsonio import Json, parse_object
from relay.util.locks import is_held


def runs_folder(store: Path) -> Path:
    return store.with_name("runs")


def is_alive(store: Path, run: str | None) -> bool:
    return bool(run) and is_held(runs_folder(store) / f"{run}.lock")


def notes_of(store: Path, run: str) -> Json:
    """Return what a run, live or dead, has noted for others. Until store format 5 that was in its lock."""
    for suffix in ("notes", "lock"):
        with contextlib.suppress(OSError):
            if notes := parse_object((runs_folder(store) / f"{run}.{suffix}").read_bytes()):
                return notes
    return {}


def runs_with_files(store: Path) -> list[str]:
    return [path.stem for path in runs_folder(store).glob("*.lock")]


def live_runs(store: Path) -> dict[str, Json]:
    """Return the notes of each run that is recording to this store, by its name."""
    return {run: notes for run, notes in _notes_by_live_run(store).items() if "port" in notes}


def older_runs(store: Path, version: int) -> list[str]:
    """Describe each live run that expects an earlier format of the store, so that the user can find its process."""
    described = []
    for run, notes in sorted(_notes_by_live_run(store).items()):
        if notes and notes.get("format", 1) < version:  # a run that is just starting has no notes yet
            pid = run.partition("-")[2].partition("-")[0]
            facts = {"pid": pid, "port": notes.get("port"), "agent": notes.get("agent")}
            described.append(", ".join(f"{name} {value}" for name, value in facts.items() if value))
    return described


def sessions_being_recovered(store: Path) -> int:
    return sum(notes.get("recovering", 0) for notes in _notes_by_live_run(store).values())


def is_recovering_a_run(store: Path) -> bool:
    """Return whether a run that has ended is locked, which only a process that is recovering it does."""
    return any(notes.get("has_ended") for notes in _notes_by_live_run(store).values())


def holds_captures(store: Path, run: str) -> bool:
    """Return whether a run has spooled captures, as it does while a call waits for a hook to say whose it is."""
    return (runs_folder(store) / f"{run}.spool").exists()


def captures_being_counted(store: Path) -> int:
    return sum(notes.get("queued", 0) + notes.get("uncounted", 0) for notes in _notes_by_live_run(store).values())


def _notes_by_live_run(store: Path) -> dict[str, Json]:
    return {run: notes_of(store, run) for run in runs_with_files(store) if is_alive(store, run)}
