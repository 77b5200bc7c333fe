"""The agents that relay knows. A new one is an adapter, a launcher and a row here."""

import importlib
import os
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from relay.adapter import Adapters
    from relay.hooks.launch import Invocation, Plan


@dataclass(frozen=True)
class Agent:
    name: str  # as recorded
    command: str  # as typed
    title: str
    install: str
    adapter: str  # a class in the package's `adapter` module; imported late, so that the agent starts sooner

    def plan(self, invocation: "Invocation") -> "Plan":
        plan: Plan = self._launcher().plan(invocation)
        return plan

    def installed_version(self, executable: str) -> str:
        """Empty unless the launcher can tell without running the agent."""
        version: str = getattr(self._launcher(), "installed_version", lambda _: "")(executable)
        return version

    def _launcher(self) -> ModuleType:
        return importlib.import_module(f"relay.hooks.{self.command}.launcher")


AGENTS = (
    Agent("hermes", "hermes", "Hermes Agent", "pipx install hermes-agent==0.19.0", "Hermes"),
    Agent("claude-code", "claude", "Claude Code", "npm install -g @anthropic-ai/claude-code", "ClaudeCode"),
    Agent("codex", "codex", "Codex", "npm install -g @openai/codex", "Codex"),
)
BY_NAME = {name: agent for agent in AGENTS for name in (agent.command, agent.name)}


def inferred(executable: str) -> Agent | None:
    return BY_NAME.get(os.path.basename(executable))


def adapters() -> "Adapters":
    from relay.adapter import Adapters

    # Hermes comes last: it has no headers, so it recognises traffic by content alone.
    modules = [(importlib.import_module(f"relay.hooks.{each.command}.adapter"), each.adapter) for each in AGENTS[::-1]]
    return Adapters(*(getattr(module, name)() for module, name in modules))
