"""Tells an agent's side calls by the first words of their system prompts."""

from collections.abc import Callable, Mapping

from relay.model.messages import Request


def side_by_opening(request: Request, sides: Mapping[str, str]) -> str:
    texts = [message.text.lstrip() for message in request.system]
    return next((side for opening, side in sides.items() if any(text.startswith(opening) for text in texts)), "")


def outline_with_opening(text: str, stand_in: Callable[[str], str], sides: Mapping[str, str]) -> str:
    """Under `metadata_only`, those words stay, since they are the agent's own."""
    opening = next((each for each in sides if text.lstrip().startswith(each)), "")
    return f"{opening} {stand_in(text)}" if opening else ""
