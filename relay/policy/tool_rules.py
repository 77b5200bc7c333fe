"""Finds which rule, if any, denies a tool call."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from relay.model.messages import ToolRequest
from relay.net.addresses import host_and_port
from relay.policy.file_rules import Files, matches_a_file
from relay.spec.adapter import Adapter
from relay.spec.policy import EDIT, GLOB, GREP, READ, SHELL, Selector, Subject, ToolRule
from relay.util import shell
from relay.util.jsonio import as_text

_STAR = "\0"  # It stands for an escaped *, whose backslash the shell's reader would drop.
_OPEN_END = re.compile(r"(=|\w/)\Z")  # No word ends here, as in `dd if=:*`.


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
            return matches_a_file(pattern, files, [self._folder, launch_folder])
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
    """The pattern is read as a script too, so that its quotes and spaces count as little as the command's."""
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
