"""Tells cheaply which rules could match a text, by the literal that each one opens with."""

_LONG = 4096


class Sighting:
    """A text, as the rules look at it. No literal that is looked for may hold a double quote."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.lowered = _lowered(text)
        # A stream of events is mostly the same few strings, and some sixty literals are looked for.
        is_repetitive = len(text) > _LONG and text.count('"') > len(text) // 16
        self.gist = '"'.join(set(text.split('"'))) if is_repetitive else text
        self.lowered_gist = _lowered(self.gist) if is_repetitive else self.lowered


def _lowered(text: str) -> str:
    """Unlike str.lower, it keeps every offset."""
    return text.encode("ascii", "replace").lower().decode()
