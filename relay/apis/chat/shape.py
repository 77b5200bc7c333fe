"""What `metadata_only` keeps of a Chat Completions request or reply."""

from relay.apis.shapes import COMMON, MARKER, OPENAI_CACHING, PART, TOOL
from relay.spec.kept import ERROR, Fields, contents, counts, labels

_FUNCTION = labels("name") | contents("arguments input")
MESSAGE: Fields = {
    **labels("role tool_call_id"),
    **contents("refusal reasoning reasoning_content"),
    **MARKER,
    "content": PART,
    "function_call": _FUNCTION,
    "tool_calls": labels("id type") | _FUNCTION | {"function": _FUNCTION, "custom": _FUNCTION},
}
CHAT_SHAPE: Fields = {
    **COMMON,
    **OPENAI_CACHING,
    **labels("max_completion_tokens reasoning_effort verbosity speed provider"),
    **contents("tool_choice response_format"),
    "reasoning": labels("effort"),
    "stream_options": labels("include_usage"),
    "thinking": labels("type budget_tokens"),
    "messages": MESSAGE,
    "tools": TOOL,
    "choices": labels("index finish_reason") | contents("text") | counts("usage") | ERROR | {"message": MESSAGE},
}
