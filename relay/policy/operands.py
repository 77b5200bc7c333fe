"""Tells which words of a shell command name the files that it reads or changes."""

import os
import re
from dataclasses import dataclass, field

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
