"""Installs the extension that carries our hooks for one run.

Gemini CLI takes no hooks from a flag or a variable, and only root can add system settings. So a folder of ours stands
among the user's extensions while the run lasts. Its hooks do nothing for a Gemini CLI that we did not launch.
"""

import contextlib
import fcntl
import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from relay import __version__
from relay.util.errors import RelayError
from relay.util.files import write_atomically
from relay.util.jsonio import Json

RUN_VARIABLE = "GEMINI_CLI_RELAY_RUN"  # by its prefix, it survives the redaction of a hook's environment
_PREFIX = "relay-run-"
_LOCK = ".relay-lock"

log = logging.getLogger("relay")


def hook_entry(run: str, command: str, seconds: int = 5) -> Json:
    command = f'[ "$(printenv {RUN_VARIABLE})" != {run} ] || {command}'
    return {"hooks": [{"type": "command", "name": name_of(run), "command": command, "timeout": seconds * 1000}]}


def name_of(run: str) -> str:
    return _PREFIX + run


@contextlib.contextmanager
def installed(extensions: Path, run: str, hooks: Json, *, is_required: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            _remove_abandoned(extensions)
            _install(stack, extensions / name_of(run), hooks)
        except OSError as error:
            if is_required:
                cause = f"tool rules do not hold in this run. relay cannot write to {extensions}: {error.strerror}."
                raise RelayError(f"{cause} Check its permissions.") from None
            log.warning("Gemini CLI gets no hooks, so only its traffic is recorded: %s", error)
        yield


def _install(stack: contextlib.ExitStack, folder: Path, hooks: Json) -> None:
    if not folder.parent.exists():
        stack.callback(_remove_if_empty, folder.parent)
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(mode=0o700)
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    lock = stack.enter_context((folder / f"{_LOCK}.new").open("w"))
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.rename(lock.name, folder / _LOCK)  # so that no other run ever sees it free
    (folder / "hooks").mkdir()
    write_atomically(folder / "hooks/hooks.json", [json.dumps({"hooks": hooks}).encode()])
    manifest = {"name": folder.name, "version": __version__}
    write_atomically(folder / "gemini-extension.json", [json.dumps(manifest).encode()])


def _remove_abandoned(extensions: Path) -> None:
    """Remove the extensions of runs that were killed, whose locks are free."""
    for path in extensions.glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError), path.open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path.parent)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
