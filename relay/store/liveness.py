"""Tells live relay processes from dead ones. Each locks a file named for its run."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from relay.util.files import is_held
from relay.util.jsonio import Json, parse_object


def runs_folder(store: Path) -> Path:
    return store.with_name("runs")


def is_alive(store: Path, run: str | None) -> bool:
    return bool(run) and is_held(runs_folder(store) / f"{run}.lock")


def runs_with_files(store: Path) -> list[str]:
    return [path.stem for path in runs_folder(store).glob("*.lock")]


def live_runs(store: Path) -> list[Json]:
    """The `port` and `destinations` of each relay process that is recording to this store."""
    return list(live_runs_by_name(store).values())


def live_runs_by_name(store: Path) -> dict[str, Json]:
    return {run: notes for run, notes in _the_living(store) if "port" in notes}


def older_runs(store: Path, version: int) -> list[str]:
    """Describe each live run that expects an earlier format of the store, so that the user can find its process."""
    described = []
    for run, notes in sorted(_the_living(store)):
        if notes and notes.get("format", 1) < version:  # a run that is just starting has no notes yet
            pid = run.partition("-")[2].partition("-")[0]
            facts = {"pid": pid, "port": notes.get("port"), "agent": notes.get("agent")}
            described.append(", ".join(f"{name} {value}" for name, value in facts.items() if value))
    return described


def sessions_being_recovered(store: Path) -> int:
    return sum(notes.get("recovering", 0) for notes in _notes_of_the_living(store))


def is_any_being_settled(store: Path) -> bool:
    """A run that has ended is only held by a process that is settling it."""
    return any(notes.get("has_ended") for notes in _notes_of_the_living(store))


def captures_being_counted(store: Path) -> int:
    return sum(notes.get("queued", 0) + notes.get("uncounted", 0) for notes in _notes_of_the_living(store))


def _notes_of_the_living(store: Path) -> Iterator[Json]:
    return (notes for _, notes in _the_living(store))


def _the_living(store: Path) -> Iterator[tuple[str, Json]]:
    for path in runs_folder(store).glob("*.lock"):
        with contextlib.suppress(OSError):
            if is_alive(store, path.stem):
                yield path.stem, parse_object(path.read_bytes()) or {}
