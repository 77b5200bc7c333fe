"""What several agents spell alike, besides their lifecycle events."""

import re

from relay.config.rules import Rule
from relay.spec.kept import IDENTIFIERS, Fields, Keep, Kept, contents, labels
from relay.util.jsonio import parse_object

_STRING = Rule("a string", lambda value: isinstance(value, str))
_ID = Rule("a string", lambda value: isinstance(value, str | int))

HOOK_FIELDS = {"hook_event_name": _STRING, "session_id": _ID}
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
MCP_TOOL_NAME = r"mcp__(.+?)(?:__|\.)"
KEPT_OF_HOOKS = Kept(
    outcomes=("exit_code",),
)
HOOK_SHAPE: Fields = {
    **IDENTIFIERS,
    **labels("hook_event_name tool_name model status reason duration_ms turn_id"),
    **contents("prompt tool_input"),
    "cwd": Keep.VERBATIM,
}


def exit_code_failure(result: str) -> str:
    if not (result.startswith("{") and '"exit_code"' in result):
        return ""
    code = (parse_object(result) or {}).get("exit_code")
    return f"exit code {code}" if isinstance(code, int) and code else ""
