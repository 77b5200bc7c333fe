"""Describes the policy in force: what the user has asked relay to stop, deny or rewrite.

A tool rule is written with the names of tools, or in the notation of Claude Code's permission rules.
"""

import os
import re
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import NamedTuple

from relay.util.jsonio import Json
from relay.util.structs import Struct

MCP = "mcp__"
OBSERVE = "observe"
_SELECTOR = re.compile(r"\s*([\w*.:/-]+)\s*(?:\((.*?)\)\s*)?(?:\|(?=\s*[\w*.:/-]+\s*(?:[(|]|\Z))|\Z)", re.DOTALL)
_PARAMETER = re.compile(r"(\w+)\s*:\s*(.+)", re.DOTALL)
_SHELL_PARAMETER = re.compile(
    r"(run_in_background|is_background|background|dangerouslyDisableSandbox|description)\s*:|timeout\s*:\s*\d"
)
_MAIN_PARAMETER = re.compile(r"(command|file_path|notebook_path|path|url)\s*:(?!\*\Z)")
_CMDLET = re.compile(r"[A-Za-z]+-[A-Za-z*]+(?:[ :]|\Z)")
_FORMS = "Bash(git push *), Read(./.env), Edit(docs/**), WebFetch(domain:example.com) or Agent(Explore)"

RUN, DAEMON, SESSION, DAY = SCOPES = ("run", "daemon", "session", "day")
COST, TOKENS, CALLS = MEASURES = ("cost", "tokens", "calls")


class Kind(Struct, frozen=True):
    """The tools that do one job in different agents."""

    names: tuple[str, ...]  # a rule that gives one of these covers the whole kind
    others: tuple[str, ...] = ()  # a rule that gives one of these covers only that tool

    def __contains__(self, tool: str) -> bool:
        return tool in self.names or tool in self.others


SHELL = Kind(
    ("bash", "shell", "terminal", "run_shell_command", "exec_command", "shell_command", "exec"),
    ("monitor", "powershell", "process", "execute_code", "write_stdin", "mcp__workspace__bash"),
)
READ = Kind(("read", "read_file"), ("read_many_files", "view_image", "notebookread"))
WRITE = Kind(("write", "write_file"), ("apply_patch", "patch"))
EDIT = Kind(("edit", "replace", "patch", "apply_patch"), (*WRITE.names, "multiedit", "notebookedit"))
GREP = Kind(("grep", "grep_search", "search_files"), ("search_file_content",))
GLOB = Kind(("glob",), ("search_files", "list_directory", "list", "ls"))
FETCH = Kind(("webfetch", "web_fetch", "web_extract"), ("browser_navigate", "mcp__workspace__web_fetch"))
SEARCH = Kind(("websearch", "web_search", "google_web_search"))
AGENT = Kind(("agent", "task", "spawn_agent", "invoke_agent", "delegate_task"))
SKILL = Kind(("skill", "activate_skill", "skill_view"))
KINDS = (SHELL, READ, WRITE, EDIT, GREP, GLOB, FETCH, SEARCH, AGENT, SKILL)


class Subject(Enum):
    """Says what the pattern in a rule's parentheses is compared with."""

    NOTHING = auto()
    COMMAND = auto()
    FILE_READ = auto()
    FILE_WRITTEN = auto()
    DOMAIN = auto()
    NAME = auto()  # of a subagent or a skill
    PARAMETER = auto()


class Selector(NamedTuple):
    """One of the alternatives in a rule's `tool`."""

    name: str  # in lower case, with * for any text
    subject: Subject = Subject.NOTHING
    pattern: str = ""
    parameter: str = ""

    def covers(self, tool: str) -> bool:
        """Tell whether the selector names this tool, or another agent's tool for the same job."""
        tool = tool.lower()
        plain = tool.rpartition(".")[2]  # without a namespace
        if fnmatchcase(tool, self.name) or any(self.name in kind.names and plain in kind for kind in KINDS):
            return True
        if not self.name.startswith(MCP):
            return False
        is_server = "__" not in self.name.removeprefix(MCP)
        patterns = [self.name, f"{self.name}__*"] if is_server else [self.name]
        if not tool.startswith(MCP):  # some agents put one underscore between the parts
            patterns = [each.replace("__", "_") for each in patterns]
        return any(fnmatchcase(tool.replace("-", "_"), each.replace("-", "_")) for each in patterns)


def selectors_of(text: str) -> tuple[Selector, ...]:
    """Read a rule's `tool`. Raise ValueError, with the cause and the mend, for one that could never match."""
    selectors, place = [], 0
    while place < len(text):
        if not (found := _SELECTOR.match(text, place)):
            raise ValueError(f"Write names with | between them and * for any text, or a form such as {_FORMS}.")
        selectors.append(_selector(found[1], found[2]))
        place = found.end()
    return tuple(selectors)


def likely_meant(selector: Selector) -> str:
    """Return the well-known tool of which a selector's name seems a misspelling, or nothing."""
    import difflib

    if "*" in selector.name or any(selector.name in kind for kind in KINDS):
        return ""
    names = [name for kind in KINDS for name in kind.names if abs(len(name) - len(selector.name)) <= 1]
    return "".join(difflib.get_close_matches(selector.name, names, 1, cutoff=0.75))


