"""What OpenCode's headers, and the hooks of our plugin, mean. Checked against OpenCode 1.19.5."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from relay.hooks.common.conventions import OPENCODE_PARENT_HEADER, OPENCODE_SESSION_HEADER
from relay.hooks.common.lifecycle import LifecycleAdapter, tool_request
from relay.hooks.common.openings import outline_with_opening, side_by_opening
from relay.model import observations as seen
from relay.model.messages import Message, Request, ToolRequest
from relay.model.observations import COMPACTION, Observation, Origin, Reading
from relay.spec.adapter import Spawn, Targets
from relay.spec.kept import labels
from relay.util.jsonio import Json, as_text, count, label, string

_SIDES = {"You are a title generator": "title", "You are a context summarization agent": COMPACTION}
_OWN_TOOL = re.compile(r"apply_patch|plan_(enter|exit)|(list|read)_mcp_resource\w*")


class OpenCode(LifecycleAdapter):
    name = "opencode"
    turn_field = "prompt_id"
    shape = LifecycleAdapter.shape | labels("child_id exit_code host synthetic")
    injected_prefixes = ("<system-reminder>", "<task id=", "Continue if you have next steps, or stop")

    def own_event(self, event: str, payload: Json) -> list[Observation] | None:
        child, prompt = label(payload.get("child_id")), string(payload.get("prompt"))
        answer, error = as_text(payload.get("last_assistant_message")), _first_line(as_text(payload.get("error")))
        match event:
            case "UserPromptSubmit":
                return [seen.TurnStarted(prompt, injected=payload.get("synthetic") is True)]
            case "SubagentStart" if child:  # sent by its parent, so that its own children's traffic finds the session
                role = label(payload.get("agent_type"))
                return [
                    seen.SubagentSeen(child, role=role, goal=prompt, hints=(prompt.strip(),), spawned_by_sender=True)
                ]
            case "SubagentStop" if subagent := self.subagent_of(payload):
                return [seen.SubagentEnded(subagent, answer, error)]
            case "Stop":
                return [seen.TurnAnswered(answer), seen.TurnEnded(error)]
            case "PostToolUse":
                result = as_text(payload.get("error") or payload.get("tool_response"))
                code = count(payload.get("exit_code"))
                error = error or (f"exit code {code}" if code else "")
                return [seen.ToolEnded(tool_request(payload), result, error, child=child)]
            case "CallNotRouted":
                return [seen.Noted(seen.NOT_ROUTED, {"host": label(payload.get("host"))})]
        return None

    def read_traffic(self, headers: Mapping[str, str], request: Request) -> Reading | None:
        if not (session := label(headers.get(OPENCODE_SESSION_HEADER))):
            return None
        version = re.match(r"opencode/(\d[\w.-]*)", headers.get("user-agent", ""))
        origin = Origin(agent=self.name, version=version[1] if version else "", session=session)
        origin.side, origin.side_unless_first = side_by_opening(request, _SIDES), "auxiliary"
        if not (parent := label(headers.get(OPENCODE_PARENT_HEADER))):
            return [], origin
        origin.session, origin.subagent = parent, session
        return [seen.SubagentSeen(session)], origin

    def outline(self, text: str, stand_in: Callable[[str], str]) -> str:
        return outline_with_opening(text, stand_in, _SIDES)

    def spawn(self, tool: ToolRequest) -> Spawn | None:
        goal = string(tool.arguments.get("prompt"))
        return (
            Spawn((goal.strip(),), goal, title=label(tool.arguments.get("description")))
            if tool.name == "task"
            else None
        )

    def targets(self, tool: ToolRequest) -> Targets:
        """An MCP tool is called SERVER_TOOL, and few of OpenCode's own tools have an underscore."""
        is_mcp = "_" in tool.name and not _OWN_TOOL.fullmatch(tool.name)
        return replace(super().targets(tool), other_names=(f"mcp_{tool.name}",) if is_mcp else ())

    def failure(self, tool: ToolRequest, result: Message) -> str:
        return (_first_line(result.text) or "the tool reported an error") if result.failed else ""


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:200]
