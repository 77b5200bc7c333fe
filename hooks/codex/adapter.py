"""Reads and answers Codex's hooks and requests. Checked against Codex 0.177.3."""

import re
from collections.abc import Mapping

from relay.apis.fields import read_usage
from relay.hooks.common.adapter import LifecycleAdapter, LifecycleAnswers, tool_request
from relay.hooks.common.conventions import MCP_TOOL_NAME, exit_code_failure
from relay.model import observations as seen
from relay.model.messages import Message, Reply, Request, ToolRequest
from relay.model.observations import Observation, Origin, Reading
from relay.model.raw import RawRequest
from relay.model.spans import INTERRUPTED
from relay.spec.adapter import LocalResponse, Spawn
from relay.spec.api import Provider
from relay.util.jsonio import Json, as_text, label, obj, parse_object, string

_SIDE_THREADS = {"thread_title": "title", "memory_consolidation": "memory"}
_EXIT_CODE = re.compile(r"^(?:Process exited with code|Exit code:) (-?\d+)$", re.MULTILINE)
_FIRST_COMMAND = re.compile(r'\bcmd"?: *("(?:[^"\\\n]|\\.){1,400}")')
_PATCHED_FILE = re.compile(r"\*\*\* (?:Add|Update|Delete) File: ([^\\\n]{1,200})")
_FAILURES = (
    "Script failed",
    "Script terminated",
    "apply_patch verification failed",
    "unsupported call",
)
_ABORTED = re.compile(r"(?:Wall time: .*\n)?aborted(?: by user|$)")
_WAITING_TOOLS = ("write_stdin", "wait", "wait_agent", "sleep")
_STILL_RUNNING = re.compile(r'running with (?:cell|session) ID|"timed_out": ?true|Wait timed out|Sleep completed')
_TOOL_IN_A_SCRIPT = re.compile(r"\btools\.(\w+)")
_TYPING = re.compile(r"""\bchars["']?:(?! *(?:""|''))""")
_NO_CONTENT = "Codex's hooks carry no content"


