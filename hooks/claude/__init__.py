"""Describes Claude Code."""

from typing import TYPE_CHECKING

from relay.hooks.common.conventions import HOOK_FIELDS, KEPT_OF_HOOKS
from relay.spec.agent import AgentSpec

if TYPE_CHECKING:
    from relay.spec.adapter import Adapter, Answers
    from relay.spec.launch import Invocation, Plan
    from relay.spec.logs import Logs


class ClaudeCodeAgent(AgentSpec):
    name = "claude-code"
    command = "claude"
    title = "Claude Code"
    install = "npm install -g @anthropic-ai/claude-code"
    example = "--continue"
    subcommands = ("install", "mcp")
    hook_fields = HOOK_FIELDS
    has_growing_logs = True
    kept = KEPT_OF_HOOKS._replace(headers=("x-claude-code-", "x-app"))

    def adapter(self) -> "Adapter":
        from relay.hooks.claude.adapter import ClaudeCode

        return ClaudeCode()

    def plan(self, invocation: "Invocation") -> "Plan":
        from relay.hooks.claude.launcher import plan

        return plan(invocation)

    def answers(self) -> "Answers":
        from relay.hooks.claude.adapter import ClaudeAnswers

        return ClaudeAnswers()

    def logs(self) -> "Logs":
        from relay.hooks.claude.logs import ClaudeLogs

        return ClaudeLogs()


SPEC = ClaudeCodeAgent()
