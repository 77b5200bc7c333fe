"""Describes OpenCode."""

from typing import TYPE_CHECKING

from relay.hooks.common.conventions import HOOK_FIELDS, OPENCODE_PARENT_HEADER, OPENCODE_SESSION_HEADER
from relay.spec.agent import AgentSpec
from relay.spec.kept import Kept

if TYPE_CHECKING:
    from relay.spec.adapter import Adapter, Answers
    from relay.spec.launch import Invocation, Plan


class OpenCodeAgent(AgentSpec):
    name = command = "opencode"
    title = "OpenCode"
    install = "npm install -g opencode-ai"
    example = "run 'fix the build'"
    subcommands = ("mcp", "pr")
    hook_fields = HOOK_FIELDS
    kept = Kept(headers=(OPENCODE_SESSION_HEADER, OPENCODE_PARENT_HEADER))

    def adapter(self) -> "Adapter":
        from relay.hooks.opencode.adapter import OpenCode

        return OpenCode()

    def plan(self, invocation: "Invocation") -> "Plan":
        from relay.hooks.opencode.launcher import plan

        return plan(invocation)

    def answers(self) -> "Answers":
        from relay.hooks.opencode.adapter import OpenCodeAnswers

        return OpenCodeAnswers()


SPEC = OpenCodeAgent()
