"""Keeps entries in Hermes's config for as long as any relay run needs them.

A note beside the config lists what was added and how to take it back. Each run holds a shared lock on the note, and
the last one out undoes everything. A note that nobody holds was left by a killed run, and the next run undoes it. The
note never copies the config, which may hold keys.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import operator
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from relay.hooks.hermes import yaml_edit
from relay.hooks.hermes.home import HermesConfig
from relay.hooks.hermes.yaml_edit import Additions, TextEdit
from relay.util.files import is_held, is_held_in_locked_folder, locked_folder, make_folder
from relay.util.jsonio import Json, parse_object


def note_path(config: Path) -> Path:
    real = config.resolve()
    return real.with_name(f".{real.name}.relay-run")


def has_leftovers(config: Path) -> bool:
    return note_path(config).exists() and not is_held(note_path(config))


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
                file = held.enter_context(open(os.open(note, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0))
                fcntl.flock(file, fcntl.LOCK_SH)
                _add(HermesConfig(config), file, wanted, folder)
            yield
    finally:
        clear_leftovers(config)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _add(
    config: HermesConfig, note: BinaryIO, wanted: Callable[[HermesConfig], Additions], folder: Path | None
) -> None:
    additions = wanted(config)
    edits = config.additions(additions)
    text = yaml_edit.apply(config.text, edits)
    fresh = {"existed": config.path.exists(), "digest": _digest(config.text), "edits": [], "added": [], "created": []}
    state: Json = parse_object(note.read()) or fresh | {"folders": []}
    is_untouched = state["digest"] == _digest(config.text)
    state["digest"] = _digest(text) if is_untouched else ""
    state["edits"] += edits
    state["added"] += additions.items()
    locations = {location[:depth] for location in additions for depth in range(1, len(location) + 1)}
    state["created"] += [each for each in locations if each[-1] not in (yaml_edit.at(config.data, each[:-1]) or {})]
    state["folders"] += [str(folder)] if folder else []
    note.seek(0)
    note.write(json.dumps(state).encode())  # first, so that no crash leaves entries that the note does not know of
    note.truncate()
    if edits:
        config.save(text)


def _undo_unless_held(path: Path) -> None:
    note = note_path(path)
    if not note.exists() or is_held_in_locked_folder(note):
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
    note.unlink()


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