def _selector(written: str, specifier: str | None) -> Selector:
    name = written.lower().replace(".*", "*")  # Claude Code's hook matchers are regular expressions
    if specifier is None or (specifier := specifier.strip()) == "*":
        return Selector(name)
    if not specifier.removesuffix(":*"):
        raise ValueError(f"To deny every call, write {written} without parentheses.")
    if re.search(r"\)\s*[,;]?\s*[A-Z]\w+\(", specifier):
        raise ValueError("Put | between two rules, or give each its own entry.")
    if _MAIN_PARAMETER.match(specifier) and not name.startswith(MCP):
        raise ValueError(f"Leave out the parameter's name, as in {_FORMS}.")
    if name in SHELL and not _SHELL_PARAMETER.match(specifier):
        return _command_selector(name, specifier)
    if name in FETCH:
        return _domain_selector(name, specifier)
    if name in SKILL:
        return Selector(name, Subject.NAME, specifier.removeprefix("skill:").strip().removeprefix("/"))
    takes_a_path = any(name in kind for kind in (READ, GREP, GLOB, EDIT))
    if takes_a_path and specifier.endswith(":*"):  # People carry this ending over from their rules for commands.
        return _path_selector(name, specifier.removesuffix(":*") + "*")
    if parameter := _PARAMETER.fullmatch(specifier):
        return Selector(name, Subject.PARAMETER, parameter[2], parameter[1])
    if name in AGENT:
        return Selector(name, Subject.NAME, specifier)
    if takes_a_path:
        return _path_selector(name, specifier)
    raise ValueError(f"For {written}, write {written}(parameter:value), or match its text with arguments.")


def _command_selector(name: str, specifier: str) -> Selector:
    pattern = re.sub(r"\\([()])", r"\1", specifier)  # Claude Code escapes parentheses when it saves a rule.
    if name == "run_shell_command" and "*" not in pattern:  # In Gemini CLI's settings, this form is a prefix.
        pattern += " *"
    if re.search(r":\*[ |]", pattern):
        raise ValueError(":* counts only at the end of a command. Elsewhere write a space and *.")
    if re.match(r"[\w-]+:(?!\*\Z)", pattern):
        raise ValueError("Put a space after the program, and no colon, as in Bash(git push *).")
    if pattern.startswith("^"):
        raise ValueError("Only * is special here. Put a regular expression in arguments.")
    if name == "powershell" and _CMDLET.match(pattern):
        raise ValueError(
            "relay does not know a cmdlet's aliases. List them in arguments, such as '(?i)Remove-Item|rm'."
        )
    return Selector(name, Subject.COMMAND, pattern)


def _domain_selector(name: str, specifier: str) -> Selector:
    if not (found := re.fullmatch(r"domain\s*:\s*([\w*.-]+)", specifier)):
        raise ValueError("Give a host alone, as in WebFetch(domain:example.com), or match a URL with arguments.")
    return Selector(name, Subject.DOMAIN, found[1].lower().rstrip("."))


def _path_selector(name: str, specifier: str) -> Selector:
    if specifier.startswith("!"):
        raise ValueError("One rule cannot make an exception to another. Remove it, and narrow the other rule.")
    if re.search(r"\||, |\A[\"']", specifier):
        raise ValueError("Give one path, without quotes, and each other path a rule of its own.")
    if "\\" in re.sub(r"\\[][*?!# ()]", "", specifier):
        raise ValueError("In a path, write / for a backslash.")
    return Selector(name, Subject.FILE_WRITTEN if name in EDIT else Subject.FILE_READ, specifier)


class Limit(NamedTuple):
    scope: str
    measure: str
    most: float

    @property
    def key(self) -> str:
        return f"policy.{self.scope}.max_{self.measure}"

    def spelled(self, amount: float) -> str:
        if self.measure != COST:
            return f"{amount:,.0f}"
        return f"${amount:,.2f}" if round(amount, 2) == round(amount, 4) or amount >= 1 else f"${amount:.4f}"


class ToolRule(NamedTuple):
    tool: str  # as it was written
    selectors: tuple[Selector, ...]
    arguments: re.Pattern[str] | None
    reason: str
    folder: str  # of the launch, from which a relative path may start. A daemon has none.


class Policy(Struct, frozen=True):
    limits: tuple[Limit, ...] = ()
    max_repeats: int | None = None
    tool_rules: tuple[ToolRule, ...] = ()
    adds_cache_markers: bool = False
    only_observes: bool = False
    fails_closed: bool = True

    def __bool__(self) -> bool:
        return self.may_stop or bool(self.tool_rules) or self.adds_cache_markers

    @property
    def may_stop(self) -> bool:
        return bool(self.limits or self.max_repeats)

    @property
    def failure_mode(self) -> str:
        """Return how a hook that gets no reply is to fail: "open", "closed", or "" if no reply matters."""
        if self.only_observes or not (self.may_stop or self.tool_rules):
            return ""
        return "closed" if self.fails_closed else "open"

    @property
    def guards_tools(self) -> bool:
        """Tell whether a tool may run only once relay has allowed it."""
        return bool(self.tool_rules) and self.failure_mode == "closed"

    def has_limit_on(self, *measures: str) -> bool:
        return any(limit.measure in measures for limit in self.limits)


NO_POLICY = Policy()


def policy_of(table: Json, *, is_daemon: bool, adds_cache_markers: bool) -> Policy:
    """Return a checked table's policy. A daemon runs for weeks, so it takes its own limits in place of a run's."""
    scopes = (DAEMON if is_daemon else RUN, SESSION, DAY)
    limits = (Limit(scope, each, table.get(scope, {}).get(f"max_{each}", 0)) for scope in scopes for each in MEASURES)
    return Policy(
        tuple(limit for limit in limits if limit.most),
        table.get("max_repeats"),
        tuple(_tool_rule(each, "" if is_daemon else os.getcwd()) for each in table.get("deny", ())),
        adds_cache_markers,
        table.get("mode") == OBSERVE,
        table.get("fail_closed", True),
    )


def _tool_rule(table: Json, folder: str) -> ToolRule:
    arguments = re.compile(table["arguments"]) if "arguments" in table else None
    return ToolRule(table["tool"], selectors_of(table["tool"]), arguments, table.get("reason", ""), folder)
