"""Reads what the user typed, from the several kinds of row in which Claude Code logs it."""

import re

from relay.hooks.claude.adapter import ClaudeCode
from relay.util.jsonio import Json, string

_ADAPTER = ClaudeCode()
_COMMAND = re.compile(r"<command-name>(.*?)</command-name>(?:.*?<command-args>(.*?)</command-args>)?", re.DOTALL)
_SHELL_COMMAND = re.compile(r"<bash-input>(.*)</bash-input>", re.DOTALL)


def text_of(blocks: list[Json]) -> str:
    return "\n".join(string(block.get("text")) for block in blocks if block.get("type") == "text")


def own_words(text: str) -> str:
    """Return a prompt without the editor's context, unless it has nothing else."""
    return _ADAPTER.own_words(text) or text


def command_in(text: str) -> str:
    """Return a slash command or a shell command as it was typed, or "" for any other text."""
    if text.startswith("<command-") and (command := _COMMAND.search(text)):
        return " ".join(filter(None, command.groups()))
    shell = _SHELL_COMMAND.match(text)
    return f"!{shell[1]}" if shell else ""
