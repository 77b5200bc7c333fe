"""Describes Codex."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from relay.hooks.common.conventions import HOOK_FIELDS, KEPT_OF_HOOKS
from relay.spec.agent import AgentSpec

if TYPE_CHECKING:
    from relay.spec.adapter import Adapter, Answers
    from relay.spec.launch import Invocation, Plan
    from relay.spec.logs import Logs


class CodexAgent(AgentSpec):
    name = command = "codex"
    title = "Codex"
    install = "npm install -g @openai/codex"
    example = "exec 'fix the build'"
    subcommands = ("login", "apply", "mcp", "resume")
    hook_fields = HOOK_FIELDS
    has_growing_logs = True
    kept = KEPT_OF_HOOKS._replace(
        headers=("x-codex-", "x-openai-subagent", "session-id", "thread-id", "originator"), query=("client_version",)
    )

    def adapter(self) -> "Adapter":
        from relay.hooks.codex.adapter import Codex

        return Codex()

    def falls_back_from_websockets(self, headers: Mapping[str, str]) -> bool:
        is_own = "x-codex-turn-metadata" in headers or headers.get("originator", "").startswith("codex")
        return is_own and "responses" in headers.get("openai-beta", "")  # its voice mode has no other way

    def plan(self, invocation: "Invocation") -> "Plan":
        from relay.hooks.codex.launcher import plan

        return plan(invocation)

    def answers(self) -> "Answers":
        from relay.hooks.codex.adapter import CodexAnswers

        return CodexAnswers()

    def logs(self) -> "Logs":
        from relay.hooks.codex.logs import CodexLogs

        return CodexLogs()


SPEC = CodexAgent()
