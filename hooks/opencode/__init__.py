"""Describes OpenCode."""

from relay.hooks.common.conventions import HOOK_FIELDS, OPENCODE_PARENT_HEADER, OPENCODE_SESSION_HEADER
from relay.spec.agent import AgentSpec, deferred
from relay.spec.kept import Kept


class OpenCodeAgent(AgentSpec):
    name = command = "opencode"
    title = "OpenCode"
    install = "npm install -g opencode-ai"
    example = "run 'fix the build'"
    subcommands = ("mcp", "pr")
    hook_fields = HOOK_FIELDS
    kept = Kept(headers=(OPENCODE_SESSION_HEADER, OPENCODE_PARENT_HEADER))

    adapter = deferred("relay.hooks.opencode.adapter:OpenCode")
    plan = deferred("relay.hooks.opencode.launcher:OpenCodePlan")
    answers = deferred("relay.hooks.opencode.adapter:OpenCodeAnswers")


SPEC = OpenCodeAgent()
