"""Protects work from a replay's tools: by a copy of what git could not bring back, or by a scratch checkout."""

import contextlib
import filecmp
import os
import re
import shlex
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from relay.model.trace import Trace
from relay.util.errors import RelayError
from relay.util.files import data_folder, make_folder, temporary_folder
from relay.util.git import repository_root
from relay.util.jsonio import string
from relay.wrapper.render import terminal
from relay.wrapper.render.terminal import one_line, plural

_PACKAGES = ("node_modules", "bower_components", ".pnpm-store", "site-packages", ".tox", ".nox")
_CACHES = ("__pycache__", ".cache", ".parcel-cache", ".turbo", ".next", ".nuxt", ".svelte-kit", ".gradle")
_SIGNS_OF_A_CACHE = ("pyvenv.cfg", "CACHEDIR.TAG", "conda-meta")
_LINK, _SUBMODULE = "120000", "160000"  # modes in git's index
_MOST_WORK = 20_000, 1000  # files, and megabytes
_MOST_IGNORED = 1000, 50  # for each thing that git ignores, which is seldom worth a long wait


class Work(NamedTuple):
    """The files of one folder that are not committed, and the repositories in it."""

    root: Path
    files: list[Path]
    linked: list[Path]  # files outside it, which a tool would change by writing to one of its links
    left_out: list[Path]  # ignored by git or linked to, and too large to copy
    repositories: list[Path]


class _Status(NamedTuple):
    changed: list[Path]  # or untracked, and each repository's .git
    ignored: list[Path]
    links: list[Path]  # that git tracks


class _Tip(NamedTuple):
    commit: str
    name: str  # of its ref, or a stash's message
    is_stashed: bool


def work_in(root: Path, *, allows_gaps: bool = False) -> Work:
    """List the uncommitted files, which outside a git repository is all of them. `root` has no link in its path."""
    changed, ignored, links = _status(root)
    if any(map(Path.cwd().is_relative_to, ignored)):  # the user works there, so it is no build's output
        changed.append(Path.cwd())
    changed = [path for path in changed if path.parent == path.parent.resolve()]  # a link may have replaced a folder
    if (files := _within(changed, *_MOST_WORK)) is None:
        most_files, megabytes = _MOST_WORK
        raise RelayError(
            f"the replay's tools could overwrite what is not committed in {root}, and that is too much to back up "
            f"(over {most_files:,} files or {megabytes:,} MB). Commit it, replay in another folder, "
            "or pass --no-backup."
        )
    left_out: list[Path] = []

    def if_small(path: Path, name: Path) -> list[Path]:
        if (found := _within([path], *_MOST_IGNORED)) is None:
            left_out.append(name)
        return found or []

    files += [file for path in ignored for file in if_small(path, path)]
    linked = [file for target, link in _links_out_of(root, [*links, *files]).items() for file in if_small(target, link)]
    if left_out and not allows_gaps:
        most_files, megabytes = _MOST_IGNORED
        raise RelayError(
            f"the replay's tools could destroy what is linked to or ignored by git in {root}, and too large to back up "
            f"(over {most_files:,} files or {megabytes} MB): {_listed(left_out, root)}. Move it away, "
            "or pass --force to back up only the rest, or --no-backup to back up nothing."
        )
    gits = dict.fromkeys(filter(_is_a_repositorys_own, [*files, *linked]))
    files, linked = ([path for path in dict.fromkeys(paths) if path not in gits] for paths in (files, linked))
    return Work(root, files, linked, left_out, [path.parent for path in gits])


def warn_of_gaps(work: Work) -> None:
    if work.left_out:
        listed = _listed(work.left_out, work.root)
        terminal.warn(f"not backed up, being large and linked to or ignored by git: {listed}.")


@contextlib.contextmanager
def backed_up(work: Work) -> Iterator[None]:
    """Back work up meanwhile. Afterwards only the copies of what changed are kept, or all if relay is killed."""
    work = work_in(work.root, allows_gaps=bool(work.left_out))  # the user may have saved more while relay was asking
    with contextlib.ExitStack() as stack:
        for repository in work.repositories:
            stack.enter_context(_bundled(repository))
        if work.files:
            stack.enter_context(_copied(work.root, work.files))
        if work.linked:
            stack.enter_context(_copied(Path(os.path.commonpath([path.parent for path in work.linked])), work.linked))
        yield


@contextlib.contextmanager
def _copied(root: Path, files: list[Path]) -> Iterator[None]:
    folder = _copy(root, files)
    terminal.say(f"{plural(len(files), 'uncommitted file')} backed up in {folder}")
    try:
        yield
    finally:
        if changed := _keep_changed(root, files, folder):
            terminal.warn(f"uncommitted work changed during the replay: {_listed(changed, root)}.")
            terminal.say("to put it back: " + shlex.join(["cp", "-RPf", f"{folder}/.", str(root)]))


