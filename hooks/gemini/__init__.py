"""Describes Gemini CLI."""

from relay.hooks.common.conventions import HOOK_FIELDS
from relay.spec.agent import AgentSpec, deferred


class GeminiCliAgent(AgentSpec):
    name = "gemini-cli"
    command = "gemini"
    title = "Gemini CLI"
    install = "npm install -g @google/gemini-cli"
    example = "-p 'fix the build'"
    subcommands = ("mcp",)
    hook_fields = HOOK_FIELDS

    adapter = deferred("relay.hooks.gemini.adapter:GeminiCli")
    plan = deferred("relay.hooks.gemini.launcher:GeminiPlan")
    answers = deferred("relay.hooks.gemini.adapter:GeminiAnswers")


SPEC = GeminiCliAgent()
