"""Reads what the user typed, from the several kinds of row in which Claude Code logs it."""

import re

from relay.hooks.claude.adapter import ClaudeCode
from relay.hooks.claude.history import blocks_of
from relay.util.jsonio import Json, obj, string
from relay.util.structs import Struct

_ADAPTER = ClaudeCode()
_LONGEST_QUEUE = 100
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


def is_typed(queued: Json, text: str) -> bool:
    """Tell a person's queued prompt from a task's notice or another session's message, which share its queue."""
    is_human = obj(queued.get("origin")).get("kind", "human") == "human" and not queued.get("isMeta")
    is_prompt = queued.get("commandMode") in (None, "prompt")
    return is_human and is_prompt and bool(text) and not text.startswith(_ADAPTER.injected_prefixes)


class Queue(Struct):
    """Follows the prompts that wait while the model works.

    One that is sent after the turn gets a row of its own, and one that joins the turn gets an attachment. Where no
    attachment is logged, as in 2.0, the queue's rows are the only record of it.
    """

    waiting: list[list[Json]] = []
    joined: list[list[Json]] = []  # the turn, since its last call
    has_attachment: bool = False  # since then

    def read(self, row: Json) -> None:
        blocks = blocks_of(row.get("content"))
        match row.get("operation"):
            case "enqueue":
                self.waiting = [*self.waiting[-_LONGEST_QUEUE:], blocks]
            case "popAll":  # The user took them back to edit them.
                self.waiting = []
            case operation:
                if blocks in self.waiting:
                    self.waiting.remove(blocks)
                elif self.waiting and not blocks:
                    blocks = self.waiting.pop(0)
                if operation == "remove" and blocks and row.get("reason") in (None, "absorbed_mid_turn"):
                    self.joined.append(blocks)

    def take_unattached(self) -> list[list[Json]]:
        """Return the prompts that have joined the turn with no attachment to tell of them."""
        joined = [] if self.has_attachment else self.joined
        self.joined, self.has_attachment = [], False
        return joined
