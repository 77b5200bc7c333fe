"""Judges the replies in Claude Code's transcripts, each of which is spread over several rows."""

import re

from relay.hooks.common.logfiles import key_of
from relay.model.entries import Call
from relay.model.observations import FAILED_ATTEMPTS
from relay.util.jsonio import Json, as_text, count, label, obj, string
from relay.util.structs import Struct

NO_REPLY = "the log has no reply to this request"
UNSEEN = ("titles", "suggestions", "other side calls")
UNSEEN_BY_OLDER = (*UNSEEN, "compactions", FAILED_ATTEMPTS)

_UNIQUE_ID = re.compile(r"msg_\w{20,}")  # Some gateways give every reply the same short one.
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_MOST_AT_THE_START = 10  # output tokens, of a stream that opens with words
_MOST_CHARACTERS_A_TOKEN = 6
_TOOL_FRAME = 160  # About so many characters' worth of tokens go around a tool's arguments.


class LastReply(Struct):
    """Tells the further rows of a reply from the first row of the next, which may have the same message id."""

    id: str = ""
    request: str = ""
    tokens: int = 0  # of its input
    is_followed: bool = False  # by a row in the user's role
    is_prompted_again: bool = False

    def goes_on_in(self, row: Json, message_id: str, blocks: list[Json]) -> bool:
        request = _request_of(row)
        if message_id != self.id or (request and self.request and request != self.request):
            return False
        is_unique = bool(_UNIQUE_ID.fullmatch(message_id))
        if not self.is_followed or (is_unique and request):
            return True
        if self.is_prompted_again or self.tokens not in (0, input_tokens(obj(row.get("message")))):
            return False
        # A quick tool may end before the reply has asked for the next.
        return is_unique or any(block.get("type") == "tool_use" for block in blocks[:1])

    def begin_next(self, row: Json, message_id: str, at: int) -> str:
        """Note a reply's first row, and return its key. A copy for a /btw question has a request id of its own."""
        is_reused, request = message_id == self.id, _request_of(row)
        self.id, self.request, self.tokens = message_id, request, input_tokens(obj(row.get("message")))
        self.is_followed = self.is_prompted_again = False
        if is_reused:
            return key_of(message_id, request, at)
        is_unique = row.get("requestId") and _UNIQUE_ID.fullmatch(message_id)
        return key_of(message_id) if is_unique else key_of(message_id, request or at)


def _request_of(row: Json) -> str:
    return label(row.get("requestId") or row.get("requestRef"))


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


def with_row(reply: Json, message: Json, blocks: list[Json]) -> Json:
    """Return a reply with one more row. The row that has the stop reason has the final usage, and may not come last."""
    is_final = reply.get("stop_reason") and not message.get("stop_reason")
    return (reply if is_final else message) | {"content": [*reply.get("content", ()), *blocks]}


def input_tokens(message: Json) -> int:
    usage = obj(message.get("usage"))
    return sum(filter(None, map(count, map(usage.get, _INPUT_COUNTS))))


def judge_counts(call: Call) -> None:
    """Mark the counts that cannot be the call's own, so that its cost is not taken for whole.

    Before 2.1.97, a reply often has only the output count from the start of its stream. Some gateways give only zeros.
    """
    reply = call.reply
    output = count(obj(reply.get("usage")).get("output_tokens"))
    if not (output or input_tokens(reply)):
        reply.pop("usage", None)
    elif output is not None and not reply.get("stop_reason"):
        call.is_output_partial = output <= _MOST_AT_THE_START or _length(reply) > output * _MOST_CHARACTERS_A_TOKEN
    elif output is not None and output <= 2:
        call.is_output_partial = _length(reply) > 100


def _length(reply: Json) -> int:
    blocks = reply["content"]
    words = sum(len(string(block.get("text") or block.get("thinking"))) for block in blocks)
    return words + sum(len(as_text(block["input"])) + _TOOL_FRAME for block in blocks if "input" in block)
