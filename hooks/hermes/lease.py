"""Keeps entries in Hermes's config for as long as any relay run needs them.

A note beside the config lists what was added and how to take it back. Each run locks a file of its own beside the note,
and the last one out undoes everything. A note with no such lock was left by a killed run, and the next run undoes it.
The note never copies the config, which may hold keys.
"""

import contextlib
import functools
import hashlib
import json
import operator
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from relay.hooks.hermes import yaml_edit
from relay.hooks.hermes.home import HermesConfig
from relay.hooks.hermes.yaml_edit import Additions, TextEdit
from relay.util.files import make_folder, write_atomically
from relay.util.jsonio import Json, parse_object
from relay.util.locks import is_held, is_held_in_locked_folder, locked_file, locked_folder


def note_path(config: Path) -> Path:
    real = config.resolve()
    return real.with_name(f".{real.name}.relay-run")


def _files_of(note: Path) -> list[Path]:
    """Return each run's lock, and then the note, which is what an earlier release locks."""
    return [*(each for each in note.parent.iterdir() if each.name.startswith(f"{note.name}-")), note]


def has_leftovers(config: Path) -> bool:
    return note_path(config).exists() and not any(map(is_held, _files_of(note_path(config))))


def clear_leftovers(config: Path) -> None:
    if note_path(config).exists():
        with locked_folder(note_path(config).parent):
            _undo_unless_held(config)


@contextlib.contextmanager
def leased(config: Path, wanted: Callable[[HermesConfig], Additions], folder: Path | None = None) -> Iterator[None]:
    """Add entries to a config for this run. `folder` is one of ours that must last as long as they do."""
    note = note_path(config)
    make_folder(note.parent)
    try:
        with contextlib.ExitStack() as held:
            with locked_folder(note.parent):
                _undo_unless_held(config)
                note.touch(0o600)
                held.enter_context(locked_file(note.with_name(f"{note.name}-{os.urandom(4).hex()}")))
                _add(HermesConfig(config), note, wanted, folder)
            yield
    finally:
        clear_leftovers(config)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _add(config: HermesConfig, note: Path, wanted: Callable[[HermesConfig], Additions], folder: Path | None) -> None:
    additions = wanted(config)
    edits = config.additions(additions)
    text = yaml_edit.apply(config.text, edits)
    fresh = {"existed": config.path.exists(), "digest": _digest(config.text), "edits": [], "added": [], "created": []}
    state: Json = parse_object(note.read_bytes()) or fresh | {"folders": []}
    is_untouched = state["digest"] == _digest(config.text)
    state["digest"] = _digest(text) if is_untouched else ""
    state["edits"] += edits
    state["added"] += additions.items()
    locations = {location[:depth] for location in additions for depth in range(1, len(location) + 1)}
    state["created"] += [each for each in locations if each[-1] not in (yaml_edit.at(config.data, each[:-1]) or {})]
    state["folders"] += [str(folder)] if folder else []
    write_atomically(note, [json.dumps(state).encode()])  # first, so that no crash leaves entries that it lacks
    if edits:
        config.save(text)


def _undo_unless_held(path: Path) -> None:
    note = note_path(path)
    if not note.exists() or any(map(is_held_in_locked_folder, _files_of(note))):
        return
    if state := parse_object(note.read_bytes()):
        if state["added"] and path.exists():
            config = HermesConfig(path)
            config.save(text := _without_ours(config, state))
            if not (text or state["existed"]):
                path.resolve().unlink()
        for folder in map(Path, state["folders"]):
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                folder.parent.rmdir()
    for each in _files_of(note):
        each.unlink()


def _without_ours(config: HermesConfig, state: Json) -> str:
    text = config.text
    if _digest(text) == state["digest"]:
        return yaml_edit.undo(text, [TextEdit(*edit) for edit in state["edits"]])
    try:
        for location, item in state["added"]:
            is_ours = functools.partial(operator.eq, item)
            text = yaml_edit.remove(text, tuple(location), is_ours, lambda each: list(each) in state["created"])
    except yaml_edit.YamlError as error:
        raise config.error(error) from None
    return text
