"""Judges the replies in Claude Code's transcripts, each of which is spread over several rows."""

from relay.model.entries import Call
from relay.model.observations import FAILED_ATTEMPTS
from relay.util.jsonio import Json

NO_REPLY = "the log has no reply to this request"
UNSEEN = ("titles", "suggestions", "other side calls")
UNSEEN_BY_OLDER = (*UNSEEN, "compactions", FAILED_ATTEMPTS)


def new_call(key: str, at: int, request: Json, incomplete: str, unseen: tuple[str, ...]) -> Call:
    return Call(at=at, key=key, started=at, api="messages", request=request, incomplete=incomplete, unseen=unseen)


def asks_for_tools(reply: Json) -> bool:
    return any(block.get("type") == "tool_use" for block in reply["content"])


def is_whole(reply: Json) -> bool:
    """Tell whether a reply is wholly logged. Its stop reason is known only once every block's row is on its way."""
    reason = reply.get("stop_reason")
    if reason == "tool_use":
        return asks_for_tools(reply)
    return bool(reason) and not all(block.get("type") == "thinking" for block in reply["content"])
