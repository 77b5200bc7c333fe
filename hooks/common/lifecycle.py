"""The hook events that Claude Code and Codex spell alike."""

from abc import abstractmethod
from pathlib import Path

from relay.apis.fields import read_arguments
from relay.hooks.common.conventions import HOOK_SHAPE
from relay.hooks.common.tools import CommonTools
from relay.model import observations as seen
from relay.model.captures import RunInfo
from relay.model.messages import ToolRequest
from relay.model.observations import Observation, Origin, Reading
from relay.spec.kept import contents, counts, labels
from relay.util.jsonio import Json, as_text, label, string

_ENVELOPE = ("hook_event_name", "session_id", "cwd", "transcript_path")
_TOOL_SHAPE = labels("tool_name tool_use_id") | contents("tool_input tool_response")


class LifecycleAdapter(CommonTools):
    turn_field: str
    shape = {
        **HOOK_SHAPE,
        **_TOOL_SHAPE,
        **labels("agent_id agent_type prompt_id thread_id source trigger attempt_number response_id"),
        **contents("last_assistant_message compact_summary error"),
        **counts("token_usage"),
        "tool_calls": _TOOL_SHAPE,
    }

    @abstractmethod
    def own_event(self, event: str, payload: Json) -> list[Observation] | None:
        """None for an event that is common, or unknown."""

    def subagent_of(self, payload: Json) -> str:
        return label(payload.get("agent_id"))

    def read_hook(self, payload: Json, run: RunInfo) -> Reading:
        event, subagent = label(payload.get("hook_event_name")), self.subagent_of(payload)
        observations = self.own_event(event, payload)
        if observations is None:
            observations = self._common_event(event, payload, subagent)
        return observations, Origin(
            session=label(payload.get("session_id")),
            subagent=subagent if observations else "",
            turn=label(payload.get(self.turn_field)) if event == "UserPromptSubmit" else "",
            model=label(payload.get("model")),
            project=label(payload.get("cwd")),
        )

    def _common_event(self, event: str, payload: Json, subagent: str) -> list[Observation]:
        answer = as_text(payload.get("last_assistant_message"))
        match event:
            case "SessionStart":
                return [seen.SessionStarted()]
            case "SessionEnd":
                return [seen.SessionEnded(label(payload.get("reason")))]
            case "UserPromptSubmit":
                prompt = string(payload.get("prompt"))
                return [seen.TurnStarted(prompt, prompt.lstrip().startswith(self.injected_prefixes))]
            case "Stop":
                return [seen.TurnAnswered(answer), seen.TurnEnded()]
            case "PreToolUse":
                return [seen.ToolStarted(tool_request(payload))]
            case "SubagentStart" if subagent:
                role = label(payload.get("agent_type"))
                return [seen.SubagentSeen(subagent, role="" if role == "default" else role)]
            case "SubagentStop" if subagent:
                return [seen.SubagentEnded(subagent, answer)]
            case "PreCompact":
                return [seen.CompactionStarted()]
            case "PostCompact":
                return [seen.CompactionEnded(as_text(payload.get("compact_summary")))]
        noted = seen.Noted(event or "hook", {key: value for key, value in payload.items() if key not in _ENVELOPE})
        return [noted, seen.PersonAsked(tool_request(payload))] if event == "PermissionRequest" else [noted]


def logs_named_by(payload: Json) -> tuple[str, list[Path]]:
    names = (string(payload.get(key)) for key in ("transcript_path", "agent_transcript_path"))
    paths = [Path(name) for name in names if name.startswith("/") and name.isprintable()]
    return label(payload.get("session_id")), paths


def tool_request(payload: Json) -> ToolRequest:
    arguments = read_arguments(payload.get("tool_input"))
    return ToolRequest(label(payload.get("tool_use_id")), label(payload.get("tool_name")), arguments)
