"""Finds the files that a tool call or its shell command names, and matches a rule's path pattern against them."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice, product

from relay.util.git import nearest_repository
from relay.util.shell import Script

_SHOW_NO_CONTENT = (
    *("echo", "printf", "ls", "stat", "test", "[", "[[", "basename", "dirname", "realpath", "which", "export"),
    *("du", "tree", "git check-ignore", "git ls-files", "git status"),
)
_TAKE_A_PATTERN_FIRST = ("grep", "egrep", "fgrep", "rg", "git grep", "sed", "awk", "jq", "yq")
_TAKE_ONLY_FILES = (
    *_TAKE_A_PATTERN_FIRST,
    *("cat", "head", "tail", "less", "more", "nl", "sort", "cut", "diff", "strings", "base64", "xxd", "od"),
    *("source", ".", "cp", "rsync", "scp", "tar", "zip", "find", "git diff"),
)
_CHANGE_EVERY_OPERAND = (
    *("rm", "rmdir", "unlink", "mv", "tee", "touch", "truncate", "mkdir", "chmod", "chown", "shred"),
    *("git rm", "git mv"),
)
_CHANGE_THE_LAST_OPERAND = ("cp", "ln", "install", "rsync")
_IN_PLACE = {"sed": re.compile(r"-[a-zA-Z]*i|--in-place"), "perl": re.compile(r"-[0-9anplw]*i")}
_PATTERN_OPTION = re.compile(r"-[ef]|--(regexp|expression|file)\b")

# The values of these options are texts, or files to leave out.
_COMMON_TEXT_OPTIONS = ("--exclude", "--exclude-dir", "--ignore", "--ignore-pattern", "--message", "--grep")
_SEARCH_TEXT_OPTIONS = ("-e", "--regexp", "-A", "-B", "-C", "-m")
_TEXT_OPTIONS = {
    **dict.fromkeys(("grep", "egrep", "fgrep", "git grep"), _SEARCH_TEXT_OPTIONS),
    "rg": (*_SEARCH_TEXT_OPTIONS, "-t", "--type"),
    "sed": ("-e", "--expression"),
    "awk": ("-F", "-v"),
    "git commit": ("-m", "-am"),
    "git log": ("-S", "-G"),
}
_FILTER_OPTIONS = ("--include", "--glob", "-g")
_OUTPUT_OPTIONS = {"curl": ("-o", "--output"), "wget": ("-O", "--output-document"), "dd": ("of",)}

_HOME = re.compile(r"\$HOME\b|\$\{HOME\}")
_DESCRIPTOR = re.compile(r"\d+|-")  # as in 2>&1
_BRACES = re.compile(r"\{([^{},]*,[^{}]*)\}")
_MOST_MATCHES = 1000  # of one wildcard, since the agent waits for the answer
_MOST_FOLDERS = 8
_MOST_ALTERNATIVES = 64


@dataclass
class Operands:
    """The files that one command names."""

    read: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    unsure: list[str] = field(default_factory=list)  # An unknown program may read these, if they are files at all.


def operands_of(words: list[str]) -> Operands:
    program, *arguments = words
    if program == "git" and arguments:
        program = f"git {arguments.pop(0)}"
    if program == "find":
        arguments = _without_exclusions(arguments)
    operands, values = _split(program, arguments)
    if program in _TAKE_A_PATTERN_FIRST and not any(map(_PATTERN_OPTION.match, arguments)):
        operands = operands[1:]
    found = Operands(written=_written(program, arguments, operands))
    found.written += (value for option, value in values if option in _OUTPUT_OPTIONS.get(program, ()))
    named = [*operands, *(value for _, value in values if not value.startswith("!"))]
    if program in _TAKE_ONLY_FILES:
        found.read = named
    elif program == "git show":
        found.read = [word.rpartition(":")[2] for word in operands]  # as in HEAD:.env
    elif program not in _SHOW_NO_CONTENT:
        found.unsure = [word.removeprefix("@") for word in named]  # as in curl -d @.env
    return found


def _split(program: str, arguments: list[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the operands, and the options whose values may be files, as in `--env-file=.env`."""
    text_options = (*_COMMON_TEXT_OPTIONS, *_TEXT_OPTIONS.get(program, ()))
    with_value = (*text_options, *_FILTER_OPTIONS, *_OUTPUT_OPTIONS.get(program, ()))
    operands, values = [], []
    words = iter(arguments)
    for word in words:
        option, equals, value = word.partition("=")
        if word in with_value:
            values.append((word, next(words, "")))
        elif equals and (word.startswith("-") or program not in _TAKE_ONLY_FILES):
            values.append((option, value))
        if word and not word.startswith("-"):
            operands.append(word)
    return operands, [(option, value) for option, value in values if option not in text_options]


def _without_exclusions(arguments: list[str]) -> list[str]:
    """Leave out what `find` is told to skip, as in `-not -name X` and `-path X -prune`."""
    skipped = {place + 2 for place, word in enumerate(arguments) if word in ("-not", "!")}
    skipped |= {place - 1 for place, word in enumerate(arguments) if word == "-prune"}
    return [word for place, word in enumerate(arguments) if place not in skipped]


def _written(program: str, arguments: list[str], operands: list[str]) -> list[str]:
    is_in_place = program in _IN_PLACE and any(map(_IN_PLACE[program].match, arguments))
    if program in _CHANGE_EVERY_OPERAND or is_in_place:
        return [*operands]
    if program in _CHANGE_THE_LAST_OPERAND and operands:
        *sources, target = operands
        return [target, *(os.path.join(target, os.path.basename(each)) for each in sources)]
    if program == "git restore" and ("--staged" not in arguments or "--worktree" in arguments):
        return [*operands]
    if program == "git checkout" and "--" in arguments:
        return arguments[arguments.index("--") + 1 :]
    return []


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
        """Tell whether a word is a path. Neither a commit's message nor the `build` of `npm run build` is one."""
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
    projects += filter(None, map(nearest_repository, projects[:]))  # the agent may have changed into a subfolder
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


def _parts(path: str) -> list[str]:
    """Split a path into normalised names, since macOS may spell an accented letter as two characters."""
    return [part for part in unicodedata.normalize("NFC", path).split("/") if part]


def _is_within(path: list[str], pattern: list[str]) -> bool:
    """Tell whether the pattern matches the path, or a folder that holds it."""
    depths = {0}  # how many parts of the path the pattern may have used so far
    for wanted in pattern:
        if wanted == "**" and depths:
            depths = set(range(min(depths), len(path) + 1))
        else:
            depths = {depth + 1 for depth in depths if depth < len(path) and fnmatchcase(path[depth], wanted)}
    return bool(depths)
