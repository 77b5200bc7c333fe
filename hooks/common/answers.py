"""The replies to hooks that Claude Code and Codex spell alike."""

from relay.spec.adapter import Answers
from relay.util.jsonio import Json

_SHOW_A_MESSAGE = ("UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop")


class LifecycleAnswers(Answers):
    def denial(self, reason: str) -> Json:
        decision = {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": reason}
        return {"hookSpecificOutput": decision}

    def notice(self, hook: Json, text: str) -> Json | None:
        is_on_screen = hook.get("hook_event_name") in _SHOW_A_MESSAGE and not hook.get("agent_id")
        return {"systemMessage": text} if is_on_screen else None
