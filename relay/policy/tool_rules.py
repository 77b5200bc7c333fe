"""Finds which rule, if any, denies a tool call, by its name, its command, its URLs or the files that it names."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import islice, product
from typing import Any

from relay.model.messages import ToolRequest
from relay.net.addresses import host_and_port
from relay.spec.adapter import Adapter
from relay.spec.policy import EDIT, GLOB, GREP, READ, SHELL, Selector, Subject, ToolRule
from relay.util import shell
from relay.util.git import nearest_repository
from relay.util.jsonio import as_text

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

_STAR = "\0"  # It stands for an escaped *, whose backslash the shell's reader would drop.
_OPEN_END = re.compile(r"(=|\w/)\Z")  # No word ends here, as in `dd if=:*`.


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
        return operands
    if program in _CHANGE_THE_LAST_OPERAND and operands:
        *sources, target = operands
        return [target, *(os.path.join(target, os.path.basename(each)) for each in sources)]
    if program == "git restore" and ("--staged" not in arguments or "--worktree" in arguments):
        return operands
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

    def add_named_in(self, script: shell.Script) -> None:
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
        program, *arguments = words
        if program in ("cd", "pushd"):
            target = next((word for word in arguments if not word.startswith("-")), "~")
            self._folders = [*self._folders, _absolute(target, self._folders[-1])][-_MOST_FOLDERS:]
            return
        if program == "git" and arguments:
            program = f"git {arguments.pop(0)}"
        if program == "find":
            arguments = _without_exclusions(arguments)
        operands, values = _split(program, arguments)
        if program in _TAKE_A_PATTERN_FIRST and not any(map(_PATTERN_OPTION.match, arguments)):
            operands = operands[1:]
        self.add_written(_written(program, arguments, operands))
        self.add_written(value for option, value in values if option in _OUTPUT_OPTIONS.get(program, ()))
        named = [*operands, *(value for _, value in values if not value.startswith("!"))]
        if program in _TAKE_ONLY_FILES:
            self.add_read(named)
        elif program == "git show":
            self.add_read(word.rpartition(":")[2] for word in operands)  # as in HEAD:.env
        elif program not in _SHOW_NO_CONTENT:  # An unknown program may read these, if they are files at all.
            self.add_read(filter(self._is_a_path, (word.removeprefix("@") for word in named)))  # as in curl -d @.env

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


def _matches_a_file(pattern: str, files: set[str], folders: Sequence[str]) -> bool:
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


def rule_against(tool: ToolRequest, rules: Sequence[ToolRule], adapter: Adapter, folder: str) -> ToolRule | None:
    """Return the first rule that denies a tool call. `folder` is where the agent works."""
    call = _Call(tool, adapter, folder)
    for rule in rules:
        is_selected = any(call.is_selected_by(selector, rule.folder) for selector in rule.selectors)
        if is_selected and (rule.arguments is None or any(map(rule.arguments.search, call.texts()))):
            return rule
    return None


class _Call:
    """Owns what is worked out about one tool call, so that many rules read its commands once."""

    def __init__(self, tool: ToolRequest, adapter: Adapter, folder: str) -> None:
        self._tool = tool
        self._name = tool.name.lower()
        self._targets = adapter.targets(tool)
        self._folder = folder

    def is_selected_by(self, selector: Selector, launch_folder: str) -> bool:
        pattern, targets = selector.pattern, self._targets
        if selector.subject in (Subject.FILE_READ, Subject.FILE_WRITTEN):
            # A file that may not be read may not be changed either.
            files = self._files.written | (self._files.read if selector.subject is Subject.FILE_READ else set())
            return _matches_a_file(pattern, files, [self._folder, launch_folder])
        if not any(map(selector.covers, (self._name, *targets.other_names))):
            return False
        match selector.subject:
            case Subject.COMMAND:
                return any(_runs(pattern, script) for script in self._scripts)
            case Subject.DOMAIN:
                return any(_is_in_domain(url, pattern) for url in targets.urls)
            case Subject.NAME:
                return any(_fits(name.lower().removeprefix("/"), pattern.lower()) for name in targets.names)
            case Subject.PARAMETER:
                value = self._tool.arguments.get(selector.parameter)
                return isinstance(value, str | int | float) and _fits(as_text(value), pattern)
        return True

    def texts(self) -> Iterator[str]:
        """Yield everything that a rule's `arguments` is searched for in."""
        yield from _strings_in(self._tool.arguments)
        yield as_text(self._tool.arguments)
        for script in self._scripts:
            yield from script.lines
            for command in script.commands:
                yield from command.texts()

    @cached_property
    def _scripts(self) -> list[shell.Script]:
        return [shell.parse(each) for each in self._targets.commands] if self._name in SHELL else []

    @cached_property
    def _files(self) -> Files:
        files, targets = Files(self._folder, self._targets.folder), self._targets
        if self._name in EDIT:
            files.add_written(targets.paths)
        elif any(self._name in kind for kind in (READ, GREP, GLOB)):
            files.add_read(targets.paths)
        if self._name in EDIT or self._name in SHELL:
            files.add_written(targets.patched)
        for script in self._scripts:
            files.add_named_in(script)
        return files


def _strings_in(arguments: Any) -> Iterator[str]:
    """Yield each string by itself, and the strings of each list joined, as for a command's words."""
    values = [arguments]
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            values += value.values()
        elif isinstance(value, list):
            values += value
            yield " ".join(each for each in value if isinstance(each, str))


def _globs(pattern: str) -> list[str]:
    """Return the globs that a rule's pattern stands for. Only * is special in it, and `ls *` also fits a bare `ls`."""
    glob = re.sub(r"[\[?]", r"[\g<0>]", pattern).replace(_STAR, "[*]")
    if not glob.endswith(":*"):
        return [glob, glob.removesuffix(" *")]
    prefix = glob.removesuffix(":*").rstrip()
    if _OPEN_END.search(prefix):
        return [f"{prefix}*"]
    return [prefix, f"{prefix} *", glob]  # The last is for a name such as `db:drop`.


def _fits(text: str, pattern: str) -> bool:
    return any(fnmatchcase(text, glob) for glob in _globs(pattern))


def _runs(pattern: str, script: shell.Script) -> bool:
    """Tell whether a script runs a command. The pattern is parsed too, so its quotes and spaces do not matter."""
    wanted = shell.parse(pattern.replace("\\*", _STAR))
    line = wanted.lines[-1]
    if any(_fits(text, line) for command in script.commands for text in command.texts()):
        return True
    if len(wanted.commands) == 1:
        return False
    # A pattern such as `curl * | sh` spans commands, so it may lie between any two separators.
    spans = [f"*[;&|(] {glob} [;&|)]*" for glob in _globs(line)]
    return any(fnmatchcase(f"; {each} ;", span) for each in (*script.lines, *script.bare_lines) for span in spans)


def _is_in_domain(url: str, pattern: str) -> bool:
    """A leading * stands for any number of labels, and any other * for part of one."""
    host, _ = host_and_port(url if "://" in url else f"https://{url}") or ("", 0)
    labels, wanted = host.lower().rstrip(".").split("."), pattern.split(".")
    if wanted[0] == "*":
        labels = labels[-len(wanted) :]
    return len(labels) == len(wanted) and all(map(fnmatchcase, labels, wanted))
