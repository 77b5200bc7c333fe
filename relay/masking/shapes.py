"""Finds the secrets that give themselves away: vendors' tokens and private keys."""

import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from operator import itemgetter

from ahocorasick_rs import BytesAhoCorasick, Implementation

_WINDOW, _LONGEST_LITERAL = 1 << 16, 64
TextRange = tuple[int, int]

# By the literal that each opens with. A match takes all of its run of characters, or has a bounded length, so no text
# is scanned over and over.
_TOKEN_SHAPES = {
    "sk-": r"[A-Za-z0-9][\w-]{19,}",
    "k_live_": r"(?<=[sr]k_live_)[A-Za-z0-9]{16,}",
    "k_test_": r"(?<=[sr]k_test_)[A-Za-z0-9]{16,}",
    "whsec_": r"[A-Za-z0-9+/]{24,}",
    **{f"gh{kind}_": r"[A-Za-z0-9]{30,}" for kind in "pousr"},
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
_TOKENS = {each.lower(): re.escape(each) + rest for each, rest in _TOKEN_SHAPES.items()}
_PRIVATE_KEY = "private key"
OPENINGS = (*_TOKENS, _PRIVATE_KEY)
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


@cache
def compiled(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """Compile a rule when its opening is first met. To compile them all would take a third of a short import."""
    return re.compile(pattern, flags)


class Literals:
    """Finds any number of strings in one pass. The index is made at the first search, since it may have none."""

    def __init__(self, literals: Iterable[str], *, is_lasting: bool = False) -> None:
        self._kind = Implementation.DFA if is_lasting else Implementation.ContiguousNFA  # A DFA is slow to make.
        self._literals = list(dict.fromkeys(literals))

    @cached_property
    def _index(self) -> BytesAhoCorasick:
        return BytesAhoCorasick(map(ascii_of, self._literals), implementation=self._kind)

    def find(self, data: bytes) -> list[tuple[str, int]]:
        """Return each literal with its offset, in the order of their ends. Only their ASCII is compared."""
        found = self._index.find_matches_as_indexes(data, overlapping=True) if self._literals else ()
        return [(self._literals[number], start) for number, start, _ in found] if found else []

    def present_in(self, data: bytes) -> list[str]:
        """Return the literals that occur, in the order given. A window at a time, so that few places are held."""
        present: set[int] = set()
        for at in range(0, len(data), _WINDOW):
            found = self._index.find_matches_as_indexes(data[at : at + _WINDOW + _LONGEST_LITERAL], overlapping=True)
            present.update(map(itemgetter(0), found))
        return [self._literals[number] for number in sorted(present)] if present else []


def ascii_of(text: str) -> bytes:
    """Return one byte for each character. Unlike a text, these keep their offsets when they are lowered."""
    return text.encode("ascii", "replace")


def is_media(text: str) -> bool:
    """Tell whether a text is base64 and nothing else, in which any shape turns up by chance."""
    return _MEDIA.fullmatch(text) is not None


def continues_a_word(text: str, start: int) -> bool:
    return _IN_A_WORD.match(text, start) is not None


def shaped_secrets(text: str, opening: str) -> Iterator[TextRange]:
    """Find the secrets that begin with one of the `OPENINGS`."""
    if opening == _PRIVATE_KEY:
        for shape in _PRIVATE_KEYS:
            yield from (match.span() for match in shape.finditer(text) if _KEY_MATERIAL.search(match[1]))
        return
    for match in compiled(_TOKENS[opening], re.ASCII).finditer(text):
        start = match.start() - 1 if opening.startswith("k_") else match.start()
        if _is_token(text, start, match[0]):
            yield start, match.end()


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
