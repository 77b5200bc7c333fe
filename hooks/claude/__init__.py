"""Describes Claude Code."""

from relay.hooks.common.conventions import HOOK_FIELDS, KEPT_OF_HOOKS
from relay.spec.agent import AgentSpec, deferred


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

    adapter = deferred("relay.hooks.claude.adapter:ClaudeCode")
    plan = deferred("relay.hooks.claude.launcher:ClaudePlan")
    answers = deferred("relay.hooks.claude.adapter:ClaudeAnswers")
    log_places = deferred("relay.hooks.claude.places:ClaudePlaces")
    logs = deferred("relay.hooks.claude.logs:ClaudeLogs")


SPEC = ClaudeCodeAgent()
