"""Lists the parts of a request, and finds where two of them differ."""

from collections.abc import Sequence

from relay.model.messages import Message, Request, ToolSchema
from relay.model.shared import MAY_CHANGE
from relay.util.jsonio import as_text, dumps

Part = Message | ToolSchema
_CONTEXT, _EXCERPT = 30, 90


def parts_of(request: Request) -> list[Part]:
    """Return the parts in the order that providers cache them."""
    return [*request.tools, *request.system, *request.history]


def text_of(part: Part) -> str:
    if isinstance(part, ToolSchema):
        return f"{part.description}\n\n{dumps(part.parameters, indent=True).decode()}".strip()
    asked = (f"{tool.name}({as_text(tool.arguments)})" for tool in part.tool_requests)
    return "\n".join(filter(None, [part.reasoning and f"(reasoning) {part.reasoning}", part.captioned, *asked]))


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def kept_of(earlier: tuple[Message, ...], history: tuple[Message, ...]) -> int:
    """Return how many messages two histories open with alike. It is quick if only the last few have changed."""
    lasting = max(0, len(earlier) - MAY_CHANGE)
    start = lasting if history[:lasting] == earlier[:lasting] else 0
    return start + common_length(earlier[start:], history[start:])


def excerpts(before: str, after: str) -> tuple[str, str]:
    """Return both texts, around the first place where they differ."""
    start = max(0, common_length(before, after) - _CONTEXT)
    return _excerpt(before, start), _excerpt(after, start)


def _excerpt(text: str, start: int) -> str:
    opening, closing = "…" if start else "", "…" if len(text) > start + _EXCERPT else ""
    return opening + text[start : start + _EXCERPT] + closing
