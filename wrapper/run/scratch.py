"""A throw-away checkout of the commit that a session was recorded at."""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator

from relay.model.trace import Trace
from relay.util.errors import RelayError
from relay.util.files import temporary_folder
from relay.util.git import repository_root
from relay.util.jsonio import string
from relay.wrapper.render import terminal


@contextlib.contextmanager
def scratch_checkout(trace: Trace) -> Iterator[None]:
    """Within it, the current folder is the recorded one's twin. It is a clone, so the repository is only read."""
    commit = string(trace.git.get("commit"))
    if not re.fullmatch(r"[0-9a-f]{7,64}", commit):
        raise RelayError(
            "--scratch needs the session's commit, and none was recorded. Replay it in a copy of your own."
        )
    roots = filter(None, map(repository_root, (os.getcwd(), trace.project)))
    origin = next((root for root in roots if _git(root, "cat-file", "-e", f"{commit}^{{commit}}")), None)
    if origin is None:
        raise RelayError(f"no repository here has the commit {commit[:12]}. Run this in one that does, or fetch it.")
    if trace.git.get("dirty"):
        terminal.warn("the recorded tree had changes that were not committed, and the checkout lacks them.")
    before = os.getcwd()
    with temporary_folder("relay-scratch-") as temporary:
        root = temporary / "project"
        if not (
            _git(str(temporary), "clone", "--no-checkout", "--shared", origin, str(root))
            and _git(str(root), "checkout", "--detach", commit)
            and _git(str(root), "remote", "remove", "origin")
        ):
            raise RelayError(f"git could not check out {commit[:12]} from {origin}. Replay it in a copy of your own.")
        twin = (root / os.path.relpath(trace.folder or trace.project, trace.project)).resolve()
        _enter(str(twin if twin.is_dir() and twin.is_relative_to(root) else root))
        try:
            yield
        finally:
            _enter(before)


def _enter(folder: str) -> None:
    os.chdir(folder)
    os.environ["PWD"] = folder


def _git(folder: str, *arguments: str) -> bool:
    argv = ["git", "-c", "core.hooksPath=/dev/null", "-C", folder, *arguments]
    return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
