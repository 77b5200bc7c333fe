"""Messages as the GenAI conventions' schemas have them: a role, and typed parts."""

from relay.model.messages import Media, Message, Reply
from relay.util.jsonio import Json, present


def message_of(message: Message, role: str) -> Json:
    return {"role": role, "parts": parts_of(message)}


def parts_of(message: Message) -> list[Json]:
    media = [_media_part(item) for item in message.media]
    if message.role == "tool":
        return [{"type": "tool_call_response", "id": message.tool_id, "response": message.text}, *media]
    words = {"reasoning": message.reasoning, "text": message.text}
    parts: list[Json] = [{"type": kind, "content": content} for kind, content in words.items() if content]
    for tool in message.tool_requests:
        parts.append({"type": "tool_call", "id": tool.id, "name": tool.name, "arguments": tool.arguments})
    return parts + media


def _media_part(item: Media) -> Json:
    if item.kind != "image" or not (item.data or item.url):  # as in the other formats, it stays in the store
        return {"type": "text", "content": item.caption}
    source = {"type": "blob", "content": item.data} if item.data else {"type": "uri", "uri": item.url}
    return source | present({"modality": "image", "mime_type": item.media_type})


def finish_reason_of(reply: Reply, *, has_failed: bool) -> str:
    """In the conventions' words, whatever the provider's were."""
    if has_failed:
        return "error"
    if reply.refused:
        return "content_filter"
    if reply.is_capped:
        return "length"
    awaits_tools = any(not tool.run_by_provider for tool in reply.message.tool_requests)
    return "tool_call" if awaits_tools else "stop"
