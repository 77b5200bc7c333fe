"""Splits a shell script into its commands, without running or expanding anything.

`shlex` knows neither substitutions nor here-documents, and gives up on an open quote. This reader accepts any text,
since a shell runs the lines before a mistake.
"""

import os
import re
from collections.abc import Iterator

from relay.util.structs import Struct

_BLANK = re.compile(r"(?:[ \t\r]|\\\r?\n)*(?:#[^\n]*)?")
_SEPARATOR = re.compile(r"&&|\|\||\|&|[;&|\n()]")
_REDIRECTION = re.compile(r"(?:\d{0,4}|&)(?:<<<|<<-?|>>|>\||[<>]&|<>|[<>])(?!\()")
_PLAIN = re.compile(r"[^ \t\r\n;&|()<>'\"\\$`]+|\$")
_QUOTED = re.compile(r'[^"\\$`]+|.', re.DOTALL)
_SINGLE_QUOTED = re.compile(r"'([^']*)'?|\$'((?:[^'\\]|\\.)*)'?", re.DOTALL)
_BACKTICKS = re.compile(r"`([^`]*)`?")
_ARITHMETIC = re.compile(r"\$?\(\((?:[^()$`]|\$(?!\()|\([^()]*\))*\)\)")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*\+?=")
_SCRIPT_OPTION = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*|-Command")
_KEYWORDS = ("!", "{", "if", "then", "elif", "else", "while", "until", "do")
_SHELLS = ("sh", "bash", "zsh", "dash", "ksh", "fish", "pwsh")
# These run the command that follows their options. Each is listed with its options that take a value.
_WRAPPERS = {
    **dict.fromkeys(("builtin", "command", "nocorrect", "noglob", "nohup", "setsid"), ()),
    "doas": ("-u", "-C"),
    "env": ("-u", "-C", "--unset", "--chdir"),
    "exec": ("-a",),
    "ionice": ("-c", "-n"),
    "nice": ("-n", "--adjustment"),
    "stdbuf": ("-i", "-o", "-e"),
    "sudo": ("-u", "-g", "-h", "-p", "-C", "-D", "-R", "-T", "-U", "--user", "--group"),
    "time": ("-f", "-o"),
    "timeout": ("-s", "-k", "--signal", "--kill-after"),
    "watch": ("-n", "--interval"),
    "xargs": ("-a", "-d", "-E", "-I", "-L", "-n", "-P", "-s", "--max-args", "--max-procs"),
}
# These take options of their own before a subcommand. Each is listed with those that take a value.
_WITH_SUBCOMMANDS = {
    "aws": ("--profile", "--region", "--output", "--endpoint-url"),
    "docker": ("-H", "-c", "--host", "--context", "--config"),
    "git": ("-C", "-c", "--git-dir", "--work-tree", "--namespace"),
    "helm": ("-n", "--namespace", "--kube-context", "--kubeconfig"),
    "kubectl": ("-n", "--namespace", "--context", "--kubeconfig", "--cluster"),
    "npm": ("-w", "--workspace", "--prefix"),
    "pnpm": ("-C", "-F", "--dir", "--filter"),
    "terraform": (),
}
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")
_MOST_WRAPPERS = 32


class Command(Struct):
    """One simple command, with its quotes removed."""

    words: list[str] = []
    redirections: list[tuple[str, str]] = []  # each is an operator and its target

    def forms(self) -> Iterator[list[str]]:
        """Yield its words as written, and then those of each command that they wrap."""
        words = self.words
        for _ in range(_MOST_WRAPPERS):
            if not words:
                return
            yield words
            words = _unwrapped(words)

    def innermost(self) -> list[str]:
        return [[], *self.forms()][-1]

    def texts(self) -> Iterator[str]:
        """Yield each form as one line, without its redirections and with them, and then each redirection alone."""
        redirections = [part for each in self.redirections for part in each]
        for words in list(self.forms()) or [[]]:
            yield " ".join(words)
            if redirections:
                yield " ".join([*words, *redirections])
        yield from map(" ".join, self.redirections)


class Script(Struct):
    commands: list[Command] = []  # nested ones too
    lines: list[str] = []  # the script and each nested one, with one space between tokens
    bare_lines: list[str] = []  # the same, without wrappers and redirections


def parse(text: str) -> Script:
    script = Script()
    _Reader(text, script).read_commands()
    return script


def _unwrapped(words: list[str]) -> list[str]:
    """Return the same command with one layer less, or nothing if it has none."""
    program, *rest = words
    if program in _KEYWORDS or _ASSIGNMENT.match(program):
        return rest
    if "/" in program.rstrip("/"):
        return [os.path.basename(program), *rest]
    if program == "function":
        return rest[1:]
    if program in _WITH_SUBCOMMANDS and rest and rest[0].startswith("-"):
        return [program, *_after_options(rest, _WITH_SUBCOMMANDS[program])]
    if program in _SHELLS and rest and not rest[0].startswith(("-", "+", "/dev/", "<(")):  # It runs a file.
        return rest
    if program == "find":
        return next((rest[place + 1 :] for place, word in enumerate(rest) if word in _FIND_ACTIONS), [])
    if program not in _WRAPPERS or (program == "command" and rest[:1] in (["-v"], ["-V"])):
        return []
    rest = _after_options(rest, _WRAPPERS[program])
    return rest[1:] if program == "timeout" else rest  # its duration comes first