@contextlib.contextmanager
def _bundled(repository: Path) -> Iterator[None]:
    """Keep the commits that no remote has in a git bundle, beside a script that brings them back."""
    staged = _staged(repository)
    tips = _tips(repository) + staged
    unpushed = ("--all", *(tip.commit for tip in tips if tip.is_stashed), "--not", "--remotes")
    if _log(repository, "-1", *unpushed) == []:
        yield
        return
    with _new_folder(repository) as folder:
        if _git(repository, "bundle", "create", str(folder / "commits.bundle"), *unpushed) is None:
            raise OSError("git cannot bundle its commits")
        restore = _write_restore_script(folder, repository, tips)
    terminal.say(f"unpushed commits and stashes backed up in {folder}")
    try:
        yield
    finally:
        held = {tip.commit for tip in _tips(repository)}
        held |= {tip.commit for tip in staged if _is_in_the_index(repository, tip)}
        moved = [tip for tip in tips if tip.commit not in held]
        if lost := [tip for tip in moved if _log(repository, "-1", tip.commit, "--not", "--all") != []]:
            _write_restore_script(folder, repository, lost)
            names = terminal.first_few([one_line(tip.name, 80) for tip in lost])
            terminal.warn(f"commits or stashes were dropped during the replay: {names}.")
            terminal.say(f"to bring them back: {restore}")
        else:
            shutil.rmtree(folder, ignore_errors=True)


def _tips(repository: Path) -> list[_Tip]:
    """List the commits that HEAD and the local refs name, and then the stashes from the oldest on."""
    local = ("--exclude=refs/remotes/*", "--exclude=refs/stash", "--all")
    named = _log(repository, "--format=%H %S", "--no-walk", *local) or []
    stashed = _log(repository, "--format=%H %gs", "--walk-reflogs", "refs/stash") or []
    tips = [_Tip(*line.partition(" ")[::2], is_stashed=False) for line in named]
    return tips + [_Tip(*line.partition(" ")[::2], is_stashed=True) for line in reversed(stashed)]


