"""Describes Codex."""

from collections.abc import Mapping

from relay.hooks.common.conventions import HOOK_FIELDS, KEPT_OF_HOOKS
from relay.spec.agent import AgentSpec, deferred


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

    adapter = deferred("relay.hooks.codex.adapter:Codex")
    plan = deferred("relay.hooks.codex.launcher:CodexPlan")
    answers = deferred("relay.hooks.codex.adapter:CodexAnswers")
    log_places = deferred("relay.hooks.codex.places:CodexPlaces")
    logs = deferred("relay.hooks.codex.logs:CodexLogs")

    def falls_back_from_websockets(self, headers: Mapping[str, str]) -> bool:
        is_own = "x-codex-turn-metadata" in headers or headers.get("originator", "").startswith("codex")
        return is_own and "responses" in headers.get("openai-beta", "")  # its voice mode has no other way


SPEC = CodexAgent()
