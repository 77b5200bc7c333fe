"""The files that a tool call names, and whether a rule's path pattern covers one of them."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice, product

from relay.policy.operands import operands_of
from relay.util.shell import Script

_HOME = re.compile(r"\$HOME\b|\$\{HOME\}")
_DESCRIPTOR = re.compile(r"\d+|-")  # as in 2>&1
_BRACES = re.compile(r"\{([^{},]*,[^{}]*)\}")
_MOST_MATCHES = 1000  # of one wildcard, since the agent waits for the answer
_MOST_FOLDERS = 8
_MOST_ALTERNATIVES = 64


class Files:
    """Owns the absolute paths that one tool call reads or writes: as given, and with links followed."""

    def __init__(self, folder: str, subfolder: str) -> None:
        self.read: set[str] = set()
        self.written: set[str] = set()
        # A `cd` may fail, or end with its subshell, so a path is taken to start from each folder that it may.
        self._folders = [_absolute(subfolder, folder or os.getcwd())]

    def add_read(self, paths: Iterable[str]) -> None:
        self.read.update(self._resolved(paths))

    def add_written(self, paths: Iterable[str]) -> None:
        self.written.update(self._resolved(paths))

    def add_named_in(self, script: Script) -> None:
        for command in script.commands:
            for operator, target in command.redirections:
                if operator.endswith("&") and _DESCRIPTOR.fullmatch(target):
                    continue
                if ">" in operator:
                    self.add_written([target])
                elif "<<" not in operator:
                    self.add_read([target])
            forms = list(command.forms())
            # What `find` finds is read by the command that it runs.
            for words in (*(each for each in forms[:-1] if each[0] == "find"), *forms[-1:]):
                self._add_operands(words)

    def _add_operands(self, words: list[str]) -> None:
        if words[0] in ("cd", "pushd"):
            target = next((word for word in words[1:] if not word.startswith("-")), "~")
            self._folders = [*self._folders, _absolute(target, self._folders[-1])][-_MOST_FOLDERS:]
            return
        operands = operands_of(words)
        self.add_read([*operands.read, *filter(self._is_a_path, operands.unsure)])
        self.add_written(operands.written)

    def _is_a_path(self, word: str) -> bool:
        """Neither a commit's message nor the last word of `npm run build` is one, even beside a folder `build`."""
        if word.startswith((".", "/", "~", "$HOME", "${HOME}")):
            return True
        exists = os.path.exists if "/" in word else os.path.isfile
        return any(map(exists, self._resolved([word])))

    def _resolved(self, paths: Iterable[str]) -> Iterator[str]:
        for path in paths:
            if not (path and path.isprintable() and len(path) < 4096):  # it is some other text
                continue
            for folder, alternative in product(self._folders, _alternatives(path)):
                whole = _absolute(alternative, folder)
                for each in (whole, *islice(glob.iglob(whole), _MOST_MATCHES)):
                    yield from (each, os.path.realpath(each))


def matches_a_file(pattern: str, files: set[str], folders: Sequence[str]) -> bool:
    """Match as in .gitignore. `folders` are those from which a relative pattern may start."""
    if not files:
        return False
    pattern = re.sub(r"\\(.)", lambda found: glob.escape(found[1]), pattern)
    patterns = _alternatives(_HOME.sub("~", pattern))
    wanted = [_parts(whole) for each in patterns for whole in _absolute_patterns(each, folders)]
    return any(_is_within(_parts(file), each) for file in files for each in wanted)


def _alternatives(path: str) -> list[str]:
    """Expand braces as a shell does, so that `*.{pem,key}` stands for two paths."""
    paths = [path]
    for each in paths:
        if len(paths) < _MOST_ALTERNATIVES and (found := _BRACES.search(each)):
            paths += (each[: found.start()] + choice + each[found.end() :] for choice in found[1].split(","))
    return paths


def _absolute(path: str, folder: str) -> str:
    return os.path.normpath(os.path.join(folder, os.path.expanduser(_HOME.sub("~", path))))


def _absolute_patterns(pattern: str, folders: Sequence[str]) -> Iterator[str]:
    projects = [*filter(None, folders)] or [os.getcwd()]
    projects += filter(None, map(_repository_of, projects[:]))
    if pattern.startswith("//"):
        starts = ["/"]
    elif pattern.partition("/")[0] == "~":
        starts, pattern = [os.path.expanduser("~")], pattern[1:]
    elif pattern.startswith("/"):  # Claude Code means the project by this, and most people mean the root
        starts = ["/", *projects]
    else:
        starts, pattern = projects, pattern.removeprefix("./")
        if "/" not in pattern.removesuffix("/**").rstrip("/"):
            pattern = f"**/{pattern}"
    for start in starts:
        whole = os.path.normpath(os.path.join(glob.escape(start), pattern.lstrip("/")))
        yield whole
        yield os.path.realpath(whole)


def _repository_of(folder: str) -> str:
    """An agent that has changed into a subfolder still works in the same project."""
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == (folder := os.path.dirname(folder)):
            return ""
    return folder


def _parts(path: str) -> list[str]:
    """macOS may spell an accented letter as two characters."""
    return [part for part in unicodedata.normalize("NFC", path).split("/") if part]


def _is_within(path: list[str], pattern: list[str]) -> bool:
    """Whether the pattern matches the path, or a folder that holds it."""
    depths = {0}  # how many parts of the path the pattern may have used so far
    for wanted in pattern:
        if wanted == "**" and depths:
            depths = set(range(min(depths), len(path) + 1))
        else:
            depths = {depth + 1 for depth in depths if depth < len(path) and fnmatchcase(path[depth], wanted)}
    return bool(depths)
