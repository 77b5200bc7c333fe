"""The git repository that a folder is in. Its remote and branch are read from git's files, which needs no process."""

import os
import re
import subprocess
from pathlib import Path

from relay.util.jsonio import Json, present

_PATIENCE_SECONDS = 0.5  # the agent's start waits for it
_MOST_LOCAL_CLONES = 4  # two folders may be each other's remote
_REMOTE = re.compile(r'^\s*\[remote "(.*)"\](?:(?!^\s*\[)[\s\S])*?^\s*url\s*=\s*"?([^"#;\r\n]+)', re.MULTILINE)
_HELPER = re.compile(r"^([\w+.-]+::)+")  # as in hg::https://host/path
_URL = re.compile(r"[\w+.-]+://(?!/)(?:.*@)?([^/:?#]+|\[[\w:]+\])(?::\d*)?/([^?#]+)")
_SCP_ADDRESS = re.compile(r"(?:[^/]*@)?([^/:@]{2,}):(?!//)([^?#]+)")
_NO_HEAD_FILE = ".invalid"  # the branch in HEAD where references are kept in a reftable


def nearest_repository(folder: str) -> str:
    """Return the root of the innermost repository that holds a folder, or "" if there is none."""
    roots = (each for each in (Path(folder), *Path(folder).parents) if os.path.exists(each / ".git"))
    return str(next(roots, ""))


def repository_root(folder: str) -> str:
    """Return the top of the checkout, or "". A home folder that is kept in git is no project."""
    if not os.path.isabs(folder) or not folder.isprintable():
        return ""
    root = nearest_repository(folder)
    return "" if root == str(Path.home()) else root


def repository_state(folder: str) -> Json:
    """Return the checkout's root, commit, branch and dirtiness, without what git cannot tell in time."""
    if not (root := repository_root(folder)):
        return {}
    changes = _git(root, "status", "--porcelain")
    state = {
        "root": root,
        "commit": _git(root, "rev-parse", "--verify", "--quiet", "HEAD"),
        "branch": branch_at(root) or _git(root, "symbolic-ref", "--short", "--quiet", "HEAD"),
        "dirty": None if changes is None else bool(changes),
    }
    return present(state)


def branch_at(root: str) -> str:
    """Return the branch that is checked out, or "" if HEAD names none."""
    _, _, branch = _read(_git_folder(root) / "HEAD").partition("ref: refs/heads/")
    return "" if branch == _NO_HEAD_FILE else branch


def repository_at(root: str) -> str:
    """Return the name that a repository's clones and worktrees share: its remote's, or else its main folder."""
    for _ in range(_MOST_LOCAL_CLONES):
        own = _git_folder(root)
        common = Path(os.path.realpath(own / _read(own / "commondir")))
        root = str(common.parent if common.name == ".git" else common)
        remotes = dict(_REMOTE.findall(_read(common / "config")))
        url = remotes.get("origin") or next(iter(remotes.values()), "")
        if name := repository_named_by(url):
            return name
        source = os.path.join(root, url.strip().removeprefix("file://"))
        if not (url and os.path.isdir(source)):
            break
        root = source
    return root


def repository_named_by(url: str) -> str:
    """Return a remote as `host/path`, which is the same over HTTPS and SSH and holds no login; "" for a folder."""
    url = _HELPER.sub("", url.strip())
    if not (found := _URL.match(url) or _SCP_ADDRESS.match(url)):
        return ""
    host, path = found.groups()
    return f"{host}/{path.strip('/')}".lower().removesuffix(".git")


def _git_folder(root: str) -> Path:
    """In a worktree or a submodule, .git is a file that names the folder. A bare repository has no .git."""
    path = Path(root, ".git")
    if named := _read(path).removeprefix("gitdir:").strip():
        return Path(root, named)
    return path if os.path.exists(path) else Path(root)


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace").replace("\0", "").strip() if path.is_file() else ""
    except OSError:
        return ""


def _git(root: str, *arguments: str) -> str | None:
    argv = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", root, *arguments]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.decode(errors="replace").strip()
