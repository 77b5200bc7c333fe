"""Writes the parts that several formats spell in the same way."""

from relay.model.messages import Message, Request, ToolSchema
from relay.model.spans import Input
from relay.model.usage import Usage
from relay.util.jsonio import Json, as_text, present


def sent(request: Request, new: Input, *, full: bool) -> tuple[tuple[Message, ...], tuple[ToolSchema, ...]]:
    """Return the messages and tools that a call's export carries."""
    if full:
        return (*request.system, *request.history), request.tools
    return (*new.system, *new.earlier, *new.messages), new.tools or ()


def role_of(message: Message, *, is_side: bool) -> str:
    """Return a message's exported role. Only what a person typed is the user's."""
    return "system" if message.role == "user" and (message.injected or is_side) else message.role


def chat_message(message: Message, role: str) -> Json:
    calls = [
        {"id": tool.id, "type": "function", "function": {"name": tool.name, "arguments": as_text(tool.arguments)}}
        for tool in message.tool_requests
    ]
    fields = {"tool_call_id": message.tool_id, "tool_calls": calls, "reasoning_content": message.reasoning}
    return {"role": role, "content": message.captioned} | present(fields)


def token_counts(usage: Usage) -> Json:
    counts = {"prompt_tokens": usage.prompt, "completion_tokens": usage.completion, "cached_tokens": usage.cache_read}
    return present(counts)


def token_details(usage: Usage) -> Json:
    """Return the finer token counts, by the names that Phoenix reads from ATIF."""
    return present(
        {
            "cache_creation_input_tokens": usage.cache_write,
            "cache_creation_5m_input_tokens": usage.cache_write_5m,
            "cache_creation_1h_input_tokens": usage.cache_write_1h,
            "cache_creation_12h_input_tokens": usage.cache_write_12h,
            "reasoning_output_tokens": usage.reasoning,
            "web_searches": usage.web_searches,
        }
    )
