"""The git repository that a folder is in."""

import os
import subprocess
from pathlib import Path

from relay.util.jsonio import Json

_PATIENCE_SECONDS = 0.5  # the agent's start waits for it


def nearest_repository(folder: str) -> str:
    """Return the root of the innermost repository that holds a folder, or "" if there is none."""
    roots = (each for each in (Path(folder), *Path(folder).parents) if os.path.exists(each / ".git"))
    return str(next(roots, ""))


def repository_root(folder: str) -> str:
    """Empty if there is none. A home folder that is kept in git is no project."""
    if not os.path.isabs(folder) or not folder.isprintable():
        return ""
    root = nearest_repository(folder)
    return "" if root == str(Path.home()) else root


def repository_state(folder: str) -> Json:
    """What git cannot tell in time is left out."""
    if not (root := repository_root(folder)):
        return {}
    changes = _git(root, "status", "--porcelain")
    state = {
        "root": root,
        "commit": _git(root, "rev-parse", "--verify", "--quiet", "HEAD") or None,
        "branch": _git(root, "symbolic-ref", "--short", "--quiet", "HEAD") or None,
        "dirty": None if changes is None else bool(changes),
    }
    return {key: value for key, value in state.items() if value is not None}


def _git(root: str, *arguments: str) -> str | None:
    argv = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", root, *arguments]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.decode(errors="replace").strip()
