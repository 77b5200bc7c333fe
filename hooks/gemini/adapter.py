"""Reads and answers Gemini CLI's hooks and requests. Checked against Gemini CLI 0.72.0.

Its requests name no session and no subagent. The launcher gives hooks and requests one conversation id, which leads to
the session that a hook named last. A subagent is known by the tool that ends its work, and by its first message.
"""

import re
from collections.abc import Mapping

from relay.apis.fields import read_arguments
from relay.hooks.common.adapter import CommonTools
from relay.hooks.common.conventions import HOOK_SHAPE, SESSION_REMINDER, first_line
from relay.model import observations as seen
from relay.model.captures import RunInfo
from relay.model.decisions import DENIED
from relay.model.messages import Message, Request, ToolRequest, history_key
from relay.model.observations import COMPACTION, Observation, Origin, Reading
from relay.model.spans import INTERRUPTED
from relay.spec.adapter import Answers
from relay.spec.kept import contents, labels
from relay.util.jsonio import Json, as_text, label, obj, parse_object, string

_USER_AGENT = re.compile(r"GeminiCLI[\w-]*/([\w.-]+)|CloudCodeVSCode/([\w.-]+).*proxy_client=geminicli")
_ENDING_TOOL, _SHELL_TOOL = "complete_task", "run_shell_command"
_NO_ANSWER = "[no response text]"
# These lines follow a command's output, which may hold look-alikes.
_EXIT_CODE = re.compile(
    r"\nExit Code: (-?\d+)(?:\n(?:Signal|Background PIDs|Process Group PGID): .*)*(?:\n</untrusted_context>)?\s*\Z"
)
_TAGGED_TASK = re.compile(r"<(objective|question|task)>(.*)</\1>", re.DOTALL)
_DENIAL = "Tool execution blocked: Denied by relay"


class GeminiCli(CommonTools):
    name = "gemini-cli"
    injected_prefixes = (
        "<session_context>",
        "<hook_context>",
        "Here is the user's editor context",
        "Here is a summary of changes in the user's editor context",
    )
    side_openings = {
        "You are a specialized system component responsible for distilling": COMPACTION,
        "You are a specialized Task Routing AI": "routing",
        "You are a Task Routing AI": "routing",
        "You are an Auto Memory Extraction Agent": "memory",
    }
    spawning_tools = ("invoke_agent",)
    stamps = re.compile(r"Process Group PGID: \d+")
    hooks_identify_tools = False
    shape = {
        **HOOK_SHAPE,
        **labels("source notification_type"),
        **contents("prompt_response"),
        "tool_response": contents("llmContent") | {"error": labels("type") | contents("message")},
    }

    def read_hook(self, payload: Json, run: RunInfo) -> Reading:
        origin = Origin(session=label(payload.get("session_id")), project=label(payload.get("cwd")))
        return _observations(label(payload.get("hook_event_name")), payload), origin

    def read_traffic(self, headers: Mapping[str, str], request: Request) -> Reading | None:
        if not (client := _USER_AGENT.match(headers.get("user-agent", ""))):
            return None
        origin = Origin(agent=self.name, version=client[1] or client[2], side=self.side_by_opening(request))
        if not (origin.side or request.streamed):  # it streams its conversations, and nothing else
            origin.side = "auxiliary"
        if origin.side or not any(tool.name == _ENDING_TOOL for tool in request.tools):
            return [], origin
        opening = request.history[:1]
        origin.subagent = history_key((*request.system[:1], *opening)).hex()[:16]
        return [seen.SubagentSeen(origin.subagent, parent="", hints=_hints(opening), is_named_by_task=True)], origin

    def final_answer(self, tool: ToolRequest) -> str | None:
        if tool.name != _ENDING_TOOL:
            return None
        answer: object = tool.arguments
        while isinstance(answer, dict) and len(answer) == 1:  # each subagent has its own schema
            (answer,) = answer.values()
        return as_text(answer or "")

    def failure(self, tool: ToolRequest, result: Message) -> str:
        response = parse_object(result.text) or {}
        return _cause(tool, string(response.get("output")), as_text(response.get("error")))


def _observations(event: str, payload: Json) -> list[Observation]:
    tool = ToolRequest("", label(payload.get("tool_name")), read_arguments(payload.get("tool_input")))
    match event:
        case "SessionStart":
            return [seen.SessionStarted()]
        case "SessionEnd":
            return [seen.SessionEnded(label(payload.get("reason")))]
        case "BeforeAgent":
            return [seen.TurnStarted(string(payload.get("prompt")))]
        case "AfterAgent":
            answer = string(payload.get("prompt_response")).replace(_NO_ANSWER, "").strip()
            return [seen.TurnAnswered(answer), seen.TurnEnded()]
        case _ if event == SESSION_REMINDER:
            return []
        case "BeforeTool":
            return [seen.ToolStarted(tool)]
        case "AfterTool":
            response = obj(payload.get("tool_response"))
            result, error = as_text(response.get("llmContent")), as_text(obj(response.get("error")).get("message"))
            return [seen.ToolEnded(tool, result, _cause(tool, result, error))]
    noted = seen.Noted(event or "hook", {"type": label(payload.get("notification_type"))})
    return [noted, seen.PersonAsked(tool)] if noted.data["type"] == "ToolPermission" else [noted]


def _hints(opening: tuple[Message, ...]) -> tuple[str, ...]:
    """Return the texts that may be a subagent's task. Built-in ones put it between tags, in a text of their own."""
    texts = [text for message in opening for text in message.texts]
    tagged = [found[2] for text in texts[-1:] for found in _TAGGED_TASK.finditer(text)]
    return tuple(text.strip() for text in (*texts, *tagged))


def _cause(tool: ToolRequest, output: str, error: str) -> str:
    if error.startswith(_DENIAL):
        return DENIED
    if error.startswith("[Operation Cancelled]"):
        return INTERRUPTED
    code = _EXIT_CODE.search((output or error)[-500:]) if tool.name == _SHELL_TOOL else None
    return f"exit code {code[1]}" if code else first_line(error)


class GeminiAnswers(Answers):
    def denial(self, reason: str) -> Json:
        return {"decision": "deny", "reason": reason}
