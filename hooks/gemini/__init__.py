"""Describes Gemini CLI."""

from typing import TYPE_CHECKING

from relay.hooks.common.conventions import HOOK_FIELDS
from relay.spec.agent import AgentSpec

if TYPE_CHECKING:
    from relay.spec.adapter import Adapter, Answers
    from relay.spec.launch import Invocation, Plan


class GeminiCliAgent(AgentSpec):
    name = "gemini-cli"
    command = "gemini"
    title = "Gemini CLI"
    install = "npm install -g @google/gemini-cli"
    example = "-p 'fix the build'"
    subcommands = ("mcp",)
    hook_fields = HOOK_FIELDS

    def adapter(self) -> "Adapter":
        from relay.hooks.gemini.adapter import GeminiCli

        return GeminiCli()

    def plan(self, invocation: "Invocation") -> "Plan":
        from relay.hooks.gemini.launcher import plan

        return plan(invocation)

    def answers(self) -> "Answers":
        from relay.hooks.gemini.adapter import GeminiAnswers

        return GeminiAnswers()


SPEC = GeminiCliAgent()