class Codex(LifecycleAdapter):
    name = "codex"
    turn_field = "turn_id"
    hooks_tell_results = False  # they lack the exit code
    mcp_tool_names = (MCP_TOOL_NAME,)
    stamps = re.compile(r'"chunk_id": ?"\w+"|"wall_time_seconds": ?[\d.e-]+|^(?:Chunk ID|Wall time)\b.*', re.MULTILINE)
    made_ids = (r'"(?:agent_id|submission_id)": ?"([\w-]+)"', r'(?:"session_id": ?|session ID )(\d{3,})')
    noise = (r'"nickname": ?"\w+"',)
    injected_prefixes = (
        "<environment_context>",
        "<user_instructions>",
        "# AGENTS.md instructions",
        "<turn_aborted>",
        "<subagent_notification>",
        "<skill>",
        "Message Type: FINAL_ANSWER",
        "Message Type: MESSAGE",
    )
    editor_context = re.compile(r"\s*[#<].*?^## My request(?: for Codex)?:\s*", re.DOTALL | re.MULTILINE)
    compaction_prefixes = ("Another language model started to solve this problem",)

    def subagent_of(self, payload: Json) -> str:
        thread = label(payload.get("agent_id") or payload.get("thread_id"))
        return "" if thread == label(payload.get("session_id")) else thread

    def observe(self, event: str, payload: Json) -> list[Observation]:
        key = f"{label(payload.get('request_id'))}:{label(payload.get('attempt_number'))}"
        match event:
            case "PostToolUse":  # shows no exit code; the next request does
                result = as_text(payload.get("tool_response"))
                child = label((parse_object(result) or {}).get("agent_id")) if self.spawn(tool_request(payload)) else ""
                return [seen.ToolEnded(tool_request(payload), result, provisional=True, child=child)]
            case "Interrupt":
                return [seen.TurnEnded("interrupted")]
            case "PreModelRequest":
                request = Request("responses", label(payload.get("model")), incomplete=_NO_CONTENT)
                return [seen.CallAnnounced(key, request, routed=True, only_without_wire=True, unseen=("titles",))]
            case "PostModelRequest":
                return [seen.CallReported(key, _reply(payload), only_without_wire=True)]
        return super().observe(event, payload)

    def read_traffic(self, headers: Mapping[str, str], request: Request) -> Reading | None:
        session, thread = label(headers.get("session-id")), label(headers.get("thread-id"))
        if not (session and (thread or "x-codex-turn-metadata" in headers)):
            return None
        turn = parse_object(headers.get("x-codex-turn-metadata", "")) or {}
        version = re.match(r"[\w -]+/([\w.-]+)", headers.get("user-agent", ""))
        origin = Origin(agent=self.name, version=version[1] if version else "")
        if side := _SIDE_THREADS.get(string(turn.get("thread_source"))):
            origin.side = side  # under a session id of its own, which no person would look for
            return [], origin
        kind = label(turn.get("request_kind"))
        origin.session, origin.side = session, "" if kind == "turn" else kind
        origin.in_conversation = kind == "turn"
        if thread in ("", session):
            return [], origin
        parent = label(headers.get("x-codex-parent-thread-id"))
        task = label(turn.get("agent_name")).rpartition("/")[2]
        origin.subagent = thread
        return [seen.SubagentSeen(thread, "" if parent == session else parent, task, hints=(task,))], origin

    def spawn(self, tool: ToolRequest) -> Spawn | None:
        if not tool.name.endswith("spawn_agent"):
            return None
        task, message = label(tool.arguments.get("task_name")), string(tool.arguments.get("message")).strip()
        return Spawn(tuple(filter(None, (task, message))), title=task or message)

    def subject(self, tool: ToolRequest) -> str:
        """For code mode's script, return the first command that it runs, or the files that it patches."""
        script = string(tool.arguments.get("input")) if self.runs_other_tools(tool) else ""
        if command := _FIRST_COMMAND.search(script):
            return string((parse_object(f'{{"cmd": {command[1]}}}') or {}).get("cmd"))
        return ", ".join(_PATCHED_FILE.findall(script)[:10]) or super().subject(tool)

    def runs_other_tools(self, tool: ToolRequest) -> bool:
        return tool.name.rpartition(".")[2] in ("exec", "wait")

    def failure(self, tool: ToolRequest, result: Message) -> str:
        if _ABORTED.match(result.text):
            return INTERRUPTED
        if result.text.startswith(_FAILURES):
            first_line, cause = result.text.partition("\n")[0], result.text.partition("\nScript error:\n")[2]
            return ": ".join(filter(None, (first_line, cause.partition("\n")[0])))[:200]
        code = _EXIT_CODE.search(result.text[:500].partition("\nOutput:")[0])
        return f"exit code {code[1]}" if code and code[1] != "0" else exit_code_failure(result.text)

    def is_waiting(self, tool: ToolRequest, result: str) -> bool:
        name = tool.name.rpartition(".")[2]
        if name == "exec":
            script = " ".join(map(string, tool.arguments.values()))
            only_polls = set(_TOOL_IN_A_SCRIPT.findall(script)) == {"write_stdin"} and not _TYPING.search(script)
            return only_polls and not (result.startswith(_FAILURES) or _ABORTED.match(result))
        return name in _WAITING_TOOLS and not tool.arguments.get("chars") and bool(_STILL_RUNNING.search(result))

    def inner_failures(self, result: Message) -> dict[str, str]:
        failed = ((text, exit_code_failure(text)) for text in result.texts)
        return {string((parse_object(text) or {}).get("output")): cause for text, cause in failed if cause}


def usage_as_sent(usage: Json) -> Json:
    """Give the counts in Codex's hooks and logs the names that they have in the Responses API."""
    cached = {
        "cached_tokens": usage.get("cached_input_tokens"),
        "cache_write_tokens": usage.get("cache_write_input_tokens"),
    }
    return {
        "input_tokens": usage.get("input_tokens"),
        "input_tokens_details": cached,
        "output_tokens": usage.get("output_tokens"),
        "output_tokens_details": {"reasoning_tokens": usage.get("reasoning_output_tokens")},
    }


def _reply(payload: Json) -> Reply:
    usage = read_usage(usage_as_sent(obj(payload.get("token_usage"))), None)
    status = label(payload.get("status"))
    error = "" if status in ("", "completed") else as_text(payload.get("error")) or status
    return Reply(usage=usage, model=label(payload.get("model")), id=label(payload.get("response_id")), error=error)


class CodexAnswers(LifecycleAnswers):
    def refusal(self, request: RawRequest, provider: Provider, words: str) -> LocalResponse:
        """Refuse with a plain 400, since Codex 0.177.3 retries any other status, and prints a JSON body raw."""
        return LocalResponse(400, words.encode(), "text/plain")
