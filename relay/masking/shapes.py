"""Finds the secrets that give themselves away: vendors' tokens and private keys."""

import re
from collections.abc import Iterator

_LONG = 4096

TextRange = tuple[int, int]

# By the literal that each opens with. A match takes all of its run of characters, or has a bounded length, so no text
# is scanned over and over.
_TOKEN_SHAPES = {
    "sk-": r"[A-Za-z0-9][\w-]{19,}",
    "k_live_": r"(?<=[sr]k_live_)[A-Za-z0-9]{16,}",
    "k_test_": r"(?<=[sr]k_test_)[A-Za-z0-9]{16,}",
    "whsec_": r"[A-Za-z0-9+/]{24,}",
    "gh": r"[pousr]_[A-Za-z0-9]{30,}",
    "github_pat_": r"\w{30,}",
    "glpat-": r"[\w-]{20,}",
    "xox": r"[abeprs]-[A-Za-z0-9-]{10,}",
    "AKIA": r"[A-Z0-9]{16}(?![A-Za-z0-9])",
    "ASIA": r"[A-Z0-9]{16}(?![A-Za-z0-9])",
    "AIza": r"[\w-]{35}",
    "ya29.": r"[\w-]{20,}",
    "GOCSPX-": r"[\w-]{20,}",
    "hf_": r"[A-Za-z0-9]{30,}",
    "gsk_": r"[A-Za-z0-9]{30,}",
    "xai-": r"[A-Za-z0-9]{30,}",
    "nvapi-": r"[\w-]{30,}",
    "pplx-": r"[A-Za-z0-9]{30,}",
    "npm_": r"[A-Za-z0-9]{30,}",
    "pypi-AgE": r"[\w-]{30,}",
    "dckr_pat_": r"[\w-]{20,}",
    "dop_v1_": r"[a-f0-9]{40,}",
    "shpat_": r"[a-f0-9]{32,}",
    "hvs.": r"[\w-]{24,}",
    "SG.": r"[\w-]{16,32}\.[\w-]{30,}",
    "eyJ": r"[\w-]{8,}(?:\.[\w-]{8,}\.[\w-]*)?",
}
_TOKENS = [(opening, re.compile(re.escape(opening) + rest, re.ASCII)) for opening, rest in _TOKEN_SHAPES.items()]
_KEY_OPENING = r"-----BEGIN [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
_PRIVATE_KEYS = (
    re.compile(rf"{_KEY_OPENING}((?:[^-]|-(?!----))*+)-----END [A-Z0-9 ]+-----"),  # with line numbers, say
    re.compile(rf"{_KEY_OPENING}((?:[\w+/=\s\\:,|.]|-(?!----))*+)"),  # cut short
)
_KEY_MATERIAL = re.compile(r"[A-Za-z0-9+/]{32}")
_KEY_LINE = re.compile(r"\W{0,16}[A-Za-z0-9+/]{4,80}\W{0,8}")
_IN_A_WORD = re.compile(r"(?<=[A-Za-z0-9])(?<!\\[nrt])(?<!%[0-9A-F]{2})(?<!\[[0-9]m)(?<![0-9][0-9]m)(?<!\[K)")
_WORD = re.compile(r"\d{1,8}|[A-Z]{1,8}\d{0,2}|[a-z]{1,16}\d{0,4}|(?:[A-Z][a-z]{2,14})+\d{0,2}")
_BASE64_BEFORE = re.compile(r"[\w+/\r\n-]{119}[_+/-]", re.ASCII)
_MEDIA = re.compile(r"(?:data:[\w/+.;=-]{1,100},)?[A-Za-z0-9+/]{256,}+={0,2}")


class Prefilter:
    """Holds a text in the forms that the rules search. No literal that is looked for may hold a double quote."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.lowered = _lowered(text)
        # A stream of events is mostly the same few strings, and some sixty literals are looked for.
        is_repetitive = len(text) > _LONG and text.count('"') > len(text) // 16
        self.gist = '"'.join(set(text.split('"'))) if is_repetitive else text
        self.lowered_gist = _lowered(self.gist) if is_repetitive else self.lowered


def _lowered(text: str) -> str:
    """Lower a text and keep every offset, which str.lower does not."""
    return text.encode("ascii", "replace").lower().decode()


def is_media(text: str) -> bool:
    """Tell whether a text is base64 and nothing else, in which any shape turns up by chance."""
    return _MEDIA.fullmatch(text) is not None


def continues_a_word(text: str, start: int) -> bool:
    return _IN_A_WORD.match(text, start) is not None


def shaped_secrets(seen: Prefilter) -> Iterator[TextRange]:
    text = seen.text
    for opening, shape in _TOKENS:
        if opening in seen.gist:
            for match in shape.finditer(text):
                start = match.start() - 1 if opening.startswith("k_") else match.start()
                if _is_token(text, start, match[0]):
                    yield start, match.end()
    if "PRIVATE KEY" in seen.gist:
        for shape in _PRIVATE_KEYS:
            yield from (match.span() for match in shape.finditer(text) if _KEY_MATERIAL.search(match[1]))


def _is_token(text: str, start: int, token: str) -> bool:
    if continues_a_word(text, start):  # "task-management-dashboard-v2"
        return False
    if _BASE64_BEFORE.fullmatch(text, max(0, start - 120), start):
        return False
    if token.startswith("eyJ"):
        return "." in token  # else it is base64 of some JSON, but no JWT
    if token.startswith("sk-"):
        return not all(map(_WORD.fullmatch, re.split("[-_]+", token)))  # a branch, a CSS class, a Slovak voice
    return True


class KeyLines:
    """Follows a list of texts, for a private key that is kept line by line, as in a patch."""

    def __init__(self) -> None:
        self._is_in_key = False

    def is_key_line(self, line: str) -> bool:
        if "PRIVATE KEY" in line:
            self._is_in_key = "-----BEGIN" in line and "-----END" not in line
            return False
        return self._is_in_key and _KEY_LINE.fullmatch(line) is not None
