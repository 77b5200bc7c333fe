"""Reads what the user typed, from the several kinds of row in which Claude Code logs it."""

from relay.hooks.claude.adapter import ClaudeCode
from relay.util.jsonio import Json, string

_ADAPTER = ClaudeCode()


def text_of(blocks: list[Json]) -> str:
    return "\n".join(string(block.get("text")) for block in blocks if block.get("type") == "text")


def own_words(text: str) -> str:
    """Return a prompt without the editor's context, unless it has nothing else."""
    return _ADAPTER.own_words(text) or text
