"""Holds the names and spellings that several agents share. Specs import it, so it must stay light."""

import re
from collections.abc import Mapping

from relay.spec.kept import IDENTIFIERS, Fields, Keep, Kept, contents, labels
from relay.spec.rules import Rule
from relay.util.jsonio import parse_object

_STRING = Rule("a string", lambda value: isinstance(value, str))
_ID = Rule("a string", lambda value: isinstance(value, str | int))

HOOK_FIELDS = {"hook_event_name": _STRING, "session_id": _ID}
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
MCP_TOOL_NAME = r"mcp__(.+?)(?:__|\.)"
KEPT_OF_HOOKS = Kept(outcomes=("exit_code",))
HOOK_SHAPE: Fields = {
    **IDENTIFIERS,
    **labels("hook_event_name tool_name model status reason duration_ms turn_id"),
    **contents("prompt tool_input"),
    "cwd": Keep.VERBATIM,
}

OPENCODE_SESSION_HEADER = "x-opencode-session-id"
OPENCODE_PARENT_HEADER = "x-opencode-parent-session-id"
# Any program's headers, the surest first. OpenCode and Crush send the first, pi the second.
SESSION_HEADERS = ("x-session-id", "session_id", "session-id", "x-litellm-session-id", "helicone-session-id")
PARENT_HEADER = "x-parent-session-id"
# The fields of a tool's result that say how it ended.
EXIT_CODES = ("exit_code", "returncode", "return_code", "exitCode")
FAILED_FLAGS = ("is_error", "isError")
SESSION_REMINDER = "SessionReminder"  # an event that relay adds to Gemini CLI's, which only names the session


def exit_code_failure(result: str) -> str:
    if not (result.startswith("{") and '"exit_code"' in result):
        return ""
    code = (parse_object(result) or {}).get("exit_code")
    return f"exit code {code}" if isinstance(code, int) and code else ""


def is_on(environment: Mapping[str, str], name: str) -> bool:
    return environment.get(name, "").strip().lower() in ("1", "true", "yes", "on")


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:200]
