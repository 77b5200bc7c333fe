"""Text as a person would read it, with any JSON in it unpacked."""

from collections.abc import Iterator

from relay.util.jsonio import as_text, loads

_DEEPEST = 20


def readable(value: object, depth: int = 0) -> str:
    is_plain = isinstance(value, str) and "\\" not in value  # Only escapes hide words.
    return as_text(value) if is_plain else "\n".join(_lines(value, depth))


def _lines(value: object, depth: int) -> Iterator[str]:
    if depth > _DEEPEST:
        yield as_text(value)
    elif isinstance(value, dict):
        yield from (f"{key}: {readable(item, depth + 1)}" for key, item in value.items())
    elif isinstance(value, list):
        yield from (readable(item, depth + 1) for item in value)
    elif not isinstance(value, str):
        yield as_text(value)
    elif (whole := _parsed(value)) is not None:
        yield readable(whole, depth + 1)
    else:
        for line in value.split("\n"):
            yield line if (parsed := _parsed(line)) is None else readable(parsed, depth + 1)


def _parsed(text: str) -> object:
    try:
        return loads(text) if text.lstrip()[:1] in ("{", "[", '"') else None
    except ValueError:
        return None


def inflected(number: float | None, one: str, several: str = "") -> str:
    """Return the word that agrees with a number. `several` is needed only where adding an s does not give it."""
    return one if number == 1 else several or f"{one}s"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {inflected(number, noun)}"


def brief(text: str, length: int = 80) -> str:
    """Return the text on one line of at most this length."""
    line = " ".join(text[: 4 * length].split())
    return line if len(line) <= length else f"{line[: length - 1]}…"


def described_tool(name: str, subject: str) -> str:
    return f"{name} ({brief(subject)})" if subject else name