def _staged(repository: Path) -> list[_Tip]:
    """Make a stash that no ref names, if a staged version is in neither a commit nor its file."""
    lines = _git(repository, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=no") or []
    commits = _git(repository, "stash", "create") if any(" " not in line[:2] for line in lines) else None
    return [_Tip(commit.strip(), "staged changes", is_stashed=True) for commit in commits or ()]


def _is_in_the_index(repository: Path, stash: _Tip) -> bool:
    return _git(repository, "diff-index", "--cached", "--quiet", f"{stash.commit}^2") is not None


def _write_restore_script(folder: Path, repository: Path, tips: list[_Tip]) -> str:
    """Write a script that only adds stashes and branches, and return the command that runs it."""
    steps = [["init", "-q"], ["bundle", "unbundle", str(folder / "commits.bundle")]]  # the repository may be gone
    for commit, name, is_stashed in tips:
        branch = f"recovered/{name.removeprefix('refs/heads/')}-{commit[:7]}"
        steps.append(["stash", "store", "-m", name, commit] if is_stashed else ["branch", "-f", branch, commit])
    lines = [["set", "-e"], ["mkdir", "-p", str(repository)], ["cd", str(repository)]]
    lines += [["git", *step] for step in steps]
    (script := folder / "restore.sh").write_bytes(os.fsencode("".join(shlex.join(line) + "\n" for line in lines)))
    return shlex.join(["sh", str(script)])


def _status(root: Path) -> _Status:
    """Ask git what has changed, in submodules too. Where it cannot tell, the whole folder counts as changed."""
    options = ("--no-renames", "--ignored", "--untracked-files=normal", "--ignore-submodules=all")
    lines = _git(root, "status", "--porcelain", "-z", *options) if (root / ".git").exists() else None
    if lines is None or (index := _git(root, "ls-files", "-v", "--stage", "-z")) is None:
        return _Status([root], [], [])
    status = _Status([root / ".git"], [], [])
    for line in lines:
        (status.ignored if line.startswith("!!") else status.changed).append(root / line[3:])
    for line in index:
        tag, mode, _ = line.split(" ", 2)
        name = line.partition("\t")[2]
        if mode == _SUBMODULE and not (root / name).is_symlink():
            for ours, its in zip(status, _status(root / name), strict=True):
                ours.extend(its)
        elif tag != "H":  # git was told to overlook its changes
            status.changed.append(root / name)
        elif mode == _LINK:
            status.links.append(root / name)
    return status


def _links_out_of(root: Path, paths: Iterable[Path]) -> dict[Path, Path]:
    """Map each place outside `root` that can be written to a link that leads there."""
    links = {Path(os.path.realpath(path)): path for path in paths if os.path.islink(path)}
    return {
        place: link for place, link in links.items() if not place.is_relative_to(root) and os.access(place, os.W_OK)
    }


def _git(folder: Path | str, *arguments: str) -> list[str] | None:
    """Run git without the repository's own programs. Return the entries that -z gives, or None if it fails."""
    argv = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null"]
    if not shutil.which("git"):
        return None
    done = subprocess.run([*argv, "-C", folder, *arguments], stdin=subprocess.DEVNULL, capture_output=True)
    return None if done.returncode else list(filter(None, os.fsdecode(done.stdout).split("\0")))


def _log(repository: Path, *arguments: str) -> list[str] | None:
    return _git(repository, "log", "-z", "--no-show-signature", "--format=%H", *arguments, "--")


def _is_a_repositorys_own(path: Path) -> bool:
    """Tell whether it is a .git that git can read. Any other is backed up as plain files."""
    return path.name == ".git" and _git(path.parent, "rev-parse") is not None


def _within(paths: Iterable[Path], most_files: int, megabytes: int) -> list[Path] | None:
    """List the files, links and each .git at or under these paths. Return None as soon as they exceed a limit."""
    files, size, unvisited, own_data = [], 0, list(paths), data_folder().resolve()
    while unvisited:
        path = unvisited.pop()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            found = path.lstat()
            if stat.S_ISLNK(found.st_mode) or (stat.S_ISREG(found.st_mode) and os.access(path, os.R_OK)):
                files.append(path)
                size += found.st_size
            elif _is_a_repositorys_own(path):
                files.append(path)
            elif stat.S_ISDIR(found.st_mode) and path != own_data and not _can_be_made_again(path):
                unvisited += path.iterdir()
        if len(files) > most_files or size > megabytes * 1e6:
            return None
    return files


def _can_be_made_again(folder: Path) -> bool:
    if folder == Path.cwd() or folder in Path.cwd().parents:  # a project may be its own virtual environment
        return False
    return folder.name in _PACKAGES + _CACHES or any((folder / sign).exists() for sign in _SIGNS_OF_A_CACHE)


def _copy(root: Path, files: list[Path]) -> Path:
    with _new_folder(root) as folder:
        for path in files:
            copy = folder / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                shutil.copy2(path, copy, follow_symlinks=False)
    return folder


@contextlib.contextmanager
def _new_folder(root: Path) -> Iterator[Path]:
    """Make a folder for a backup of `root`. If it cannot be filled, remove it and refuse the replay."""
    folder = None
    try:
        make_folder(backups := data_folder() / "backups")
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=backups))
        yield folder.resolve()
    except OSError as error:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        raise RelayError(
            f"cannot back up the work in {root}: {error}. Commit and push it, or pass --no-backup."
        ) from None


def _keep_changed(root: Path, files: list[Path], folder: Path) -> list[Path]:
    changed = []
    for path in files:
        copy = folder / path.relative_to(root)
        if _is_same(path, copy):
            copy.unlink()
        elif os.path.lexists(copy):
            changed.append(path)
    for inner, _, _ in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):  # it is not empty
            os.rmdir(inner)
    return changed


def _is_same(path: Path, copy: Path) -> bool:
    try:
        if path.is_symlink() or copy.is_symlink():
            return path.readlink() == copy.readlink()
        return filecmp.cmp(path, copy, shallow=False)
    except OSError:
        return False


def _listed(paths: list[Path], root: Path) -> str:
    return terminal.first_few([one_line(str(path.relative_to(root)), 80) for path in sorted(paths)])


@contextlib.contextmanager
def scratch_checkout(trace: Trace) -> Iterator[None]:
    """Work meanwhile in a clone of the recorded commit, so that the repository itself is only read."""
    commit = string(trace.git.get("commit"))
    if not re.fullmatch(r"[0-9a-f]{7,64}", commit):
        raise RelayError(
            "--scratch needs the session's commit, and none was recorded. Replay it in a copy of your own."
        )
    roots = filter(None, map(repository_root, (os.getcwd(), trace.project)))
    origin = next((root for root in roots if _git(root, "cat-file", "-e", f"{commit}^{{commit}}") is not None), None)
    if origin is None:
        raise RelayError(f"no repository here has the commit {commit[:12]}. Run this in one that does, or fetch it.")
    if trace.git.get("dirty"):
        terminal.warn("the recorded tree had changes that were not committed, and the checkout lacks them.")
    before = os.getcwd()
    with temporary_folder("relay-scratch-") as temporary:
        root = temporary / "project"
        if (
            _git(temporary, "clone", "--no-checkout", "--shared", origin, str(root)) is None
            or _git(root, "checkout", "--detach", commit) is None
            or _git(root, "remote", "remove", "origin") is None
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
