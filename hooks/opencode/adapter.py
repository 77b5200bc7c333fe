"""Reads and answers OpenCode's requests, and the hooks of our plugin. Checked against OpenCode 1.19.5."""

import re
from collections.abc import Mapping

from relay.hooks.common.adapter import LifecycleAdapter, tool_request
from relay.hooks.common.conventions import OPENCODE_PARENT_HEADER, OPENCODE_SESSION_HEADER, first_line
from relay.model import observations as seen
from relay.model.messages import Message, Request, ToolRequest
from relay.model.observations import COMPACTION, Observation, Origin, Reading
from relay.model.raw import RawRequest
from relay.model.spans import INTERRUPTED
from relay.spec.adapter import Answers, LocalResponse, Targets
from relay.spec.api import Provider
from relay.spec.kept import labels
from relay.util.jsonio import Json, as_text, count, label, string
from relay.util.structs import replace

_OWN_TOOL = re.compile(r"apply_patch|plan_(enter|exit)|(list|read)_mcp_resource\w*")

# Whatever an error's status, OpenCode retries if its text holds one of these, and compacts if it seems to say that the
# context is full. A refusal may hold any figure, and a replay's may quote a prompt.
_TRIGGERS = re.compile(
    r"(?=429|50[0234]|524|rate[ _-](?:limit|increased)|too many|overloaded|unavailable|(?<=[\s_-])error|terminated"
    r"|fetch|upstream connect|connection|socket|reset before|getaddrinfo|enotfound|eai_again|econn|etimedout"
    r"|time(?:d? )?out|request again|retry your|exhausted|try again|at capacity"
    r"|exceed|too (?:long|large)|context[ _](?:length|window|size)|too_large|max(?:imum| tokens)"
    r"|reduce the length|no body).",
    re.IGNORECASE,
)
_ABORTED = ("Tool execution aborted", "[Tool execution was interrupted]")
_WORD_JOINER = "\u2060"  # which has no width, so people read the text as it was


class OpenCode(LifecycleAdapter):
    name = "opencode"
    shape = LifecycleAdapter.shape | labels("child_id exit_code host synthetic")
    side_openings = {"You are a title generator": "title", "You are a context summarization agent": COMPACTION}
    spawning_tools = ("task",)
    injected_prefixes = ("<system-reminder>", "<task id=", "Continue if you have next steps, or stop")

    def observe(self, event: str, payload: Json) -> list[Observation]:
        child, prompt = label(payload.get("child_id")), string(payload.get("prompt"))
        answer, error = as_text(payload.get("last_assistant_message")), first_line(as_text(payload.get("error")))
        match event:
            case "UserPromptSubmit":
                return [seen.TurnStarted(prompt, injected=payload.get("synthetic") is True)]
            case "SubagentStart" if child:  # sent by its parent, so that its own children's traffic finds the session
                role = label(payload.get("agent_type"))
                return [seen.SubagentSeen(child, None, role, prompt, hints=(prompt.strip(),), spawned_by_sender=True)]
            case "SubagentStop" if subagent := self.subagent_of(payload):
                return [seen.SubagentEnded(subagent, answer, error)]
            case "Stop":
                return [seen.TurnAnswered(answer), seen.TurnEnded(error)]
            case "PostToolUse":
                result = as_text(payload.get("error") or payload.get("tool_response"))
                code = count(payload.get("exit_code"))
                error = INTERRUPTED if error in _ABORTED else error or (f"exit code {code}" if code else "")
                return [seen.ToolEnded(tool_request(payload), result, error, child=child)]
            case "CallNotRouted":
                return [seen.Noted(seen.NOT_ROUTED, {"host": label(payload.get("host"))})]
        return super().observe(event, payload)

    def read_traffic(self, headers: Mapping[str, str], request: Request) -> Reading | None:
        if not (session := label(headers.get(OPENCODE_SESSION_HEADER))):
            return None
        version = re.match(r"opencode/(\d[\w.-]*)", headers.get("user-agent", ""))
        origin = Origin(agent=self.name, version=version[1] if version else "", session=session)
        origin.side, origin.side_unless_first = self.side_by_opening(request), "auxiliary"
        if not (parent := label(headers.get(OPENCODE_PARENT_HEADER))):
            return [], origin
        origin.session, origin.subagent = parent, session
        return [seen.SubagentSeen(session)], origin

    def targets(self, tool: ToolRequest) -> Targets:
        """An MCP tool is called SERVER_TOOL, and few of OpenCode's own tools have an underscore."""
        is_mcp = "_" in tool.name and not _OWN_TOOL.fullmatch(tool.name)
        return replace(super().targets(tool), other_names=(f"mcp_{tool.name}",) if is_mcp else ())

    def failure(self, tool: ToolRequest, result: Message) -> str:
        if result.text in _ABORTED:
            return INTERRUPTED
        return (first_line(result.text) or "the tool reported an error") if result.failed else ""


class OpenCodeAnswers(Answers):
    def refusal(self, request: RawRequest, provider: Provider, words: str) -> LocalResponse:
        return super().refusal(request, provider, _TRIGGERS.sub(rf"\g<0>{_WORD_JOINER}", words))

    def denial(self, reason: str) -> Json:
        return {"denial": reason}