def _after_options(words: list[str], with_value: tuple[str, ...]) -> list[str]:
    place = 0
    while place < len(words) and words[place].startswith("-"):
        place += 2 if words[place] in with_value else 1
    return words[place:]


def _inner_scripts(command: Command) -> Iterator[str]:
    """Yield the scripts that a command hands to another shell."""
    program, *rest = command.innermost() or [""]
    if program == "eval":
        yield " ".join(rest)
    elif program in _SHELLS:
        yield from (target for operator, target in command.redirections if operator == "<<<")
        for place, word in enumerate(rest):
            if _SCRIPT_OPTION.fullmatch(word):
                yield from _after_options(rest[place:], ("-o",))[:1]
                return


class _Reader:
    """Owns the position in one text. It adds what it reads to the script."""

    def __init__(self, text: str, script: Script) -> None:
        self._text = text
        self._script = script
        self._at = 0
        self._documents: list[tuple[Command, str, bool]] = []  # whose bodies begin on the next line

    def read_commands(self, *, is_nested: bool = False) -> None:
        """Read to the end of the text or, if nested, to the closing parenthesis."""
        command, depth = Command(), 0
        tokens: list[str] = []
        bare_tokens: list[str] = []
        while self._take(_BLANK) and self._at < len(self._text):
            if self._text.startswith("((", self._at) and self._take(_ARITHMETIC):  # its << begins no here-document
                continue
            if redirection := self._take(_REDIRECTION):
                tokens += self._read_redirection(command, redirection[0])
            elif separator := self._take(_SEPARATOR):
                depth += {"(": 1, ")": -1}.get(separator[0], 0)
                if is_nested and depth < 0:
                    break
                self._finish(command)
                if separator[0] == "\n":
                    self._read_documents()
                if separator[0] != "\n" or command.words:
                    tokens.append(separator[0].replace("\n", ";"))
                    bare_tokens += [*command.innermost(), tokens[-1]]
                command = Command()
            else:
                command.words.append(self._read_word())
                tokens.append(command.words[-1])
        self._finish(command)
        self._script.lines.append(" ".join(tokens))
        self._script.bare_lines.append(" ".join([*bare_tokens, *command.innermost()]))

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _skip(self, *openings: str) -> str:
        """Move past the first of these that comes next, and return it."""
        found = next((each for each in openings if self._text.startswith(each, self._at)), "")
        self._at += len(found)
        return found

    def _finish(self, command: Command) -> None:
        if command.words or command.redirections:
            self._script.commands.append(command)
        for text in _inner_scripts(command):
            _Reader(text, self._script).read_commands()

    def _read_redirection(self, command: Command, operator: str) -> tuple[str, str]:
        self._take(_BLANK)
        start = self._at
        target = self._read_word()
        command.redirections.append((operator, target))
        if operator.lstrip("0123456789") in ("<<", "<<-"):
            is_quoted = self._text[start : self._at] != target
            self._documents.append((command, target, is_quoted))
        return operator, target

    def _read_documents(self) -> None:
        """Move past any here-document. It is only data, unless a shell reads it or it holds a substitution."""
        documents, self._documents = self._documents, []
        for command, delimiter, is_quoted in documents:
            last_line = re.compile(rf"^\t*{re.escape(delimiter)}\r?$", re.MULTILINE)
            found = last_line.search(self._text, self._at)
            end, after = found.span() if found else (len(self._text), len(self._text))
            body = _Reader(self._text[self._at : end], self._script)
            self._at = after
            if (command.innermost() or [""])[0] in _SHELLS:
                body.read_commands()
            elif not is_quoted:
                body.read_quoted(closing=())

    def _read_word(self) -> str:
        parts = []
        while True:
            if substitution := self._read_substitution("$(", "<(", ">("):
                parts.append(substitution)
            elif quoted := self._take(_SINGLE_QUOTED):
                parts.append(quoted[1] or quoted[2] or "")
            elif self._skip('"'):
                parts.append(self.read_quoted(closing=('"',)))
            elif self._skip("\\\n", "\\\r\n"):
                pass
            elif self._skip("\\"):
                parts.append(self._text[self._at : self._at + 1])
                self._at += len(parts[-1])
            elif plain := self._take(_PLAIN):
                parts.append(plain[0])
            else:
                return "".join(parts)

    def read_quoted(self, closing: tuple[str, ...]) -> str:
        parts = []
        while self._at < len(self._text) and not self._skip(*closing):
            if escape := self._skip("\\\n", '\\"', "\\\\", "\\$", "\\`"):
                parts.append(escape[1].strip("\n"))
            elif substitution := self._read_substitution("$("):
                parts.append(substitution)
            elif plain := self._take(_QUOTED):
                parts.append(plain[0])
        return "".join(parts)

    def _read_substitution(self, *openings: str) -> str:
        """If a substitution comes next, add its commands to the script, and return it as written."""
        start = self._at
        if ticked := self._take(_BACKTICKS):
            _Reader(ticked[1], self._script).read_commands()
        elif self._text.startswith("$((", start) and self._take(_ARITHMETIC):
            pass
        elif self._skip(*openings):
            self.read_commands(is_nested=True)
        return self._text[start : self._at]
