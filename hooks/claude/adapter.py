"""Reads and answers Claude Code's hooks and requests. Checked against Claude Code 2.1.358."""

import re
from collections.abc import Mapping

from relay.apis.content import tool_result
from relay.hooks.common.adapter import LifecycleAdapter, LifecycleAnswers, tool_request
from relay.hooks.common.conventions import MCP_TOOL_NAME
from relay.model import observations as seen
from relay.model.messages import Message, Request, ToolRequest
from relay.model.observations import Observation, Origin, Reading
from relay.model.spans import INTERRUPTED
from relay.spec.adapter import Targets
from relay.util.jsonio import Json, as_text, count, label, obj, objects, string
from relay.util.structs import replace

_HEADER = "x-claude-code-"
_SUGGESTION = "[SUGGESTION MODE"
_STOPPED = ("[Request interrupted", "Interrupted by user", "[Tool call skipped", "[Tool call did not complete")
_STOPPED_WHILE_RUNNING = "[Request interrupted by user for tool use]"  # after what a command had printed
_COMPACTION = "CRITICAL: Respond with TEXT ONLY"  # for a base URL of the user's own, which gets no hint headers


class ClaudeCode(LifecycleAdapter):
    name = "claude-code"
    mcp_tool_names = (MCP_TOOL_NAME,)
    spawning_tools = ("Agent", "Task")
    results_name_subagents = True
    made_ids = (r"agentId: (\w+)", r"with ID: (\w+)", r"(/\S+/tasks)/\w+\.output")
    noise = (r"(?s)<usage>.*?</usage>", r"(?s)<system-reminder>.*?</system-reminder>")
    uncached_prefixes = ("x-anthropic-billing-header:",)
    injected_prefixes = (
        "<system-reminder>",
        "<task-notification>",
        "<local-command-",
        "<command-name>",
        "<command-message>",
        "<teammate-message",
        "[Request interrupted by user",
        "Stop hook feedback:",
        _SUGGESTION,
        _COMPACTION,
    )
    editor_context = re.compile(r"(?:\s*<(ide_\w+|system-reminder)>.*?</\1>\s*)+", re.DOTALL)
    compaction_prefixes = ("This session is being continued from a previous conversation",)

    def observe(self, event: str, payload: Json) -> list[Observation]:
        match event:
            case "PostToolUse" | "PostToolUseFailure":
                return [_tool_ended(payload, has_failed=event != "PostToolUse")]
            case "PostToolBatch":  # has each result as the model will see it, and alone tells of denied tools
                return [
                    seen.ToolEnded(
                        tool_request(call),
                        result := tool_result(call.get("tool_response")).captioned,
                        error_if_unreported=INTERRUPTED if is_interruption(result) else "the tool was not run",
                    )
                    for call in objects(payload.get("tool_calls"))
                ]
            case "StopFailure":
                return [seen.TurnEnded(as_text(payload.get("error")) or "the turn failed")]
            case "SubagentStop" if payload.get("agent_type") == "":  # compaction and suggestions, which never started
                return []
            case "MessageDisplay":  # the reply, again
                return []
        return super().observe(event, payload)

    def read_traffic(self, headers: Mapping[str, str], request: Request) -> Reading | None:
        if not (session := label(headers.get(f"{_HEADER}session-id"))):
            return None
        version = re.match(r"claude-cli/([\w.]+)", headers.get("user-agent", ""))
        side = _side(headers.get(f"{_HEADER}request-class", ""), request)
        origin = Origin(agent=self.name, version=version[1] if version else "", session=session, side=side)
        origin.side_unless_first = "auxiliary"
        origin.in_conversation = headers.get(f"{_HEADER}request-class") in ("main", "subagent")
        origin.subagent = "" if side else label(headers.get(f"{_HEADER}agent-id"))
        if not origin.subagent:
            return [], origin
        parent, role = (label(headers.get(_HEADER + name)) for name in ("parent-agent-id", "agent-type"))
        return [seen.SubagentSeen(origin.subagent, parent, role)], origin

    def targets(self, tool: ToolRequest) -> Targets:
        targets = super().targets(tool)
        has_default_type = tool.name in self.spawning_tools and not tool.arguments.get("subagent_type")
        return replace(targets, names=(*targets.names, "general-purpose")) if has_default_type else targets

    def failure(self, tool: ToolRequest, result: Message) -> str:
        if result.failed and is_interruption(result.text):
            return INTERRUPTED
        return (result.text.partition("\n")[0][:200] or "the tool reported an error") if result.failed else ""


def is_interruption(error: str) -> bool:
    """Tell whether a tool's error says that the user stopped it. Esc is reported as a refusal with no reason given."""
    if error.startswith("The user doesn't want to "):
        return "the user said:" not in error[:400]
    return error.startswith(_STOPPED) or error.rstrip().endswith(_STOPPED_WHILE_RUNNING)


def _side(request_class: str, request: Request) -> str:
    if request_class == "compaction":
        return "compaction"
    if request.parameters.get("max_tokens") == 1:
        return "probe"
    if "title" in request.output_fields and not request.tools:
        return "title"
    latest = [text for message in request.history[-2:] for text in message.texts]
    if any(text.startswith(_SUGGESTION) for text in latest):
        return "suggestion"
    if not request_class and any(text.startswith(_COMPACTION) for text in latest):
        return "compaction"
    kinds = [string(tool.parameters.get("type")) for tool in request.tools]
    is_web_search = bool(kinds) and all(kind.startswith("web_search") for kind in kinds)  # made by the WebSearch tool
    return "auxiliary" if request_class == "auxiliary" or is_web_search else ""


def _tool_ended(payload: Json, *, has_failed: bool) -> seen.ToolEnded:
    request, response = tool_request(payload), payload.get("tool_response")
    result, duration = as_text(payload.get("error") if has_failed else response), count(payload.get("duration_ms"))
    error = (result.partition("\n")[0][:200] or "the tool failed") if has_failed else ""
    return seen.ToolEnded(
        request,
        result,
        error=INTERRUPTED if error and (payload.get("is_interrupt") is True or is_interruption(result)) else error,
        duration=duration and duration * 1000,
        provisional=True,
        child=label(obj(response).get("agentId")),
    )


class ClaudeAnswers(LifecycleAnswers):
    refusal_status = 402  # 2.1.358 answers 400 and 403 by trying other models, and 429 by waiting
