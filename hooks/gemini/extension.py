"""Installs the extension that carries our hooks for one run.

Gemini CLI takes no hooks from a flag or a variable, and only root can add system settings. So a folder of ours stands
among the user's extensions while the run lasts. Its hooks do nothing for a Gemini CLI that we did not launch.
"""

import contextlib
import json
import logging
import os
import shutil
from pathlib import Path

from relay import __version__
from relay.util.errors import RelayError
from relay.util.files import write_atomically
from relay.util.jsonio import Json
from relay.util.locks import is_held, locked_file

RUN_VARIABLE = "GEMINI_CLI_RELAY_RUN"  # by its prefix, it survives the redaction of a hook's environment
_PREFIX = "relay-run-"
_LOCK = ".relay-lock"

log = logging.getLogger("relay")


def hook_entry(run: str, command: str, seconds: int = 5) -> Json:
    command = f'[ "$(printenv {RUN_VARIABLE})" != {run} ] || {command}'
    return {"hooks": [{"type": "command", "name": name_of(run), "command": command, "timeout": seconds * 1000}]}


def name_of(run: str) -> str:
    return _PREFIX + run


def install(extensions: Path, run: str, hooks: Json, undo: contextlib.ExitStack, *, is_required: bool) -> None:
    try:
        _remove_abandoned(extensions)
        _install(undo, extensions / name_of(run), hooks)
    except OSError as error:
        if is_required:
            cause = f"tool rules do not hold in this run. relay cannot write to {extensions}: {error.strerror}."
            raise RelayError(f"{cause} Check its permissions.") from None
        log.warning("Gemini CLI gets no hooks, so only its traffic is recorded: %s", error)


def _install(stack: contextlib.ExitStack, folder: Path, hooks: Json) -> None:
    if not folder.parent.exists():
        stack.callback(_remove_if_empty, folder.parent)
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(mode=0o700)
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    stack.enter_context(locked_file(folder / f"{_LOCK}.new"))
    (folder / f"{_LOCK}.new").rename(folder / _LOCK)  # so that no other run ever sees it free
    (folder / "hooks").mkdir()
    write_atomically(folder / "hooks/hooks.json", [json.dumps({"hooks": hooks}).encode()])
    manifest = {"name": folder.name, "version": __version__}
    write_atomically(folder / "gemini-extension.json", [json.dumps(manifest).encode()])


def _remove_abandoned(extensions: Path) -> None:
    """Remove the extensions of runs that were killed, whose locks are free."""
    for path in extensions.glob(f"{_PREFIX}*/{_LOCK}"):
        if os.access(path, os.W_OK) and not is_held(path):
            shutil.rmtree(path.parent, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
